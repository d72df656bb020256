"""Resolves the config and the server's queues into the effective policy of one set of job credentials."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from schedd.config.credentials import (
    DEFAULT,
    AccountSettings,
    CombineMode,
    CredentialSettings,
    FairshareTarget,
    JobFlag,
    JobLimitSettings,
    PartitionAndFlagSettings,
    QosAccessSettings,
    QosSettings,
    QueueSettings,
    UsageLimitSettings,
)
from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.jobs import Job, JobCredentials
from schedd.model.nodes import Queue
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.reservations import CREDENTIAL_TYPES, CredentialType
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.policy.eligibility import limit_rules
from schedd.policy.eligibility.limit_rules import LimitRule, SettingsByCredential

_EMPTY_CREDENTIAL, _EMPTY_ACCOUNT = CredentialSettings(), AccountSettings()
_EMPTY_QUEUE, _EMPTY_QOS = QueueSettings(), QosSettings()
_INHERITED_QOS_FIELDS = ("limits", "idle_limits", "job_limits", "fairshare_target")


class NodeConstraints(NamedTuple):
    """The nodes that a policy's jobs may use, and how they share them."""

    features: frozenset[str] = frozenset()
    host_lists: tuple[frozenset[str], ...] = ()
    """A node must be in every list."""
    partitions: tuple[str, ...] | None = None
    """None means all."""
    first_partition: str | None = None
    bound_queue: str = ""
    """The jobs' queue, if the server binds nodes to it."""
    exclusive: bool = False
    same_user: bool = False


class EffectivePolicy(NamedTuple):
    job_credentials: JobCredentials
    """As the server reports them."""
    credentials: Mapping[CredentialType, str]
    """With the default account and QoS applied. A credential that the jobs lack is absent."""
    allowed_qos: frozenset[str]
    block_reason: PendingReason | None
    flags: frozenset[JobFlag]
    priorities: tuple[float, ...]
    targets: tuple[FairshareTarget | None, ...]
    """This and `priorities` are in the order of CREDENTIAL_TYPES."""
    limits: tuple[LimitRule, ...]
    idle_limits: tuple[LimitRule, ...]
    job_limits: tuple[LimitRule, ...]
    constraints: NodeConstraints
    reservation: str | None
    """The reservation that the jobs must run in: "" for any, and None if they need none."""
    default_walltime: int | None
    queue: QueueSettings
    qos: QosSettings

    @property
    def size_limits(self) -> list[LimitRule]:
        """The rules whose hard bound one job can exceed by itself."""
        rules = (*self.job_limits, *self.limits, *self.idle_limits)
        return [rule for rule in rules if rule.measure != "usage_percent"]

    def get_walltime(self, job: Job) -> int:
        """Return the walltime with which `job` is planned: its own, or else the default."""
        return job.walltime if job.walltime < UNLIMITED_WALLTIME else self.default_walltime or UNLIMITED_WALLTIME


def resolve_policy(credentials: JobCredentials, config: Config, cluster: Cluster) -> EffectivePolicy:
    """Return what `config` and the queues and limits of `cluster` specify for jobs with `credentials`."""
    # A queue that the server did not list is newer than the snapshot and may have limits, so it counts as stopped.
    server_queue = cluster.queues.get(credentials.queue) or Queue(credentials.queue, started=not cluster.queues)
    queue = merge_defaults(config.queues, credentials.queue, _EMPTY_QUEUE)
    user = merge_defaults(config.users, credentials.user, _EMPTY_CREDENTIAL)
    group = (
        merge_defaults(config.groups, credentials.group, _EMPTY_CREDENTIAL) if credentials.group else _EMPTY_CREDENTIAL
    )
    account_name = credentials.account or _find_default_account(credentials, config)
    account = merge_defaults(config.accounts, account_name or DEFAULT, _EMPTY_ACCOUNT)
    entries: dict[CredentialType, tuple[str, AccountSettings]] = {
        "user": (credentials.user, user),
        "group": (credentials.group, group),
        "account": (account_name, account),
        "queue": (credentials.queue, queue),
    }
    default_qos_names = [*(entry.default_qos for _, entry in entries.values()), config.system.default_qos]
    entries = {kind: (name, entry) for kind, (name, entry) in entries.items() if name or kind == "queue"}

    default_qos, allowed_qos = _resolve_qos_access(
        [*(entry for _, entry in entries.values()), config.system], default_qos_names
    )
    qos_name = credentials.qos if credentials.qos in allowed_qos else default_qos
    qos = _get_qos_settings(config, qos_name)
    settings: SettingsByCredential = {**entries, "qos": (qos_name, qos)}
    sections: list[PartitionAndFlagSettings] = [*(entry for _, entry in entries.values()), config.system, qos]

    priorities = {credential: entry.priority or 0.0 for credential, (_, entry) in settings.items()}
    # A job with no account gets DEFAULT's priority, so that omitting the account makes no difference.
    priorities["account"] = account.priority or 0.0
    if server_queue.priority and config.queues.get(credentials.queue, _EMPTY_QUEUE).priority is None:
        priorities["queue"] = server_queue.priority

    flags = {flag for section in sections for flag in section.flags or ()}
    if queue.node_access == "single_job":
        flags.add("whole_nodes")
    if (threshold := config.preemption.queue_priority) is not None:
        flags.add("preemptor" if priorities["queue"] >= threshold else "preemptee")

    server_rules = tuple(limit_rules.build_server_rules(credentials, cluster))
    return EffectivePolicy(
        job_credentials=credentials,
        credentials={credential: name for credential, (name, _) in settings.items()},
        allowed_qos=frozenset(allowed_qos),
        block_reason=_get_block_reason(credentials.qos, server_queue, queue, allowed_qos),
        flags=frozenset(flags),
        priorities=tuple(priorities.get(credential, 0.0) for credential in CREDENTIAL_TYPES),
        targets=tuple(settings[kind][1].fairshare_target if kind in settings else None for kind in CREDENTIAL_TYPES),
        limits=(
            *limit_rules.build_credential_rules(settings, config, qos, idle=False),
            *limit_rules.build_queue_user_rules(credentials, queue.user_limits, qos.override_limits),
            *limit_rules.build_usage_rules(settings, config),
            *(rule for rule in server_rules if rule.counted_jobs != "none"),
        ),
        idle_limits=tuple(limit_rules.build_credential_rules(settings, config, qos, idle=True)),
        job_limits=(
            *limit_rules.build_job_rules(settings, config, qos),
            *(rule for rule in server_rules if rule.counted_jobs == "none"),
        ),
        constraints=NodeConstraints(
            features=server_queue.features.union(queue.features or ()),
            host_lists=tuple(hosts for hosts in (server_queue.hosts, frozenset(queue.hosts or ())) if hosts),
            partitions=_resolve_partitions(sections, config),
            first_partition=next((entry.default_partition for entry in sections if entry.default_partition), None),
            bound_queue=credentials.queue if credentials.queue in cluster.bound_queues else "",
            exclusive="whole_nodes" in flags,
            same_user=queue.node_access == "single_user",
        ),
        reservation=qos.reservation or ("" if "reserved_only" in flags else None),
        default_walltime=qos.default_walltime or queue.default_walltime,
        queue=queue,
        qos=qos,
    )


