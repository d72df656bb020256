"""The layouts of diagnose's reports on priority, fairshare and limits."""

from collections.abc import Callable

from schedd.cli.client.maui_format import (
    NONE,
    compute_percent,
    convert_to_megabytes,
    format_duration,
    format_field,
    format_priority,
    format_setting_duration,
)
from schedd.cli.client.session import Json, Lines
from schedd.formatting.settings import UNLIMITED_SECONDS, UNLIMITED_TEXT, format_exact_number, format_limit

_CREDENTIAL_LABELS = {"user": "User", "group": "Group", "account": "Accnt", "queue": "Class", "qos": "QOS"}
_PRIORITY_LABELS = {
    **_CREDENTIAL_LABELS,
    "credential": "Cred", "fairshare": "FS", "service": "Serv", "target": "Targ", "resources": "Res",
    "queue_time": "QTime", "expansion": "XFctr", "bypass": "Bypas", "over_soft_limit": "SPVio",
    "target_queue_time": "QTime", "target_expansion": "XFctr", "nodes": "Node", "cores": "Proc",
    "memory": "Mem", "swap": "Swap", "disk": "Disk", "walltime": "WTime", "core_seconds": "PS",
    "core_equivalents": "PE", "user_cores": "UProc", "user_jobs": "UJob",
}  # fmt: skip
_TARGET_TOLERANCE_PERCENTAGE_POINTS = 5
_LIMIT_LABELS = {
    "jobs": "JOB", "cores": "PROC", "nodes": "NODE", "gpus": "GPU", "memory_mb": "MEM", "memory": "MEM",
    "core_equivalents": "PE", "core_seconds": "PS", "walltime": "WC", "requested_walltime": "WC",
}  # fmt: skip
_LIMIT_NAME_FORMATS = {
    "limits": "MAX{}",
    "idle_limits": "MAXI{}",
    "override_limits": "OMAX{}",
    "override_idle_limits": "OMAXI{}",
    "user_limits": "MAX{}PERUSER",
}
_TARGET_SUFFIXES = {"floor": "+", "ceiling": "-", "percent_cap": "%", "usage_cap": "^"}


def _format_points(value: float) -> str:
    """Format `value` in five characters, as Maui does, but without truncating a large number."""
    return f"{value:5.1f}" if -99.95 < value < 999.95 else f"{value:5.0f}"


def _format_credential_priority(priority: float) -> str:
    text = _format_points(priority)
    return text if float(text) == priority else format_exact_number(priority)


def _format_percents(amounts: list[float]) -> list[str]:
    return [f"{compute_percent(amount, sum(amounts)):.1f}" for amount in amounts]


