"""Log events, count them for metrics, and suppress repeats while a condition persists."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import structlog


class EventLogger:
    def __init__(self) -> None:
        self.event_counts: Counter[str] = Counter()
        self.failure_counts: Counter[str] = Counter()
        """Failed requests by `FailureSource`."""
        self._active_conditions: dict[str, set[Hashable]] = {}
        self.bind_fields()

    def bind_fields(self, **fields: Any) -> None:
        """Add `fields` to every later event, and switch to the current logging configuration."""
        self._log = structlog.get_logger().bind(**fields)

    def log_summary(self, event: str, has_changes: bool, **fields: Any) -> None:
        """Log `event` without counting it: at level info if `has_changes`, otherwise at level debug."""
        self._log.log(logging.INFO if has_changes else logging.DEBUG, event, **fields)

    def info(self, event: str, **fields: Any) -> None:
        self.event_counts[event] += 1
        self._log.info(event, **fields)

    def warning(self, event: str, **fields: Any) -> None:
        self.event_counts[event] += 1
        self._log.warning(event, **fields)

    def error(self, event: str, **fields: Any) -> None:
        self.event_counts[event] += 1
        self._log.error(event, **fields)

    def begin_condition(self, condition: str, key: Hashable = None) -> bool:
        """Mark `condition` as active, and return whether `key` is new since the condition last ended."""
        keys = self._active_conditions.setdefault(condition, set())
        is_new = key not in keys
        keys.add(key)
        return is_new

    def end_condition(self, condition: str) -> bool:
        """Mark `condition` as inactive, and return whether it was active."""
        return self._active_conditions.pop(condition, None) is not None

    def log_new_entries(self, log: Callable[..., None], event: str, entries: Mapping[Any, Mapping[str, Any]]) -> None:
        """Call `log` with the fields of each of `entries` whose key was absent from the last call for `event`."""
        previous_keys = self._active_conditions.get(event, ())
        for key, fields in entries.items():
            if key not in previous_keys:
                log(event, **fields)
        self._active_conditions[event] = set(entries)

    def pop_counts(self) -> tuple[Counter[str], Counter[str]]:
        """Return and reset `event_counts` and `failure_counts`."""
        counts = self.event_counts, self.failure_counts
        self.event_counts, self.failure_counts = Counter(), Counter()
        return counts
