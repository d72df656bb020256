"""Incremental decoding of the objects of a status reply.

An object whose bytes equal those of the previous poll, apart from the values of volatile attributes, is not decoded:
the previous `StatusObject` is reused.
"""

from collections import deque
from collections.abc import Sequence

from protocol.attributes import AttributeSpan, compile_header_pattern, read_attributes
from protocol.blocks import Listing, ListingBlock, Volatile, VolatileSegment, get_volatile_segment
from protocol.dis import IncompleteError, decode_text, encode_integer, read_integer, read_string
from protocol.patterns import PATTERN_CACHE, StringCache
from protocol.status import ObjectKind, StatusObject

_MAX_SEARCH_PASSES = 20
"""After this many passes over the previous listing in search of moved objects, the remaining ones are decoded."""
_NEAR_BLOCK_COUNT = 2
"""Blocks that are always searched. Usually only a few objects were removed, which needs no name index."""
_UNMATCHABLE_TEXTS = ("\0",)
"""Servers send no NUL, so an object with these stable substrings always counts as changed."""
_COMMON_HEADERS = {
    encode_integer(kind) + encode_integer(name_length): (int(kind), name_length)
    for kind in (ObjectKind.JOB, ObjectKind.NODE)
    for name_length in range(1, 100)
}


def _read_object_header(data: bytes, position: int) -> tuple[int, str, int]:
    """Return the kind and name of the object at `position`, and the next position."""
    for start in (position + 6, position + 4):
        if (header := _COMMON_HEADERS.get(data[position:start])) and (end := start + header[1]) < len(data):
            return header[0], decode_text(data[start:end]), end
    kind, position = read_integer(data, position)
    return kind, *read_string(data, position)


class ListingReader:
    def __init__(self, previous: Sequence[StatusObject], volatile: Volatile) -> None:
        self.objects = Listing()
        self.changed: list[StatusObject] = []
        self.rearranged = not isinstance(previous, Listing)
        self.remaining_count = 0
        self.position = 0
        """The end of the last complete object, also after an exception."""
        self._expected_blocks: deque[ListingBlock] = deque(previous.blocks if isinstance(previous, Listing) else ())
        """The objects of `previous` that have not been matched yet, in the expected order."""
        self._next_index = 0
        """The index of the next expected object in the first expected block."""
        self._expected_names: set[str] | None = None
        self._search_budget = _MAX_SEARCH_PASSES * len(previous)
        self._volatile = volatile
        self._strings = StringCache()

    def finish_listing(self) -> list[StatusObject]:
        """Complete `objects`, and return the objects of the previous listing that are no longer listed."""
        self.objects.end_block()
        if not self._expected_blocks:
            return []
        self.rearranged = True
        self._defer_objects(len(self._expected_blocks[0].objects))
        changed_names = {status.name for status in self.changed}
        unmatched = (status for block in self._expected_blocks for status in block.objects)
        return [status for status in unmatched if status.name not in changed_names]

    def read_objects(self, data: bytes, position: int) -> None:
        """Read `remaining_count` objects from `data` at `position`."""
        self.position, blocks = position, self._expected_blocks
        while True:
            if blocks:
                self._reuse_objects(data)
            if not self.remaining_count:
                return
            kind, name, position = _read_object_header(data, self.position)
            is_expected = blocks and blocks[0].objects[self._next_index].name == name
            if blocks and not is_expected and self._seek_object(name):
                continue
            self._decode_object(data, kind, name, position)
            if is_expected:
                self._set_next_index(self._next_index + 1)
            else:
                self.rearranged = True

    def _set_next_index(self, index: int) -> None:
        self._next_index = index
        if index == len(self._expected_blocks[0].objects):
            self._expected_blocks.popleft()
            self._next_index = 0

    def _defer_objects(self, stop: int) -> None:
        """Move the first block's objects before index `stop` to the end: they were removed, or are listed later."""
        if stop > self._next_index:
            self._expected_blocks.append(self._expected_blocks[0].copy_range(self._next_index, stop))
            self._set_next_index(stop)

    def _reuse_objects(self, data: bytes) -> None:
        """Reuse expected objects for as long as `data` matches them."""
        while self._expected_blocks and self.remaining_count:
            block, start = self._expected_blocks[0], self._next_index
            max_stop = start + self.remaining_count
            stop, self.position = block.match_objects(data, self.position, start, max_stop, self._volatile)
            if stop > start:
                self.objects.add_range(block, start, stop)
                self.remaining_count -= stop - start
                self._set_next_index(stop)
            if stop < len(block.objects):
                unread_byte_count = len(data) - self.position
                # A truncated object that matches so far will probably be reused, so it is not decoded yet.
                is_truncated = self.remaining_count and unread_byte_count < block.prefix_sizes[stop]
                if is_truncated and block.get_prefixes(stop, stop + 1)[:unread_byte_count] == data[self.position :]:
                    raise IncompleteError(len(data) + 1)
                return

    def _seek_object(self, name: str) -> bool:
        """Make the previous object called `name` the next expected one. Return whether it was found."""
        blocks = self._expected_blocks
        for block_index, block in enumerate(blocks):
            if block_index == _NEAR_BLOCK_COUNT and (self._search_budget < 0 or name not in self._get_expected_names()):
                break
            for index in range(0 if block_index else self._next_index, len(block.objects)):
                if block.objects[index].name == name:
                    if block_index:
                        self._defer_objects(len(blocks[0].objects))
                        blocks.rotate(1 - block_index)
                    self._defer_objects(index)
                    self.rearranged = True
                    return True
            if block_index >= _NEAR_BLOCK_COUNT:
                self._search_budget -= len(block.objects)
        return False

    def _get_expected_names(self) -> set[str]:
        if self._expected_names is None:
            self._expected_names = {status.name for block in self._expected_blocks for status in block.objects}
        return self._expected_names

    def _decode_object(self, data: bytes, kind: int, name: str, position: int) -> None:
        volatile_keys = self._volatile.marks
        if result := PATTERN_CACHE.match_attributes(data, position, self._strings, volatile_keys):
            keys, values, spans, end = result
        else:
            key_list, value_list, _, spans, end = read_attributes(data, position, volatile_keys)
            keys, values = tuple(key_list), tuple(value_list)
            PATTERN_CACHE.record_keys(keys, self.remaining_count)
        status = StatusObject(kind, name, keys, values)
        prefix_end, segments = (spans[0][0], self._build_segments(data, spans, end)) if spans else (end, ())
        self.objects.add_object(status, data[self.position : prefix_end], segments)
        self.changed.append(status)
        self.remaining_count -= 1
        self.position = end

    def _build_segments(self, data: bytes, spans: Sequence[AttributeSpan], end: int) -> tuple[VolatileSegment, ...]:
        """Return a segment for each of the volatile `spans` of the object that ends at `end`."""
        segments: tuple[VolatileSegment, ...] = ()
        for start, value_end, key in reversed(spans):
            matches = [pattern.search(data, start, value_end) for pattern in self._volatile.marks[key]]
            stable_texts = tuple([decode_text(match[match.lastindex or 0]) for match in matches if match])
            if matches and not matches[0]:
                stable_texts = _UNMATCHABLE_TEXTS
            header = compile_header_pattern(key).match(data, start)
            header_size = header.end() - start if header else 0
            segments = (get_volatile_segment(key, header_size, stable_texts, data[value_end:end]), *segments)
            end = start
        return segments