def format_priorities(response: Json) -> Lines:
    components, urgency = response["components"], response.get("urgency")

    def format_columns(component_cells: list[str], factor_cells: list[list[str]]) -> str:
        return "".join(
            f" {component_cell:>5}({':'.join(f'{cell:>5}' for cell in cells)})"
            for component_cell, cells in zip(component_cells, factor_cells, strict=True)
        )

    def format_header(format_cell: Callable[[Json], str]) -> str:
        factor_cells = [[*map(format_cell, component["factors"])] for component in components]
        return format_columns([*map(format_cell, components)], factor_cells)

    labels = format_header(lambda item: _PRIORITY_LABELS[item["name"].removeprefix("fairshare_")])
    weights = format_header(lambda item: format_exact_number(item["weight"]))
    yield "diagnosing job priority information (partition: ALL)\n"
    urgency_header = "      Waited     WCLimit  Urgency  Factor Crowding" if urgency else ""
    yield f"Job                    PRIORITY* {labels}{urgency_header}"
    yield f"             Weights   --------  {weights}\n"
    component_totals = [0.0] * len(components)
    for index, job in enumerate(response["jobs"]):
        magnitudes = [abs(component["points"][index]) for component in components]
        component_totals = [total + magnitude for total, magnitude in zip(component_totals, magnitudes, strict=True)]
        cells = [
            [
                _format_credential_priority(factor["values"][index])
                if component["name"] == "credential"
                else _format_points(factor["points"][index])
                for factor in component["factors"]
            ]
            for component in components
        ]
        total = response["total"][index]
        priority = format_priority(total if urgency else int(total))
        line = f"{job:<20} {priority:>10}{'*' if response['set_by_admin'][index] else ' '} "
        line += format_columns(_format_percents(magnitudes), cells)
        if urgency:
            line += (
                f" {format_duration(urgency['waited'][index]):>11} {format_duration(urgency['request'][index]):>11}"
                f" {format_priority(urgency['urgency'][index]):>8} {urgency['factor'][index]:>7.2f}"
                f" {format_priority(urgency['crowding'][index]):>8}"
            )
        yield line
    factor_percents = []
    for component, total in zip(components, component_totals, strict=True):
        magnitudes = [sum(map(abs, factor["points"])) for factor in component["factors"]]
        percent = compute_percent(total, sum(component_totals))
        factor_percents.append([f"{percent * magnitude / (sum(magnitudes) or 1):.1f}" for magnitude in magnitudes])
    yield (f"\nPercent Contribution   --------  {format_columns(_format_percents(component_totals), factor_percents)}")
    yield "\n* indicates system prio set on job"
    if urgency:
        yield (
            "Priority is urgency per day of walltime. Urgency includes the factor that Cred and FS "
            "points give,\nand is divided by the crowding that its user's short jobs cause."
        )
    elif response["order"] != "priority":
        yield f"Jobs are ranked by scheduling.order = {response['order']}, which ignores the weights."


def _is_off_target(row: Json) -> bool:
    if (target := row["target"]) is None:
        return False
    deviation = (row["charged"] if target["kind"] == "usage_cap" else row["percent"]) - target["value"]
    if target["kind"] == "target":
        return bool(abs(deviation) > _TARGET_TOLERANCE_PERCENTAGE_POINTS)
    return bool(deviation < 0 if target["kind"] == "floor" else deviation > 0)


def format_fairshare(response: Json, titles: dict[str, str]) -> Lines:
    settings, totals = response["settings"], response["totals"]
    policy_names = {"off": NONE, "cores": "DEDICATEDPS", "core_equivalents": "DEDICATEDPES", "cpu_time": "UTILIZEDPS"}
    yield "FairShare Information\n"
    yield (
        f"Depth: {settings['depth']} intervals"
        f"   Interval Length: {format_setting_duration(settings['window'])}"
        f"   Decay Rate: {format_exact_number(settings['decay'], 2)}\n"
    )
    yield f"FS Policy: {policy_names[settings['measure']]}\nSystem FS Settings:  Target Usage: 0.00    Flags: 0\n"
    yield "FSInterval        %     Target" + "".join(f" {age:>7}" for age in range(len(totals)))
    yield "FSWeight       ------- -------" + "".join(f" {weight:>7.4f}" for weight in response["weights"])
    yield "TotalUsage      100.00 -------" + "".join(f" {total / 3600:>7.1f}" for total in totals)
    discount_lines = []
    for credential_type, title in titles.items():
        if rows := response["credentials"][credential_type]:
            yield f"\n{title}\n-------------"
        for row in rows:
            target_text = "-------"
            if target := row["target"]:
                target_text = f"{format_exact_number(target['value'], 2):>6}{_TARGET_SUFFIXES.get(target['kind'], ' ')}"
            windows = (
                " -------" if used is None else f" {compute_percent(used, total):>7.2f}"
                for used, total in zip(row["windows"], totals, strict=True)
            )
            yield (
                f"{format_field(row['name']) + '*' * _is_off_target(row):<14} {row['percent']:>7.2f} "
                f"{target_text}{''.join(windows)}"
            )
            if abs(row["raw"] - row["charged"]) > 1:
                discount_lines.append(
                    f"{title.lower() + ' ' + format_field(row['name']):<28} {row['raw'] / 3600:>12.1f} "
                    f"{row['charged'] / 3600:>12.1f}"
                )
    if discount_lines:
        yield f"\n{'Decayed proc-hours':<28} {'Raw':>12} {'Charged':>12}"
        yield from discount_lines


