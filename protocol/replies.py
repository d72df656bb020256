"""The reply types. The `choice` field of a reply's header selects its type, regardless of the request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from construct import Struct

from protocol.dis import MAX_LIST_ITEMS, BoundedInteger, CountedList, FieldTuple, Integer, Text
from protocol.status import StatusObject


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A `code` of 0 means success. `Dialect.failure` returns the meaning of any other."""

    code: int = 0
    auxiliary: int = 0


@dataclass(frozen=True)
class EmptyReply(Reply):
    pass


@dataclass(frozen=True)
class JobReply(Reply):
    job: str


class QueuedReply(JobReply):
    pass


class ReadyReply(JobReply):
    pass


class CommittedReply(JobReply):
    pass


@dataclass(frozen=True)
class SelectReply(Reply):
    jobs: tuple[str, ...]


@dataclass(frozen=True)
class StatusReply(Reply):
    """`changed` (which includes new objects) and `removed` are relative to the listing passed to `compare_with`."""

    objects: Sequence[StatusObject]
    changed: Sequence[StatusObject] = field(default=(), compare=False, repr=False)
    removed: Sequence[StatusObject] = field(default=(), compare=False, repr=False)
    rearranged: bool = field(default=True, compare=False, repr=False)
    """False if that listing had the same names in the same order."""


@dataclass(frozen=True)
class TextReply(Reply):
    text: str


@dataclass(frozen=True)
class LocateReply(Reply):
    server: str


NEVER_AVAILABLE = 2**32 - 1


@dataclass(frozen=True)
class ResourceReply(Reply):
    """For n queries: n available, then n allocated, n reserved and n down."""

    counts: tuple[int, ...]

    @property
    def available(self) -> tuple[int, ...]:
        return self.counts[: len(self.counts) // 4]


@dataclass(frozen=True)
class PreemptReply(Reply):
    """Each job with its method: S suspended, Q requeued, C checkpointed, D deleted, 000 failed."""

    outcomes: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class DeleteReply(Reply):
    """Each job that could not be deleted, with its error code."""

    failures: tuple[tuple[str, int], ...]


STATUS_CHOICE = 6
_JOB_LAYOUT = Struct("job" / Text)

REPLY_LAYOUTS: dict[int, tuple[type[Reply], Struct]] = {
    1: (EmptyReply, Struct()),
    2: (QueuedReply, _JOB_LAYOUT),
    3: (ReadyReply, _JOB_LAYOUT),
    4: (CommittedReply, _JOB_LAYOUT),
    5: (SelectReply, Struct("jobs" / CountedList(Text))),
    # The objects follow; `ListingReader` decodes them incrementally.
    STATUS_CHOICE: (StatusReply, Struct("count" / BoundedInteger(MAX_LIST_ITEMS, "an object count"))),
    7: (TextReply, Struct("text" / Text)),
    8: (LocateReply, Struct("server" / Text)),
    9: (ResourceReply, Struct("counts" / CountedList(Integer, multiplier=4))),
    10: (PreemptReply, Struct("outcomes" / CountedList(FieldTuple(Text, Text)))),
    11: (DeleteReply, Struct("failures" / CountedList(FieldTuple(Text, Integer)))),
}
