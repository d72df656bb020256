"""A fast path for long listings, in which thousands of objects have the same attribute keys.

A regular expression compiled for those keys extracts all values of an object in one match. It finds the end of a value
heuristically, so a match is accepted only if every declared length agrees. Otherwise `read_attributes` is used.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from protocol.attributes import SMALL_INTEGER_PATTERN, AttributeSpan, encode_key
from protocol.dis import decode_text, encode_integer

_COMPILE_THRESHOLD = 120
"""Decoding this many objects takes about as long as compiling a pattern for them."""
_EARLY_COMPILE_THRESHOLD = 8
"""Applies instead in a long listing, while the cache is not full."""
_MAX_PATTERNS = 12
_MAX_COUNTED_KEY_TUPLES = 1000
_MAX_VALUE_BYTES = 1000

_VALUE = rb"(\d?+\+[^+]*+)\+0"
# Allowing a plus sign in a value is slower, so only the keys that need it do.
_LIST_VALUE = rb"(\d?+\+[^+]*+(?:\+[^+0][^+]*+)*)\+0"
_LIST_KEYS = frozenset({"exec_host", "exec_vnode", "Resource_List.neednodes", "status"})

_LENGTH_PREFIX_BY_SIZE = {len(encode_integer(size)) + size: encode_integer(size) for size in range(_MAX_VALUE_BYTES)}


class StringCache(dict[bytes, str]):
    """Interned values by DIS string. A string whose length prefix is wrong raises KeyError."""

    def __missing__(self, encoded: bytes) -> str:
        length_prefix = _LENGTH_PREFIX_BY_SIZE[len(encoded)]
        if not encoded.startswith(length_prefix):
            raise KeyError(encoded)
        text = self[encoded] = decode_text(encoded[len(length_prefix) :])
        return text


class _ListPattern(NamedTuple):
    keys: tuple[str, ...]
    regex: re.Pattern[bytes]
    index_by_key: dict[str, int]


def _compile_pattern(keys: tuple[str, ...]) -> _ListPattern:
    attribute_patterns = (
        SMALL_INTEGER_PATTERN + re.escape(encode_key(key)[1]) + (_LIST_VALUE if key in _LIST_KEYS else _VALUE)
        for key in keys
    )
    regex = re.compile(re.escape(encode_integer(len(keys))) + b"".join(attribute_patterns))
    return _ListPattern(keys, regex, {key: index for index, key in enumerate(keys)})


class AttributePatternCache:
    """Patterns for the most recent key tuples that occurred frequently."""

    def __init__(self) -> None:
        self._occurrence_counts: Counter[tuple[str, ...]] = Counter()
        self._patterns: list[_ListPattern] = []

    def record_keys(self, keys: tuple[str, ...], remaining_count: int) -> None:
        """Count an object with `keys`, in a listing of which `remaining_count` objects are unread."""
        if len(self._occurrence_counts) > _MAX_COUNTED_KEY_TUPLES:
            self._occurrence_counts.clear()
        self._occurrence_counts[keys] += 1
        compile_early = remaining_count > 2 * _COMPILE_THRESHOLD and len(self._patterns) < _MAX_PATTERNS
        if self._occurrence_counts[keys] >= (_EARLY_COMPILE_THRESHOLD if compile_early else _COMPILE_THRESHOLD):
            del self._occurrence_counts[keys]
            if len(set(keys)) == len(keys) and all(pattern.keys != keys for pattern in self._patterns):
                self._patterns = [_compile_pattern(keys), *self._patterns][:_MAX_PATTERNS]

    def match_attributes(
        self, data: bytes, position: int, strings: StringCache, span_keys: Collection[str]
    ) -> tuple[tuple[str, ...], tuple[str, ...], list[AttributeSpan], int] | None:
        """Return the result of `read_attributes` without the operators, or None if no pattern matches."""
        for keys, regex, index_by_key in self._patterns:
            if match := regex.match(data, position):
                try:
                    values = tuple(map(strings.__getitem__, match.groups()))
                except KeyError:
                    return None
                spans = []
                for key in span_keys:
                    if (index := index_by_key.get(key)) is not None:
                        # Group `index` is the previous attribute's value, which the operator `+0` follows.
                        start = match.end(index) + 2 if index else position + len(encode_integer(len(keys)))
                        spans.append((start, match.end(index + 1), key))
                spans.sort()
                return keys, values, spans, match.end()
        return None


PATTERN_CACHE = AttributePatternCache()
