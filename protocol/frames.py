"""OpenPBS's frames and scheduler commands, and TORQUE's wake-ups."""

from enum import IntEnum
from typing import NamedTuple

from construct import Byte, Const, If, Int32ub, Struct, this

from protocol.dis import MAX_MESSAGE_BYTES, IncompleteError, Integer, ProtocolError, Text

_MAGIC = b"PKTV1\0"
_FRAME_HEADER = Struct(Const(_MAGIC), "kind" / Byte, "length" / Int32ub).compile()
FRAME_HEADER_BYTES = 11


class FrameKind(IntEnum):
    """Meaningful only during munge authentication. In other frames, servers send arbitrary values."""

    MESSAGE = 0
    CREDENTIAL = 1
    REFUSED = 2
    ACCEPTED = 3


class Frame(NamedTuple):
    kind: int
    payload: bytes


def encode_frame(payload: bytes, kind: int = FrameKind.MESSAGE) -> bytes:
    header: bytes = _FRAME_HEADER.build({"kind": kind, "length": len(payload)})
    return header + payload


def read_frame(data: bytes) -> Frame:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ProtocolError(f"a frame starts with {data[: len(_MAGIC)]!r}, not {_MAGIC!r}", 0)
    if len(data) < FRAME_HEADER_BYTES:
        raise IncompleteError(len(data) + 1)
    header = _FRAME_HEADER.parse(data[:FRAME_HEADER_BYTES])
    if header.length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a frame of {header.length} bytes exceeds the maximum of {MAX_MESSAGE_BYTES}", 7)
    end = FRAME_HEADER_BYTES + header.length
    if len(data) < end:
        raise IncompleteError(end)
    return Frame(header.kind, data[FRAME_HEADER_BYTES:end])


class Trigger(IntEnum):
    """The reason for which a server notifies its scheduler. TORQUE sends these as wake-ups, OpenPBS as commands."""

    CYCLE_DONE = 0
    JOB_QUEUED = 1
    JOB_ENDED = 2
    TIMER = 3
    RECYCLE = 4
    SCHEDULING_ON = 5
    RECONFIGURE = 6
    QUIT = 7
    OPENPBS_FIRST = 9
    TORQUE_FIRST = 10
    RUN_JOB = 11
    RESTART_CYCLE = 16


class SchedulerCommand(NamedTuple):
    trigger: int
    job: str | None = None


COMMAND_LAYOUT = Struct("trigger" / Integer, "job" / If(this.trigger == int(Trigger.RUN_JOB), Text))


def encode_command(command: SchedulerCommand) -> bytes:
    return encode_frame(COMMAND_LAYOUT.build(command._asdict()))


END_OF_CYCLE = encode_command(SchedulerCommand(Trigger.CYCLE_DONE))
WAKEUP_BYTES = 4


def encode_wakeup(trigger: int) -> bytes:
    encoded: bytes = Int32ub.build(trigger)
    return encoded


def decode_wakeup(data: bytes) -> int:
    if len(data) != WAKEUP_BYTES:
        raise ProtocolError(f"a wake-up has {WAKEUP_BYTES} bytes, not {len(data)}", 0)
    trigger: int = Int32ub.parse(data)
    return trigger
