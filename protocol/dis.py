"""DIS ("data is strings"), the encoding that every dialect shares: integers, strings and counted lists.

An integer is a sign and digits, preceded recursively by its digit count if that is not 1: 15001 is `5+15001`.
A string is its length and then its bytes.

Each reader takes a buffer and a position, and returns a value and the next position. It raises `IncompleteError` if
the buffer ends too early, and `ProtocolError` if the bytes are invalid. Lengths and counts are checked against their
maximum before anything is allocated.
"""

from collections.abc import Sequence
from typing import Any, BinaryIO

from construct import Construct

MAX_DIGITS = 20
MAX_STRING_BYTES = 16 * 2**20
MAX_ATTRIBUTES = 65_536
MAX_LIST_ITEMS = 10_000_000
MAX_MESSAGE_BYTES = 2**30

_MAX_DIGIT_COUNT_PREFIXES = 3
_MIN_INTEGER_BYTES = 2
_PLUS, _MINUS, _ZERO = b"+-0"


class ProtocolError(ValueError):
    """The bytes are not a valid message. `offset` counts from the message's first byte."""

    def __init__(self, problem: str, offset: int) -> None:
        super().__init__(problem, offset)
        self.problem = problem
        self.offset = offset

    def __str__(self) -> str:
        return f"{self.problem} at byte {self.offset}"


class IncompleteError(Exception):
    """Parsing needs a buffer of at least `required_byte_count` bytes. The decoders catch this exception."""

    def __init__(self, required_byte_count: int) -> None:
        self.required_byte_count = required_byte_count


def _format_integer(value: int) -> bytes:
    digits = b"%d" % abs(value)
    encoded = (b"-" if value < 0 else b"+") + digits
    while len(digits) > 1:
        digits = b"%d" % len(digits)
        encoded = digits + encoded
    return encoded


_ENCODED_INTEGERS = tuple(_format_integer(value) for value in range(1000))
_DECODED_INTEGERS = {_ENCODED_INTEGERS[value]: value for value in range(100)}


def encode_integer(value: int) -> bytes:
    return _ENCODED_INTEGERS[value] if 0 <= value < 1000 else _format_integer(value)


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode_string(value: str) -> bytes:
    data = encode_text(value)
    return encode_integer(len(data)) + data


def _read_digits(data: bytes, position: int, digit_count: int) -> int:
    digits = data[position : position + digit_count]
    if digits and not digits.isdigit():
        raise ProtocolError(f"expected digits, found {digits!r}", position)
    if len(digits) < digit_count:
        raise IncompleteError(position + digit_count)
    return int(digits)


def read_integer(data: bytes, position: int) -> tuple[int, int]:
    if (value := _DECODED_INTEGERS.get(data[position : position + 2])) is not None:
        return value, position + 2
    if (value := _DECODED_INTEGERS.get(data[position : position + 4])) is not None:
        return value, position + 4
    start = position
    digit_count = 1
    for _ in range(_MAX_DIGIT_COUNT_PREFIXES + 1):
        if position >= len(data):
            raise IncompleteError(position + 1)
        first_byte = data[position]
        if first_byte in (_PLUS, _MINUS):
            value = _read_digits(data, position + 1, digit_count)
            return (value if first_byte == _PLUS else -value), position + 1 + digit_count
        if first_byte == _ZERO:
            raise ProtocolError("a digit count starts with zero", position)
        position, digit_count = position + digit_count, _read_digits(data, position, digit_count)
        if digit_count > MAX_DIGITS:
            raise ProtocolError(f"an integer of {digit_count} digits exceeds the maximum of {MAX_DIGITS}", start)
    raise ProtocolError("an integer has too many digit counts", start)


def read_count(data: bytes, position: int, maximum: int, description: str) -> tuple[int, int]:
    """Read an integer from 0 to `maximum`. `description` names it in error messages."""
    count, end = read_integer(data, position)
    if count <= 0 and _MINUS in data[position:end]:
        raise ProtocolError(f"{description} is negative", position)
    if count > maximum:
        raise ProtocolError(f"{description} of {count} exceeds the maximum of {maximum}", position)
    return count, end


def read_flag(data: bytes, position: int) -> tuple[int, int]:
    return read_count(data, position, 1, "a flag")


