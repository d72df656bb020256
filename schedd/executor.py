"""Executors, which run blocking functions outside the event loop."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio


class Executor(Protocol):
    def __call__[Result](self, function: Callable[[], Result], /) -> Awaitable[Result]: ...


async def run_inline[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on the event loop. Use it with a fake clock, which would advance while a thread runs."""
    await trio.lowlevel.checkpoint()
    return function()


class MonitoredExecutor:
    """Runs functions in threads and tracks their duration, since they are the only operations without a timeout."""

    def __init__(self) -> None:
        self._start_times: list[float] = []

    async def __call__[Result](self, function: Callable[[], Result], /) -> Result:
        self._start_times.append(start_time := trio.current_time())
        try:
            return await trio.to_thread.run_sync(function)
        finally:
            self._start_times.remove(start_time)

    def get_longest_running_seconds(self) -> float:
        return trio.current_time() - self._start_times[0] if self._start_times else 0
