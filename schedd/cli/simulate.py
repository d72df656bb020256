"""`schedd simulate`: replay a job log under several policies, and compare them."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from schedd.cli.options import UNCHECKED_PATH
from schedd.config.diagnostics import ConfigError
from schedd.config.load import load_config
from schedd.config.settings import POLICIES, Config
from schedd.simulate import report
from schedd.simulate.cluster import SimulatedCluster
from schedd.simulate.engine import simulate_log
from schedd.simulate.log_files import read_log
from schedd.simulate.metrics import SimulationResult, build_comparison_rows
from schedd.simulate.records import MAX_CORE_COUNT, JobLog, SimulationInputError
from schedd.text import escape_unprintable

_PROGRESS_INTERVAL_SECONDS = 10
_OUTPUT_PATH = click.Path(path_type=Path, dir_okay=False, readable=False, writable=True)
_CORE_COUNT = click.IntRange(1, MAX_CORE_COUNT)


class BadInputError(click.ClickException):
    exit_code = 2


@click.command("simulate")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=UNCHECKED_PATH)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    type=click.Choice(list(POLICIES)),
    help="Try this policy. May be repeated. Default, without --config: urgency.",
)
@click.option(
    "--config",
    "configs",
    multiple=True,
    type=UNCHECKED_PATH,
    metavar="FILE",
    help="Try this *.toml file, sched_config or maui.cfg. May be repeated.",
)
@click.option("--procs", type=_CORE_COUNT, metavar="N", help="The machine's processors. Default: the log's.")
@click.option("--cores-per-node", type=_CORE_COUNT, metavar="N", help="Split them into nodes. Default: one pool.")
@click.option("--nodes", type=UNCHECKED_PATH, metavar="FILE", help="Take the machine from a pbs_server nodes file.")
@click.option("--jobs-out", type=_OUTPUT_PATH, metavar="CSV", help="Write each job's times under each policy.")
@click.option("--report", "report_path", type=_OUTPUT_PATH, metavar="HTML", help="Write a page with charts.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the table.")
def simulate_logs(
    logs: tuple[Path, ...],
    policies: tuple[str, ...],
    configs: tuple[Path, ...],
    procs: int | None,
    cores_per_node: int | None,
    nodes: Path | None,
    jobs_out: Path | None,
    report_path: Path | None,
    as_json: bool,
) -> None:
    """Replay a job log through the planner, to see what a policy would do.

    LOG is a file in the Standard Workload Format, or accounting logs of TORQUE or OpenPBS, or a directory of
    those. Files may be gzipped.
    """
    if nodes and (procs or cores_per_node):
        raise click.UsageError("--nodes describes the whole machine: leave out --procs and --cores-per-node")
    _check_outputs([path for path in (jobs_out, report_path) if path], [*logs, *configs, *filter(None, [nodes])])
    try:
        configs_by_label = {
            name: Config().copy_with_policy(name) for name in policies or (() if configs else ("urgency",))
        }
        configs_by_label |= {_build_label(path, configs): load_config(path) for path in configs}
        log, cluster = _read_inputs(logs, procs, cores_per_node, nodes)
    except ConfigError as error:
        raise BadInputError(str(error)) from None
    except SimulationInputError as error:
        raise click.ClickException(escape_unprintable(str(error))) from None

    title = escape_unprintable(logs[0].name + (f" and {len(logs) - 1:,} more" if len(logs) > 1 else ""))
    summary = f"{len(log.records):,} job{'s' * (len(log.records) > 1)} on {cluster}"
    if not as_json:
        click.echo("\n".join([f"{title}: {summary}", *_format_skipped(log)]))
    try:
        results = [_run_simulation(label, log, cluster, config) for label, config in configs_by_label.items()]
    except ConfigError as error:
        raise BadInputError(str(error)) from None
    click.echo(_format_json(log, cluster, results) if as_json else "\n".join(_format_table(results)))
    if jobs_out:
        with _open_output(jobs_out) as file:
            report.write_jobs_csv(file, results)
    if report_path:
        with _open_output(report_path) as file:
            file.write(report.render_report(f"Simulation of {title}", summary, results))


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Raise BadInputError if one of `outputs` is not writable or would overwrite one of `inputs`."""
    used_paths = {os.path.realpath(path) for path in inputs}
    for path in outputs:
        real_path = Path(os.path.realpath(path))
        if str(real_path) in used_paths or (str(real_path.parent) in used_paths and real_path.exists()):
            raise BadInputError(escape_unprintable(f"{path} is named twice: writing it would destroy its contents"))
        if not path.exists() and not (real_path.parent.is_dir() and os.access(real_path.parent, os.W_OK)):
            raise BadInputError(escape_unprintable(f"cannot write {path}: its directory is missing or read-only"))
        used_paths.add(str(real_path))