def merge_defaults[Entry: BaseModel](entries: Mapping[str, Entry], name: str, empty: Entry) -> Entry:
    """Return `entries[name]` with DEFAULT's value in each field that is unset, which means equal to that of `empty`."""
    entry, default = entries.get(name), entries.get(DEFAULT)
    if entry is None or default is None or entry is default:
        return entry or default or empty
    updates = {}
    for field, value in entry:
        if isinstance(value, UsageLimitSettings | JobLimitSettings):
            updates[field] = merge_defaults(
                {name: value, DEFAULT: getattr(default, field)}, name, getattr(empty, field)
            )
        # A field such as `qos_combine` is inherited only together with its list.
        elif getattr(entry, base_field := field.removesuffix("_combine")) == getattr(empty, base_field):
            updates[field] = getattr(default, field)
    return entry.model_copy(update=updates)


def _combine_lists(lists: Iterable[tuple[Sequence[str], CombineMode]]) -> set[str]:
    """Return the first "only" list, or else the union of `lists` intersected with each "intersect" list."""
    union: set[str] = set()
    intersected_lists = []
    for names, mode in lists:
        if mode == "only":
            return set(names)
        union.update(names)
        if mode == "intersect":
            intersected_lists.append(names)
    return union.intersection(*intersected_lists)


def _append_default(names: tuple[str, ...] | None, default: str | None) -> tuple[str, ...]:
    return (*(names or ()), *((default,) if default else ()))


def _find_default_account(credentials: JobCredentials, config: Config) -> str:
    """Return the first `default_account` of the user, the group and the queue, then of their DEFAULTs, or else ""."""
    tables: tuple[Mapping[str, CredentialSettings], ...] = (config.users, config.groups, config.queues)
    names = (credentials.user, credentials.group, credentials.queue)
    entries = [table.get(name) for table, name in zip(tables, names, strict=True)]
    entries += [table.get(DEFAULT) for table in tables]
    return next((entry.default_account for entry in entries if entry and entry.default_account), "")


def _resolve_qos_access(sections: list[QosAccessSettings], default_names: list[str | None]) -> tuple[str, set[str]]:
    """Return the default QoS and those that a job may request. The lists of `sections` restrict the default too."""
    lists = [(_append_default(section.qos, section.default_qos), section.qos_combine) for section in sections]
    allowed = _combine_lists(lists)
    fallback_names = [name for names, mode in lists if mode != "add" for name in names]
    default = next((name for name in (*default_names, *fallback_names) if name and name in allowed), DEFAULT)
    return default, allowed | {default}


def _resolve_partitions(sections: list[PartitionAndFlagSettings], config: Config) -> tuple[str, ...] | None:
    lists = [
        (_append_default(entry.partitions, entry.default_partition), entry.partitions_combine) for entry in sections
    ]
    if config.system.partitions is None and all(mode == "add" for _, mode in lists):
        return None
    return tuple(sorted(_combine_lists(lists)))


def _get_qos_settings(config: Config, name: str) -> QosSettings:
    """DEFAULT is also the QoS of jobs that have none, so any other `name` inherits only its limits and target."""
    default = config.qos.get(DEFAULT, _EMPTY_QOS)
    if name != DEFAULT:
        default = _EMPTY_QOS.model_copy(update={field: getattr(default, field) for field in _INHERITED_QOS_FIELDS})
    return merge_defaults({**config.qos, DEFAULT: default}, name, _EMPTY_QOS)


def _get_block_reason(
    requested_qos: str, queue: Queue, settings: QueueSettings, allowed_qos: set[str]
) -> PendingReason | None:
    if queue.routing:
        return PendingReason(ReasonCode.ROUTING, queue.name)
    if not queue.started or settings.ignored:
        return PendingReason(ReasonCode.QUEUE_STOPPED, queue.name)
    if requested_qos and requested_qos not in allowed_qos:
        return PendingReason(ReasonCode.QOS_DENIED, requested_qos)
    return None
