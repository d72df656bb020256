"""`schedd mock-server`: the mock pbs_server, and subcommands that replace PBS's client commands for it."""

import contextlib
import functools
import gc
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import trio

from protocol import DIALECTS, Attribute, ObjectKind, Operator, assignments, replies, requests, wanted
from schedd.mock import MockServer, Scenario, ScenarioError, apply_scenario, load_scenario
from schedd.mock.remote import MockClient, MockClientError
from schedd.mock.scenario import MAX_NODES, MAX_SPEED
from schedd.mock.server import DEFAULT_DIALECT
from schedd.pbs.address import DEFAULT_PORT
from schedd.text import escape_unprintable

_DEFAULT_NODE_COUNT = 4
_WAKEUP_PORT = 15004


@click.group("mock-server", invoke_without_command=True, context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help="0 selects a free port.")
@click.option("--bind", default="127.0.0.1", help="The address to serve on. The mock trusts every client.")
@click.option(
    "--nodes", "node_count", type=click.IntRange(0, MAX_NODES), help="Nodes to add.  [default: 4, or the scenario's]"
)
@click.option("--cores", type=click.IntRange(1, 65536), default=8, help="Cores of each added node.")
@click.option("--scenario", "scenario_path", type=click.Path(path_type=Path), help="A scenario file (TOML).")
@click.option("--dialect", type=click.Choice(list(DIALECTS)), help=f"[default: the scenario's, or {DEFAULT_DIALECT}]")
@click.option("--speed", type=click.FloatRange(0.001, MAX_SPEED), default=1, help="Shortens run times and delays.")
@click.option(
    "--wakeup-port",
    type=click.IntRange(0, 65535),
    help=f"On loopback; 0 sends none.  [default: {_WAKEUP_PORT} if --port is {DEFAULT_PORT}, else 0]",
)
@click.option("--name", default="localhost", help="The server's name, the suffix of each job id.")
@click.pass_context
def run_mock_server(
    context: click.Context,
    port: int,
    bind: str,
    node_count: int | None,
    cores: int,
    scenario_path: Path | None,
    dialect: str | None,
    speed: float,
    wakeup_port: int | None,
    name: str,
) -> None:
    """Run a mock pbs_server. With a subcommand, send a request to the mock at --bind and --port."""
    if context.invoked_subcommand:
        context.obj = bind, port
        return
    if wakeup_port is None:
        # A mock on another port may run beside a real server, whose scheduler it must not wake.
        wakeup_port = _WAKEUP_PORT if port == DEFAULT_PORT else 0

    connect_scheduler = functools.partial(trio.open_tcp_stream, "127.0.0.1", wakeup_port) if wakeup_port else None

    async def serve_scenario() -> None:
        scenario = load_scenario(scenario_path) if scenario_path else Scenario()
        dialect_name = dialect or scenario.dialect or DEFAULT_DIALECT
        server = MockServer(dialect_name, speed=speed, name=name, connect_scheduler=connect_scheduler)
        default_node_count = 0 if scenario.nodes else _DEFAULT_NODE_COUNT
        server.add_nodes(default_node_count if node_count is None else node_count, cores=cores)
        apply_scenario(
            server, scenario, str(scenario_path), lambda text: click.echo(escape_unprintable(text), err=True)
        )
        # Garbage collections that traverse a large scenario's jobs would delay replies.
        gc.freeze()
        await _serve_until_signalled(server, bind, port)

    try:
        trio.run(serve_scenario)
    except ScenarioError as error:
        click.echo(f"Error: {error}", err=True)
        context.exit(2)


async def _serve_until_signalled(server: MockServer, bind: str, port: int) -> None:
    error_message = None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            try:
                port = await nursery.start(server.serve_tcp, port, bind)
            except (OSError, UnicodeError) as error:
                error_message = f"cannot listen on {bind}:{port}: {error}"
            else:
                node_count = len(server.cluster.nodes)
                click.echo(f"Mock {server.dialect.name} server with {node_count} nodes listening on {bind}:{port}")
                await anext(signals)
            nursery.cancel_scope.cancel()
    if error_message:
        raise click.ClickException(error_message)


