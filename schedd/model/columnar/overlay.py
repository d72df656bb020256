"""Immutable versions of a large mapping that share one base dictionary instead of copying it."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from functools import cached_property
from typing import Any

_OVERLAY_THRESHOLD = 2000
_MAX_OVERLAY_FRACTION = 1 / 16


class _Overlay[Value](Mapping[str, Value]):
    def __init__(self, base: Mapping[str, Value], changes: dict[str, Value | None], length: int) -> None:
        self.base, self.changes, self._length = base, changes, length

    def get(self, key: str, default: Any = None) -> Any:
        value = self.changes[key] if key in self.changes else self.base.get(key)
        return default if value is None else value

    def __getitem__(self, key: str) -> Value:
        value: Value | None = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _merged(self) -> dict[str, Value]:
        return _merge_changes(self.base, self.changes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged)

    def values(self) -> ValuesView[Value]:
        return self._merged.values()

    def items(self) -> ItemsView[str, Value]:
        return self._merged.items()


def _merge_changes[Value](base: Mapping[str, Value], changes: Mapping[str, Value | None]) -> dict[str, Value]:
    merged: dict[str, Any] = {**base, **changes}
    for key, value in changes.items():
        if value is None:
            del merged[key]
    return merged


def apply_overlay[Value](
    old: Mapping[str, Value], changes: dict[str, Value | None], length: int
) -> Mapping[str, Value]:
    """Return `old` updated with `changes`, in which None deletes a key. `length` is the length of the result."""
    base, all_changes = (old.base, old.changes | changes) if isinstance(old, _Overlay) else (old, changes)
    if length < _OVERLAY_THRESHOLD or len(all_changes) > length * _MAX_OVERLAY_FRACTION:
        return _merge_changes(base, all_changes)
    return _Overlay(base, all_changes, length)
