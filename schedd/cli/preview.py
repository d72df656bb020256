"""`schedd preview`."""

import base64
from collections.abc import Callable, Iterator
from datetime import tzinfo
from pathlib import Path

import click

from schedd.cli.client.maui_format import format_duration
from schedd.cli.client.session import CommandSession
from schedd.cli.offline import Json, exit_on_error, format_datetime, format_decision, print_json, print_lines
from schedd.cli.options import UNCHECKED_PATH, json_option
from schedd.text import format_count
lazy from schedd.config.load import DirectiveStatus, load_with_diagnostics
lazy from schedd.policy.context import PlanInputs
lazy from schedd.recording.files import RecordingError
lazy from schedd.recording.reader import read_iterations
lazy from schedd.replay.archive import RecordingArchive, load_iteration
lazy from schedd.replay.preview import preview_config

MAX_ROWS_SHOWN = 15


@click.command("preview")
@click.argument("file", type=UNCHECKED_PATH)
@click.option("--all", "show_all", is_flag=True, help=f"Show every job, not only {MAX_ROWS_SHOWN} of each kind.")
@click.option(
    "--effort",
    type=click.IntRange(0, 1000),
    default=1,
    help="Multiply the search depth of start estimates. 0: compare only job reservations.",
)
@click.option(
    "--from",
    "source_path",
    type=UNCHECKED_PATH,
    help="Use the last iteration of a state directory or recording, or a scenario, instead of the live queue.",
)
@json_option
def print_preview(file: Path, show_all: bool, effort: int, source_path: Path | None, as_json: bool) -> None:
    """Show what the config in FILE would do to the live queue. Nothing is changed.

    FILE is a *.toml file, a sched_config or a maui.cfg. Reading the live queue requires the admin role (ADMIN1).
    """
    with exit_on_error(as_json):
        load_result, notes = load_with_diagnostics(file), list[str]()
        time_zone = load_result.config.time_zone
        report = preview_config(_load_current_inputs(source_path, notes), load_result.config, effort)
    report["notes"] += notes + [
        str(diagnostic) for diagnostic in load_result.diagnostics if diagnostic.status is DirectiveStatus.INEFFECTIVE
    ]
    if as_json:
        print_json(report)
    else:
        print_lines(_format_report(report, file, time_zone, None if show_all else MAX_ROWS_SHOWN))


def _load_current_inputs(source_path: Path | None, notes: list[str]) -> PlanInputs:
    if source_path is not None:
        archive = RecordingArchive(source_path)
        inputs = load_iteration(archive).inputs[0]
        notes += archive.errors
        return inputs
    session = CommandSession(as_json=False)
    error_messages: list[str] = []
    iterations = read_iterations(base64.b64decode(session.send_query("inputs")["recording"]), error_messages)
    if not iterations:
        raise RecordingError("\n".join(error_messages))
    notes += session.notes
    return iterations[0].read_inputs()[0]


def _format_report(report: Json, file: Path, time_zone: tzinfo, max_rows: int | None) -> Iterator[str]:
    now, forecast_end = report["now"], report["forecast_until"]

    def format_section(key: str, title: str, format_row: Callable[[Json], str]) -> Iterator[str]:
        if rows := report[key]:
            yield from ("", f"{title} ({len(rows)})", *map(format_row, rows[:max_rows]))
            if max_rows is not None and len(rows) > max_rows:
                yield f"  and {len(rows) - max_rows} more; --all shows them"

    def format_action(row: Json) -> str:
        return format_decision(row, time_zone)

    def format_job(row: Json) -> str:
        return f"  {row['job']:<9} {row['user']:<9}"

    def format_start(row: Json, side: str) -> str:
        if row[side] is None:
            return f"after {format_duration(forecast_end[side] - now)}" if forecast_end[side] else "never"
        return f"in {format_duration(row[side] - now)}" if row[side] > now else "now"

    def format_start_change(row: Json) -> str:
        line = f"{format_job(row)} {format_start(row, 'before')} -> {format_start(row, 'after')}"
        if row["change"] is None:
            return line
        return f"{line} ({format_duration(abs(row['change']))} {'later' if row['change'] > 0 else 'sooner'})"

    def format_rank_change(row: Json) -> str:
        return f"{format_job(row)} {row['before']} -> {row['after']}"

    job_counts = f"{report['running']} running, {report['waiting']} waiting"
    yield f"{file} on the queue at {format_datetime(now, time_zone)}: {job_counts}"
    yield from format_section("other_actions", "Would be done to running jobs and reservations", format_action)
    yield from format_section("overdue", "Would be stopped for running past their walltime", format_job)
    yield from format_section("starts", "Would start now", format_action)
    yield from format_section("dropped_actions", "Would no longer be done", format_action)
    yield from format_section("blocked", "Would become blocked", lambda row: f"{format_job(row)} {row['reason']}")
    yield from format_section(
        "unblocked", "Would no longer be blocked", lambda row: f"{format_job(row)} was {row['reason']}"
    )
    yield from format_section("moved", "Estimated starts that move, furthest first", format_start_change)
    yield from format_section("reranked", "Ranks that change, furthest first", format_rank_change)
    if not any(rows for key, rows in report.items() if isinstance(rows, list) and key != "notes"):
        yield from ("", "Nothing would change for these jobs.")
    notes = list(report["notes"])
    if uncompared_count := report["beyond_forecast"]:
        notes.append(
            f"No estimate was compared for {format_count(uncompared_count, 'job')}; --effort looks further ahead."
        )
    yield from [""] * bool(notes)
    yield from (f"NOTE: {note}" for note in notes)
