"""Measures the share of the daemon's CPU time spent on recording: `python -m tests.bench.recording NODES JOBS`."""

import random
import resource
import threading
import time
from concurrent.futures import Future
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import trio

from schedd.daemon.options import DaemonOptions
from schedd.daemon.service import Service
from schedd.recording.recorder import PLANS_PER_FILE, Recorder
from tests.bench.workload import BenchmarkWorkload


class RecorderTimer:
    """Accumulates the CPU time of the recorder's methods."""

    def __init__(self):
        self.seconds, self._running = 0.0, False
        for name in ("record_inputs", "record_decisions", "record_pending_summary"):
            setattr(Recorder, name, self._wrap_method(getattr(Recorder, name)))

    def _wrap_method(self, method):
        def call_timed(*arguments):
            if self._running:
                return method(*arguments)
            self._running, start_time = True, time.thread_time()
            method(*arguments)
            self.seconds += time.thread_time() - start_time
            self._running = False
            return None

        return call_timed


def start_mock_thread(workload):
    """Serve `workload` in a thread. Return the mock, its port, its trio token and the id of the thread's CPU clock."""
    ready = Future()

    async def serve_mock():
        mock = workload.build_mock()
        async with trio.open_nursery() as nursery:
            port = await nursery.start(mock.serve_tcp)
            clock = time.pthread_getcpuclockid(threading.get_ident())
            ready.set_result((mock, port, trio.lowlevel.current_trio_token(), clock))

    threading.Thread(target=trio.run, args=[serve_mock], daemon=True).start()
    return ready.result()


async def measure_iterations(workload, iterations, directory):
    """Return, for each iteration, its total CPU seconds and those spent on recording."""
    rng, timer = random.Random(1), RecorderTimer()
    mock, port, token, mock_clock = start_mock_thread(workload)
    (directory / "maui.cfg").write_text(workload.policy)
    options = DaemonOptions(
        config_path=directory / "maui.cfg",
        server_address=f"127.0.0.1:{port}",
        state_directory=directory,
        socket_path=directory / "socket",
        log_file=directory / "log",
    )
    samples, done = [], trio.Semaphore(0)

    def sample_clocks():
        samples.append((time.process_time() - time.clock_gettime(mock_clock), timer.seconds))

    def step_workload():
        trio.from_thread.run_sync(workload.step, mock, rng, trio_token=token)

    async with trio.open_nursery() as nursery:
        sample_clocks()
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        daemon = (await nursery.start(Service(options).run, listeners)).daemon
        daemon.on_status = lambda status: done.release()
        for _ in range(iterations + 1):
            await done.acquire()
            sample_clocks()
            await trio.to_thread.run_sync(step_workload)
            daemon.request_iteration()
        daemon.request_stop()
    return [(now[0] - last[0], now[1] - last[1]) for last, now in pairwise(samples)]


@click.command(help=__doc__)
@click.argument("nodes", type=int)
@click.argument("jobs", type=int)
@click.option("--hard", is_flag=True, help="With fairshare, limits and ten job reservations.")
@click.option("--iterations", default=PLANS_PER_FILE, help="Iterations after the first. The default fills one file.")
@click.option("--keep", type=click.Path(path_type=Path), help="An empty directory in which to keep the state.")
def main(nodes, jobs, hard, iterations, keep):
    with TemporaryDirectory() as name:
        directory, workload = keep or Path(name), BenchmarkWorkload(nodes, jobs, hard)
        first, *steady = trio.run(measure_iterations, workload, iterations, directory)
        size = sum(path.stat().st_size for path in (directory / "replay").iterdir())
    total, recording = zip(*steady, strict=True)
    print(f"{workload}: {iterations} iterations, {size / 2**20:.1f} MiB recorded")
    for name, (total_seconds, recording_seconds) in {
        "first": first,
        "median": (median(total), median(recording)),
        "mean": (sum(total) / iterations, sum(recording) / iterations),
    }.items():
        print(
            f"{name:<7}{recording_seconds * 1000:9.2f} ms of {total_seconds * 1000:9.1f} ms "
            f"{recording_seconds / total_seconds:6.1%}"
        )
    print(f"peak memory, including the mock: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
