"""Runs one scheduler on one workload: the iteration that fills the cluster, then steady iterations."""

import random
from contextlib import asynccontextmanager
from statistics import median

import trio

from protocol import Trigger
from tests.bench.meter import IterationMeter, ProcessUsage
from tests.bench.workload import USERS
from tests.interop.cluster import SERVER_PORT
from tests.interop.daemon import SandboxedDaemon
from tests.interop.maui import Maui
from tests.interop.sandbox import Sandbox

WAKEUP_PORT = 15004


def start_schedd(sandbox, policy):
    path = sandbox.directory / "maui.cfg"
    path.write_text(policy)
    daemon = SandboxedDaemon(sandbox, "--server", "localhost", *(("--config", path) if policy else ()))
    daemon.wait_for_event("daemon_started")
    return daemon.process


def start_maui(sandbox, policy):
    return Maui(sandbox, policy).process


def get_median(costs, measure):
    values = [value for cost in costs if (value := getattr(cost, measure)) is not None]
    return median(values) if values else None


class BenchmarkSession:
    """A scheduler that has just filled the cluster."""

    def __init__(self, sandbox, workload, meter, process, fill):
        self.sandbox, self.meter, self.process, self.fill = sandbox, meter, process, fill
        self._workload = workload
        self._warmup_count = 1
        self._rng = random.Random(workload.seed)

    async def measure_steady_iterations(self, count):
        """Return the costs of `count` iterations. The first after the fill confirms its starts and is discarded."""
        costs, warmup_count = [], self._warmup_count
        self._warmup_count = 0
        while len(costs) < count + warmup_count:
            # Remaining walltimes and fairshare charges change in whole seconds.
            await trio.sleep(1)
            self._workload.step(self.meter.mock, self._rng)
            cost = await self.meter.measure_iteration()
            # The scheduler's poll timer may add an iteration to the one that the wake-up caused.
            costs.append(cost._replace(cpu=cost.cpu / cost.poll_count, wall=cost.wall / cost.poll_count))
        return costs[warmup_count:]

    async def wait_until_commented(self):
        """Wake the scheduler, with nothing changed, until it has no more comments to write."""
        while True:
            self.meter.mock.cluster.notify_scheduler(Trigger.TIMER)
            if not (await self.meter.measure_iteration()).comment_count:
                return


@asynccontextmanager
async def open_session(start, workload):
    mock = workload.build_mock()
    meter = IterationMeter(mock)
    with Sandbox(shared_directories=Maui.list_shared_directories() if start is start_maui else ()) as sandbox:
        sandbox.add_users(*USERS)
        listener = sandbox.create_tcp_socket()
        listener.bind(("", SERVER_PORT))
        listener.listen()

        async def connect_wakeup():
            wakeup_socket = trio.socket.from_stdlib_socket(sandbox.create_tcp_socket())
            await wakeup_socket.connect(("127.0.0.1", WAKEUP_PORT))
            return trio.SocketStream(wakeup_socket)

        async with trio.open_nursery() as nursery:
            await nursery.start(mock.run)
            listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
            await nursery.start(trio.serve_listeners, meter.serve_connection, listeners)
            process = await trio.to_thread.run_sync(start, sandbox, workload.policy)
            meter.usage = ProcessUsage(process.pid)
            await meter.usage.wait_until_idle()
            meter.ready.set()
            fill = await meter.measure_iteration()
            mock.connect_scheduler = connect_wakeup
            yield BenchmarkSession(sandbox, workload, meter, process, fill)
            nursery.cancel_scope.cancel()
    assert not mock.violations or start is start_maui, mock.violations[:3]
