"""`schedd config`: check, convert and describe configuration files."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
lazy import structlog
lazy import trio

from schedd.cli.options import UNCHECKED_PATH, json_option
from schedd.cli.preflight import run_preflight_checks
from schedd.config.export import format_config
from schedd.config.load import ConfigDiagnostic, ConfigError, DirectiveStatus, load_with_diagnostics
from schedd.config.maui.state import MauiState
from schedd.config.reference import format_reference
from schedd.config.settings import Config
from schedd.model.stored_names import to_stored_dict
from schedd.text import escape_unprintable
lazy from schedd.cli.config_lint import lint_config
lazy from schedd.model.snapshot import Snapshot
lazy from schedd.pbs import PbsClient, PollError, parse_address

BAD_CONFIGURATION_STATUS = 2


@click.group("config")
def config_group() -> None:
    """Check or convert a TOML file, a maui.cfg or a sched_config."""


@config_group.command()
@click.argument("file", type=UNCHECKED_PATH)
@click.option("--server", metavar="HOST[:PORT]", help="Also check the file against this pbs_server's cluster.")
@json_option
def check(file: Path, server: str | None, as_json: bool) -> None:
    """Report the status of each line of FILE.

    \b
    applied   schedd follows it
    unneeded  it has no meaning here
    dead      it did nothing under the old scheduler either, and stays off
    error     the old scheduler followed it and schedd cannot: exit status 2

    For a maui.cfg, the checkpoint and fairshare files that the first run imports are read too.
    """
    errors: list[str] = []
    warnings: list[str] = []
    diagnostics: Sequence[ConfigDiagnostic] = ()
    try:
        load_result = load_with_diagnostics(file)
        diagnostics = load_result.diagnostics
        state = run_preflight_checks(load_result)
    except ConfigError as error:
        diagnostics, errors = diagnostics or error.diagnostics, str(error).split("\n")
    else:
        warnings = state.notes if server is None else _check_against_cluster(load_result.config, state, server)
    if as_json:
        lines = [{**to_stored_dict(diagnostic), "file": str(diagnostic.file)} for diagnostic in diagnostics]
        report = {"file": str(file), "ok": not errors, "lines": lines, "errors": errors, "warnings": warnings}
        click.echo(json.dumps(report, indent=2))
    else:
        _print_diagnostics(diagnostics, file)
        for warning in warnings:
            click.echo(escape_unprintable(f"{file}: warning: {warning}"))
        for error_message in errors:
            click.echo(error_message, err=True)
        if not diagnostics and not errors:
            click.echo(escape_unprintable(f"{file}: every setting is valid"))
    if errors:
        raise click.exceptions.Exit(BAD_CONFIGURATION_STATUS)


def _print_diagnostics(diagnostics: Sequence[ConfigDiagnostic], file: Path) -> None:
    for diagnostic in diagnostics:
        if diagnostic.status is not DirectiveStatus.ERROR:
            click.echo(str(diagnostic))
    counts = Counter(diagnostic.status for diagnostic in diagnostics if diagnostic.line)
    if counts:
        summary = ", ".join(f"{counts[status]} {status}" for status in DirectiveStatus if counts[status])
        click.echo(escape_unprintable(f"{file}: {summary}"))


def _check_against_cluster(config: Config, state: MauiState, server: str) -> list[str]:
    try:
        address = parse_address(server)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--server") from None

    # The client's events are for the daemon's log, not for this report.
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

    async def poll_status() -> Snapshot:
        async with PbsClient.from_address(address, timeout=config.server.timeout, connection_count=1) as client:
            return await client.poll_status()

    try:
        snapshot = trio.run(poll_status)
    except PollError as error:
        raise click.ClickException(escape_unprintable(f"cannot read the cluster from {address}: {error}")) from None
    _, import_notes = state.build_changes(snapshot)
    return [*lint_config(config, snapshot.cluster), *import_notes]


@config_group.command()
@click.argument("file", type=UNCHECKED_PATH)
def convert(file: Path) -> None:
    """Print TOML that gives the same plans as FILE.

    Lines that were not converted, or that need review, are listed first as comments.
    """
    try:
        load_result = load_with_diagnostics(file)
    except ConfigError as error:
        click.echo(str(error), err=True)
        raise click.exceptions.Exit(BAD_CONFIGURATION_STATUS) from None
    click.echo(escape_unprintable(f"# Converted from {file.name}. Every value is stated, so no default matters."))
    config = load_result.config
    if load_result.maui_files:
        click.echo("# Maui's history and reservations are imported only by a first run with the maui.cfg.")
        if config.log.file:
            click.echo("# LOGFILE is left out, since the service cannot write to Maui's directory.")
            config = config.model_copy(update={"log": config.log.model_copy(update={"file": None})})
    for diagnostic in load_result.diagnostics:
        if diagnostic.note:
            click.echo(f"# {diagnostic._replace(file=Path(diagnostic.file.name))}")
    click.echo(f"\n{format_config(config)}", nl=False)


@config_group.command()
def reference() -> None:
    """Print every TOML setting, with its default, as Markdown."""
    click.echo(format_reference(), nl=False)
