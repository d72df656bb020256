"""The request types, each with its body's layout and its reply type on success. `dialects` has their numbers."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar

from construct import Default, Rebuild, Struct

from protocol import replies
from protocol.attributes import Attribute, AttributeList
from protocol.dis import ConstantInteger, CountedList, Integer, OptionalText, Text, encode_text
from protocol.status import ObjectKind

type Attributes = tuple[Attribute, ...]


class ManagerCommand(IntEnum):
    CREATE = 0
    DELETE = 1
    SET = 2
    UNSET = 3


_UNUSED = Default(Integer, 0)
_JOB_KINDS = (ObjectKind.JOB, ObjectKind.ARRAY_PARENT, ObjectKind.SUBJOB)


def _make_manager_layout(command: ManagerCommand, name: str) -> Struct:
    return Struct(
        Default(Integer, command), Default(Integer, ObjectKind.JOB), name / Text, "attributes" / AttributeList
    )


@dataclass(frozen=True)
class Request:
    layout: ClassVar[Struct] = Struct()
    reply_type: ClassVar[type[replies.Reply]] = replies.EmptyReply
    listed_kinds: ClassVar[tuple[ObjectKind, ...]] = ()
    """The kinds of object that a status reply may contain."""
    extension: str | None = field(default=None, kw_only=True)


class Connect(Request):
    pass


class Disconnect(Request):
    """Has no extension and gets no reply."""


@dataclass(frozen=True)
class AuthenticateUser(Request):
    """TORQUE: sent from a privileged port to authenticate the connection whose source port is `port`."""

    layout = Struct("port" / Integer)
    port: int


@dataclass(frozen=True)
class AuthenticateMunge(Request):
    layout = Struct("port" / Integer, "credential" / Text)
    port: int
    credential: str


@dataclass(frozen=True)
class Authenticate(Request):
    """OpenPBS: `method` is `resvport`, with the source `port` to authenticate, or `munge`, with port 0."""

    layout = Struct(
        Rebuild(Integer, lambda this: len(encode_text(this.method))),
        "method" / Text,
        ConstantInteger(0, "the length of the encryption method"),
        "port" / Integer,
    )
    method: str
    port: int = 0


@dataclass(frozen=True)
class StatusRequest(Request):
    """An empty `name` selects all objects, and empty `attributes` selects all attributes."""

    layout = Struct("name" / Text, "attributes" / AttributeList)
    reply_type = replies.StatusReply
    name: str = ""
    attributes: Attributes = ()


class StatusServer(StatusRequest):
    listed_kinds = (ObjectKind.SERVER,)


class StatusQueue(StatusRequest):
    listed_kinds = (ObjectKind.QUEUE,)


class StatusNode(StatusRequest):
    listed_kinds = (ObjectKind.NODE,)


class StatusJob(StatusRequest):
    listed_kinds = _JOB_KINDS


class StatusReservation(StatusRequest):
    listed_kinds = (ObjectKind.RESERVATION,)


class StatusScheduler(StatusRequest):
    listed_kinds = (ObjectKind.SCHEDULER,)


class StatusResource(StatusRequest):
    listed_kinds = (ObjectKind.RESOURCE,)


@dataclass(frozen=True)
class SelectStatus(Request):
    layout = Struct("criteria" / AttributeList, "attributes" / AttributeList)
    reply_type = replies.StatusReply
    listed_kinds = _JOB_KINDS
    criteria: Attributes = ()
    attributes: Attributes = ()


@dataclass(frozen=True)
class SelectFullStatus(Request):
    """TORQUE's SelStat, whose reply always has all attributes."""

    layout = Struct("criteria" / AttributeList)
    reply_type = replies.StatusReply
    listed_kinds = _JOB_KINDS
    criteria: Attributes = ()


@dataclass(frozen=True)
class SelectJobs(Request):
    layout = Struct("criteria" / AttributeList)
    reply_type = replies.SelectReply
    criteria: Attributes = ()


@dataclass(frozen=True)
class RunJob(Request):
    """The reply follows once the first node has accepted the job. `hosts` is a TORQUE host list or an exec_vnode."""

    layout = Struct("job" / Text, "hosts" / Text, _UNUSED)
    job: str
    hosts: str = ""


class AsyncRunJob(RunJob):
    """The reply follows once the server has allocated the nodes."""


