import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

import pytest

from schedd.daemon import state_store as store_module
from schedd.daemon.errors import FatalError
from schedd.daemon.state_store import FILE_NAME, MIGRATIONS, StateWriteError, open_state_store
from schedd.model.requests import TaskAllocation, make_amounts
from schedd.model.reservations import AccessLimit, AccessRule, Reservation
from schedd.model.state import (
    JOB_OVERRIDES,
    PAUSED,
    Deferral,
    FairshareCharge,
    ForceRunOptions,
    JobOverride,
    NodeBackoff,
    PackedWaitTimes,
    PersistentJobReservation,
    SchedulerState,
    ShortJobCounter,
    StopRecord,
    UnconfirmedStart,
)
from tests.support.daemon_harness import simulate_full_disk

DATABASE_DIRECTORY = Path(__file__).parent / "state_databases"
ALLOCATION = (
    TaskAllocation("n1", make_amounts(cores=2, memory=1 << 56), 3),
    TaskAllocation("n2", make_amounts(cores=1), continues_task=True),
)
FULL_STATE = SchedulerState(
    usage={1_800_000_000: {"user:zoë": FairshareCharge(1.5, 0.25), "total": FairshareCharge(1e15, 3.0)}},
    reservations={
        "maintenance": Reservation(
            "maintenance",
            ((10, 20),),
            (("n1", ()), ("n2", make_amounts(cores=1))),
            (AccessRule("user", "bob*", "deny", -1),),
            AccessLimit(60),
            created_by="root",
        )
    },
    job_overrides={"1.head": JobOverride(5, -3, "high", "root", ForceRunOptions(True, hosts=frozenset({"n1", "n2"})))},
    unconfirmed_starts={"2[3].head": UnconfirmedStart(ALLOCATION, 100, 1, "2[].head", 3, True)},
    deferrals={"3.head": Deferral(130, "'; DROP TABLE entries; \x1b\0 \udce9", 2, ("n1",), True)},
    node_backoffs={"n1": NodeBackoff(160, "refused", 2, "3.head", "alice")},
    job_reservations={"4.head": PersistentJobReservation(500, ALLOCATION, ("5.head",))},
    stop_records={"5.head": StopRecord("requeue", 100, 1)},
    violations={"6.head": 90},
    wait_times=PackedWaitTimes(bytes(range(256)), b"\xff" * 8, b"\0" * 8),
    short_job_counters={"zoë": ShortJobCounter(1.5, 100)},
    charged_until=101,
    paused=True,
    corrected_start_times={"7.head": 80},
)


def save_state(directory, state=FULL_STATE):
    with open_state_store(directory) as store:
        store.save_state(state, "head")
    return directory / FILE_NAME


def load_state(directory):
    with open_state_store(directory) as store:
        return store.saved_state


def test_every_field_of_the_state_is_restored_with_its_types(tmp_path):
    assert all(getattr(FULL_STATE, field.name) for field in fields(SchedulerState))
    save_state(tmp_path)
    state = load_state(tmp_path)
    assert state == FULL_STATE
    assert state.job_overrides["1.head"].force_run.hosts == frozenset({"n1", "n2"})
    assert state.unconfirmed_starts["2[3].head"].allocation[1].continues_task


def test_deleted_entries_and_reset_fields_are_saved(tmp_path):
    save_state(tmp_path)
    save_state(tmp_path, SchedulerState())
    assert load_state(tmp_path) == SchedulerState()


def test_wait_times_can_be_omitted_from_a_write(tmp_path):
    later = replace(FULL_STATE, wait_times=PackedWaitTimes(), charged_until=200)
    with open_state_store(tmp_path) as store:
        store.save_state(FULL_STATE)
        store.save_state(later, include_wait_times=False)
    assert load_state(tmp_path) == replace(FULL_STATE, charged_until=200)


def test_only_the_owner_can_read_the_state(tmp_path):
    with open_state_store(tmp_path / "state") as store:
        store.save_state(FULL_STATE)
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"state": 0o700, FILE_NAME: 0o600, f"{FILE_NAME}-wal": 0o600}


def test_a_second_daemon_is_refused_until_the_first_has_closed_the_store(tmp_path):
    with open_state_store(tmp_path), pytest.raises(FatalError, match="another schedd is using"):
        load_state(tmp_path)
    assert load_state(tmp_path) == SchedulerState()