def read_string(data: bytes, position: int, max_bytes: int = MAX_STRING_BYTES) -> tuple[str, int]:
    length, start = read_count(data, position, max_bytes, "a string length")
    end = start + length
    if end > len(data):
        raise IncompleteError(end)
    return decode_text(data[start:end]), end


class Cursor:
    """A buffer and a position. It is the stream that a `DisField` parses from, without copying."""

    __slots__ = ("data", "position")

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def release_buffer(self) -> None:
        """Drop `data`, which the reference cycles in construct's contexts would keep until garbage collection."""
        self.data = b""


class DisField(Construct):  # type: ignore[misc]
    """A construct that is defined by `read_value` and `encode_value`."""

    def read_value(self, data: bytes, position: int) -> tuple[Any, int]:
        raise NotImplementedError

    def encode_value(self, value: Any) -> bytes:
        raise NotImplementedError

    def _parse(self, stream: Cursor, context: object, path: str) -> Any:
        value, stream.position = self.read_value(stream.data, stream.position)
        return value

    def _build(self, value: Any, stream: BinaryIO, context: object, path: str) -> Any:
        stream.write(self.encode_value(value))
        return value


class _Integer(DisField):
    read_value = staticmethod(read_integer)
    encode_value = staticmethod(encode_integer)


class BoundedInteger(DisField):
    encode_value = staticmethod(encode_integer)

    def __init__(self, maximum: int, description: str) -> None:
        super().__init__()
        self.maximum = maximum
        self.description = description

    def read_value(self, data: bytes, position: int) -> tuple[int, int]:
        return read_count(data, position, self.maximum, self.description)


class ConstantInteger(DisField):
    def __init__(self, value: int, description: str) -> None:
        super().__init__()
        self.value = value
        self.description = description
        self.flagbuildnone = True

    def read_value(self, data: bytes, position: int) -> tuple[int, int]:
        value, end = read_integer(data, position)
        if value != self.value:
            raise ProtocolError(f"{self.description} is {value}, not {self.value}", position)
        return value, end

    def encode_value(self, value: object) -> bytes:
        return encode_integer(self.value)


class BoundedText(DisField):
    encode_value = staticmethod(encode_string)

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self.max_bytes = max_bytes

    def read_value(self, data: bytes, position: int) -> tuple[str, int]:
        return read_string(data, position, self.max_bytes)


class _OptionalText(DisField):
    def read_value(self, data: bytes, position: int) -> tuple[str | None, int]:
        is_present, position = read_flag(data, position)
        return read_string(data, position) if is_present else (None, position)

    def encode_value(self, value: str | None) -> bytes:
        return b"+0" if value is None else b"+1" + encode_string(value)


class FieldTuple(DisField):
    """Consecutive `fields`, read as one tuple."""

    def __init__(self, *fields: DisField) -> None:
        super().__init__()
        self.fields = fields

    def read_value(self, data: bytes, position: int) -> tuple[tuple[Any, ...], int]:
        values = []
        for field in self.fields:
            value, position = field.read_value(data, position)
            values.append(value)
        return tuple(values), position

    def encode_value(self, value: Sequence[Any]) -> bytes:
        return b"".join(field.encode_value(item) for field, item in zip(self.fields, value, strict=True))


class CountedList(DisField):
    """A count followed by `multiplier` times that many values of `item_field`, read as one tuple."""

    def __init__(self, item_field: DisField, multiplier: int = 1) -> None:
        super().__init__()
        self.item_field = item_field
        self.multiplier = multiplier

    def read_value(self, data: bytes, position: int) -> tuple[tuple[Any, ...], int]:
        item_count, position = read_count(data, position, MAX_LIST_ITEMS, "a list length")
        item_count *= self.multiplier
        items = []
        try:
            for _ in range(item_count):
                item, position = self.item_field.read_value(data, position)
                items.append(item)
        except IncompleteError as error:
            # Requiring the minimum size of the remaining items keeps the number of attempts logarithmic.
            error.required_byte_count += (item_count - len(items) - 1) * _MIN_INTEGER_BYTES
            raise
        return tuple(items), position

    def encode_value(self, value: Sequence[Any]) -> bytes:
        return encode_integer(len(value) // self.multiplier) + b"".join(map(self.item_field.encode_value, value))


Integer = _Integer()
Flag = BoundedInteger(1, "a flag")
Text = BoundedText(MAX_STRING_BYTES)
OptionalText = _OptionalText()
