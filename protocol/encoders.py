"""Encoders for requests and replies."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from construct import Default, Renamed, Struct

from protocol.dialects import Dialect
from protocol.dis import DisField, OptionalText
from protocol.frames import encode_frame
from protocol.replies import REPLY_LAYOUTS, STATUS_CHOICE, EmptyReply, Reply, StatusReply
from protocol.requests import Disconnect, Request
from protocol.status import encode_object

type _BodyEncoder = Callable[[Mapping[str, Any]], bytes]
_CHOICE_BY_REPLY_TYPE = {reply_type: choice for choice, (reply_type, _) in REPLY_LAYOUTS.items()}


@lru_cache(maxsize=256)
def _prepare_request(dialect: Dialect, request_type: type[Request], user: str) -> tuple[bytes, _BodyEncoder]:
    """Return the encoded header and the body encoder for `request_type`."""
    if request_type not in dialect.request_numbers:
        raise ValueError(f"{dialect.name} has no {request_type.__name__} request")
    header: bytes = dialect.request_header.build({"number": dialect.request_numbers[request_type], "user": user})
    return header, _compile_layout(dialect.layout(request_type))


@lru_cache(maxsize=256)
def _encode_reply_header(dialect: Dialect, code: int, auxiliary: int, choice: int, more: bool = False) -> bytes:
    return bytes(dialect.reply_header.build({"code": code, "auxiliary": auxiliary, "choice": choice, "more": more}))


def _compile_layout(layout: Struct) -> _BodyEncoder:
    """Return an encoder for `layout` that avoids construct's contexts, which cost ten times as much as the fields."""
    steps: list[tuple[bytes, str, Callable[[Any], bytes]]] = []
    constant_bytes = b""
    for field in layout.subcons:
        if isinstance(field, Renamed) and isinstance(field.subcon, DisField):
            steps.append((constant_bytes, field.name, field.subcon.encode_value))
            constant_bytes = b""
        elif isinstance(field, Default):
            constant_bytes += field.build(None)
        else:
            return lambda values: bytes(layout.build(values))
    return lambda values: b"".join([prefix + encode(values[name]) for prefix, name, encode in steps]) + constant_bytes


def _frame_message(dialect: Dialect, message: bytes) -> bytes:
    return encode_frame(message) if dialect.framed else message


def encode_request(dialect: Dialect, user: str, request: Request) -> bytes:
    request_type: type = type(request)
    message, encode_body = _prepare_request(dialect, request_type, user)
    if request_type is not Disconnect:
        message += encode_body(vars(request)) + OptionalText.encode_value(request.extension)
    return _frame_message(dialect, message)


def encode_reply(dialect: Dialect, reply: Reply) -> bytes:
    if isinstance(reply, StatusReply):
        objects = [encode_object(status.kind, status.name, status.attributes) for status in reply.objects]
        return _encode_status_part(dialect, objects, code=reply.code, auxiliary=reply.auxiliary)
    choice = _CHOICE_BY_REPLY_TYPE[type(reply)]
    message = _encode_reply_header(dialect, reply.code, reply.auxiliary, choice)
    if not isinstance(reply, EmptyReply):
        message += REPLY_LAYOUTS[choice][1].build(vars(reply))
    return _frame_message(dialect, message)


def encode_status(dialect: Dialect, objects: Sequence[bytes], part_size: int | None = None) -> bytes:
    """Return a status reply with the encoded `objects`, in parts of `part_size` objects if `dialect` is framed."""
    if not (dialect.framed and part_size and objects):
        return _encode_status_part(dialect, objects)
    return b"".join(
        _encode_status_part(dialect, objects[start : start + part_size], more=start + part_size < len(objects))
        for start in range(0, len(objects), part_size)
    )


def _encode_status_part(
    dialect: Dialect, objects: Sequence[bytes], *, code: int = 0, auxiliary: int = 0, more: bool = False
) -> bytes:
    header = _encode_reply_header(dialect, code, auxiliary, STATUS_CHOICE, more)
    encoded_count = REPLY_LAYOUTS[STATUS_CHOICE][1].build({"count": len(objects)})
    return _frame_message(dialect, b"".join([header, encoded_count, *objects]))
