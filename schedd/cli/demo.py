"""`schedd demo`."""

import errno
import shlex
import sysconfig
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
lazy import trio

from schedd.cli.run import get_temporary_socket, run_or_exit
lazy from schedd.daemon.options import DaemonOptions
lazy from schedd.daemon.service import Service
lazy from schedd.mock import MockServer

CONFIG = """\
[server]
poll_interval = 5
gather_time = 1

[http]
port = 0
role = "viewer"
"""

BANNER = """\
A mock TORQUE server with 12 nodes is receiving a stream of jobs, and schedd is scheduling them.

  Dashboard   {url}
  Commands    export SCHEDD_SOCKET={socket} PATH={scripts}:$PATH
              schedd showq; schedd checkjob JOB; schedd idle
  Mock server schedd mock-server --port {port} submit -l nodes=2:ppn=8,walltime=60
              schedd mock-server --port {port} down n1

{stop_hint}
"""


@click.command("demo")
@click.option("--seconds", type=click.IntRange(1, 10**9), help="Stop after this long. Default: run until Ctrl-C.")
def run_demo(seconds: int | None) -> None:
    """Schedule a stream of jobs on a mock cluster. Needs no server, no privileges and no configuration."""
    with TemporaryDirectory(prefix="schedd-demo-") as directory:
        try:
            run_or_exit(partial(_serve_demo, Path(directory), seconds))
        except ExceptionGroup as group:
            if group.subgroup(BrokenPipeError) is None:
                raise
            # click exits silently on a closed pipe, but does not unwrap exception groups.
            raise BrokenPipeError(errno.EPIPE, "standard output is closed") from None


async def _serve_demo(directory: Path, seconds: int | None) -> None:

    async def print_periodically(line: str) -> None:
        await trio.sleep(0.5)
        while True:
            click.echo(line)
            await trio.sleep(10)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    mock = MockServer(connect_scheduler=partial(trio.open_tcp_stream, *listeners[0].socket.getsockname()))
    mock.add_nodes(8, cores=8, memory="32gb")
    mock.add_nodes(4, cores=16, memory="128gb", properties=["bigmem"])
    mock.stream_jobs(mean_runtime=40, backlog=40)
    config_path, socket_path = directory / "demo.toml", get_temporary_socket(directory)
    config_path.write_text(CONFIG)

    async with trio.open_nursery() as background:
        port = await background.start(mock.serve_tcp)
        options = DaemonOptions(
            config_path=config_path,
            server_address=f"127.0.0.1:{port}",
            state_directory=directory,
            socket_path=socket_path,
        )
        async with trio.open_nursery() as foreground:
            service = await foreground.start(Service(options, demo=True).run, listeners)
            stop_hint = f"It stops after {seconds} s." if seconds else "Ctrl-C stops it."
            scripts_directory = shlex.quote(sysconfig.get_path("scripts"))
            banner = BANNER.format(
                url=service.url,
                socket=shlex.quote(str(socket_path)),
                scripts=scripts_directory,
                port=port,
                stop_hint=stop_hint,
            )
            click.echo(banner)
            background.start_soon(print_periodically, f"--- Dashboard: {service.url}   SCHEDD_SOCKET={socket_path}")
            if seconds:
                mock.call_later(seconds, service.daemon.request_stop)
        background.cancel_scope.cancel()
    running_count, queued_count, finished_count = (len(mock.list_jobs(state)) for state in "RQC")
    click.echo(f"\n{running_count} jobs were running, {queued_count} queued, {finished_count} just finished.")
