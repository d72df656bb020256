"""`schedd replay`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, tzinfo
from itertools import islice
from pathlib import Path

import click

from schedd.cli.client.connection import CommandError
from schedd.cli.offline import Json, exit_on_error, format_datetime, format_decision, print_json, print_lines
from schedd.cli.options import UNCHECKED_PATH, json_option
from schedd.text import format_count
lazy from schedd.cli.client.jobs import format_offline_job_report
lazy from schedd.control.queries.jobs import build_checkjob_response
lazy from schedd.control.scheduler_api import IterationResult
lazy from schedd.recording.reader import RecordedIteration
lazy from schedd.replay.archive import LABEL_PATTERN, RecordingArchive, ReplayableIteration, is_scenario, load_iteration
lazy from schedd.replay.export import export_scenario

MAX_ITERATIONS_SHOWN = 20


def _parse_time_option(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        has_date = text[:4].isdecimal() and len(text) >= 8
        parsed_time = (
            datetime.fromisoformat(text) if has_date else datetime.combine(date.today(), time.fromisoformat(text))
        )
        return int(parsed_time.timestamp())
    raise click.BadParameter(f"{text!r} is not a time: write it as 14:05, 2027-01-15 14:05:30, or as the log does")


@click.command("replay")
@click.argument("iteration", required=False)
@click.option(
    "--at", metavar="TIME", callback=_parse_time_option, help="The iteration whose decisions applied at TIME."
)
@click.option("--job", metavar="JOB", help="Explain this job. By default, in the last iteration to act on it.")
@click.option(
    "--export",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Write the iteration as a scenario with anonymized names, to a new FILE or to standard output.",
)
@click.option("--round", "round_number", type=click.IntRange(1), help="The plan to use, if the iteration has several.")
@click.option(
    "--all", "show_all", is_flag=True, help=f"List every iteration, not only the last {MAX_ITERATIONS_SHOWN}."
)
@click.option(
    "--from",
    "--state-dir",
    "source_path",
    type=UNCHECKED_PATH,
    help="A state directory, one recording, or a scenario (*.toml). Default: the daemon's state directory.",
)
@json_option
def replay_iterations(
    iteration: str | None,
    at: int | None,
    job: str | None,
    export: str | None,
    round_number: int | None,
    show_all: bool,
    source_path: Path | None,
    as_json: bool,
) -> None:
    """List recent iterations, or plan one again and report whether the decisions match.

    ITERATION is a number from the log, RUN:NUMBER as listed, or `last`. The exit status is 1 if the decisions
    differ.
    """
    with exit_on_error(as_json):
        if export and iteration is None and LABEL_PATTERN.fullmatch(export):
            iteration, export = export, "-"
        if iteration is not None and not LABEL_PATTERN.fullmatch(iteration):
            raise click.BadParameter("write a number, RUN:NUMBER or last", param_hint="ITERATION")
        if iteration is not None and at is not None:
            raise click.UsageError("ITERATION and --at exclude each other")
        if export == "-" and as_json:
            raise click.UsageError("with --json, --export needs a FILE")
        archive = RecordingArchive(source_path)
        try:
            if {iteration, at, job, export, round_number} == {None} and not is_scenario(source_path):
                iterations = islice(archive.iterate_newest_first(), None if show_all else MAX_ITERATIONS_SHOWN)
                _print_iterations(list(iterations)[::-1], as_json)
                return
            replayable = load_iteration(archive, iteration, at, job)
        finally:
            print_lines((f"schedd: {error_message}" for error_message in archive.errors), err=True)
        if (round_number or 1) > len(replayable.inputs):
            raise click.BadParameter(f"it has {format_count(len(replayable.inputs), 'round')}", param_hint="--round")
        round_index = round_number - 1 if round_number else replayable.select_round(job)
        if export:
            is_success = _write_export(replayable, round_index, export, as_json)
        elif job is not None:
            is_success = _print_job_report(replayable, round_index, job, as_json)
        else:
            round_indexes = [round_index] if round_number else range(len(replayable.inputs))
            is_success = _print_replay(replayable, round_indexes, as_json)
    raise click.exceptions.Exit(0 if is_success else 1)


def _print_iterations(iterations: Sequence[RecordedIteration], as_json: bool) -> None:
    rows: list[Json] = [
        {
            "iteration": iteration.label,
            "time": iteration.header.now,
            "running": iteration.header.active_count,
            "waiting": iteration.header.pending_count,
            "rounds": len(iteration.rounds),
            "actions": Counter(decision.action for decision in iteration.decisions),
            "decided": iteration.rounds[-1].decisions is not None,
            "sent": iteration.rounds[0].sending,
        }
        for iteration in iterations
    ]
    if as_json:
        print_json({"iterations": rows})
    else:
        header = f"{'ITERATION':<11} {'TIME':<19} {'RUNNING':>8} {'WAITING':>8}  DECIDED"
        print_lines([header, *map(_format_iteration_row, rows)])


def _format_iteration_row(row: Json) -> str:
    parts = [f"{action} {count}" for action, count in row["actions"].items()]
    parts += ["not sent"] * bool(parts and not row["sent"])
    parts += [f"in {row['rounds']} rounds"] * (row["rounds"] > 1)
    parts += ["planning did not finish"] * (not row["decided"])
    job_counts = f"{row['running']:>8} {row['waiting']:>8}"
    return f"{row['iteration']:<11} {format_datetime(row['time'])} {job_counts}  {', '.join(parts) or '-'}"


def _format_heading(replayable: ReplayableIteration) -> str:
    snapshot, config, _, now = replayable.inputs[0]
    nodes = format_count(len(snapshot.nodes), "node")
    job_counts = f"{len(snapshot.active)} running, {len(snapshot.pending)} waiting"
    name = f"Iteration {replayable.recorded.label}" if replayable.recorded else "The scenario's start"
    return f"{name}, {format_datetime(now, config.time_zone)} ({config.time_zone}): {nodes}, {job_counts}"


def _print_replay(replayable: ReplayableIteration, round_indexes: Sequence[int], as_json: bool) -> bool:
    report = replayable.build_report([replayable.replay_round(index) for index in round_indexes])
    if as_json:
        print_json(report)
    else:
        time_zone = replayable.inputs[0].config.time_zone
        round_lines = _format_rounds(report, len(replayable.inputs) > 1, time_zone)
        print_lines([_format_heading(replayable), *round_lines, *_format_comparison(report, time_zone)])
    return report["matches"] is not False


def _format_rounds(report: Json, has_several_rounds: bool, time_zone: tzinfo) -> Iterator[str]:
    for round_report in report["rounds"]:
        yield from [f"Round {round_report['round']}:"] * has_several_rounds
        yield from (format_decision(row, time_zone) for row in round_report["decisions"])
        counts = ", ".join(
            f"{reason_code} {count}" for reason_code, count in Counter(round_report["waiting"]).most_common()
        )
        yield from [f"  waiting: {counts}"] * bool(counts)
        yield from ["  Sending was off, so nothing was sent."] * (round_report["sent"] is False)


def _format_comparison(report: Json, time_zone: tzinfo) -> Iterator[str]:
    if report["matches"]:
        yield "This matches what was decided then."
    elif report["matches"] is None and report["iteration"]:
        yield "The daemon did not finish this plan, so there is nothing to compare it with."
    elif report["matches"] is False:
        versions = f"schedd {report['recorded_by']} recorded it, and this is {report['replayed_by']}"
        yield f"This DIFFERS from what was decided then ({versions})."
        for round_report in report["rounds"]:
            for title, rows in (("Only then", round_report["only_then"]), ("Only now", round_report["only_now"])):
                yield from [f"{title}:"] * bool(rows)
                yield from (format_decision(row, time_zone) for row in rows)
            yield from (f"Besides, {difference}." for difference in round_report["other_differences"])


def _print_job_report(replayable: ReplayableIteration, round_index: int, job: str, as_json: bool) -> bool:
    outcome = replayable.replay_round(round_index)
    report, (_, config, state, _) = replayable.build_report([outcome]), outcome.replayed.inputs
    result = IterationResult(0, config, state, outcome.replayed.plan, outcome.sent is not False)
    response = build_checkjob_response(result, job)
    if as_json:
        print_json(response | {"replay": report})
    else:
        explanation = [line for lines in format_offline_job_report(response) for line in lines.split("\n")]
        print_lines([_format_heading(replayable), *_format_comparison(report, config.time_zone), "", *explanation])
    return report["matches"] is not False


def _write_export(replayable: ReplayableIteration, round_index: int, target: str, as_json: bool) -> bool:
    exported = export_scenario(replayable.inputs[round_index], replayable.dialect)
    if target == "-":
        click.echo(exported.text, nl=False)
    else:
        try:
            with Path(target).open("x", encoding="utf-8") as file:
                file.write(exported.text)
        except OSError as error:
            raise CommandError(f"cannot write {target}: {error.strerror}") from None
    error_messages = []
    if not exported.is_faithful:
        error_messages.append("with the names replaced, the planner decides otherwise than with the real ones")
    if exported.is_planned and replayable.build_report([replayable.replay_round(round_index)])["matches"] is False:
        error_messages.append("the scenario expects what this schedd decides, which is not what was decided then")
    if as_json:
        print_json({"file": target, "problems": error_messages})
    elif target != "-":
        print_lines([_format_heading(replayable), f"Wrote {target}. `schedd test {target}` runs it."])
    print_lines((f"schedd: {error_message}" for error_message in error_messages), err=True)
    return not error_messages
