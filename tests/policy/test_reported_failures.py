"""Failures that admins of other schedulers have reported. The clock starts on a Friday at 08:00 UTC."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from schedd.config.load import ConfigError, DirectiveStatus, load_with_diagnostics
from schedd.model.reasons import PendingReason, ReasonCode
from tests.support.builders import (
    HOUR,
    NOW,
    create_validated_plan,
    get_job_reservation_times,
    get_started_jobs,
    make_job,
    make_nodes,
    make_snapshot,
)
from tests.support.daemon_harness import EPOCH
from tests.support.policy_cases import DAY, merge_settings


@pytest.fixture
def load_maui_config(tmp_path):
    def read_config(text, **settings):
        (tmp_path / "maui.cfg").write_text(text)
        config = load_with_diagnostics(tmp_path / "maui.cfg").config
        return config.model_copy(update={"timezone": "UTC", **settings})

    return read_config


def make_timestamp(*date_fields):
    return int(datetime(*date_fields, tzinfo=ZoneInfo("Europe/Berlin")).timestamp())


@pytest.mark.parametrize("policy", ["easy", "urgency"])
async def test_a_core_is_kept_for_each_idle_gpu(harness, policy):
    harness.server.add_node("g1", cores=8, gpus=2)
    harness.server.add_node("c1", cores=8)
    plain = harness.server.submit_jobs(16, walltime="1h")
    await harness.start_daemon(policy=policy, nodes={"DEFAULT": {"cores_per_idle_gpu": 1}})
    assert [job.placement for job in plain] == [{"c1": 1}] * 8 + [{"g1": 1}] * 6 + [{}] * 2
    gpu = harness.server.submit(nodes="1:ppn=1:gpus=1", walltime="2h")
    await harness.advance_time(1)
    assert (gpu.placement, plain[-1].state, plain[-2].state) == ({"g1": 1}, "Q", "Q")


async def submit_competing_jobs(console, config):
    """32 small jobs end one by one until 4h, and every hour one arrives that outranks the wide job."""
    harness, server = console.harness, console.server
    server.add_nodes(1, cores=32)
    for number in range(32):
        server.submit(hosts="n1", walltime=HOUR * (1 + number // 8))
    wide = server.submit(nodes="1:ppn=32", walltime="1h")
    await harness.start_daemon(config)
    small = []
    for _ in range(4):
        await harness.advance_time(HOUR / 2)
        small.append(server.submit(user="bob", walltime="4h"))
        await harness.advance_time(HOUR / 2)
        yield wide, small


WITH_RESERVATION_POLICY = (
    "RMPOLLINTERVAL 01:00:00\nUSERWEIGHT 1\nUSERCFG[bob] PRIORITY=10000\nRESERVATIONPOLICY {}\n".format
)


async def test_a_persistent_job_reservation_is_never_delayed(cli_harness, load_maui_config):
    async for wide, _ in submit_competing_jobs(cli_harness, load_maui_config(WITH_RESERVATION_POLICY("HIGHEST"))):
        if wide.state == "Q":
            [job_reservation] = cli_harness.harness.daemon.last_result.plan.job_reservations
            assert (job_reservation.job.id, job_reservation.start_time, job_reservation.persistent) == (
                wide.id,
                EPOCH + 4 * HOUR,
                True,
            )
            assert "can still move" not in await cli_harness.run_command(f"showstart {wide.id}")
    assert wide.start_time == pytest.approx(EPOCH + 4 * HOUR, abs=1)


async def test_each_delay_of_a_job_reservation_is_recorded_with_its_cause(cli_harness, load_maui_config):
    *_, (wide, small) = [
        jobs
        async for jobs in submit_competing_jobs(
            cli_harness, load_maui_config(WITH_RESERVATION_POLICY("CURRENTHIGHEST"))
        )
    ]
    plan = cli_harness.harness.daemon.last_result.plan
    assert [(reservation.start_time, reservation.persistent) for reservation in plan.job_reservations] == [
        (EPOCH + 7.5 * HOUR, False)
    ]
    assert "can still move" in await cli_harness.run_command(f"showstart {wide.id}")
    delays = cli_harness.history.list_delays(plan.snapshot.jobs[wide.id])
    hours = (5, 5.5, 6.5, 7.5)
    assert [((delay.new_start_time - EPOCH) / HOUR, delay.cause) for delay in delays] == [
        (after, job.id) for after, job in zip(hours, small, strict=True)
    ]


DAILY = "SRCFG[day] PERIOD=DAY STARTTIME=08:00:00 ENDTIME=18:00:00 HOSTLIST=n1 USERLIST=staff\n"


def test_a_job_larger_than_its_limit_is_too_large_and_gets_no_reservation(load_maui_config):
    config = load_maui_config(f"USERCFG[DEFAULT] MAXPROC=4\n{DAILY}")
    plan = create_validated_plan(
        make_snapshot(make_nodes(3), [make_job("top", 4, 2, wait_seconds=DAY), make_job("other", user="bob")]), config
    )
    assert plan.get_pending_reason("top") == PendingReason(ReasonCode.TOO_LARGE, "user alice", 4, "cores")
    assert (list(get_started_jobs(plan)), get_job_reservation_times(plan)) == (["other"], {})


def test_a_job_that_fits_between_no_two_occurrences_uses_no_reservation_depth(load_maui_config):
    jobs = [make_job("top", 4, walltime=15 * HOUR, wait_seconds=DAY), make_job("next", 4, walltime=14 * HOUR)]
    plan = create_validated_plan(make_snapshot(make_nodes(1), jobs), load_maui_config(DAILY))
    assert (plan.get_pending_reason("top")[:2], get_job_reservation_times(plan)) == (
        (ReasonCode.RESERVATION, "day"),
        {"next": 10 * HOUR},
    )


@pytest.mark.parametrize(("evening", "hours"), [((2027, 3, 27, 22), 9), ((2027, 10, 30, 22), 11)])
def test_the_night_of_a_clock_change_has_its_real_length(load_maui_config, evening, hours):
    jobs = [make_job("over", walltime=hours * HOUR + 1800), make_job("under", walltime=hours * HOUR - 1800)]
    now = make_timestamp(*evening)
    plan = create_validated_plan(
        make_snapshot(make_nodes(1), jobs), load_maui_config(DAILY, timezone="Europe/Berlin"), now=now
    )
    assert list(get_started_jobs(plan)) == ["under"]
    assert plan.get_pending_reason("over") == PendingReason(ReasonCode.RESERVATION, "day", now + hours * HOUR)


@pytest.mark.parametrize(
    ("day", "after_midnight"),
    [((2027, 3, 28), (2.5, 3)), ((2027, 10, 31), (2.5, 5))],
    ids=["a skipped 02:30 is 03:30", "a repeated 02:30 is the first"],
)
def test_times_that_a_clock_change_skips_or_repeats(load_maui_config, day, after_midnight):
    config = load_maui_config("SRCFG[r] STARTTIME=02:30:00 ENDTIME=04:00:00 HOSTLIST=n1\n", timezone="Europe/Berlin")
    midnight = make_timestamp(*day)
    [reservation] = create_validated_plan(make_snapshot(make_nodes(1), []), config, now=midnight).reservations
    interval = next(interval for interval in reservation.intervals if interval[1] > midnight)
    assert tuple((timestamp - midnight) / HOUR for timestamp in interval) == after_midnight


async def test_the_comment_suggests_a_walltime_that_fits_before_maintenance(cli_harness):
    cli_harness.server.add_nodes(2)
    await cli_harness.start_daemon(timezone="UTC")
    await cli_harness.run_command("setres -n repair -s +10:00:00 -d 10:00:00 ALL")
    await cli_harness.harness.advance_time(60)
    long, short = cli_harness.server.submit(walltime="12h"), cli_harness.server.submit(walltime="8h")
    await cli_harness.harness.advance_time(1)
    assert (short.state, long.state, cli_harness.harness.daemon.state.deferrals) == ("R", "Q", {})
    assert (await cli_harness.run_json_command(f"showstart {long.id}"))["start"] == NOW + 20 * HOUR
    assert "Fri 2027-01-15 18:00:00, as reservation repair" in long.comment
    assert "a walltime of 9:55:00 or less" in long.comment  # Rounded down to five minutes.


async def test_work_in_a_free_queue_costs_no_fairshare(cli_harness):
    harness, server = cli_harness.harness, cli_harness.server
    server.add_nodes(1, cores=1011)
    server.set_queue("low")
    server.set_server(keep_completed=600)
    server.submit(user="u1", queue="low", nodes="1:ppn=1000", walltime="1h")
    server.submit(user="u2", nodes="1:ppn=10", walltime="1h")
    settings = 'fairshare.measure = "cores"; queues.low.charge_factor = 0; server.poll_interval = "1h"'
    await cli_harness.start_daemon(**merge_settings(settings))
    await harness.advance_time(HOUR)
    server.submit(user="other", nodes="1:ppn=1010", hosts="n1:ppn=1010")
    second, first = server.submit(user="u2"), server.submit(user="u1")
    await harness.advance_time(1)
    assert (first.state, second.state) == ("R", "Q")
    report = [line.split() for line in (await cli_harness.run_command("diagnose -f")).splitlines()]
    assert ["user", "u1", "1000.0", "0.0"] in report


def test_system_wide_limits_on_a_job_apply_and_are_named(load_maui_config):
    config = load_maui_config(
        "SYSTEMMAXPROCPERJOB 16\nSYSTEMMAXJOBWALLTIME 10:00:00\nSYSTEMMAXPROCSECONDPERJOB 72000\n"
    )
    jobs = [
        make_job("wide", 16, 2, walltime=60),
        make_job("long", walltime=11 * HOUR),
        make_job("big", 16, walltime=2 * HOUR),
        make_job("ok", 16),
    ]
    plan = create_validated_plan(make_snapshot(make_nodes(4, 16), jobs), config)
    assert list(get_started_jobs(plan)) == ["ok"]
    assert {
        job.id: reason[1:] for job, reason in plan.iterate_pending_jobs() if reason.code is ReasonCode.TOO_LARGE
    } == {
        "wide": ("one job", 16, "cores"),
        "long": ("one job", 36000, "walltime"),
        "big": ("one job", 72000, "core_seconds"),
    }


def test_a_misspelled_limit_is_rejected_or_reported_with_its_line(tmp_path):
    (tmp_path / "site.toml").write_text("[system.job_limits]\ncore = 16\n")
    with pytest.raises(ConfigError, match=r"system\.job_limits\.core: no such setting; the nearest is cores"):
        load_with_diagnostics(tmp_path / "site.toml")
    (tmp_path / "maui.cfg").write_text("# limits\nSYSTEMMAXPROCSPERJOB 16\n")
    [misspelling] = [
        diagnostic
        for diagnostic in load_with_diagnostics(tmp_path / "maui.cfg").diagnostics
        if diagnostic.status is DirectiveStatus.INEFFECTIVE
    ]
    assert (misspelling.line, "SYSTEMMAXPROCPERJOB" in misspelling.note) == (2, True)


async def test_a_user_cannot_raise_priority_with_setspri_or_qsub(cli_harness):
    cli_harness.server.add_nodes(1, cores=1)
    cli_harness.server.submit(walltime=100, hosts="n1")
    first, high_qsub_priority = cli_harness.server.submit(user="bob"), cli_harness.server.submit(priority=1023)
    await cli_harness.start_daemon()
    await cli_harness.run_failing_command(f"setspri 1000 {high_qsub_priority.id}", user="alice")
    await cli_harness.harness.advance_time(101)
    assert (first.state, high_qsub_priority.state) == ("R", "Q")
