"""checknode, showbf and `schedd idle`."""

import click

from schedd.cli.client.maui_format import (
    compute_percent,
    convert_to_megabytes,
    format_bracketed,
    format_duration,
    format_interval,
    format_resources,
)
from schedd.cli.client.session import CommandSession, Json, Lines, define_command, get_http_user
from schedd.formatting.settings import format_exact_number
from schedd.text import format_count


@define_command
@click.argument("node_name", metavar="NODE")
@click.option("-v", "verbose", is_flag=True, help="Also show its partition and host.")
def checknode(session: CommandSession, node_name: str, verbose: bool) -> Lines:
    """Show a node: its state, resources, jobs and reservations. For viewers."""
    response = session.send_query("checknode", node=node_name)
    node, now = response["node"], session.now
    yield f"checking node {node['name']}\n"
    yield f"State: {node['state']:>9}  (in current state for {format_interval(node['since'], now)})"
    yield f"Configured Resources: {format_resources(node['configured'])}"
    yield f"Utilized   Resources: {format_resources(node['utilized'])}"
    yield f"Dedicated  Resources: {format_resources(node['dedicated'])}"
    load = "N/A" if node["load"] is None else f"{node['load']:.3f}"
    yield f"Speed:      {format_exact_number(node['speed'], 2)}  Load: {load:>11}"
    if verbose:
        yield f"Partition:  {node['partition']}  Host: {node['host']}"
    yield f"Features:   {format_bracketed(node['features'])}"
    free_cores = max(node["cores"] - node["used_cores"], 0)
    yield "Classes:    " + "".join(f"[{queue} {free_cores}:{node['cores']}]" for queue in node["queues"])
    yield "\nReservations:"
    for row in response["reservations"]:
        yield (
            f"  {row['type']} '{row['id']}'(x{row['nodes'][0]['tasks']})  {format_interval(now, row['start'])} -> "
            f"{format_interval(now, row['end'])} ({format_interval(row['start'], row['end'])})"
        )
    if not response["reservations"]:
        yield "NOTE:  no reservations on node"
    if node["jobs"]:
        yield f"JobList:  {','.join(node['jobs'])}"
    yield from (f"ALERT:  {warning}" for warning in list_node_warnings(session, node))


def list_node_warnings(session: CommandSession, node: Json) -> Lines:
    if node["problem"]:
        yield f"node '{node['name']}' is treated as down: {node['problem']}"
    if backoff := node["avoidance"]:
        yield (f"node '{node['name']}' gets no job until {session.format_date(backoff['until'])}: {backoff['why']}")
    if node["note"]:
        yield f"node '{node['name']}' has the note: {node['note']}"


@define_command
@click.option("-u", "user", metavar="USER", help="For this user's jobs. Default: yours.")
@click.option("-g", "group", metavar="GROUP", help="For this group's jobs.")
@click.option("-a", "account", metavar="ACCOUNT", help="For this account's jobs.")
@click.option("-c", "queue", metavar="CLASS", help="For this queue's jobs.")
@click.option("-q", "qos", metavar="QOS", help="For jobs of this QoS.")
@click.option("-A", "anyone", is_flag=True, help="For a job that no reservation admits.")
@click.option("-p", "partition", metavar="PARTITION", help="Only in this partition.")
@click.option("-f", "feature", metavar="FEATURE", help="Only on nodes with this feature.")
@click.option("-d", "duration", metavar="[[[DD:]HH:]MM:]SS", help="Only what is free for at least this long.")
@click.option("-n", "nodes", type=int, metavar="N", help="Only windows of at least this many nodes.")
@click.option("-r", "cores", type=int, metavar="N", help="Only windows of at least this many cores.")
@click.option("-m", "node_memory", metavar="[>=|==]MB", help="Only on nodes with this much memory.")
@click.option("-M", "core_memory", type=int, metavar="MB", help="Only cores with this much free memory each.")
@click.option("-S", "by_node", is_flag=True, help="List the nodes.")
@click.option("-v", is_flag=True, expose_value=False, hidden=True)
def showbf(session: CommandSession, **options: object) -> Lines:
    """Show how many cores a job could get immediately, and for how long."""
    response = session.send_query("showbf", **options | {"user": options["user"] or get_http_user()})
    if response["restriction"]:
        session.notes.append(f"a job cannot have more: {response['restriction']}")
    if options["by_node"]:
        yield "            HostName Procs Memory    Disk    Swap   Time Available"
        yield "          ---------- ----- ------ ------- -------   --------------\n"
        for node in response["nodes"]:
            memory, disk, swap = (convert_to_megabytes(node[key]) for key in ("memory", "disk", "swap"))
            yield (
                f"{node['name']:>20} {node['cores']:>5} {memory:>6} {disk:>7} {swap:>7} "
                f"{format_duration(node['seconds']):>16}"
            )
        return
    yield (
        f"backfill window (user: '{response['user'] or '[ALL]'}' group: '{response['group'] or '[ALL]'}' "
        f"partition: {options['partition'] or 'ALL'}) {session.format_date(session.now)}\n"
    )
    for window in response["windows"]:
        duration_text = (
            "with no timelimit" if window["seconds"] is None else f"for {format_duration(window['seconds']):>13}"
        )
        yield f"{window['cores']:>3} proc{'' if window['cores'] == 1 else 's'} available {duration_text}"
    if not response["windows"]:
        yield "no procs available"


@define_command
def idle(session: CommandSession) -> Lines:
    """Show why cores are idle, now and over the last day."""
    response = session.send_query("idle")
    total_cores, idle_cores, last_day = response["cores"], response["idle"], response["last_day"]
    mean_cores = (
        {cause: amount / last_day["seconds"] for cause, amount in last_day["core_seconds"].items()} if last_day else {}
    )
    idle_count = sum(idle_cores.values())
    yield f"{idle_count} of {format_count(total_cores, 'core')} {'is' if idle_count == 1 else 'are'} idle.\n"
    mean_header = ""
    if last_day:
        period = "day" if last_day["seconds"] > 86000 else format_duration(last_day["seconds"])
        mean_header = f"mean of the last {period}"
    yield f"{'':<28}{'now':>16}{mean_header:>30}".rstrip()

    def format_row(label: str, cores: int, mean: float) -> str:
        mean_columns = f"{mean:>22.1f} {compute_percent(mean, total_cores):>6.1f}%" if last_day else ""
        return f"{label:<28}{cores:>8} {compute_percent(cores, total_cores):>6.1f}%{mean_columns}"

    for cause, description in response["causes"].items():
        yield format_row(description, idle_cores.get(cause, 0), mean_cores.get(cause, 0))
    yield format_row("all idle", idle_count, sum(mean_cores.values()))
