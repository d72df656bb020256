"""showstats and showconfig."""

import json

import click

from schedd.cli.client.maui_format import compute_percent, convert_to_megabytes, format_duration, format_field
from schedd.cli.client.session import CommandSession, Json, Lines, define_command
from schedd.cli.options import define_optional_value_option, get_exclusive_option
from schedd.formatting.settings import UNLIMITED_SECONDS, UNLIMITED_TEXT, format_exact_number

_CREDENTIAL_LABELS = {"user": "user", "group": "group", "account": "acct", "queue": "class", "qos": "qos"}


@define_command
@define_optional_value_option("-u", "user", "By user.")
@define_optional_value_option("-g", "group", "By group.")
@define_optional_value_option("-a", "account", "By account.")
@define_optional_value_option("-c", "queue", "By queue.")
@define_optional_value_option("-q", "qos", "By QoS.")
@click.option("-n", "node", is_flag=True, help="By node, with current values.")
@click.option("-s", "summary", is_flag=True, help="The summary, as with no option.")
@click.option("-v", "-S", is_flag=True, expose_value=False, hidden=True)
def showstats(session: CommandSession, **flags: object) -> Lines:
    """Show usage and wait times, overall or by credential. For viewers."""
    grouping = get_exclusive_option(**flags)
    if grouping == "node":
        return _format_node_statistics(session.send_query("showstats", by="node")["nodes"])
    if grouping in (None, "summary"):
        return _format_summary(session, session.send_query("showstats"))
    response = session.send_query("showstats", by=grouping, name=flags[grouping] or None)
    return _format_by_credential(session, grouping, response)


def _format_summary(session: CommandSession, response: Json) -> Lines:
    finished, cores, core_seconds = response["finished"], response["cores"], response["core_seconds"]
    job_count = max(finished["jobs"], 1)

    def format_ratio(label: str, part: float, total: float, format_spec: str = "d") -> str:
        return f"{label:<31}{part:>9{format_spec}}/{total:<9{format_spec}} ({compute_percent(part, total):.3f}%)"

    start_time = response["since"]
    yield (
        f"schedd active for {format_duration(session.now - start_time):>13}  "
        f"stats initialized on {session.format_date(start_time)}\n"
    )
    yield format_ratio("Eligible/Idle Jobs:", response["eligible"], response["waiting"])
    yield f"{'Active Jobs:':<31}{response['active']:>9}"
    yield format_ratio("Successful/Completed Jobs:", finished["succeeded"], finished["jobs"])
    mean_wait_hours = finished["wait"] / job_count / 3600
    yield f"{'Avg/Max QTime (Hours):':<31}{mean_wait_hours:>9.2f}/{finished['longest_wait'] / 3600:.2f}"
    yield f"{'Avg/Max XFactor:':<31}{finished['expansion'] / job_count:>9.2f}/{finished['largest_expansion']:.2f}\n"
    yield (
        format_ratio("Dedicated/Total ProcHours:", core_seconds["used"] / 3600, core_seconds["total"] / 3600, ".2f")
        + "\n"
    )
    yield format_ratio("Current Active/Total Procs:", cores["used"], cores["total"]) + "\n"
    accuracy = f"{compute_percent(finished['accuracy'], job_count):.3f}%" if finished["jobs"] else "<N/A>"
    yield f"{'Avg WallClock Accuracy:':<31}{accuracy:>9}"
    yield f"{'Est Backlog (Hours):':<31}{response['backlog'] / max(cores['total'], 1) / 3600:>9.2f}"


def _format_by_credential(session: CommandSession, credential_type: str, response: Json) -> Lines:
    yield f"statistics initialized {session.format_date(response['since'])}\n"
    yield f"         |------ Active ------|{' Completed ':-^79}|"
    yield (
        f"{_CREDENTIAL_LABELS[credential_type]:<9} Jobs Procs ProcHours Jobs    %    PHReq    %    PHDed    %   FSTgt"
        "  AvgXF  MaxXF  AvgQH  Effic  WCAcc"
    )
    totals = response["finished"]
    for row in response["rows"]:
        finished = row["finished"]
        target = "-----" if row["target"] is None else format_exact_number(row["target"], 2)
        line = f"{format_field(row['name']):<9} {row['jobs']:>4} {row['cores']:>5} {row['core_seconds'] / 3600:>9.2f}"
        if not (job_count := finished["jobs"]):
            yield f"{line} ----{' ------' * 5} {target:>5}{' ------' * 5}"
            continue
        line += f" {job_count:>4} {compute_percent(job_count, totals['jobs']):>6.2f}"
        for key in ("requested_core_seconds", "core_seconds"):
            line += f" {finished[key] / 3600:>6.1f} {compute_percent(finished[key], totals[key]):>6.2f}"
        yield (
            f"{line} {target:>5} {finished['expansion'] / job_count:>6.2f} {finished['largest_expansion']:>6.2f} "
            f"{finished['wait'] / job_count / 3600:>6.2f} ------ "
            f"{compute_percent(finished['accuracy'], job_count):>6.2f}"
        )


def _format_node_statistics(nodes: list[Json]) -> Lines:
    def compute_percents(group: list[Json]) -> tuple[float, float]:
        up_count = sum(node["state"] not in ("Down", "Drained") for node in group)
        used, total = (sum(node[key] for node in group) for key in ("used_cores", "cores"))
        return compute_percent(up_count, len(group)), compute_percent(used, total)

    yield "Node Statistics"
    for memory in sorted({convert_to_megabytes(node["memory"]) for node in nodes}):
        group = [node for node in nodes if convert_to_megabytes(node["memory"]) == memory]
        yield f"\n{memory}MB Nodes\n            NodeName Available      Busy NodeState"
        for node in group:
            yield "{:>20} {:>8.2f}% {:>8.2f}% {:>9}".format(node["name"], *compute_percents([node]), node["state"])
        yield "Summary: {:>4} {}MB Nodes  {:6.2f}% Avail  {:6.2f}% Busy".format(
            len(group), memory, *compute_percents(group)
        )
    yield "\nSystem Summary: {:>4} Nodes  {:6.2f}% Avail  {:6.2f}% Busy".format(len(nodes), *compute_percents(nodes))


@define_command
@click.argument("name", required=False)
@click.option("-v", "verbose", is_flag=True, help="Also the settings that are at their defaults.")
def showconfig(session: CommandSession, name: str | None, verbose: bool) -> Lines:
    """Show the active settings. For viewers.

    The main settings are listed under Maui's names, then all non-default settings under schedd's. NAME selects the
    settings whose name contains it.
    """
    return format_settings(session.send_query("showconfig", name=name, defaults=verbose))


def format_settings(response: Json) -> Lines:
    yield f"# schedd version {response['version']} (PID: {response['pid']})"
    if response["maui"]:
        yield "# under Maui's names\n"
        yield from (f"{key:<33} {value}" for key, value in response["maui"].items())
    if response["settings"]:
        yield "\n# under schedd's names\n"
        for key, value in response["settings"].items():
            value = UNLIMITED_TEXT if value == UNLIMITED_SECONDS else value
            yield f"{key:<33} {value if isinstance(value, str) else json.dumps(value)}"
