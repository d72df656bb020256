"""The mock's wall clock and timers, based on trio's clock."""

import heapq
import itertools
import math
import time
from collections.abc import Callable

import trio


class TimerQueue:
    """A clock and its timers. The time stays at `epoch` until trio runs.

    `speed` divides run times and scripted delays but does not change the clock, so that the mock's timestamps agree
    with the scheduler's clock.
    """

    def __init__(self, epoch: float | None, speed: float) -> None:
        self.speed = speed
        self._epoch = time.time() if epoch is None else epoch
        self._trio_start_time: float | None = None
        self._timers: list[tuple[float, int, Callable[[], object], bool]] = []
        self._sequence = itertools.count()
        self._sleep_scope = trio.CancelScope()
        self.get_time()

    def get_time(self) -> float:
        try:
            trio_time = trio.current_time()
        except RuntimeError:
            return self._epoch
        if self._trio_start_time is None:
            self._trio_start_time = trio_time
        return self._epoch + (trio_time - self._trio_start_time)

    def step_clock(self, seconds: float) -> None:
        """Move the wall clock by `seconds`. `call_later` timers keep their delay, and `call_at` timers their time."""
        self._epoch += seconds
        self._timers = [
            (due_time + seconds * is_relative, sequence, action, is_relative)
            for due_time, sequence, action, is_relative in self._timers
        ]
        heapq.heapify(self._timers)
        self._sleep_scope.cancel()

    def call_later(self, seconds: float, action: Callable[[], object]) -> None:
        self._add_timer(self.get_time() + seconds, action, is_relative=True)

    def call_at(self, timestamp: float, action: Callable[[], object]) -> None:
        self._add_timer(timestamp, action, is_relative=False)

    def _add_timer(self, timestamp: float, action: Callable[[], object], is_relative: bool) -> None:
        timer = (timestamp, next(self._sequence), action, is_relative)
        heapq.heappush(self._timers, timer)
        if self._timers[0] is timer:
            self._sleep_scope.cancel()

    def call_later_scaled(self, seconds: float, action: Callable[[], object]) -> None:
        self.call_later(seconds / self.speed, action)

    def run_due_timers(self) -> None:
        # The margin absorbs rounding between trio's clock and the epoch.
        while self._timers and self._timers[0][0] <= self.get_time() + 1e-5:
            heapq.heappop(self._timers)[2]()

    async def sleep_until_due(self) -> None:
        with trio.CancelScope() as self._sleep_scope:
            await trio.sleep(max(0, self._timers[0][0] - self.get_time()) if self._timers else math.inf)
