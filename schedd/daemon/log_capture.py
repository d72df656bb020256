"""Diverts log events from the log output, for code that runs a daemon in its own process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Never

import structlog
from structlog.typing import EventDict


@contextmanager
def redirect_log_events(handle_event: Callable[[str, EventDict], None], min_level: str) -> Iterator[None]:
    """Pass each event of at least `min_level`, with its level, to `handle_event` instead of writing it."""

    def process_event(logger: object, level: str, event: EventDict) -> Never:
        handle_event(level, event)
        raise structlog.DropEvent

    previous_config = structlog.get_config()
    structlog.configure(processors=[process_event], wrapper_class=structlog.make_filtering_bound_logger(min_level))
    try:
        yield
    finally:
        structlog.configure(**previous_config)