def test_an_error_creating_the_state_directory_names_its_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FatalError, match=r"cannot keep state in .*file/state"):
        load_state(tmp_path / "file" / "state")


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "not a database": lambda path: path.write_bytes(b"not a database" * 500),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "a page overwritten": lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(12288, b"\xaa")),
    "a value that is not JSON": lambda path: execute_sql(path, "UPDATE entries SET value = '['"),
    "a value of the wrong type": lambda path: execute_sql(path, "UPDATE entries SET value = '[null]'"),
    "an unknown field": lambda path: execute_sql(path, "INSERT INTO entries VALUES ('what', 'null', '1')"),
    "another program's": lambda path: execute_sql(path, "PRAGMA application_id = 7"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_database_is_rejected_and_not_modified(tmp_path, corruption):
    path = save_state(tmp_path)
    CORRUPTIONS[corruption](path)
    before = path.read_bytes()
    with pytest.raises(FatalError, match=r"is damaged .* Restore it from a backup, or move it aside"):
        load_state(tmp_path)
    assert path.read_bytes() == before


def test_a_newer_database_is_rejected_and_not_modified(tmp_path):
    path = save_state(tmp_path)
    execute_sql(path, f"PRAGMA user_version = {len(MIGRATIONS) + 1}")
    before = path.read_bytes()
    with pytest.raises(FatalError, match=r"newer schedd.*Upgrade schedd"):
        load_state(tmp_path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_database_of_each_schema_version_opens(tmp_path, version):
    shutil.copy(DATABASE_DIRECTORY / f"version-{version}.sqlite", tmp_path / FILE_NAME)
    with open_state_store(tmp_path) as store:
        assert (store.saved_state, store.server_name) == (replace(FULL_STATE, corrected_start_times={}), "head")


def test_a_migration_runs_once_and_one_that_fails_changes_nothing(tmp_path, monkeypatch):
    save_state(tmp_path)
    migration = "UPDATE entries SET value = value + 1 WHERE field = 'charged_until'"
    monkeypatch.setattr(store_module, "MIGRATIONS", (*MIGRATIONS, f"{migration}; SELECT * FROM nowhere"))
    with pytest.raises(FatalError):
        load_state(tmp_path)
    monkeypatch.setattr(store_module, "MIGRATIONS", (*MIGRATIONS, migration))
    assert [load_state(tmp_path).charged_until for _ in range(2)] == [FULL_STATE.charged_until + 1] * 2


def test_a_database_opens_on_a_full_disk_and_a_later_write_includes_the_failed_one(tmp_path):
    save_state(tmp_path)
    first = FULL_STATE.apply_changes([JOB_OVERRIDES.delete_entry("1.head")])
    second = first.apply_changes([PAUSED.set_value(False)])
    with simulate_full_disk():
        context_manager = open_state_store(tmp_path)
        store = context_manager.__enter__()
        with pytest.raises(StateWriteError, match="cannot write"):
            store.save_state(first)
    store.save_state(second)
    context_manager.__exit__(None, None, None)
    assert load_state(tmp_path) == second


WRITER_SCRIPT = """
import itertools, pathlib, sys
from schedd.daemon.state_store import open_state_store
from schedd.model.state import CHARGED_UNTIL, USAGE_WINDOWS, FairshareCharge
with open_state_store(pathlib.Path(sys.argv[1])) as store:
    for now in itertools.count(1):
        usage = USAGE_WINDOWS.set_entry(0, {"total": FairshareCharge(now, now)})
        store.save_state(store.saved_state.apply_changes([usage, CHARGED_UNTIL.set_value(now)]))
        print(now, flush=True)
"""


@pytest.fixture
def last_write_before_kill(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, tmp_path], stdout=subprocess.PIPE) as writer:
        lines = [writer.stdout.readline() for _ in range(100)]
        writer.send_signal(signal.SIGKILL)
        return int((lines + writer.stdout.readlines())[-1])


def test_writes_are_atomic_and_survive_sigkill(tmp_path, last_write_before_kill):
    state = load_state(tmp_path)
    assert state.charged_until - last_write_before_kill in (0, 1)
    assert state.usage[0]["total"].raw == state.charged_until


def test_the_wal_of_a_moved_database_is_not_replayed_into_a_new_one(tmp_path, last_write_before_kill):
    (tmp_path / FILE_NAME).rename(tmp_path / "aside")
    assert load_state(tmp_path) == SchedulerState()


def test_a_rejected_database_and_its_wal_are_not_modified(tmp_path):
    with open_state_store(tmp_path / "live") as store:
        store.save_state(FULL_STATE)
        store._database.execute(f"PRAGMA user_version = {len(MIGRATIONS) + 1}")
        crashed_directory = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    before = {path.name: path.read_bytes() for path in crashed_directory.iterdir()}
    with pytest.raises(FatalError, match="newer schedd"):
        load_state(crashed_directory)
    assert {path.name: path.read_bytes() for path in crashed_directory.iterdir()} == before
