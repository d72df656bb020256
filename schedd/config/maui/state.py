"""Import Maui's fairshare history and checkpoint as changes to a new `SchedulerState`. The files are not modified."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from schedd.config.diagnostics import ConfigError
from schedd.config.files import read_text
from schedd.config.load_result import MauiFiles
from schedd.config.maui.checkpoint import CheckpointRecord, parse_record, split_records
from schedd.config.maui.reservations import ACL_CREDENTIAL_TYPES, convert_host_expression, parse_task_size
from schedd.config.settings import Config
from schedd.model.jobs import PENDING_STATES, shorten_job_id
from schedd.model.nodes import Node
from schedd.model.requests import CORES, Amounts, get_amount, make_amounts
from schedd.model.reservations import AccessRule, Reservation
from schedd.model.snapshot import Snapshot
from schedd.model.state import (
    JOB_OVERRIDES,
    RESERVATIONS,
    TOTAL,
    USAGE_WINDOWS,
    FairshareCharge,
    JobOverride,
    StateChange,
    UsageWindow,
)
from schedd.model.units import FOREVER, MEBIBYTE

MAX_CHECKPOINT_BYTES = 256 << 20

_USAGE_CREDENTIAL_TYPES = {"user": "user", "group": "group", "acct": "account", "class": "queue", "qos": "qos"}
# A user chooses the account name, so it may contain spaces and `#`. Maui's own reader skips such a line.
_USAGE_LINE = re.compile(r"(\S+)\s+(?:(\S.*?)\s+)??(\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?)(?:\s+#.*)?")
_ACCESS_ENTRY = re.compile(r"%=(.+?)([-+=?]?)(\*?)(!?)(\^?)")
_AFFINITIES = {"+": 1, "": 1, "=": 0, "?": 0, "-": -1}
_USER_SYSTEM_AND_BATCH_HOLDS = 0b1110
_BY_NAME_FLAG = 1 << 3
_STANDING_FLAG = 1 << 1
_RELATIVE_PRIORITY_BASE = 2 * 10**9
"""`setspri -r N` is stored as this plus N."""
_UNLIMITED_DURATION_SECONDS = 10**8
"""The duration that Maui stores for a reservation without an end."""


@dataclass(frozen=True)
class MauiReservation:
    reservation: Reservation
    """The reservation, with `nodes` still empty."""
    host_expression: str
    task_amounts: Amounts
    max_task_count: int
    node_count: int | None
    """The number of nodes that Maui had reserved."""


@dataclass(frozen=True)
class MauiState:
    usage: dict[int, UsageWindow] = field(default_factory=dict)
    job_overrides: dict[str, JobOverride] = field(default_factory=dict)
    """Keyed by Maui's job name, which is the job id without the server suffix."""
    reservations: list[MauiReservation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    partitions: Mapping[str, str | None] = field(default_factory=dict)
    """The configured partition of each node, by name."""

    def build_changes(self, snapshot: Snapshot) -> tuple[list[StateChange], list[str]]:
        """Return the state changes for the cluster in `snapshot`, and notes on what could not be imported exactly."""
        changes = [USAGE_WINDOWS.set_entry(start, window) for start, window in self.usage.items()]
        notes = list(self.notes)
        for job in snapshot.jobs.values():
            name = job.id if job.id in self.job_overrides else shorten_job_id(job.id)
            override = self.job_overrides.get(name)
            if override and job.state in PENDING_STATES:
                # Maui also recorded the user's choice of QoS, which needs no override.
                if override.qos == job.credentials.qos:
                    override = override._replace(qos="")
                if override.held_by:
                    notes.append(f"job {name} was held in Maui, and stays held until `releasehold`")
                changes += [JOB_OVERRIDES.set_entry(job.id, override)] if override != JobOverride() else []
        for imported in self.reservations:
            name = imported.reservation.name
            nodes = _select_nodes(imported, snapshot, self.partitions)
            if not nodes:
                notes.append(f"Maui's reservation {name} matches no node, and is not imported")
                continue
            if imported.node_count not in (None, len(nodes)):
                notes.append(
                    f"reservation {name} had {imported.node_count} nodes in Maui and has {len(nodes)} now: "
                    f"the checkpoint stores only the expression {imported.host_expression!r}"
                )
            reserved = tuple((node.name, _get_reserved_amounts(imported.task_amounts, node)) for node in nodes)
            changes.append(RESERVATIONS.set_entry(name, imported.reservation._replace(nodes=reserved)))
        return changes, notes


def _get_reserved_amounts(task: Amounts, node: Node) -> Amounts:
    """Return `task`, or no amounts (the whole node) if it takes every core of `node`."""
    return task if get_amount(task, CORES) < get_amount(node.capacity, CORES) else ()


def _select_nodes(imported: MauiReservation, snapshot: Snapshot, partitions: Mapping[str, str | None]) -> list[Node]:
    """Return the nodes of `imported`. Maui stores an expression and a node count, but no node list."""
    aliases = {node.name: (node.name, node.name.partition(".")[0]) for node in snapshot.nodes}
    # `setres TASKS==N` and `setres -f` store the selected names as one expression, in which n1 would match n10.
    listed_names = set(imported.host_expression.split("|"))
    nodes = [node for node in snapshot.nodes if listed_names.intersection(aliases[node.name])]
    if len(nodes) == imported.node_count:
        return nodes
    patterns = [
        re.compile(pattern, re.IGNORECASE)
        for pattern in filter(None, map(convert_host_expression, imported.host_expression.split()))
    ]
    nodes = [
        node
        for node in snapshot.nodes
        if any(pattern.fullmatch(name) for pattern in patterns for name in aliases[node.name])
    ]
    # The partition of `setres -p` is not stored, but the node count may identify it.
    nodes_by_partition: dict[str | None, list[Node]] = {}
    for node in nodes:
        partition = next(filter(None, map(partitions.get, aliases[node.name])), None)
        nodes_by_partition.setdefault(partition, []).append(node)
    candidates = [group for group in nodes_by_partition.values() if len(group) == imported.node_count]
    if len(candidates) == 1:
        return candidates[0]
    return nodes if len(candidates) > 1 else nodes[: imported.max_task_count or None]


def read_maui_state(files: MauiFiles, config: Config, now: int) -> MauiState:
    """Read the state in `files` that is current at `now`. Skip a missing file; raise ConfigError for an unreadable one."""
    state = MauiState(partitions={name: node.partition for name, node in config.nodes.items()})
    if config.fairshare.measure != "off":
        _read_fairshare_history(files.statistics_directory, config, now, state)
    if _is_present(files.checkpoint_file):
        text = read_text(files.checkpoint_file, MAX_CHECKPOINT_BYTES)
        if not text.strip():
            state.notes.append(f"{files.checkpoint_file} is empty, so no hold, priority or reservation is imported")
        elif not re.search(r"^(Sched|Sys|SYSSTATS|JOB|RESERVATION|USER)\s", text, re.MULTILINE):
            raise ConfigError(f"{files.checkpoint_file}: this is not a Maui checkpoint; move it to start without it")
        for line_number, record_text in split_records(text):
            try:
                _read_record(parse_record(record_text), now, state)
            except (ValueError, KeyError) as error:
                message = f"it has no {error}" if isinstance(error, KeyError) else str(error)
                raise ConfigError(
                    f"{files.checkpoint_file}:{line_number}: invalid record ({message}); fix or remove the line"
                ) from None
    return state


def _is_present(path: Path) -> bool:
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    return True


def _read_fairshare_history(directory: Path, config: Config, now: int, state: MauiState) -> None:
    if not _is_present(directory):
        state.notes.append(f"there is no directory {directory}, so fairshare starts with no history")
        return
    try:
        files = {
            int(path.name[3:]): path for path in directory.iterdir() if re.fullmatch(r"FS\.[0-9]{1,12}", path.name)
        }
    except OSError as error:
        raise ConfigError(f"{directory}: cannot list Maui's fairshare history: {error.strerror}") from error
    window_seconds = config.fairshare.window
    oldest_start_time = (now // window_seconds - config.fairshare.depth + 1) * window_seconds
    for start, path in sorted(files.items()):
        if oldest_start_time <= start <= now:
            if start % window_seconds:
                state.notes.append(f"{path} was written under another FSINTERVAL and is ignored, as in Maui")
            elif window := _read_window(path):
                state.usage[start] = window


def _read_window(path: Path) -> UsageWindow:
    window = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not (text := line.strip()) or text.startswith("#"):
            continue
        match = _USAGE_LINE.fullmatch(text)
        if match is None or not (match[1] in ("sched", "TOTAL") or (match[1] in _USAGE_CREDENTIAL_TYPES and match[2])):
            raise ConfigError(
                f"{path}:{line_number}: expected a line such as `user alice 107.1`; fix or remove the line"
            )
        key = f"{_USAGE_CREDENTIAL_TYPES[match[1]]}:{match[2]}" if match[1] in _USAGE_CREDENTIAL_TYPES else TOTAL
        window[key] = FairshareCharge(float(match[3]), float(match[3]))
    if window and TOTAL not in window:
        total = sum(usage.raw for key, usage in window.items() if key.startswith("user:"))
        window[TOTAL] = FairshareCharge(total, total)
    return window


def _read_record(record: CheckpointRecord, now: int, state: MauiState) -> None:
    element, name, fields = record
    if element == "job":
        if (override := _parse_job_override(fields)) != JobOverride():
            state.job_overrides[name] = override
    elif int(fields["endtime"]) > now and not int(fields.get("flags", 0)) & _STANDING_FLAG:
        state.reservations.append(_parse_reservation(name, fields, state.notes))


def _parse_job_override(fields: dict[str, str]) -> JobOverride:
    priority, holds = int(fields.get("SysPrio", 0)), int(fields.get("Hold", 0)) & _USER_SYSTEM_AND_BATCH_HOLDS
    is_relative = priority > _RELATIVE_PRIORITY_BASE // 2
    return JobOverride(
        system_priority=0 if is_relative else min(max(priority, 0), 1000),
        priority_offset=min(priority - _RELATIVE_PRIORITY_BASE, _RELATIVE_PRIORITY_BASE) if is_relative else 0,
        qos=fields.get("QOSReq", ""),
        held_by="maui" if holds else "",
    )


def _parse_reservation(name: str, fields: dict[str, str], notes: list[str]) -> MauiReservation:
    start, end = max(int(fields["starttime"]), 0), int(fields["endtime"])
    if end <= start:
        raise ValueError("it ends before it starts")
    size = parse_task_size(fields.get("Resources", ""))
    sizes = {resource: size.get(resource, 0) * MEBIBYTE for resource in ("MEM", "SWAP", "DISK")}
    task = make_amounts(cores=size.get("PROC", 0), memory=sizes["MEM"], swap=sizes["SWAP"], disk=sizes["DISK"])
    if -1 in size.values():
        task = ()
    max_task_count = max(int(fields.get("MaxTasks", 0)), 0)
    if task and max_task_count != 1:
        notes.append(
            f"reservation {name} takes one task of {fields['Resources']} on each node: "
            "the checkpoint does not store the task count of `setres TASKS==N`"
        )
    access_rules, ignored_entries = _parse_access_list(fields.get("ACL", ""))
    if ignored_entries:
        notes.append(f"reservation {name} admits no job by {', '.join(ignored_entries)}")
    reservation = Reservation(
        name,
        intervals=((start, FOREVER if end - start >= _UNLIMITED_DURATION_SECONDS else end),),
        nodes=(),
        access=tuple(access_rules),
        by_name=bool(int(fields.get("flags", 0)) & _BY_NAME_FLAG),
        created_by="maui",
    )
    node_count = int(fields["NodeCount"]) if "NodeCount" in fields else None
    return MauiReservation(reservation, fields.get("HostExp", ""), task, max_task_count, node_count)


def _parse_access_list(text: str) -> tuple[list[AccessRule], list[str]]:
    """Return the rules in `text`, such as `USER=%=ann+:%=bob-;GROUP=%=chem+!;`, and the unsupported entries."""
    rules, ignored_entries = [], []
    for part in text.split(";"):
        credential_type, _, entries = part.partition("=")
        if credential_type not in ACL_CREDENTIAL_TYPES:
            if entries and credential_type != "RES":
                ignored_entries.append(part)
            continue
        for entry in entries.split(":"):
            if (match := _ACCESS_ENTRY.fullmatch(entry)) is None:
                raise ValueError(f"{entry!r} is not an entry of an access list")
            name, affinity, required, denied, exclusive_or = match.groups()
            rule = AccessRule(ACL_CREDENTIAL_TYPES[credential_type], name, affinity=_AFFINITIES[affinity])
            if denied:
                rules.append(rule._replace(effect="deny"))
            elif exclusive_or:
                # Such an entry admits no job in Maui either.
                ignored_entries.append(f"{credential_type}={entry}")
            else:
                rules.append(rule._replace(effect="require") if required else rule)
    return rules, ignored_entries
