"""Converts the limits of the config and of the server to the `LimitRule`s of one set of job credentials."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import inf
from typing import Literal, NamedTuple

from schedd.config.credentials import UNLIMITED, BaseCredentialSettings, Limit, QosSettings, UsageLimitSettings
from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.jobs import JobCredentials
from schedd.model.nodes import CountedJobs, RunLimit
from schedd.model.reasons import PendingReason, ReasonCode
from schedd.model.requests import MEMORY
from schedd.model.reservations import CredentialType
from schedd.model.units import MEBIBYTE

USAGE_CAPS = {"usage_cap": "usage", "percent_cap": "usage_percent"}
"""The measure for each kind of fairshare target that is a limit."""

type ScopeKind = Literal["active", "idle", "job", "queue_user", "server", "server_queue"]
"""The first four are the settings `limits`, `idle_limits`, `job_limits` and `user_limits`."""
type CounterKey = tuple[LimitScope, str]
"""A scope and a measure."""
type SettingsByCredential = Mapping[CredentialType, tuple[str, BaseCredentialSettings]]
"""For each credential of a job, its name, and its settings merged with DEFAULT's."""

# Pending reasons store this text, so it must not change.
_SCOPE_FORMATS: dict[ScopeKind, str] = {
    "active": "{entity}",
    "idle": "waiting jobs of {entity}",
    "job": "one job of {entity}",
    "queue_user": "{entity} in queue {queue}",
    "server": "{entity} on the server",
    "server_queue": "{entity} in the server's queue {queue}",
}
_UNNAMED_ENTITIES = {"all": "all jobs", "all_running": "all running jobs", "one_job": "one job"}


class LimitScope(NamedTuple):
    """The jobs to which a limit applies. `str` gives the text for a pending reason."""

    kind: ScopeKind
    entity_type: str
    """A type of credential, such as "user", or a key of `_UNNAMED_ENTITIES`."""
    name: str = ""
    queue: str = ""

    def __str__(self) -> str:
        entity = _UNNAMED_ENTITIES.get(self.entity_type) or f"{self.entity_type} {self.name}"
        return (
            entity if self == _SYSTEM_JOB_SCOPE else _SCOPE_FORMATS[self.kind].format(entity=entity, queue=self.queue)
        )


_SYSTEM_JOB_SCOPE = LimitScope("job", "one_job")


class LimitRule(NamedTuple):
    scope: LimitScope
    measure: str
    """A key of `JobSizeColumns`."""
    soft: float
    hard: float
    counted_jobs: CountedJobs = "active"
    reserved_amount: float = 0
    """The amount that is in use by something other than jobs."""

    @property
    def counter_key(self) -> CounterKey:
        """Jobs whose rules have equal keys count together, even if their bounds differ."""
        return self.scope, self.measure

    @property
    def usage_key(self) -> str:
        """The key of the scope's credential in `FairshareUsage`."""
        return f"{self.scope.entity_type}:{self.scope.name}"

    def get_reason(self, code: ReasonCode, soft: bool = False) -> PendingReason:
        """Return the pending reason with `code` for the hard bound, or for the soft one if `soft`."""
        return _create_reason(code, self.scope, self.soft if soft else self.hard, self.measure)


@lru_cache(maxsize=4096)
def _create_reason(code: ReasonCode, scope: LimitScope, bound: float, measure: str) -> PendingReason:
    # Successive plans get the same object, so their consumers can skip unchanged reasons by identity.
    return PendingReason(code, str(scope), int(bound) if bound.is_integer() else bound, measure)


def _create_rule(scope: LimitScope, field: str, limit: Limit | None) -> LimitRule:
    """Return the rule for `limit`, the value of the setting `field`. With None, jobs are counted but not limited."""
    measure, unit = (MEMORY, MEBIBYTE) if field == "memory_mb" else (field, 1)
    hard = inf if limit is None or limit.hard == UNLIMITED else limit.hard * unit
    soft = hard if limit is None or limit.soft is None else limit.soft * unit
    return LimitRule(scope, measure, soft, hard)


