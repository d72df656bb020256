"""Limits the CPU time spent on requests, and shares it fairly among clients.

Because of the GIL, a request slows scheduling even on another thread. Only delays between requests bound that effect.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

import trio

from schedd.control.errors import BusyError

MAX_REQUESTS_PER_CLIENT = 64


class CallerSemaphores:
    """A semaphore of `capacity` for each client key, which exists only while that client has requests."""

    def __init__(self, capacity: int = 1) -> None:
        self._capacity = capacity
        self._semaphores: dict[Hashable, trio.Semaphore] = {}
        self._request_counts: Counter[Hashable] = Counter()

    @asynccontextmanager
    async def acquire(self, client_key: Hashable) -> AsyncIterator[None]:
        if self._request_counts[client_key] >= MAX_REQUESTS_PER_CLIENT:
            raise BusyError(f"you already have {MAX_REQUESTS_PER_CLIENT} requests in progress; wait for them")
        self._request_counts[client_key] += 1
        try:
            async with self._semaphores.setdefault(client_key, trio.Semaphore(self._capacity)):
                yield
        finally:
            self._request_counts[client_key] -= 1
            if not self._request_counts[client_key]:
                del self._request_counts[client_key], self._semaphores[client_key]


class CpuRateLimiter:
    """A token bucket of CPU seconds that admits one request at a time, round-robin by client.

    It refills at `cpu_share` seconds per second. Its size is `burst_seconds`, or 0 while `is_iterating()` is true.
    """

    def __init__(
        self, cpu_share: float, burst_seconds: float, is_iterating: Callable[[], bool] = lambda: False
    ) -> None:
        self._cpu_share, self._burst_seconds, self._is_iterating = cpu_share, burst_seconds, is_iterating
        self._semaphores = CallerSemaphores()
        self._lock = trio.StrictFIFOLock()
        self._refill_time = -float("inf")
        """The time at which the bucket is full again."""

    @asynccontextmanager
    async def acquire(self, client_key: Hashable) -> AsyncIterator[None]:
        async with self._semaphores.acquire(client_key), self._lock:
            ready_time = self._refill_time - (0 if self._is_iterating() else self._burst_seconds / self._cpu_share)
            if ready_time > trio.current_time():
                await trio.sleep_until(ready_time)
            self._refill_time = max(self._refill_time, trio.current_time())
            yield

    def charge_seconds(self, cpu_seconds: float) -> None:
        self._refill_time += cpu_seconds / self._cpu_share
