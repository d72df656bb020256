"""Admin, standing and server reservations. Job reservations are in `schedd.model.plan`."""

from typing import Literal, NamedTuple

from schedd.model.requests import Amounts, ResourceRequest
from schedd.model.stored_names import store_as

type Interval = tuple[int, int]
"""A half-open interval of timestamps: [start, end)."""

type CredentialType = Literal["user", "group", "account", "queue", "qos"]
CREDENTIAL_TYPES: tuple[CredentialType, ...] = ("user", "group", "account", "queue", "qos")


@store_as("credential name effect affinity")
class AccessRule(NamedTuple):
    """An ACL entry. A job is admitted if it matches at least one rule, every required rule and no deny rule."""

    credential: CredentialType
    name: str
    """A trailing `*` matches any suffix."""
    effect: Literal["allow", "require", "deny"] = "allow"
    affinity: int = 1
    """Admitted jobs use these nodes first (1), last (-1), or like any other (0)."""


@store_as("most required affinity")
class AccessLimit(NamedTuple):
    """An access rule that matches jobs up to `max_value`."""

    max_value: int
    required: bool = False
    affinity: int = 1


@store_as("name spans nodes access max_overlap max_cores by_name confines origin owner created_by begun")
class Reservation(NamedTuple):
    name: str
    intervals: tuple[Interval, ...]
    nodes: tuple[tuple[str, Amounts], ...]
    """Pairs of a node name and its reserved amounts. Empty amounts reserve the whole node."""
    access: tuple[AccessRule, ...] = ()
    max_overlap: AccessLimit | None = None
    """The seconds for which a job may overlap one interval."""
    max_cores: AccessLimit | None = None
    by_name: bool = False
    """Admit only jobs that request this reservation."""
    confines: bool = False
    """Jobs that `access` admits may run only in reservations with this flag."""
    origin: Literal["admin", "standing", "server"] = "admin"
    """The server terminates the jobs of its own reservations, so their walltime may exceed the remaining time."""
    owner: AccessRule | None = None
    """If set, the owner's jobs may preempt all others on these nodes."""
    created_by: str = ""
    has_begun: bool = False
    """The server reports that the first interval has begun. This takes precedence over the local clock."""


@store_as("id request spans problem")
class ReservationRequest(NamedTuple):
    """A user's reservation that the scheduler must confirm or deny."""

    id: str
    request: ResourceRequest
    intervals: tuple[Interval, ...]
    error_message: str = ""