def build_credential_rules(
    settings: SettingsByCredential, config: Config, qos: QosSettings, idle: bool
) -> Iterator[LimitRule]:
    """Yield the `limits` in `settings`, or the `idle_limits` if `idle`, with the overrides and exemptions of `qos`."""
    attribute = "idle_limits" if idle else "limits"
    overrides: UsageLimitSettings = getattr(qos, f"override_{attribute}")
    # A job with no limit still counts against the limit that another QoS imposes on its credentials.
    counted_fields = {
        field for entry in config.qos.values() for field, limit in getattr(entry, f"override_{attribute}") if limit
    }
    for credential, (name, entry) in settings.items():
        scope = LimitScope("idle" if idle else "active", credential, name)
        for field, limit in vars(getattr(entry, attribute)).items():
            if limit or field in counted_fields:
                effective_limit = limit if credential == "qos" else getattr(overrides, field) or limit
                is_exempt = f"{credential}_{'idle_' if idle else ''}{field}" in qos.exempt_from
                yield _create_rule(scope, field, None if is_exempt else effective_limit)


def build_queue_user_rules(
    credentials: JobCredentials, limits: UsageLimitSettings, overrides: UsageLimitSettings
) -> Iterator[LimitRule]:
    """Yield a queue's per-user `limits`, each replaced by its value in the QoS's `overrides` if it has one."""
    scope = LimitScope("queue_user", "user", credentials.user, credentials.queue)
    for field, limit in vars(limits).items():
        if limit:
            yield _create_rule(scope, field, getattr(overrides, field) or limit)


def build_usage_rules(settings: SettingsByCredential, config: Config) -> Iterator[LimitRule]:
    """Yield the caps on fairshare usage in `settings`."""
    if config.fairshare.measure != "off":
        for credential, (name, entry) in settings.items():
            if (target := entry.fairshare_target) and target.kind in USAGE_CAPS:
                yield LimitRule(
                    LimitScope("active", credential, name), USAGE_CAPS[target.kind], target.value, target.value
                )


def build_job_rules(settings: SettingsByCredential, config: Config, qos: QosSettings) -> Iterator[LimitRule]:
    """Yield the `job_limits` of `config.system` from which `qos` is not exempt, and those in `settings`."""
    for field, bound in vars(config.system.job_limits).items():
        if bound is not None and f"job_{field}" not in qos.exempt_from:
            yield LimitRule(_SYSTEM_JOB_SCOPE, field, bound, bound)
    for credential, (name, entry) in settings.items():
        for field, bound in vars(entry.job_limits).items():
            if bound is not None:
                yield LimitRule(LimitScope("job", credential, name), field, bound, bound)


def build_server_rules(credentials: JobCredentials, cluster: Cluster) -> Iterator[LimitRule]:
    """Yield the limits of the server and of its queue that apply to jobs with `credentials`."""
    queue, server_limits = cluster.queues.get(credentials.queue), cluster.limits
    if queue and queue.in_running_reservation:
        server_limits = tuple(limit for limit in server_limits if limit.reserved_amount is None)
    yield from _convert_run_limits(credentials, server_limits, "server")
    yield from _convert_run_limits(credentials, queue.limits if queue else (), "server_queue", credentials.queue)


def _convert_run_limits(
    credentials: JobCredentials, limits: tuple[RunLimit, ...], kind: ScopeKind, queue: str = ""
) -> Iterable[LimitRule]:
    rules: dict[CounterKey, LimitRule] = {}
    # Limits that name an entity come last, so that they replace the generic one.
    for limit in sorted(limits, key=lambda limit: bool(limit.name)):
        if limit.per == "all":  # Overall limits that count different jobs need different counters.
            scope = LimitScope(
                kind, {"running": "all_running", "none": "one_job"}.get(limit.counted_jobs, "all"), "", queue
            )
        elif (name := getattr(credentials, limit.per)) and limit.name in ("", name):
            scope = LimitScope(kind, limit.per, name, queue)
        else:
            continue
        bound, reserved_amount = limit.max_amount, limit.reserved_amount or 0
        rules[scope, limit.measure] = LimitRule(scope, limit.measure, bound, bound, limit.counted_jobs, reserved_amount)
    return rules.values()
