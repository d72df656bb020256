"""Reservations requested with pbs_rsub on a real OpenPBS."""

import time
from datetime import UTC, datetime

import pytest

from tests.interop.cluster import OPERATOR
from tests.interop.daemon import SandboxedDaemon
from tests.interop.openpbs import count_cores_by_host
from tests.interop.sandbox import wait_until

HOUR = 3600
UTC_ENVIRONMENT = {"TZ": "UTC", "PBS_TZID": "UTC"}


@pytest.fixture(autouse=True)
def daemon(openpbs):
    daemon = SandboxedDaemon(openpbs.sandbox, config="[server]\npoll_interval = 2")
    daemon.wait_for_event("scheduler_registered")
    yield daemon
    assert not daemon.list_warnings_and_errors()


def format_future_time(delay):
    return datetime.fromtimestamp(time.time() + delay, UTC).strftime("%Y%m%d%H%M.%S")


def request_reservation(openpbs, delay, seconds, select, *options):
    """Request `select` for `seconds`, starting in `delay` seconds. Return the id and CONFIRMED or DENIED."""
    times = ("-R", format_future_time(delay), "-D", seconds)
    arguments = ("pbs_rsub", "-I", 60, *times, "-l", f"select={select}", *options)
    return openpbs.run_command(*arguments, user="user1", environment=UTC_ENVIRONMENT, check=False).split()


def get_reservation(openpbs, name):
    lines = openpbs.run_command("pbs_rstat", "-f", name).splitlines()
    return dict(line.split(" = ", 1) for line in lines if " = " in line)


def get_queue_name(name):
    return name.partition(".")[0]


def test_a_reservation_runs_its_own_jobs_and_excludes_others(openpbs):
    name, decision = request_reservation(openpbs, 10, HOUR, "2:ncpus=4")
    assert decision == "CONFIRMED"
    reserved = count_cores_by_host(get_reservation(openpbs, name)["resv_nodes"])
    assert list(reserved.values()) == [4, 4]
    inside, excess = (openpbs.submit_job("-q", get_queue_name(name), "-l", "select=2:ncpus=3") for _ in range(2))
    beside, outside = (openpbs.submit_job("-l", "ncpus=4,walltime=600", user="user2") for _ in range(2))
    assert not reserved & count_cores_by_host(openpbs.wait_until_running(beside)["exec_vnode"])
    assert count_cores_by_host(openpbs.wait_until_running(inside)["exec_vnode"]) == dict.fromkeys(reserved, 3)
    openpbs.wait_until_running(openpbs.submit_job("-q", get_queue_name(name), "-l", "select=2:ncpus=1"))
    assert [openpbs.get_job(job)["job_state"] for job in (excess, outside)] == ["Q", "Q"]
    openpbs.run_command("pbs_rdel", name, user="user1")
    openpbs.wait_until_running(outside)


def test_a_reservation_that_conflicts_with_jobs_or_reservations_is_denied(openpbs):
    openpbs.wait_until_running(openpbs.submit_job("-l", "ncpus=4,walltime=2:00:00"))
    assert request_reservation(openpbs, HOUR, HOUR, "3:ncpus=4")[1] == "DENIED"
    assert request_reservation(openpbs, 3 * HOUR, HOUR, "3:ncpus=4")[1] == "CONFIRMED"
    assert request_reservation(openpbs, 3.5 * HOUR, HOUR, "1:ncpus=1")[1] == "DENIED"
    assert request_reservation(openpbs, 5 * HOUR, HOUR, "1:ncpus=5")[1] == "DENIED"


