import json

import pytest

from schedd.model.state import SchedulerState
from schedd.policy.context import PlanInputs
from schedd.replay.preview import preview_config
from tests.support.builders import HOUR, NOW, make_config, make_job, make_nodes, make_running_job, make_snapshot

SECTIONS = (
    "starts",
    "other_actions",
    "dropped_actions",
    "overdue",
    "blocked",
    "unblocked",
    "moved",
    "reranked",
)


def run_preview(jobs, new_settings, old_settings=None, effort=1):
    report = preview_config(
        PlanInputs(make_snapshot(make_nodes(1), jobs), make_config(**old_settings or {}), SchedulerState(), NOW),
        make_config(**new_settings),
        effort,
    )
    return {key: value for key, value in report.items() if value}


def list_job_ids(rows):
    return [row["job"] for row in rows]


def list_moved_starts(report):
    return {row["job"]: tuple(row[key] and row[key] - NOW for key in ("before", "after")) for row in report["moved"]}


QUEUE = [
    make_running_job(1, "n1"),
    make_job(2, 4, wait_seconds=60),
    make_job(3, 4, wait_seconds=30, user="bob"),
    make_job(4, 4, user="carol"),
]


def test_the_same_config_changes_nothing():
    assert run_preview(QUEUE, {}).keys().isdisjoint(SECTIONS)


def test_a_new_priority_moves_the_estimates_of_reranked_jobs():
    report = run_preview(QUEUE, {"users": {"carol": {"priority": 1000}}})
    assert list_moved_starts(report) == {"4": (3 * HOUR, HOUR), "2": (HOUR, 2 * HOUR), "3": (2 * HOUR, 3 * HOUR)}
    assert report["moved"][0]["job"] == report["reranked"][0]["job"] == "4"


def test_a_job_that_can_no_longer_run_is_blocked_and_never_starts():
    report = run_preview(QUEUE, {"users": {"bob": {"job_limits": {"cores": 2}}}})
    assert [(row["job"], row["why"]) for row in report["blocked"]] == [("3", "too_large")]
    assert list_moved_starts(report) == {"3": (2 * HOUR, None), "4": (3 * HOUR, 2 * HOUR)}


def test_starts_beyond_the_forecast_are_not_reported_as_moved():
    report = run_preview(QUEUE, {"users": {"carol": {"priority": 1000}}}, effort=0)
    assert "moved" not in report and report["beyond_forecast"] == 1 and len(report["reranked"]) == 3


def test_running_jobs_that_would_be_stopped_are_listed():
    flags = {"users": {"alice": {"flags": ["preemptee"]}, "bob": {"flags": ["preemptor"]}}}
    (stop,) = run_preview([make_running_job(1, "n1"), make_job(2, 4, user="bob")], flags)["other_actions"]
    assert (stop["action"], stop["job"], stop["subject"]) == ("requeue", "1", "2")
    overdue_jobs = [make_running_job(1, "n1", remaining_seconds=-600)]
    assert list_job_ids(run_preview(overdue_jobs, {"enforcement": {"overrun": 60}})["overdue"]) == ["1"]


@pytest.mark.parametrize(
    ("new_settings", "expected_text"),
    [
        ({"server": {"read_only": True}}, "send nothing"),
        ({"placement": {"prefer": "least_loaded"}}, "does not fetch"),
        ({"enforcement": {"memory": {}}}, "not listed here"),
        ({"fairshare": {"measure": "cores"}}, "everyone is equal"),
    ],
)
def test_settings_that_need_unavailable_data_produce_a_note(new_settings, expected_text):
    assert expected_text in run_preview(QUEUE, new_settings)["notes"][0]


async def test_the_live_queue_is_previewed_only_for_admins_and_without_side_effects(cli_harness, tmp_path):
    cli_harness.server.add_nodes(1)
    first_job, second_job = cli_harness.server.submit_jobs(2, walltime=HOUR)
    await cli_harness.harness.start_daemon(users={"alice": {"limits": {"jobs": 1}}}, access={"operators": ["bob"]})
    config_path = tmp_path / "maui.cfg"
    config_path.write_bytes(b"\xef\xbb\xbfUSERCFG[alice]\tMAXJOB=2 \r\n")
    report = await cli_harness.run_json_command(f"preview {config_path}")
    assert (report["running"], list_job_ids(report["starts"]), list_job_ids(report["unblocked"])) == (1, ["2"], ["2"])
    assert report["dropped_actions"] == []

    rejected = await cli_harness.invoke_command(f"preview {config_path}", user="bob")
    assert rejected.exit_code == 1 and "that takes an admin" in rejected.stderr
    await cli_harness.harness.advance_time(60)
    assert (first_job.state, second_job.state) == ("R", "Q")


async def test_a_start_that_was_just_sent_counts_as_running(cli_harness, tmp_path):
    cli_harness.server.add_nodes(1)
    await cli_harness.start_daemon()
    cli_harness.server.connect_scheduler = None
    cli_harness.server.submit(walltime=HOUR)
    await cli_harness.harness.run_iteration()
    assert cli_harness.harness.daemon.last_result.plan.starts
    (tmp_path / "new.toml").write_text("users.alice.limits.jobs = 0")
    report = await cli_harness.run_json_command(f"preview {tmp_path}/new.toml")
    assert (report["running"], report["waiting"], report["blocked"]) == (1, 0, [])


def test_exit_status_is_2_for_an_invalid_config_and_1_without_a_daemon(tmp_path, schedd, monkeypatch):
    monkeypatch.setenv("SCHEDD_SOCKET", str(tmp_path / "none"))
    monkeypatch.delenv("SCHEDD_URL", raising=False)
    (tmp_path / "bad.toml").write_text("polcy = 1")
    (tmp_path / "good.toml").write_text("")
    invalid, without_daemon = schedd("preview bad.toml --json"), schedd("preview good.toml")
    assert invalid.exit_code == 2 and "the nearest is policy" in json.loads(invalid.stdout)["error"]
    assert without_daemon.exit_code == 1 and "cannot reach schedd" in without_daemon.stderr
