import pickle
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from schedd.control.history import History
from schedd.control.history.utilization import RETENTION_SECONDS_BY_STEP
from schedd.model.jobs import JobCredentials, JobState
from schedd.model.reasons import ReasonCode
from tests.support.fake_scheduler import EPOCH, HOUR, FakeScheduler

DAY = 24 * HOUR


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.sqlite3"


def populate_history(history):
    """Record a finished job and a held, then delayed, job in `history`. Return the scheduler and the second job."""
    scheduler = FakeScheduler(history=history)
    short, running = scheduler.submit_job(2, credentials=JobCredentials("caf\udce9")), scheduler.submit_job(2)
    pending = scheduler.submit_job(4, state=JobState.HELD, holds="u")
    scheduler.run_iteration()
    scheduler.remove_job(short)
    scheduler.update_job(pending, state=JobState.QUEUED, holds="")
    scheduler.run_iteration(90)
    scheduler.update_job(running, walltime=2 * HOUR)
    scheduler.run_iteration(90)
    return scheduler, pending


def read_history(history, job):
    now = EPOCH + 200
    return (
        history.get_wait_seconds(job, now),
        history.list_delays(job),
        history.list_samples(EPOCH, now),
        history.get_totals("user"),
    )


def list_event_names(log):
    return [line["event"] for line in log]


def test_history_persists_across_a_restart(path):
    scheduler, pending = populate_history(History(path))
    before = read_history(scheduler.history, pending)
    assert all(before)
    scheduler.history.close()
    scheduler.history = History(path)
    assert read_history(scheduler.history, pending) == before
    scheduler.run_iteration(600)
    assert scheduler.history.get_wait_seconds(pending, scheduler.current_time) == {
        ReasonCode.JOB_RESERVATION: 690,
        ReasonCode.HELD: 90,
    }
    assert scheduler.history.start_time == EPOCH
    assert path.stat().st_mode & 0o077 == 0


def test_saved_history_persists_after_a_kill(path, tmp_path):
    scheduler, pending = populate_history(History(path))
    for file in list(tmp_path.iterdir()):
        shutil.copy(file, file.with_name(f"copy-{file.name}"))
    assert read_history(History(tmp_path / f"copy-{path.name}"), pending) == read_history(scheduler.history, pending)


def test_job_that_finished_during_downtime_is_counted_once(path):
    scheduler = FakeScheduler(history=History(path))
    before, during = scheduler.submit_job(), scheduler.submit_job()
    scheduler.run_iteration()
    scheduler.update_job(before, state=JobState.DONE, end_time=EPOCH + 20)
    scheduler.run_iteration(30)
    scheduler.update_job(during, state=JobState.DONE, end_time=EPOCH + 50)
    for _ in range(2):
        scheduler.history.close()
        scheduler.history = History(path)
        scheduler.run_iteration(30)
    assert scheduler.history.get_totals("all")[""][:3] == (2, 2, 70)


@pytest.mark.parametrize("corrupt_part", ["file", "waits", "slips", "use 5", "totals user"])
def test_corrupt_file_is_renamed_and_the_history_is_reset(path, corrupt_part):
    populate_history(History(path))[0].history.close()
    if corrupt_part == "file":
        path.write_bytes(b"not a database" * 100)
    else:
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("UPDATE entries SET value = x'37' WHERE part = ? AND key != 'kinds'", (corrupt_part,))
    corrupt_bytes = path.read_bytes()
    with capture_logs() as log:
        history = History(path)
    assert list_event_names(log) == ["history_damaged"]
    assert (history.start_time, history.get_totals("user")) == (0, {})
    assert Path(log[0]["moved_to"]).read_bytes() == corrupt_bytes
    populate_history(history)[0].history.close()
    assert History(path).start_time == EPOCH


def test_file_with_a_newer_schema_is_not_modified(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    newer = path.read_bytes()
    with capture_logs() as log:
        scheduler, pending = populate_history(History(path))
        scheduler.history.close()
    assert list_event_names(log) == ["history_in_memory_only"]
    assert "newer schedd" in log[0]["problem"]
    assert all(read_history(scheduler.history, pending))
    assert path.read_bytes() == newer


def test_history_stays_in_memory_if_the_file_cannot_be_created(tmp_path):
    with capture_logs() as log:
        scheduler, pending = populate_history(History(tmp_path / "missing" / "history.sqlite3"))
    assert list_event_names(log) == ["history_in_memory_only"]
    assert all(read_history(scheduler.history, pending))


def test_full_disk_is_logged_once_and_a_later_save_recovers(path):
    scheduler, pending = populate_history(History(path))
    connection = scheduler.history._store._connection
    connection.execute("PRAGMA max_page_count = 1")
    with capture_logs() as log:
        held = [scheduler.submit_job(state=JobState.HELD, holds="u") for _ in range(300)]
        scheduler.run_iterations(300)
        connection.execute("PRAGMA max_page_count = 100000")
        scheduler.run_iterations(120)
    assert list_event_names(log) == ["history_not_saved", "history_saved_again"]
    assert "full" in log[0]["problem"]
    scheduler.history.close()
    reopened = History(path)
    assert reopened.get_wait_seconds(held[-1], scheduler.current_time) == {ReasonCode.HELD: 390}
    assert read_history(reopened, pending) == read_history(scheduler.history, pending)


def test_memory_and_file_size_are_bounded_over_weeks(path, monkeypatch):
    # Otherwise each two-hour poll interval would rewrite a full hour of 5 s buckets.
    monkeypatch.setitem(RETENTION_SECONDS_BY_STEP, 5, 60)
    generator, scheduler = (
        random.Random(1),
        FakeScheduler(node_count=4, history=History(path), server={"poll_interval": 7200}),
    )
    sizes = []
    for _ in range(2):
        for _ in range(8 * DAY // 7200):
            for job in scheduler.snapshot.active.items:
                if generator.random() < 0.5:
                    scheduler.remove_job(job)
            for _ in range(30 - len(scheduler.snapshot.pending)):
                credentials = JobCredentials(f"user{generator.randrange(10)}")
                scheduler.submit_job(
                    generator.choice((1, 1, 2, 4)), generator.randrange(HOUR, 3 * HOUR), credentials=credentials
                )
            scheduler.run_iteration(7200)
        scheduler.history.close()
        pickled = pickle.dumps(
            [scheduler.history._wait_history, scheduler.history._delay_history.values, scheduler.history._utilization]
        )
        sizes.append((len(pickled), path.stat().st_size))
        scheduler.history = History(path)
    assert scheduler.history.get_totals("all")[""].jobs > 300
    assert sizes[1] == (pytest.approx(sizes[0][0], rel=0.1), pytest.approx(sizes[0][1], rel=0.1))
    assert sizes[1][1] < 1 << 20