def _format_amount(amount: float, measure: str) -> str:
    """Format an `amount` of `measure` that is requested or in use. Memory is given in MB."""
    if measure in ("walltime", "requested_walltime", "core_seconds") and amount >= UNLIMITED_SECONDS / 2:
        return UNLIMITED_TEXT
    return format_exact_number(convert_to_megabytes(int(amount)) if measure == "memory" else round(amount, 2))


def format_blocked_jobs(jobs: list[Json]) -> Lines:
    yield "Diagnosing blocked jobs (policylevel SOFT  partition ALL)\n"
    for job in jobs:
        if limit := job.get("limit"):
            requested, used = (_format_amount(limit[key], limit["measure"]) for key in ("requested", "used"))
            maximum = format_exact_number(
                convert_to_megabytes(limit["most"]) if limit["measure"] == "memory" else limit["most"]
            )
            yield (
                f"job {job['id']} violates active {'SOFT' if limit['soft'] else 'HARD'} "
                f"MAX{_LIMIT_LABELS.get(limit['measure'], limit['measure'].upper())} limit of {maximum} "
                f"for {limit['scope']}  (R: {requested}, U: {used})"
            )
        else:
            yield f"job {job['id']} is blocked: {job['reason']}"


def _format_limits(row: Json) -> str:
    """Format the limits of `row`. MAXJOB is first, where scripts expect it."""
    entries = []
    for key, name_format in _LIMIT_NAME_FORMATS.items():
        for measure, limit in row.get(key, {}).items():
            # An unlimited override removes other limits, and a soft limit applies even without a hard limit.
            if limit and (limit["hard"] >= 0 or limit["soft"] is not None or key.startswith("override")):
                soft = f"{format_limit(limit['soft'])}," if limit["soft"] not in (None, limit["hard"]) else ""
                entries.append(f"{name_format.format(_LIMIT_LABELS[measure])}={soft}{format_limit(limit['hard'])}")
    entries += [
        f"MAX.{_LIMIT_LABELS[measure]}={format_limit(maximum)}"
        for measure, maximum in row.get("job_limits", {}).items()
        if maximum is not None
    ]
    return " ".join(entries) or NONE


def format_credentials(credential_type: str, rows: list[Json], include_usage: bool) -> Lines:
    if credential_type == "qos":
        yield (
            "QOS Status\n\nName                * Priority QTWeight QTTarget XFWeight XFTarget     "
            "QFlags   JobFlags Limits\n"
        )
    else:
        yield "Class/Queue Status\n" if credential_type == "queue" else f"Displaying {credential_type} information..."
        yield ("Name         Priority        Flags         QDef      QOSList*        PartitionList Target  Limits\n")
    for row in rows:
        flags = ":".join(row["flags"] or ()).upper() or NONE
        priority = format_exact_number(row["priority"] or 0)
        if credential_type == "qos":
            numbers = (
                format_exact_number(row["queue_time_weight"]),
                format_limit(row["queue_time_target"] or 0),
                format_exact_number(row["expansion_weight"]),
                format_exact_number(row["expansion_target"] or 0, 2),
            )
            yield (
                f"{format_field(row['name']):<21} {priority:>8}{''.join(f' {number:>8}' for number in numbers)} "
                f"{flags:>10} {NONE:>10} {_format_limits(row)}"
            )
        else:
            qos, partitions = (format_field(":".join(row[key] or ()), NONE) for key in ("qos", "partitions"))
            target = row["fairshare_target"]["value"] if row["fairshare_target"] else 0
            yield (
                f"{format_field(row['name']):<12} {priority:>8} {flags:>12} "
                f"{format_field(row['default_qos'], NONE):>12} "
                f"{qos:>12} {partitions:>21} {format_exact_number(target, 2):>6}  {_format_limits(row)}"
            )
        if include_usage and row["in_use"]:
            yield "  In use:  " + " ".join(
                f"{_LIMIT_LABELS[measure]}={_format_amount(used, measure)}" for measure, used in row["in_use"].items()
            )
