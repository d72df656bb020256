"""Measures any scheduler externally, from its CPU clock and its requests to the mock server."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import trio

from protocol import requests

IDLE_WINDOW_SECONDS = 0.25
IDLE_CPU_THRESHOLD_SECONDS = 0.0005
ITERATION_TIMEOUT_SECONDS = 900


class ClockSample(NamedTuple):
    wall: float
    mock_cpu: float
    """CPU time of the mock, which runs on this thread."""
    cpu: float

    def get_seconds_since(self, earlier):
        return max(self.wall - earlier.wall - (self.mock_cpu - earlier.mock_cpu), self.cpu - earlier.cpu)


class IterationCost(NamedTuple):
    cpu: float
    wall: float
    """Wall time minus the mock's CPU time, but at least `cpu`, because the two may run in parallel.

    Before the node list and after the last reply only CPU time counts, which excludes the scheduler's sleeps.
    """
    to_last_start: float | None
    start_count: int
    comment_count: int
    poll_count: int


class ProcessUsage:
    """The CPU time and memory of all threads of a process."""

    def __init__(self, pid):
        self._pid = pid

    def get_cpu_seconds(self):
        # The id of the process's CPU clock, as clock_getcpuclockid(3) computes it on Linux.
        return time.clock_gettime(~self._pid << 3 | 2)

    def get_peak_memory(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text())[1]) << 10

    async def wait_until_idle(self, get_activity=lambda: None):
        """Wait until the process is idle and the result of `get_activity` stops changing."""
        while True:
            cpu, before = self.get_cpu_seconds(), get_activity()
            await trio.sleep(IDLE_WINDOW_SECONDS)
            if self.get_cpu_seconds() - cpu < IDLE_CPU_THRESHOLD_SECONDS and get_activity() == before:
                return


class IterationMeter:
    """Serves the mock's connections and samples the clocks at each reply."""

    def __init__(self, mock):
        self.mock = mock
        self.usage = None
        self.ready = trio.Event()
        """Requests get no reply until this is set, so that start-up is not measured."""
        self._node_list = self._last_reply = self._last_start = None

    def sample_clocks(self):
        return ClockSample(time.perf_counter(), time.thread_time(), self.usage.get_cpu_seconds())

    async def serve_connection(self, stream):
        await self.ready.wait()
        send_all = stream.send_all

        async def send_and_sample(data):
            await send_all(data)
            self._last_reply = self.sample_clocks()
            request = self.mock.log and self.mock.log[-1].request
            if isinstance(request, requests.RunJob):
                self._last_start = self._last_reply
            elif isinstance(request, requests.StatusNode):
                self._node_list = self._node_list or self._last_reply

        stream.send_all = send_and_sample
        await self.mock.serve_connection(stream)

    async def measure_iteration(self):
        """Return the cost of the scheduler's work from now until it is idle."""
        mock, start_sample = self.mock, self.sample_clocks()
        self._node_list = self._last_reply = self._last_start = None
        mock.log.clear()
        with trio.fail_after(ITERATION_TIMEOUT_SECONDS):
            while not self._node_list:
                await trio.sleep(0.05)
            await self.usage.wait_until_idle(lambda: (self._last_reply, mock.busy_seconds))
        cpu, first, last = self.usage.get_cpu_seconds(), self._node_list, self._last_reply
        return IterationCost(
            cpu - start_sample.cpu,
            first.cpu - start_sample.cpu + last.get_seconds_since(first) + cpu - last.cpu,
            self._last_start and self._last_start.get_seconds_since(start_sample),
            len(mock.list_requests(requests.RunJob)),
            len(mock.list_requests(requests.ModifyJob)),
            len(mock.list_requests(requests.StatusNode)),
        )
