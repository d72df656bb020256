"""The root configuration model. Its defaults apply to TOML files; the Maui and pbs_sched readers set their own."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field, model_validator
from tzlocal import get_localzone

from schedd.config.access import AccessSettings, HttpSettings
from schedd.config.credentials import AccountSettings, CredentialSettings, QosSettings, QueueSettings, SystemSettings
from schedd.config.diagnostics import ConfigError
from schedd.config.fields import Section
from schedd.config.nodes import NodeSettings, PlacementSettings
from schedd.config.preemption import EnforcementSettings, PreemptionSettings
from schedd.config.priority import (
    FairshareSettings,
    OffPeakSettings,
    PrioritySettings,
    SortingSettings,
    UrgencySettings,
)
from schedd.config.reservations import StandingReservationSettings
from schedd.config.scheduling import SchedulingSettings
from schedd.config.service import DeferralSettings, LogSettings, ReplaySettings, ServerSettings

PolicyName = Literal["urgency", "easy", "conservative", "fcfs"]
POLICIES: dict[str, dict[str, Any]] = {
    "urgency": {"order": "urgency", "backfill": "first_fit", "reservation_depth": 1},
    "easy": {"order": "priority", "backfill": "first_fit", "reservation_depth": 1},
    "conservative": {"order": "priority", "backfill": "first_fit", "reservation_depth": 1_000_000},
    "fcfs": {"order": "submitted", "backfill": "none", "reservation_depth": 0},
}


def _validate_time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(f"{name!r} is not a time zone such as Europe/Berlin") from None
    return name


class Config(Section):
    # A slot, because `model_copy` would copy a cached value in `__dict__` to a different configuration.
    __slots__ = ("_cached_digest",)

    policy: PolicyName | None = Field(None, exclude=True)
    """A preset for `order`, `backfill` and `reservation_depth`, where `[scheduling]` leaves them unset. Unset: `urgency`."""
    timezone: Annotated[str, AfterValidator(_validate_time_zone)] | None = None
    """The time zone of reservations, peak hours and job comments. Unset: the host's time zone."""

    server: ServerSettings = ServerSettings()
    log: LogSettings = LogSettings()
    replay: ReplaySettings = ReplaySettings()
    access: AccessSettings = AccessSettings()
    http: HttpSettings = HttpSettings()
    deferral: DeferralSettings = DeferralSettings()

    scheduling: SchedulingSettings = SchedulingSettings()
    urgency: UrgencySettings = UrgencySettings()
    priority: PrioritySettings = PrioritySettings()
    sorting: SortingSettings = SortingSettings()
    off_peak: OffPeakSettings | None = None
    fairshare: FairshareSettings = FairshareSettings()

    system: SystemSettings = SystemSettings()
    users: dict[str, CredentialSettings] = {}
    groups: dict[str, CredentialSettings] = {}
    accounts: dict[str, AccountSettings] = {}
    queues: dict[str, QueueSettings] = {}
    qos: dict[str, QosSettings] = {}

    placement: PlacementSettings = PlacementSettings()
    nodes: dict[str, NodeSettings] = {}
    reservations: dict[str, StandingReservationSettings] = {}
    preemption: PreemptionSettings = PreemptionSettings()
    enforcement: EnforcementSettings = EnforcementSettings()

    @model_validator(mode="before")
    @classmethod
    def _expand_policy(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(name := data.get("policy"), str) and name in POLICIES:
            explicit_values = data.get("scheduling", {})
            if isinstance(explicit_values, dict):
                return {**data, "scheduling": {**POLICIES[name], **explicit_values}}
        return data

    def _get_digest(self) -> bytes:
        """Return a digest of all values, computed once, so that caches keyed by a Config cost O(1)."""
        digest: bytes | None = getattr(self, "_cached_digest", None)
        if digest is None:
            # Standing reservations take nodes in the order of their table; no other table's order matters.
            values = [self.model_dump(exclude_defaults=True), list(self.reservations)]
            digest = hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).digest()
            object.__setattr__(self, "_cached_digest", digest)
        return digest

    def __eq__(self, other: object) -> bool:
        return self._get_digest() == other._get_digest() if isinstance(other, Config) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._get_digest())

    def copy_with_policy(self, name: str) -> Self:
        return self.model_copy(update={"scheduling": self.scheduling.model_copy(update=POLICIES[name])})

    @property
    def time_zone(self) -> ZoneInfo:
        """The configured time zone, or else the host's. Raises ConfigError if the host's has no IANA name."""
        try:
            return ZoneInfo(self.timezone) if self.timezone else get_localzone()
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ConfigError(
                "this machine's time zone has no name such as Europe/Berlin: "
                "set TZ to one, or `timezone` in a TOML file"
            ) from None

    @property
    def needs_node_metrics(self) -> bool:
        """Whether any decision depends on nodes' load or measured memory."""
        placement = self.placement
        return (
            {placement.free_cores, placement.free_memory, placement.free_swap} != {"requested"}
            or placement.prefer == "least_loaded"
            or any(node.max_load or "load" in (node.formula or ()) for node in self.nodes.values())
        )

    @property
    def needs_all_job_usage(self) -> bool:
        """Whether every running job needs `resources_used`. `enforcement.overrun` needs it only for overdue jobs."""
        enforcement = self.enforcement
        return self.fairshare.measure == "cpu_time" or bool(enforcement.cores or enforcement.memory or enforcement.swap)
