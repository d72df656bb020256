"""showres, setres and releaseres."""

import click

from schedd.cli.client.maui_format import format_interval
from schedd.cli.client.session import CommandSession, Json, Lines, define_command
from schedd.cli.options import get_exclusive_option
from schedd.text import format_count


@define_command
@click.argument("name", metavar="[ID]", required=False)
@click.option("-n", "nodes", is_flag=True, help="A row for each node of each reservation.")
@click.option("-v", "verbose", is_flag=True, help="Show years, and every occurrence of a standing reservation.")
@click.option("-s", "-g", "-r", is_flag=True, expose_value=False, help="Ignored: the output is always in this format.")
def showres(session: CommandSession, name: str | None, nodes: bool, verbose: bool) -> Lines:
    """List reservations, and the nodes reserved for running and pending jobs.

    Ordinary users see only the reservations that they may use and those that delay their jobs.
    """
    rows = session.send_query("showres", name=name, nodes=nodes, spans=1000 if verbose else None)["reservations"]
    return (_format_by_node if nodes else _format_by_reservation)(session, rows, verbose)


def _format_by_reservation(session: CommandSession, rows: list[Json], include_year: bool) -> Lines:
    yield "Reservations\n"
    yield "ReservationID       Type S       Start         End    Duration    N/P    StartTime\n"
    for row in rows:
        start, end = row["start"], row["end"]
        yield (
            f"{row['id']:<18} {row['type']:>5} {(row['state'] or '-')[0]} {format_interval(session.now, start):>11} "
            f"{format_interval(session.now, end):>11} {format_interval(start, end):>11} "
            f"{row['node_count']:>4}/{row['cores']:<4} "
            f"{session.format_date(start, include_year=include_year)}"
        )
    yield f"\n{format_count(len(rows), 'reservation')} located"


def _format_by_node(session: CommandSession, rows: list[Json], include_year: bool) -> Lines:
    yield f"reservations on {session.format_date(session.now)}\n"
    yield (
        "            NodeName       Type      ReservationID   JobState Task       Start    Duration"
        "            StartTime\n"
    )
    lines = []
    for row in rows:
        start = row["start"]
        reservation_columns = f"{row['type']:>10} {row['id']:>18} {row['state'] or 'N/A':>10}"
        time_columns = (
            f"{format_interval(session.now, start, 'INFINITE'):>11} "
            f"{format_interval(start, row['end'], 'INFINITE'):>11}  "
            f"{session.format_date(start, include_year=include_year)}"
        )
        lines += [
            (entry["position"], f"{entry['node']:>20} {reservation_columns} {entry['tasks']:>4} {time_columns}")
            for entry in row["nodes"]
        ]
    yield from (line for _, line in sorted(lines, key=lambda entry: entry[0]))
    yield f"{format_count(len(lines), 'node')} reserved"


@define_command
@click.argument("nodes", nargs=-1, required=True)
@click.option("-s", "start", metavar="TIME", help="The start time. Default: now.")
@click.option("-e", "end", metavar="TIME", help="The end time. Default: none.")
@click.option("-d", "duration", metavar="[[[DD:]HH:]MM:]SS", help="The duration.")
@click.option("-n", "name", metavar="NAME", help="The name. Default: the first admitted credential, or SYSTEM.")
@click.option("-u", "users", metavar="USER:...", multiple=True, help="Admit these users' jobs.")
@click.option("-g", "groups", metavar="GROUP:...", multiple=True, help="Admit these groups' jobs.")
@click.option("-a", "accounts", metavar="ACCOUNT:...", multiple=True, help="Admit these accounts' jobs.")
@click.option("-c", "queues", metavar="CLASS:...", multiple=True, help="Admit these queues' jobs.")
@click.option("-q", "qos", metavar="QOS:...", multiple=True, help="Admit jobs of these QoS.")
@click.option("-f", "features", metavar="FEATURE:...", multiple=True, help="Only nodes that have all of these.")
@click.option("-p", "partition", metavar="PARTITION", help="Only nodes of this partition.")
@click.option("-r", "task", metavar="PROCS=N;MEM=MB", help="The resources of each task. Default: a whole node.")
@click.option("-x", "flags", metavar="FLAG:...", multiple=True, help="BYNAME admits only jobs that request it by name.")
def setres(session: CommandSession, nodes: tuple[str, ...], **options: object) -> Lines:
    """Reserve nodes, for maintenance or for some users. For operators.

    NODES is ALL, TASKS==N, or names and regular expressions that must match whole names. Running jobs are
    not affected. A job that would overlap the reservation starts only if the reservation admits it.

    TIME is HH[:MM[:SS]][_MO[/DD[/YY]]], +[[[DD:]HH:]MM:]SS from now, or 2030-06-20T14:30.

    \b
    setres -s 08:00_06/20 -d 10:00:00 -n maintenance ALL
    setres -u alice:bob -e +2:00:00:00 'n0[1-4]'
    """
    get_exclusive_option(end=options["end"], duration=options["duration"])
    joined_options = {key: ":".join(value) or None for key, value in options.items() if isinstance(value, tuple)}
    response = session.send_action("setres", nodes=",".join(nodes), **(options | joined_options))
    tasks = format_count(response["cores"], "task")
    yield "reservation created\n"
    yield f"reservation '{response['reservation']}' created on {format_count(len(response['nodes']), 'node')} ({tasks})"
    yield from (f"{node}:{count}" for node, count in response["nodes"].items())
    end_text = (
        "with no end" if response["end"] is None else f"until {session.format_date(response['end'], include_year=True)}"
    )
    session.notes.append(f"it runs from {session.format_date(response['start'], include_year=True)} {end_text}")
    if overlapping_jobs := response["overlapping"]:
        job_list = " ".join(overlapping_jobs[:10]) + " ..." * (len(overlapping_jobs) > 10)
        session.notes.append(
            f"{format_count(len(overlapping_jobs), 'job')} on these nodes may still be running by then: {job_list}"
        )


@define_command
@click.argument("names", metavar="ID...", nargs=-1, required=True)
def releaseres(session: CommandSession, names: tuple[str, ...]) -> Lines:
    """Remove reservations that setres made. For operators.

    ID is as listed by showres. The number after the dot is optional if the name is unique.
    """
    released_ids = session.send_action("releaseres", names=names)["reservations"]
    return [f"released User reservation '{name}'" for name in released_ids]
