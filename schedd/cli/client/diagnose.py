"""diagnose."""

from collections import Counter

import click

from schedd.cli.client import policy_reports
from schedd.cli.client.maui_format import (
    NONE,
    compute_percent,
    convert_to_megabytes,
    format_bracketed,
    format_duration,
    format_field,
    format_interval,
    format_resources,
    format_setting_duration,
)
from schedd.cli.client.nodes import list_node_warnings
from schedd.cli.client.session import CommandSession, Json, Lines, define_command
from schedd.cli.options import define_optional_value_option, get_exclusive_option
from schedd.formatting.settings import format_exact_number, format_limit

_ACL_LABELS = {"user": "USER", "group": "GROUP", "account": "ACCT", "queue": "CLASS", "qos": "QOS"}


@define_command
@click.option("-p", "priority", is_flag=True, help="The components of each eligible job's priority.")
@define_optional_value_option("-f", "fairshare", "Fairshare usage: all, or by user, group, acct, class or qos.", "KIND")
@click.option("-q", "blocked", is_flag=True, help="Why each blocked job is blocked.")
@define_optional_value_option("-n", "nodes", "Nodes.", "NODE")
@define_optional_value_option("-j", "jobs", "Jobs.", "JOB")
@define_optional_value_option("-r", "reservations", "Reservations and their access lists.", "ID")
@define_optional_value_option("-s", "standing", "Standing reservations.")
@define_optional_value_option("-u", "user", "Users' priorities, QoS and limits.")
@define_optional_value_option("-g", "group", "Groups' priorities, QoS and limits.")
@define_optional_value_option("-a", "account", "Accounts' priorities, QoS and limits.")
@define_optional_value_option("-c", "queue", "Queues' priorities, QoS and limits.")
@define_optional_value_option("-Q", "qos", "Qualities of service.")
@define_optional_value_option("-t", "partitions", "Partitions; with -n, only the nodes of this one.")
@click.option("-v", "verbose", is_flag=True, help="With -u, -g, -a, -c or -Q, also the usage of each limit.")
@click.option("-l", hidden=True, expose_value=False)
def diagnose(session: CommandSession, verbose: bool, **topics: str | bool | None) -> Lines:
    """Show the scheduler's view of priorities, fairshare, limits, nodes or reservations. For viewers."""
    partition = topics["partitions"]
    if topics["nodes"] is not None or topics["priority"]:
        topics["partitions"] = None
    topic = get_exclusive_option(**topics)
    if topic is None:
        raise click.UsageError("give a topic, such as -p, -f, -q or -n")
    argument = topics[topic]
    name = argument if isinstance(argument, str) and argument else None
    titles = {key: label for key, label in _ACL_LABELS.items() if not name or label == name.upper()}
    if topic == "fairshare" and not titles:
        raise click.UsageError(f"-f takes one of {', '.join(_ACL_LABELS.values()).lower()}")
    response = session.send_query("diagnose", topic=topic, name=None if topic in ("fairshare", "partitions") else name)
    match topic:
        case "priority":
            return policy_reports.format_priorities(response)
        case "fairshare":
            return policy_reports.format_fairshare(response, titles)
        case "blocked":
            return policy_reports.format_blocked_jobs(response["jobs"])
        case "nodes" | "partitions":
            nodes = [node for node in response["nodes"] if not partition or node["partition"] == partition]
            return _format_nodes(session, nodes) if topic == "nodes" else _format_partitions(nodes)
        case "jobs":
            return _format_jobs(session, response["jobs"])
        case "reservations" | "standing":
            return _format_reservations(session, response["reservations"])
    return policy_reports.format_credentials(topic, response["credentials"], verbose)


def _format_free_and_configured(nodes: list[Json]) -> str:
    parts = []
    for resource, width in (("cores", 3), ("memory", 6), ("disk", 6), ("swap", 6)):
        shift = 0 if resource == "cores" else 20
        total = sum(node["configured"].get(resource, 0) for node in nodes)
        free = sum(
            max(node["configured"].get(resource, 0) - node["dedicated"].get(resource, 0), 0)
            for node in nodes
            if node["state"] not in ("Down", "Drained")
        )
        parts.append(f"{free >> shift:>{width}}:{total >> shift:<{width}}")
    return " ".join(parts)


def _format_nodes(session: CommandSession, nodes: list[Json]) -> Lines:
    yield f"diagnosing node table ({len(nodes)} slots)"
    yield (
        "Name                    State  Procs     Memory         Disk          Swap      Speed  Opsys   "
        "Arch Par"
        f"   Load Res {'Classes':<30} {'Network':<30} Features\n"
    )
    for node in nodes:
        free_cores = max(node["cores"] - node["used_cores"], 0)
        classes = format_bracketed(f"{queue}_{free_cores}:{node['cores']}" for queue in node["queues"])
        yield (
            f"{node['name']:<20} {node['state']:>8} {_format_free_and_configured([node])} "
            f"{format_exact_number(node['speed'], 2):>5} {NONE} {NONE} "
            f"{node['partition'][:3]:>3} {node['load'] or 0:>6.2f} {node['reservation_count']:03} "
            f"{classes:<30} "
            f"{'[DEFAULT]':<30} {format_bracketed(node['features'])}"
        )
        yield from (f"WARNING:  {warning}" for warning in list_node_warnings(session, node))
    state_counts = Counter(node["state"] for node in nodes)
    yield f"{'-----':<20} {'---':>8} {_format_free_and_configured(nodes)}"
    active_count = state_counts["Running"] + state_counts["Busy"]
    down_count = state_counts["Down"] + state_counts["Drained"]
    yield f"\nTotal Nodes: {len(nodes)}  (Active: {active_count}  Idle: {state_counts['Idle']}  Down: {down_count})"


