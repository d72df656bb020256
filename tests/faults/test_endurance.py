"""Memory and disk use stay constant under sustained load."""

import gc
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType, ModuleType

import trio

from schedd.control.history import History
from schedd.control.history.utilization import RETENTION_SECONDS_BY_STEP
from schedd.control.metrics import Metrics
from schedd.control.router import RequestRouter
from schedd.model.units import MEBIBYTE

DAY = 86400


def measure_reachable_bytes(*roots):
    """Return the size of the objects reachable from `roots`, excluding code, the mock, the harness and trio."""
    visited_ids, stack, total_bytes = set(), list(roots), 0
    while stack:
        value = stack.pop()
        is_excluded = type(value).__module__.startswith(("schedd.mock", "tests", "trio", "structlog"))
        if id(value) not in visited_ids and not is_excluded and not isinstance(value, type | ModuleType | FunctionType):
            visited_ids.add(id(value))
            total_bytes += sys.getsizeof(value)
            stack += gc.get_referents(value)
    return total_bytes


def measure_file_bytes(directory, pattern):
    return sum(path.stat().st_size for path in directory.glob(pattern))


def measure_database_bytes(directory):
    """Return the size of the databases with their WALs applied. They are locked, so this opens copies."""
    total_bytes = 0
    with TemporaryDirectory() as copy_directory:
        for path in directory.glob("*.sqlite*"):
            shutil.copy(path, copy_directory)
        for name in ("ledger.sqlite", "history.sqlite3"):
            with closing(sqlite3.connect(Path(copy_directory, name))) as database:
                total_bytes += next(
                    database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
                )[0]
    return total_bytes


async def measure_weekly_sizes(harness, node_count, mean_runtime, poll_interval):
    """Return (memory bytes, database bytes, start count) after one week, which fills the history, and after two."""
    server = harness.server
    server.add_nodes(node_count)
    server.set_server(scheduler_iteration=poll_interval)
    server.stream_jobs(mean_runtime=mean_runtime, backlog=5 * node_count, load=1.5)
    server.inject_fault("fail_start", probability=0.1)
    server.inject_fault("cut", probability=0.01)
    daemon = await harness.start_daemon(
        server={"poll_interval": poll_interval}, fairshare={"measure": "cores", "depth": 5}, replay={"size_mb": 1}
    )
    sizes = []
    with closing(History(harness.state_directory / "history.sqlite3")) as history:
        daemon.observers += [
            history.record_iteration,
            RequestRouter(daemon, history).record_iteration,
            Metrics(daemon).record_iteration,
        ]
        for _ in range(2):
            await trio.sleep(7 * DAY)
            sizes.append(
                (
                    measure_reachable_bytes(daemon),
                    measure_database_bytes(harness.state_directory),
                    len(harness.find_log_events("job_started")),
                )
            )
        await harness.stop_daemon()
    return sizes


async def test_memory_and_disk_use_do_not_grow_in_the_second_week(torque25_harness, monkeypatch):
    # Otherwise each of these infrequent polls would rewrite an hour of the finest buckets.
    monkeypatch.setitem(RETENTION_SECONDS_BY_STEP, 5, 60)
    before, after = await measure_weekly_sizes(
        torque25_harness, node_count=1, mean_runtime=8 * 3600, poll_interval=12 * 3600
    )
    assert after[2] - before[2] > 30
    assert after[0] < 1.1 * before[0]
    assert after[1] < 1.1 * before[1]
    assert measure_file_bytes(torque25_harness.state_directory, "*-wal") < 9 * MEBIBYTE
    assert 0 < measure_file_bytes(torque25_harness.state_directory, "replay/*") <= MEBIBYTE
