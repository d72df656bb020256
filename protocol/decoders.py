"""Incremental decoders. Pass received bytes to `feed`, then call a `next_*` method until it returns None.

After a `ProtocolError` the position in the stream is unknown, so the connection and its decoder must be discarded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from construct import Struct

from protocol.blocks import NOTHING_VOLATILE, Volatile
from protocol.dialects import Dialect
from protocol.dis import MAX_MESSAGE_BYTES, Cursor, IncompleteError, OptionalText, ProtocolError
from protocol.encoders import encode_reply
from protocol.frames import COMMAND_LAYOUT, FRAME_HEADER_BYTES, Frame, SchedulerCommand, read_frame
from protocol.listings import ListingReader
from protocol.replies import REPLY_LAYOUTS, STATUS_CHOICE, EmptyReply, Reply, StatusReply
from protocol.requests import Disconnect, Request
from protocol.status import StatusObject

_ACKNOWLEDGEMENT = EmptyReply()


def _parse_fields(layout: Struct, cursor: Cursor) -> dict[str, Any]:
    fields = dict(layout.parse_stream(cursor))
    del fields["_io"]
    return fields


def _parse_frame(cursor: Cursor) -> Frame:
    frame = read_frame(cursor.data)
    cursor.position = FRAME_HEADER_BYTES + len(frame.payload)
    return frame


class _Decoder:
    def __init__(self, framed: bool) -> None:
        self._framed = framed
        self._chunks: list[bytes] = []
        self._buffered_byte_count = 0
        self._required_byte_count = 1
        self._offset = 0
        """The position of the buffer's first byte in the current message."""

    @property
    def pending(self) -> int:
        """The number of fed bytes that belong to no returned message."""
        return self._buffered_byte_count + self._offset

    def feed(self, data: bytes | bytearray) -> None:
        self._chunks.append(bytes(data))
        self._buffered_byte_count += len(data)

    def next_frame(self) -> Frame | None:
        """Return the next OpenPBS frame without decoding its payload."""
        frame = self._parse_buffer(_parse_frame)
        if frame is not None:
            self._offset = 0
        return frame

    def _parse_buffer[Message](self, parse: Callable[[Cursor], Message]) -> Message | None:
        """Apply `parse` to the buffer and discard the consumed bytes. Return None if more bytes are required."""
        if self._buffered_byte_count < self._required_byte_count:
            return None
        cursor = Cursor(b"".join(self._chunks))
        try:
            message = parse(cursor)
            consumed_count, self._required_byte_count = cursor.position, 1
        except IncompleteError as error:
            if self._offset + error.required_byte_count > MAX_MESSAGE_BYTES:
                error_message = f"a message exceeds the maximum of {MAX_MESSAGE_BYTES} bytes"
                raise ProtocolError(error_message, self._offset) from None
            message, consumed_count = None, self._get_consumed_byte_count()
            self._required_byte_count = error.required_byte_count - consumed_count
        except ProtocolError as error:
            raise type(error)(error.problem, self._offset + error.offset) from None
        self._offset += consumed_count
        self._buffered_byte_count -= consumed_count
        self._chunks = [cursor.data[consumed_count:]] if self._buffered_byte_count else []
        cursor.release_buffer()
        return message

    def _get_consumed_byte_count(self) -> int:
        """Return how many buffered bytes of an incomplete message need not be parsed again."""
        return 0

    def _take_part[Message](self, parse: Callable[[Cursor], Message]) -> Message | None:
        """Apply `parse` to the next frame's payload, or to the buffer if the dialect has no frames."""
        if not self._framed:
            return self._parse_buffer(parse)
        frame = self._parse_buffer(_parse_frame)
        if frame is None:
            return None
        cursor = Cursor(frame.payload)
        try:
            return parse(cursor)
        except IncompleteError:
            raise ProtocolError("the frame ends inside its message", self._offset) from None
        except ProtocolError as error:
            raise type(error)(error.problem, self._offset - len(frame.payload) + error.offset) from None
        finally:
            cursor.release_buffer()

    def _take_message[Message](self, parse: Callable[[Cursor], Message]) -> Message | None:
        message = self._take_part(parse)
        if message is not None:
            self._offset = 0
        return message


class UnknownRequestError(ProtocolError):
    """The header is valid, but the dialect does not define its request number, so the body cannot be parsed."""


class ReceivedRequest(NamedTuple):
    user: str
    request: Request


