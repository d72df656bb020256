"""Encoders and decoders for the batch protocols of TORQUE and OpenPBS. This package does no I/O."""

from protocol import replies, requests
from protocol.attributes import Attribute, Operator, assignments, encode_attribute, wanted
from protocol.blocks import NOTHING_VOLATILE, Volatile
from protocol.decoders import (
    CommandDecoder,
    ReceivedRequest,
    ReplyDecoder,
    RequestDecoder,
    UnknownRequestError,
)
from protocol.dialects import (
    DIALECTS,
    OPENPBS,
    TORQUE_2_1,
    TORQUE_2_5,
    TORQUE_2_5_0,
    TORQUE_6_1,
    Dialect,
    dialect_of_first_reply,
    refine_dialect,
)
from protocol.dis import ProtocolError
from protocol.encoders import encode_reply, encode_request, encode_status
from protocol.failures import Blame, Failure
from protocol.frames import (
    END_OF_CYCLE,
    WAKEUP_BYTES,
    Frame,
    FrameKind,
    SchedulerCommand,
    Trigger,
    decode_wakeup,
    encode_command,
    encode_frame,
    encode_wakeup,
)
from protocol.replies import Reply
from protocol.requests import Request
from protocol.status import ObjectKind, StatusObject, encode_object, encode_object_head

__all__ = [
    "DIALECTS",
    "END_OF_CYCLE",
    "NOTHING_VOLATILE",
    "OPENPBS",
    "TORQUE_2_1",
    "TORQUE_2_5",
    "TORQUE_2_5_0",
    "TORQUE_6_1",
    "WAKEUP_BYTES",
    "Attribute",
    "Blame",
    "CommandDecoder",
    "Dialect",
    "Failure",
    "Frame",
    "FrameKind",
    "ObjectKind",
    "Operator",
    "ProtocolError",
    "ReceivedRequest",
    "Reply",
    "ReplyDecoder",
    "Request",
    "RequestDecoder",
    "SchedulerCommand",
    "StatusObject",
    "Trigger",
    "UnknownRequestError",
    "Volatile",
    "assignments",
    "decode_wakeup",
    "dialect_of_first_reply",
    "encode_attribute",
    "encode_command",
    "encode_frame",
    "encode_object",
    "encode_object_head",
    "encode_reply",
    "encode_request",
    "encode_status",
    "encode_wakeup",
    "refine_dialect",
    "replies",
    "requests",
    "wanted",
]