class UnansweredRunJob(RunJob):
    """OpenPBS: gets no reply, even on error."""


@dataclass(frozen=True)
class JobChange(Request):
    layout = _make_manager_layout(ManagerCommand.SET, "job")
    job: str
    attributes: Attributes = ()


class ModifyJob(JobChange):
    pass


class AsyncModifyJob(ModifyJob):
    """TORQUE replies twice, and OpenPBS does not reply."""


class HoldJob(JobChange):
    pass


class ReleaseJob(JobChange):
    pass


class DeleteJob(JobChange):
    """OpenPBS may delete the job and never reply: use DeleteJobList there."""

    layout = _make_manager_layout(ManagerCommand.DELETE, "job")


@dataclass(frozen=True)
class JobRequest(Request):
    layout = Struct("job" / Text)
    job: str


class RerunJob(JobRequest):
    pass


class LocateJob(JobRequest):
    reply_type = replies.LocateReply


class ReadyToCommit(JobRequest):
    reply_type = replies.ReadyReply


class Commit(JobRequest):
    reply_type = replies.CommittedReply


class Commit2(Commit):
    pass


@dataclass(frozen=True)
class SignalJob(Request):
    layout = Struct("job" / Text, "signal" / Text)
    job: str
    signal: str


@dataclass(frozen=True)
class JobListRequest(Request):
    layout = Struct("jobs" / CountedList(Text))
    jobs: tuple[str, ...]


class PreemptJobs(JobListRequest):
    reply_type = replies.PreemptReply


class DeleteJobList(JobListRequest):
    """Put only one id in `jobs`: a mix of existing and unknown ids can crash the server."""

    reply_type = replies.DeleteReply


@dataclass(frozen=True)
class ResourceQuery(Request):
    layout = Struct(_UNUSED, "queries" / CountedList(Text))
    reply_type = replies.ResourceReply
    queries: tuple[str, ...]


@dataclass(frozen=True)
class Manager(Request):
    layout = Struct("command" / Integer, "kind" / Integer, "name" / Text, "attributes" / AttributeList)
    command: int
    kind: int
    name: str = ""
    attributes: Attributes = ()


@dataclass(frozen=True)
class Submission(Request):
    layout = Struct("job" / Text, "queue" / Text, "attributes" / AttributeList)
    job: str = ""
    queue: str = ""
    attributes: Attributes = ()


class QueueJob(Submission):
    """OpenPBS commits at once, with a CommittedReply, when no script is to follow."""

    reply_type = replies.JobReply


class QueueJob2(QueueJob):
    pass


class SubmitReservation(Submission):
    reply_type = replies.TextReply


@dataclass(frozen=True)
class JobScript(Request):
    layout = Struct(
        "sequence" / Integer,
        _UNUSED,
        Rebuild(Integer, lambda this: len(encode_text(this.script))),
        "job" / Text,
        "script" / Text,
    )
    sequence: int
    job: str
    script: str


class JobScript2(JobScript):
    pass


@dataclass(frozen=True)
class ConfirmReservation(Request):
    """`extension` is CONFIRM_SUCCESS or CONFIRM_FAIL. A `start` of 0 leaves the start time unchanged."""

    layout = Struct("reservation" / Text, "hosts" / Text, "start" / Integer)
    reservation: str
    hosts: str
    start: int = 0


CONFIRM_SUCCESS = "PBS_RESV_CONFIRM_SUCCESS:partition=pbs-default"
CONFIRM_FAIL = "PBS_RESV_CONFIRM_FAIL"


@dataclass(frozen=True)
class DeleteReservation(Request):
    layout = _make_manager_layout(ManagerCommand.DELETE, "reservation")
    reservation: str
    attributes: Attributes = ()


@dataclass(frozen=True)
class RegisterScheduler(Request):
    layout = Struct("name" / Text)
    name: str = "default"


@dataclass(frozen=True)
class DeferredReply(Request):
    """The scheduler's reply to a `qrun` that named no hosts."""

    layout = Struct(Default(Integer, 11), "job" / Text, "code" / Integer, "text" / OptionalText)
    job: str
    code: int = 0
    text: str | None = None


# OpenPBS expects an attribute list after the criteria, and ignores it.
OPENPBS_SELECT_LAYOUT = Struct("criteria" / AttributeList, Default(AttributeList, ()))
