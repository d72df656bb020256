"""A listing (the objects of a status reply), stored with its bytes for comparison with the next poll.

An object's bytes are stored as a *prefix*, which ends at its first volatile attribute, and one *segment* for each
volatile attribute. Objects are grouped into blocks, so that an unchanged block costs a single comparison.
"""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from protocol.attributes import compile_header_pattern
from protocol.dis import decode_text
from protocol.status import StatusObject

MIN_OBJECTS_PER_BLOCK = 16
"""A larger block is faster to compare and slower to split."""
_MAX_CACHED_HEADERS = 20_000


class Volatile(NamedTuple):
    """Attributes whose values may change without their object counting as changed."""

    marks: Mapping[str, Sequence[re.Pattern[bytes]]] = {}
    """By volatile key. The object is changed if the text that a pattern (or its group) matched is no longer in the
    value, or if the first pattern did not match."""
    followed: bool = True
    """Whether the new values are stored in the object's `attributes`."""
    triggers: Sequence[bytes] = ()
    """An object counts as changed in every reply in which a volatile value contains one of these."""


NOTHING_VOLATILE = Volatile()

type VolatileSegment = tuple[str, int, dict[bytes, int], tuple[str, ...], bytes]
"""The key, the header size, value lengths by header, the stable substrings, and the bytes up to the next segment."""


@lru_cache(maxsize=1024)  # Segments that objects share stay in the CPU cache.
def get_volatile_segment(key: str, header_size: int, stable_texts: tuple[str, ...], suffix: bytes) -> VolatileSegment:
    return key, header_size, _get_length_cache(key), stable_texts, suffix


@lru_cache(maxsize=16)
def _get_length_cache(key: str) -> dict[bytes, int]:
    return {}


def _locate_value(key: str, data: bytes, position: int) -> tuple[int, int]:
    """Return the start and end of the value of the attribute at `position`, or zeros if its key is not `key`."""
    if (header := compile_header_pattern(key).match(data, position)) is None:
        return 0, 0
    length_cache = _get_length_cache(key)
    if len(length_cache) > _MAX_CACHED_HEADERS:
        length_cache.clear()
    length = length_cache[header[0]] = int(header[header.lastindex or 0])
    return header.end(), header.end() + length


@dataclass(slots=True, eq=False)
class ListingBlock:
    objects: list[StatusObject]
    prefixes: bytes
    prefix_sizes: array[int]
    segments: list[tuple[VolatileSegment, ...]]
    has_volatile_attributes: bool = True

    def get_prefixes(self, start: int, stop: int) -> memoryview:
        offset = sum(self.prefix_sizes[:start])
        return memoryview(self.prefixes)[offset : offset + sum(self.prefix_sizes[start:stop])]

    def copy_range(self, start: int, stop: int) -> ListingBlock:
        rows, prefixes = slice(start, stop), bytes(self.get_prefixes(start, stop))
        return ListingBlock(self.objects[rows], prefixes, self.prefix_sizes[rows], self.segments[rows])

    def match_objects(self, data: bytes, position: int, index: int, stop: int, volatile: Volatile) -> tuple[int, int]:
        """Compare the objects from `index` to `stop` with `data` at `position`.

        Return the index of the first that differs or was not compared, and its position in `data`.
        """
        update_values, triggers = volatile.followed, volatile.triggers
        prefixes, startswith, offset = self.prefixes, data.startswith, sum(self.prefix_sizes[:index])
        can_compare_at_once = not self.has_volatile_attributes and stop >= len(self.objects)
        if can_compare_at_once and startswith(memoryview(prefixes)[offset:], position):
            return len(self.objects), position + len(prefixes) - offset
        for prefix_size in self.prefix_sizes[index:stop]:
            if not startswith(prefixes[offset : offset + prefix_size], position):
                break
            end = position + prefix_size
            for key, header_size, length_cache, stable_texts, suffix in self.segments[index]:
                value_start = end + header_size
                if length := length_cache.get(data[end:value_start]):
                    end = value_start + length
                else:
                    value_start, end = _locate_value(key, data, end)
                if not (end and startswith(suffix, end)):
                    return index, position
                for trigger in triggers:
                    if data.find(trigger, value_start, end) >= 0:
                        return index, position
                if stable_texts or update_values:
                    value = decode_text(data[value_start:end])
                    for stable_text in stable_texts:
                        if stable_text not in value:
                            return index, position
                    if update_values:
                        self.objects[index].attributes[key] = value
                end += len(suffix)
            index, offset, position = index + 1, offset + prefix_size, end
        return index, position


class Listing(Sequence[StatusObject]):
    """A sequence of objects that one `ListingReader` fills and that is not modified afterwards."""

    def __init__(self) -> None:
        self.blocks: list[ListingBlock] = []
        self._length = 0
        self._begin_block()

    def _begin_block(self) -> None:
        self._open_block = ListingBlock([], b"", array("I"), [])
        self._prefixes: list[bytes | memoryview] = []

    def add_object(self, status: StatusObject, prefix: bytes, segments: tuple[VolatileSegment, ...]) -> None:
        block = self._open_block
        block.objects.append(status)
        block.prefix_sizes.append(len(prefix))
        block.segments.append(segments)
        self._prefixes.append(prefix)
        if len(block.objects) >= 2 * MIN_OBJECTS_PER_BLOCK:
            self.end_block()

    def add_range(self, source: ListingBlock, start: int, stop: int) -> None:
        """Append the objects of `source` from `start` to `stop`. A complete block is shared, not copied."""
        if not self._prefixes and stop - start == len(source.objects) >= MIN_OBJECTS_PER_BLOCK:
            self.blocks.append(source)
            self._length += stop
            return
        block = self._open_block
        block.objects += source.objects[start:stop]
        block.prefix_sizes += source.prefix_sizes[start:stop]
        block.segments += source.segments[start:stop]
        self._prefixes.append(source.get_prefixes(start, stop))
        # Ending a block where `source` ends allows the next block to be shared.
        if len(block.objects) >= MIN_OBJECTS_PER_BLOCK * (1 if stop == len(source.objects) else 2):
            self.end_block()

    def end_block(self) -> None:
        if self._prefixes:
            block = self._open_block
            block.prefixes, block.has_volatile_attributes = b"".join(self._prefixes), any(block.segments)
            self.blocks.append(block)
            self._length += len(block.objects)
            self._begin_block()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[StatusObject]:
        return chain.from_iterable(block.objects for block in self.blocks)

    @cached_property
    def _objects(self) -> list[StatusObject]:
        return list(self)

    def __getitem__(self, index: Any) -> Any:
        return self._objects[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._objects == list(other)

    def __repr__(self) -> str:
        return repr(self._objects)