def _pass_mock_client(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def call_with_client(**options: Any) -> None:
        try:
            with contextlib.closing(MockClient(*click.get_current_context().obj)) as client:
                function(client, **options)
        except MockClientError as error:
            raise click.ClickException(escape_unprintable(str(error))) from None

    return call_with_client


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [*map(str.ljust, row[:-1], widths, strict=False), row[-1]]
        click.echo(escape_unprintable("  ".join(cells).rstrip()))


@run_mock_server.command()
@click.option("-l", "resources", multiple=True, help="In qsub's syntax: nodes=2:ppn=4,walltime=1:00:00")
@click.option("-q", "queue", default="", help="The queue.")
@click.option("-N", "name", default="STDIN", help="The job's name.")
@click.option("-t", "array", help="Array indices, such as 1-10%2.")
@click.option("--user", default="alice", help="The job's owner.")
@click.option("--runtime", type=click.IntRange(0, 10**9 - 1), help="The run time in seconds.  [default: its walltime]")
@click.option("--count", type=click.IntRange(1), default=1, help="The number of jobs.")
@_pass_mock_client
def submit(
    client: MockClient,
    resources: tuple[str, ...],
    queue: str,
    name: str,
    array: str | None,
    user: str,
    runtime: int | None,
    count: int,
) -> None:
    """Submit a job, and print its id."""
    attributes = {"Job_Name": name, "job_array_request": array or ""}
    for term in (term for option in resources for term in option.split(",")):
        resource, _, value = term.partition("=")
        if not resource or not value:
            raise click.BadParameter(f"{term!r} is not RESOURCE=VALUE", param_hint="-l")
        attributes[f"Resource_List.{resource}"] = value
    for _ in range(count):
        job_id = client.send_request(requests.QueueJob("", queue, assignments(attributes)), replies.JobReply, user).job
        script = "" if runtime is None else f"sleep {runtime}"
        client.send_request(requests.JobScript(0, job_id, script), replies.Reply, user)
        client.send_request(requests.Commit(job_id), replies.Reply, user)
        click.echo(escape_unprintable(job_id))


@run_mock_server.command("list")
@_pass_mock_client
def list_jobs(client: MockClient) -> None:
    """List the jobs."""
    keys = ["euser", "job_state", "queue", "Job_Name", "comment", "exec_host"]
    rows = [["JOB", "USER", "STATE", "QUEUE", "NAME", "HOSTS OR COMMENT"]]
    for job in client.send_request(requests.StatusJob("", wanted(*keys), extension="t"), replies.StatusReply).objects:
        *cells, comment, hosts = (job.attributes.get(key, "") for key in keys)
        names = dict.fromkeys(term.partition("/")[0] for term in hosts.split("+"))
        rows.append([job.name, *cells, comment if cells[1] in "QHW" else ",".join(names)])
    _print_table(rows)


@run_mock_server.command("nodes")
@_pass_mock_client
def list_nodes(client: MockClient) -> None:
    """List the nodes."""
    rows = [["NODE", "STATE", "CORES", "JOBS"]]
    for node in client.send_request(requests.StatusNode(), replies.StatusReply).objects:
        attributes = node.attributes
        cores = attributes.get("np") or attributes.get("resources_available.ncpus", "")
        rows.append([node.name, attributes.get("state", ""), cores, attributes.get("jobs", "")])
    _print_table(rows)


def _set_node_state(client: MockClient, node: str, state: str) -> None:
    change = Attribute("state", state, Operator.SET)
    client.send_request(requests.Manager(requests.ManagerCommand.SET, ObjectKind.NODE, node, (change,)), replies.Reply)


@run_mock_server.command()
@click.argument("node")
@_pass_mock_client
def down(client: MockClient, node: str) -> None:
    """Mark a node as down."""
    _set_node_state(client, node, "down")


@run_mock_server.command()
@click.argument("node")
@_pass_mock_client
def up(client: MockClient, node: str) -> None:
    """Mark a node as free."""
    _set_node_state(client, node, "free")