@contextmanager
def _open_output(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise click.ClickException(escape_unprintable(f"cannot write {path}: {error.strerror}")) from None


def _build_label(path: Path, configs: Sequence[Path]) -> str:
    if path.name in POLICIES or len({other_path for other_path in configs if other_path.name == path.name}) > 1:
        return escape_unprintable(str(path.absolute() if str(path) in POLICIES else path))
    return escape_unprintable(path.name)


def _read_inputs(
    logs: Sequence[Path], procs: int | None, cores_per_node: int | None, nodes: Path | None
) -> tuple[JobLog, SimulatedCluster]:
    cluster = SimulatedCluster.from_file(nodes) if nodes else None
    with Console(stderr=True).status("Reading the log"):
        log = read_log(logs, cluster.names if cluster else None)
    if cluster is None and log.records:
        if not (cores := procs or log.core_count):
            raise SimulationInputError(f"{logs[0]} has no `; MaxProcs: N` line: give the machine's size with --procs")
        if cores_per_node:
            cluster = SimulatedCluster.create_uniform(cores, cores_per_node)
        else:
            cluster = SimulatedCluster.create_pool(cores)
    if cluster is not None:
        cluster.skip_oversized_jobs(log)
    if cluster is None or not log.records:
        raise SimulationInputError(
            " ".join([f"{logs[0]} has no job that can be replayed.", *map(str.strip, _format_skipped(log))])
        )
    return log, cluster


def _run_simulation(label: str, log: JobLog, cluster: SimulatedCluster, config: Config) -> SimulationResult:
    console, total = Console(stderr=True), len(log.records)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as bar:
        task, last_report_time = bar.add_task(label, total=total), console.get_time()

        def report_progress(job_count: int) -> None:
            nonlocal last_report_time
            bar.update(task, completed=job_count)
            if not console.is_terminal and console.get_time() >= last_report_time + _PROGRESS_INTERVAL_SECONDS:
                last_report_time = console.get_time()
                click.echo(f"{label}: {job_count:,} of {total:,} jobs", err=True)

        return SimulationResult(label, log, cluster.core_count, simulate_log(log, cluster, config, report_progress))


def _format_skipped(log: JobLog) -> Iterator[str]:
    if total := log.skip_counts.total():
        yield f"Skipped {total:,} record{'s' * (total > 1)}:"
    for reason, count in log.skip_counts.most_common():
        yield escape_unprintable(f"{count:>9,} {reason} (first: {log.first_skip_locations[reason]})")


def _format_table(results: list[SimulationResult]) -> Iterator[str]:
    rows = [["", *(result.label for result in results)], *build_comparison_rows(results)]
    title_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    yield ""
    for title, *cells in rows:
        yield "   ".join([title.ljust(title_width), *map(str.rjust, cells, widths, strict=True)])
    for result in results:
        if reason_counts := result.count_never_started_reasons():
            yield f"\nNever started under {result.label}, and left out of its metrics:"
            yield from (escape_unprintable(f"{count:>9,} {reason}") for reason, count in reason_counts.most_common())
        if qos_counts := result.schedule.unknown_qos_counts:
            yield f"\nGiven their default QoS, because {result.label} does not name the one in the log:"
            yield from (escape_unprintable(f"{job_count:>9,} {qos}") for qos, job_count in qos_counts.most_common())


def _format_json(log: JobLog, cluster: SimulatedCluster, results: list[SimulationResult]) -> str:
    policies = {
        result.label: {
            **result.metrics,
            "never_started_because": result.count_never_started_reasons(),
            "unknown_qos": result.schedule.unknown_qos_counts,
        }
        for result in results
    }
    size = {"procs": cluster.core_count, "nodes": None if cluster.is_pool else len(cluster.nodes)}
    return json.dumps({"jobs": len(log.records), "skipped": log.skip_counts, **size, "policies": policies}, indent=2)