def test_a_standing_reservation_reserves_every_occurrence(openpbs):
    assert request_reservation(openpbs, 2 * HOUR, HOUR // 2, "1:ncpus=4:host=n1")[1] == "CONFIRMED"
    assert request_reservation(openpbs, 3 * HOUR, HOUR // 2, "1:ncpus=4:host=n2+1:ncpus=4:host=n3")[1] == "CONFIRMED"
    hourly = ("-r", "FREQ=HOURLY;COUNT=3")
    assert request_reservation(openpbs, HOUR, 600, "2:ncpus=4", *hourly)[1] == "DENIED"
    name, decision = request_reservation(openpbs, HOUR, 600, "1:ncpus=4", *hourly)
    assert (name[0], decision) == ("S", "CONFIRMED")
    # Its third occurrence can only be on n1, and its second anywhere else.
    assert request_reservation(openpbs, 3 * HOUR, 600, "1:ncpus=1")[1] == "DENIED"
    assert request_reservation(openpbs, 2 * HOUR, 600, "2:ncpus=4")[1] == "DENIED"
    assert request_reservation(openpbs, 2 * HOUR, 600, "1:ncpus=4")[1] == "CONFIRMED"
    assert request_reservation(openpbs, 4 * HOUR, 600, "3:ncpus=4")[1] == "CONFIRMED"


def test_a_standing_reservation_runs_a_job_in_its_second_occurrence(openpbs):
    name, decision = request_reservation(openpbs, 5, 15, "1:ncpus=2", "-r", "FREQ=MINUTELY;COUNT=2")
    assert decision == "CONFIRMED"
    assert (
        openpbs.wait_until_finished(openpbs.submit_job("-q", get_queue_name(name), script="true"))["Exit_status"] == "0"
    )
    wait_until(lambda: get_reservation(openpbs, name)["reserve_index"] == "2", "the first occurrence to end")
    job = openpbs.submit_job("-q", get_queue_name(name), script="true")
    openpbs.wait_for_comment(job)
    assert openpbs.wait_until_finished(job, timeout=90)["Exit_status"] == "0"


@pytest.mark.parametrize("rule", [(), ("-r", "FREQ=DAILY;COUNT=3")], ids=["once", "standing"])
def test_a_reservation_can_be_altered_only_into_free_time(openpbs, rule):
    name, _ = request_reservation(openpbs, HOUR, HOUR, "3:ncpus=4", *rule)
    assert request_reservation(openpbs, 4 * HOUR, HOUR, "1:ncpus=1")[1] == "CONFIRMED"

    def alter_end_time(end):
        arguments = ("pbs_ralter", "-I", 60, "-E", format_future_time(end), name)
        return openpbs.run_command(*arguments, user="user1", environment=UTC_ENVIRONMENT, check=False).split()[-1]

    assert alter_end_time(5 * HOUR) == "DENIED"
    assert alter_end_time(3 * HOUR) == "CONFIRMED"
    assert request_reservation(openpbs, 2.5 * HOUR, 600, "1:ncpus=1")[1] == "DENIED"
    assert request_reservation(openpbs, 26.5 * HOUR, 600, "1:ncpus=1")[1] == "CONFIRMED"
    assert request_reservation(openpbs, 25.5 * HOUR, 600, "1:ncpus=1")[1] == ("DENIED" if rule else "CONFIRMED")


@pytest.mark.parametrize("rule", [(), ("-r", "FREQ=DAILY;COUNT=3")], ids=["once", "standing"])
def test_a_reservation_that_loses_a_node_is_moved(openpbs, rule):
    openpbs.run_qmgr("set server reserve_retry_time = 1")
    name, _ = request_reservation(openpbs, HOUR, HOUR, "1:ncpus=4", *rule)
    before = get_reservation(openpbs, name)["resv_nodes"]
    openpbs.run_command("pbsnodes", "-o", *count_cores_by_host(before))
    wait_until(lambda: get_reservation(openpbs, name)["resv_nodes"] != before, "other nodes")
    assert get_reservation(openpbs, name)["reserve_state"] == "RESV_CONFIRMED"


def test_a_maintenance_reservation_blocks_overlapping_jobs_on_its_host(openpbs):
    times = ("-R", format_future_time(600), "-D", HOUR)
    openpbs.run_command("pbs_rsub", *times, "--hosts", "n2", user=OPERATOR, environment=UTC_ENVIRONMENT)
    long = openpbs.submit_job("-l", "select=1:ncpus=1:host=n2,walltime=1:00:00")
    openpbs.wait_until_running(openpbs.submit_job("-l", "select=1:ncpus=1:host=n2,walltime=60"))
    assert openpbs.get_job(long)["job_state"] == "Q"