class RequestDecoder(_Decoder):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect.framed)
        self._dialect = dialect

    def next_request(self) -> ReceivedRequest | None:
        return self._take_message(self._parse_request)

    def _parse_request(self, cursor: Cursor) -> ReceivedRequest:
        header = self._dialect.request_header.parse_stream(cursor)
        request_type = self._dialect.request_types.get(header.number)
        if request_type is None:
            raise UnknownRequestError(f"{self._dialect.name} has no request {header.number}", cursor.position)
        if request_type is Disconnect:
            return ReceivedRequest(header.user, Disconnect())
        fields = _parse_fields(self._dialect.layout(request_type), cursor)
        extension, cursor.position = OptionalText.read_value(cursor.data, cursor.position)
        return ReceivedRequest(header.user, request_type(**fields, extension=extension))


class CommandDecoder(_Decoder):
    """Decodes either direction of a registered OpenPBS scheduler's secondary connection."""

    def __init__(self) -> None:
        super().__init__(framed=True)

    def next_command(self) -> SchedulerCommand | None:
        return self._take_message(lambda cursor: SchedulerCommand(**_parse_fields(COMMAND_LAYOUT, cursor)))


class ReplyDecoder(_Decoder):
    """Decodes replies. A listing in several parts is returned as one reply, or as the error reply that ends it."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect.framed)
        self._dialect = dialect
        self._acknowledgement_chunks = [encode_reply(dialect, _ACKNOWLEDGEMENT)]
        self._previous: Sequence[StatusObject] = ()
        self._volatile = NOTHING_VOLATILE
        self._listing_reader: ListingReader | None = None
        self._header: dict[str, int] = {}
        self._header_bytes = b""

    def compare_with(self, previous: Sequence[StatusObject], volatile: Volatile = NOTHING_VOLATILE) -> None:
        """Let the next reply reuse `previous`, the `objects` of a reply that was decoded with the same patterns."""
        self._previous, self._volatile = previous, volatile

    def next_reply(self) -> Reply | None:
        # Most replies are plain acknowledgements, which need no parsing.
        if not self._offset and self._chunks == self._acknowledgement_chunks:
            self._chunks, self._buffered_byte_count, self._required_byte_count = [], 0, 1
            self.compare_with(())
            return _ACKNOWLEDGEMENT
        while (reply := self._take_part(self._parse_reply)) is not None:
            if isinstance(reply, Reply):
                self._offset, self._listing_reader = 0, None
                self.compare_with(())
                return reply
        return None

    def _get_consumed_byte_count(self) -> int:
        reader = self._listing_reader
        return reader.position if reader and reader.remaining_count else 0

    def _parse_reply(self, cursor: Cursor) -> Reply | ListingReader:
        reply = self._parse_part(cursor)
        if self._framed and cursor.position < len(cursor.data):
            raise ProtocolError("the frame has trailing bytes after its reply", cursor.position)
        return reply

    def _parse_header(self, cursor: Cursor) -> dict[str, int]:
        start = cursor.position
        # Nearly every header equals the previous one.
        if self._header_bytes and cursor.data.startswith(self._header_bytes, start):
            cursor.position += len(self._header_bytes)
        else:
            self._header = _parse_fields(self._dialect.reply_header, cursor)
            self._header_bytes = cursor.data[start : cursor.position]
        return self._header

    def _parse_part(self, cursor: Cursor) -> Reply | ListingReader:
        """Return the reply at `cursor`, or the listing's reader if more parts of the listing follow."""
        reader, header = self._listing_reader, self._header
        if reader is None or not reader.remaining_count:
            header = self._parse_header(cursor)
            if header["choice"] not in REPLY_LAYOUTS:
                raise ProtocolError(f"there is no reply choice {header['choice']}", cursor.position)
            reply_type, layout = REPLY_LAYOUTS[header["choice"]]
            fields = _parse_fields(layout, cursor)
            if header["choice"] != STATUS_CHOICE:
                return reply_type(**fields, code=header["code"], auxiliary=header["auxiliary"])
            reader = self._listing_reader = reader or ListingReader(self._previous, self._volatile)
            reader.remaining_count = fields["count"]
        reader.read_objects(cursor.data, cursor.position)
        cursor.position = reader.position
        if header.get("more"):
            return reader
        removed, code, auxiliary = reader.finish_listing(), header["code"], header["auxiliary"]
        return StatusReply(reader.objects, reader.changed, removed, reader.rearranged, code=code, auxiliary=auxiliary)
