"""`schedd run`."""

import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
lazy import trio

from schedd.control.address import get_daemon_socket_path
lazy from schedd.config.load import ConfigError
lazy from schedd.daemon.errors import FatalError, unwrap_exception_group
lazy from schedd.daemon.options import DaemonOptions, get_default_state_directory
lazy from schedd.daemon.service import Service


@click.command("run")
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    help="A *.toml file, pbs_sched's sched_config, or under any other name a maui.cfg.",
)
@click.option(
    "--server",
    "server_address",
    metavar="HOST[:PORT]",
    help="Default: the configuration's, else PBS_DEFAULT, else localhost:15001.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="The state database's directory. Default: the service's, else ~/.local/state/schedd.",
)
@click.option("--once", is_flag=True, help="Run one iteration and exit.")
@click.option("--dry-run", is_flag=True, help="Log what would be done and change nothing. Safe beside Maui.")
@click.option(
    "--log-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Log here, not to standard output. SIGHUP reopens it.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="Default: the configuration's, else info.",
)
@click.option("--maui-copy", "maui_copy_directory", type=click.Path(path_type=Path), hidden=True)
def run_daemon(state_dir: Path | None, dry_run: bool, **other_options: Any) -> None:
    """Schedule jobs, in the foreground, until SIGTERM."""

    async def run_service() -> None:
        with ExitStack() as stack:
            if dry_run:
                directory = Path(stack.enter_context(TemporaryDirectory(prefix="schedd-")))
                socket = get_temporary_socket(directory)
            else:
                directory, socket = state_dir or get_default_state_directory(), get_daemon_socket_path()
            options = DaemonOptions(state_directory=directory, socket_path=socket, dry_run=dry_run, **other_options)
            await Service(options).run()

    run_or_exit(run_service)


def get_temporary_socket(directory: Path) -> Path:
    """Return SCHEDD_SOCKET or a path in `directory`. The default path belongs to the live scheduler."""
    return Path(os.environ.get("SCHEDD_SOCKET") or directory / "control.sock")


def run_or_exit(main: Callable[[], Awaitable[None]]) -> None:
    """Run `main` in trio. Exit with 2 on a ConfigError and with 1 on a FatalError."""
    try:
        trio.run(main)
    except* (ConfigError, FatalError) as group:
        error = unwrap_exception_group(group)
        click.echo(f"schedd: {error}", err=True)
        status = 2 if isinstance(error, ConfigError) else 1
    else:
        return
    sys.exit(status)
