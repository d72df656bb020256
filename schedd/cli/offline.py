"""Code shared by `schedd replay`, `preview` and `test`: options, output and errors."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import tzinfo
from typing import Any

import click

from schedd.cli.client.connection import CommandError
from schedd.model.units import format_timestamp
from schedd.text import escape_unprintable
lazy from schedd.config.diagnostics import ConfigError
lazy from schedd.control.errors import RequestError
lazy from schedd.recording.files import RecordingError
lazy from schedd.replay.replay import PlannerError

type Json = dict[str, Any]


_MAX_NODES_SHOWN = 8


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    text = "".join(f"{escape_unprintable(line)}\n" for line in lines)
    click.echo(text.encode(sys.stdout.encoding, "backslashreplace"), nl=False, err=err)


def print_json(report: Json) -> None:
    click.echo(json.dumps(report, indent=2 if sys.stdout.isatty() else None))


@contextmanager
def exit_on_error(as_json: bool) -> Iterator[None]:
    """Exit with 2 for a bad config or scenario, and with 1 for any other failure."""
    try:
        yield
    except (ConfigError, RecordingError, RequestError, CommandError, PlannerError) as error:
        if as_json:
            print_json({"error": str(error)})
        print_lines((f"schedd: {line}" for line in str(error).split("\n")), err=True)
        raise click.exceptions.Exit(2 if isinstance(error, ConfigError) else 1) from None


def format_datetime(timestamp: int, time_zone: tzinfo | None = None) -> str:
    return format_timestamp(timestamp, time_zone, "%Y-%m-%d %H:%M:%S")


def format_decision(row: Json, time_zone: tzinfo) -> str:
    allocations = [f"{node}:{cores}" for node, cores in row["cores"].items()]
    details = ["+".join(allocations[:_MAX_NODES_SHOWN])]
    if len(allocations) > _MAX_NODES_SHOWN:
        details.append(f"and {len(allocations) - _MAX_NODES_SHOWN} more nodes")
    if row["action"] == "book":
        details.append(
            f"from {format_datetime(row['start'], time_zone)}" if row["start"] else "after jobs with no walltime"
        )
    if row["cause"]:
        details.append(f"({': '.join(filter(None, (row['cause'], row['subject'])))})")
    if row["rejected"]:
        details.append("REJECTED by the validator")
    return f"  {row['action']:<8}{row['job']:<9} {row['user'] or '-':<9} {' '.join(details)}".rstrip()