def _format_partitions(nodes: list[Json]) -> Lines:
    nodes_by_partition: dict[str, list[Json]] = {}
    for node in nodes:
        nodes_by_partition.setdefault(node["partition"], []).append(node)
    yield "Displaying Partition Status\n\nName                    Procs\n"
    yield from (
        f"{name:<20} {sum(node['cores'] for node in partition_nodes):>8}"
        for name, partition_nodes in nodes_by_partition.items()
    )
    yield "\nPartition    Configured         Up     U/C  Dedicated     D/U\n"
    for title, resource in (("NODE", ""), ("PROC", "cores"), ("MEM", "memory"), ("GPU", "gpus")):
        yield f"{title:-<61}"
        shift = 20 if resource == "memory" else 0
        for name, partition_nodes in nodes_by_partition.items():
            up_nodes = [node for node in partition_nodes if node["state"] not in ("Down", "Drained")]
            total, up = (
                sum(node.get(resource, 1) for node in subset) >> shift for subset in (partition_nodes, up_nodes)
            )
            used = sum(node.get(f"used_{resource}", bool(node["jobs"])) for node in up_nodes) >> shift
            yield (
                f"{name:<12} {total:>10} {up:>10} {compute_percent(up, total):>6.2f}% {used:>10} "
                f"{compute_percent(used, up):>6.2f}%"
            )


def _format_jobs(session: CommandSession, jobs: list[Json]) -> Lines:
    yield (
        "Name                  State Par Proc QOS     WCLimit R  Min     User    Group  Account  "
        "QueuedTime  Network"
        "  Opsys   Arch    Mem   Disk  Procs       Class Features\n"
    )
    for job in jobs:
        has_reservation = int("started" in job or job["booked"])
        memory = f">={convert_to_megabytes(job['memory']) // max(job['cores'], 1)}"
        yield (
            f"{job['id']:<18} {job['state']:>8} {job.get('partition', 'ALL')[:3]:>3} {job['cores']:>4} "
            f"{format_field(job['qos'])[:3]:>3} {format_duration(job['walltime']):>11} "
            f"{has_reservation} {job['cores']:>4} "
            f"{format_field(job['user']):>8} {format_field(job['group']):>8} {format_field(job['account']):>8} "
            f"{format_interval(job['submitted'], session.now):>11}   {NONE} {NONE} {NONE} {memory:>6}    >=0    NC0 "
            f"{format_bracketed([job['queue'] + ':1']):>11} {format_bracketed(job['features'])}"
        )
    yield f"\n\nTotal Jobs: {len(jobs)}  Active Jobs: {sum('started' in job for job in jobs)}"


def _format_acl(row: Json) -> Lines:
    for rule in row["access"]:
        comparison = "!=" if rule["effect"] == "deny" else "=="
        suffix = "=+-"[rule["affinity"]] + "*" * (rule["effect"] == "require")
        yield f"{_ACL_LABELS[rule['credential']]}{comparison}{format_field(rule['name'])}{suffix}"
    if limit := row["max_time"]:
        yield f"DURATION<={format_setting_duration(limit['most'])}{'=+-'[limit['affinity']]}"
    if limit := row["max_cores"]:
        yield f"PROC<={format_limit(limit['most'])}{'=+-'[limit['affinity']]}"


def _format_reservations(session: CommandSession, rows: list[Json]) -> Lines:
    yield "Diagnosing Reservations"
    yield "ResID                      Type Par   StartTime     EndTime     Duration Node Task Proc"
    yield "-----                      ---- ---   ---------     -------     -------- ---- ---- ----"
    for row in rows:
        start, end, is_job = row["start"], row["end"], row["type"] == "Job"
        yield (
            f"{row['id']:<26} {row['type']:>4} DEF {format_interval(session.now, start):>11} "
            f"{format_interval(session.now, end):>11} "
            f"{format_interval(start, end):>12} {row['node_count']:>4} {row['cores' if is_job else 'node_count']:>4} "
            f"{row['cores']:>4}"
        )
        if is_job:
            credentials = " ".join(
                f"{_ACL_LABELS[credential_type]}=={format_field(name)}"
                for credential_type, name in row["credentials"].items()
            )
            yield f"    ACL: JOB=={row['id']}= "
            duration = format_interval(start, end)
            yield f"    CL:  JOB=={row['id']} {credentials} DURATION=={duration} PROC=={row['cores']} "
        else:
            yield from _format_reservation_details(row)
    active_cores = sum(row["cores"] for row in rows if row["type"] == "Job" and row["state"] != "Idle")
    yield f"\nActive Reserved Processors: {active_cores}"


def _format_reservation_details(row: Json) -> Lines:
    standing, name = row["standing"], row["id"].rpartition(".")[0] or row["id"]
    if flags := ["STANDINGRES"] * bool(standing) + ["BYNAME"] * row["by_name"]:
        yield f"    Flags: {' '.join(flags)}"
    yield "    ACL: " + "".join(f"{entry} " for entry in (f"RES=={name}=", *_format_acl(row)))
    yield f"    CL:  RES=={name} "
    yield f"    Task Resources: {format_resources(row['task']) if row['task'] else 'PROCS: [ALL]'}"
    yield f"    Attributes (HostList='{' '.join(row['hosts'])}')"
    if standing:
        days = "ALL" if len(standing["days"]) == 7 else ",".join(standing["days"]).title()
        end = standing["end"] or (7 if standing["period"] == "week" else 1) * 86400
        yield (
            f"    SRAttributes (TaskCount: {row['node_count']}  StartTime: {format_duration(standing['start'])}"
            f"  EndTime: {format_duration(end)}  Days: {days})"
        )
