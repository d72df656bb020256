"""Times commands and web pages against a daemon on the mock server: `python -m tests.bench.commands`."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

import click
import tomli_w
import trio

from schedd.cli.client.connection import send_request
from tests.bench.table import MarkdownTable, format_milliseconds
from tests.bench.workload import BenchmarkWorkload, end_one_percent

BIN = Path(sys.executable).parent
POLL_INTERVAL = 1
FLOOD_CLIENT_COUNT = 16
COMMAND_LINES = (
    *("checkjob {job}", "checkjob {first}", "showq -u {user}", "showq", "showq -i", "showstart {job}"),
    *("showstart -l nodes=4:ppn=8,walltime=2:00:00", "showbf -u {user}", "showres", "checknode n1"),
    *("showstats", "showconfig", "diagnose -p", "diagnose -n", "diagnose -q", "schedd idle"),
    *("/", "/jobs", "/jobs?q={user}", "/jobs/{job}", "/nodes", "/timeline", "/metrics"),
)
HARD_SETTINGS = {
    "scheduling": {"reservation_depth": 10},
    "fairshare": {"measure": "cores"},
    "users": {"DEFAULT": {"limits": {"jobs": 26, "cores": 320}}},
}


class CommandBenchmark:
    def __init__(self, workload):
        self.rng, self.url = random.Random(1), ""
        ready = Future()

        async def serve_mock():
            mock = workload.build_mock()
            async with trio.open_nursery() as nursery:
                ready.set_result((mock, await nursery.start(mock.serve_tcp), trio.lowlevel.current_trio_token()))

        threading.Thread(target=trio.run, args=[serve_mock], daemon=True).start()
        self.mock, self.port, self._token = ready.result()

    def run_on_mock(self, function, *arguments):
        return trio.from_thread.run_sync(function, *arguments, trio_token=self._token)

    def fetch_page(self, path):
        with build_opener(ProxyHandler({})).open(self.url + path) as response:
            return response.read()

    def get_iteration_totals(self):
        """Return the number of iterations so far and their total seconds."""
        text = self.fetch_page("/metrics").decode()
        return [float(re.search(rf"iteration_seconds_{part} (\S+)", text)[1]) for part in ("count", "sum")]

    def wait_for_new_plan(self):
        before = self.get_iteration_totals()[0]
        while self.get_iteration_totals()[0] < before + 2:
            time.sleep(0.3)

    def choose_arguments(self):
        pending = json.loads(self.fetch_page("/api/showq?section=idle&brief=1"))["idle"]
        # A job in the second half of the queue will not start during the round.
        job = self.rng.choice(pending[len(pending) // 2 :])
        return {"job": job["id"], "user": job["user"], "first": pending[0]["id"]}

    def time_command(self, line):
        start_time = time.perf_counter()
        if line.startswith("/"):
            self.fetch_page(line)
        else:
            subprocess.run(f"{BIN}/{line}", shell=True, check=True, capture_output=True)
        return time.perf_counter() - start_time


@contextmanager
def run_daemon(workload):
    benchmark = CommandBenchmark(workload)
    with TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as port_probe:
        directory, port = Path(name), port_probe.getsockname()[1]
        port_probe.close()
        benchmark.url = f"http://127.0.0.1:{port}"
        settings = {"server": {"wakeup_port": 0, "poll_interval": POLL_INTERVAL}}
        settings |= {"http": {"port": port, "role": "viewer"}} | (HARD_SETTINGS if workload.hard else {})
        (directory / "schedd.toml").write_text(tomli_w.dumps(settings))
        os.environ["SCHEDD_SOCKET"] = str(directory / "control.sock")
        os.environ.pop("SCHEDD_URL", None)
        # Allow bytecode caching, because an installed package is precompiled.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        line = f"run --server 127.0.0.1:{benchmark.port} --config {directory}/schedd.toml --state-dir {directory}/state"
        log = directory / "log"
        with log.open("w") as out, subprocess.Popen([BIN / "schedd", *line.split()], stdout=out) as daemon:
            try:
                while subprocess.run([BIN / "schedd", "idle"], capture_output=True).returncode:
                    assert daemon.poll() is None, "the daemon has exited"
                    time.sleep(0.5)
                benchmark.wait_for_new_plan()
                yield benchmark
            finally:
                daemon.kill()
                sys.stderr.writelines(re.findall(r'.*"level":"error".*\n', log.read_text()))


def time_commands(benchmark, rounds, is_server_unresponsive):
    """Return the seconds of each round by command line. With a responsive server, jobs end before each round.

    That invalidates the query cache, so no measured response comes from it.
    """
    seconds = {line: [] for line in COMMAND_LINES}
    for _ in range(rounds):
        if not is_server_unresponsive:
            benchmark.run_on_mock(end_one_percent, benchmark.mock, benchmark.rng)
            benchmark.wait_for_new_plan()
        arguments = benchmark.choose_arguments()
        for line in COMMAND_LINES:
            seconds[line].append(benchmark.time_command(line.format(**arguments)))
    return seconds


def measure_mean_iteration(benchmark, client_count, seconds=15):
    """Return the mean iteration seconds and the query rate while `client_count` clients send uncached queries."""
    deadline, walltimes = time.monotonic() + seconds, count(60)

    def send_queries():
        while time.monotonic() < deadline:
            send_request("showstart", {"resources": f"nodes=2:ppn=4,walltime={next(walltimes)}"}, is_action=False)

    before = benchmark.get_iteration_totals()
    with ThreadPoolExecutor(FLOOD_CLIENT_COUNT) as pool:
        for future in [pool.submit(send_queries) for _ in range(client_count)]:
            future.result()
    time.sleep(max(deadline - time.monotonic(), 0))
    after = benchmark.get_iteration_totals()
    return (after[1] - before[1]) / (after[0] - before[0]), (next(walltimes) - 60) / seconds


@click.command(help=__doc__)
@click.option("--size", "sizes", nargs=2, type=int, multiple=True, metavar="NODES JOBS")
@click.option("--hard", is_flag=True, help="With fairshare, limits and ten job reservations.")
@click.option("--rounds", default=9)
def main(sizes, hard, rounds):
    # Submit a third more jobs than the target queue length, because that many start immediately.
    for nodes, jobs in sizes or ((20, 300), (2000, 27_000)):
        with run_daemon(BenchmarkWorkload(nodes, jobs, hard)) as benchmark:
            idle_seconds, (loaded_seconds, rate) = (
                measure_mean_iteration(benchmark, 0)[0],
                measure_mean_iteration(benchmark, FLOOD_CLIENT_COUNT),
            )
            responsive_seconds = time_commands(benchmark, rounds, is_server_unresponsive=False)
            pending = len(benchmark.run_on_mock(benchmark.mock.list_jobs, "Q"))
            benchmark.run_on_mock(benchmark.mock.inject_fault, "silence", "status")
            time.sleep(2 * POLL_INTERVAL)
            unresponsive_seconds = time_commands(benchmark, rounds, is_server_unresponsive=True)
        print(f"\n{nodes:,} nodes, {pending:,} jobs waiting; of {rounds} runs:\n")
        table = MarkdownTable("Command or page", "Median", "Slowest", "Median, server hanging")
        for line in COMMAND_LINES:
            statistics = (
                median(responsive_seconds[line]),
                max(responsive_seconds[line]),
                median(unresponsive_seconds[line]),
            )
            table.print_row(f"`{line}`", *map(format_milliseconds, statistics))
        print(
            f"\nAn iteration takes {format_milliseconds(idle_seconds)}, and "
            f"{format_milliseconds(loaded_seconds)} while {FLOOD_CLIENT_COUNT} "
            f"callers get {rate:.0f} new estimates a second."
        )


if __name__ == "__main__":
    main()
