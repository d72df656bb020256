"""Settings of standing reservations."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from schedd.config.fields import Count, Duration, Section
from schedd.config.priority import WEEKDAYS, Weekday
from schedd.model.reservations import CredentialType

Affinity = Literal["first", "neutral", "last"]


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


class AccessEntry(Section):
    """Written as a name, or as `{name = "bob", effect = "deny"}`."""

    name: str
    """The credential's name. A trailing `*` matches any suffix."""
    effect: Literal["allow", "require", "deny"] = "allow"
    """A job is admitted if it matches any entry, matches every `require` entry and matches no `deny` entry."""
    affinity: Affinity = "first"
    """Whether admitted jobs use the reserved nodes before or after other nodes."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class AccessBound(Section):
    """Written as the bound, or as `{most = "1h", required = true}`."""

    most: Duration
    """The inclusive upper bound."""
    required: bool = False
    """Deny jobs above the bound, even if another entry admits them."""
    affinity: Affinity = "first"
    """Whether admitted jobs use the reserved nodes before or after other nodes."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"most": value} if isinstance(value, str | int) else value


class ReservationOwner(Section):
    credential: CredentialType
    """The owner's credential type."""
    name: str
    """The owner's name."""


class StandingReservationSettings(Section):
    period: Literal["day", "week", "always", "dates"] = "day"
    """How the reservation repeats."""
    days: tuple[Weekday, ...] = WEEKDAYS
    """The days on which a daily reservation starts."""
    start: Annotated[Duration, Field(le=7 * 86400)] = 0
    """The local start time, from midnight, or from 00:00 on Sunday for a weekly reservation."""
    end: Annotated[Duration, Field(le=7 * 86400)] | None = None
    """The end time, measured like `start`. If it is not after `start`, it falls in the next period. Unset: the end of the period."""
    dates: tuple[tuple[datetime, datetime], ...] = ()
    """Start and end times for `period = "dates"`, in local time unless they have a UTC offset."""
    hosts: tuple[Annotated[str, AfterValidator(_validate_pattern)], ...] = ()
    """Case-insensitive regular expressions that match whole node names. Empty: every node."""
    features: tuple[str, ...] = ()
    """Reserve only nodes that have all of these features."""
    partition: str | None = None
    """Reserve only nodes in this partition."""
    tasks: Annotated[int, Field(ge=1)] | None = None
    """The number of tasks to reserve. Unset: one on each matching node."""
    task_cores: Count = 0
    """Cores per task. If this and `task_memory_mb` are both 0, a task is a whole node."""
    task_memory_mb: Count = 0
    """Memory per task, in MB."""
    avoid_others: bool = False
    """When selecting nodes for `tasks`, skip those of other standing reservations."""
    users: tuple[AccessEntry, ...] = ()
    """Users whose jobs are admitted."""
    groups: tuple[AccessEntry, ...] = ()
    """Groups whose jobs are admitted."""
    accounts: tuple[AccessEntry, ...] = ()
    """Accounts whose jobs are admitted."""
    queues: tuple[AccessEntry, ...] = ()
    """Queues whose jobs are admitted."""
    qos: tuple[AccessEntry, ...] = ()
    """QoS whose jobs are admitted."""
    max_time: AccessBound | None = None
    """Admit jobs that overlap the reservation for at most this long."""
    max_cores: AccessBound | None = None
    """Admit jobs of at most this many cores."""
    by_name: bool = False
    """Admit only jobs that request this reservation by name."""
    confines: bool = False
    """Jobs that are admitted by a credential may run only inside this reservation."""
    preempting_owner: ReservationOwner | None = None
    """This owner's jobs may preempt all other jobs on the reserved nodes."""

    @model_validator(mode="after")
    def _validate_times(self) -> Self:
        if self.period == "day" and max(self.start, self.end or 0) > 86400:
            raise ValueError("`start` and `end` of a daily reservation must be at most 24:00:00")
        if bool(self.dates) != (self.period == "dates"):
            raise ValueError('`dates` and `period = "dates"` must be set together')
        for start, end in self.dates:
            if end.replace(tzinfo=end.tzinfo if start.tzinfo else None) <= start.replace(
                tzinfo=start.tzinfo if end.tzinfo else None
            ):
                raise ValueError(f"the reservation from {start} ends before it starts")
        return self
