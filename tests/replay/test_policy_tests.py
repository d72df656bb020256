import json

import pytest

CLUSTER = """
nodes = [{count = 2}]
jobs = [
    {name = "first", nodes = "2:ppn=4", walltime = "10m", runtime = "5m", at = -9},
    {name = "second", nodes = "2:ppn=4", walltime = "10m", user = "bob", at = -8},
    {name = "sweep", array = "1-3", walltime = "2m", at = -7},
    {name = "late", hold = "u", at = "1m"},
]
config = {policy = "easy", server = {poll_interval = "5m"}}
"""


def run_scenario(schedd, tmp_path, text, options=""):
    (tmp_path / "test.toml").write_text(text)
    result = schedd(f"test test.toml --json {options}")
    return result.exit_code, json.loads(result.stdout)["files"][0]


def format_expectations(entries):
    return "expect = [" + ", ".join(f"{{{entry}}}" for entry in entries) + "]"


@pytest.mark.parametrize("dialect", ["torque-2.5", "openpbs"])
def test_met_expectations_pass(schedd, tmp_path, dialect):
    entries = [
        'job = "first", state = "running", action = "start", cores = {n1 = 4, n2 = 4}, booked = false',
        'job = 2, why = "booked", booked = "10m", on = ["n1", "n2"], ahead_of = "sweep"',
        'job = "sweep", state = "waiting", count = 3',
        'user = "nobody", count = 0',
        'at = "2m", job = "late", why = "held"',
        'at = "6m", user = "bob", queue = "batch", state = "running", started_by = "5m"',
        'at = "1h", job = ["first", "second", "sweep"], state = "done", count = 5',
        'at = "1h", job = "first", ahead_of = ["second", "late"], on = ["n1", "n2"]',
    ]
    status, result = run_scenario(schedd, tmp_path, f'dialect = "{dialect}"{CLUSTER}{format_expectations(entries)}')
    assert (status, result["failures"], result["problems"], result["expectations"]) == (0, [], [], 8)


@pytest.mark.parametrize("start", ["", "start = 2030-01-07T09:00:00Z"])
def test_a_time_zone_without_a_name_is_reported(schedd, tmp_path, unnamed_time_zone, start):
    status, result = run_scenario(schedd, tmp_path, start + CLUSTER + format_expectations(["job = 1, count = 1"]))
    assert (status, result["result"]) == (2, "invalid")
    assert "time zone has no name" in result["problems"][0]


def test_each_failed_expectation_reports_the_actual_state(schedd, tmp_path):
    entries = {
        'job = "second", state = "running"': "job 2 (second) should be running, but it is pending with reason 'booked'",
        'job = "first", why = "limit"': "but it is running, having started at 0:00:00",
        'job = "second", action = "start"': "should get the action start, but gets none",
        'job = "second", booked = "5m"': "should have a job reservation from 0:05:00, but has one from 0:10:00",
        'job = "second", booked = false': "should have no job reservation",
        'job = "sweep", booked = true': "should have a job reservation, but has none",
        'job = "first", on = "n1"': "should use only nodes n1, but has n1:4+n2:4",
        'job = "first", cores = {n1 = 8}': "should have n1:8, but has n1:4+n2:4",
        'job = "second", ahead_of = "first"': "should be ahead of job 1 (first)",
        'state = "running", count = 2': "1 of 5 jobs meet the conditions, but count = 2",
        'job = "late", state = "waiting"': "there is no job late at that time",
        'user = "nobody", state = "waiting"': "no job matches `user`",
        'at = "6m", job = "second", started_by = "4m"': "having started at 0:05:00",
    }
    status, result = run_scenario(schedd, tmp_path, CLUSTER + format_expectations(entries))
    assert status == 1
    for failure, expected_text in zip(result["failures"], entries.values(), strict=True):
        assert expected_text in failure["problems"][0]


def test_the_config_option_overrides_the_scenarios_config_and_ignores_read_only_mode(schedd, tmp_path):
    (tmp_path / "maui.cfg").write_text("SERVERMODE TEST\nUSERCFG[bob] PRIORITY=1000\nUSERWEIGHT 1\n")
    text = CLUSTER + format_expectations(['at = "1m", job = "second", state = "running"'])
    assert run_scenario(schedd, tmp_path, text)[0] == 1
    assert run_scenario(schedd, tmp_path, text, "--config maui.cfg")[0] == 0


def test_fairshare_is_charged_as_time_passes(schedd, tmp_path):
    text = """
    config = {policy = "easy", fairshare.measure = "cores", server.poll_interval = "10m"}
    nodes = [{count = 1}]
    jobs = [
        {name = "hog", ncpus = 4, walltime = "30m"},
        {name = "again", ncpus = 4, walltime = "1h", at = "1m"},
        {name = "newcomer", user = "bob", ncpus = 4, walltime = "1h", at = "2m"},
    ]
    expect = [{at = "31m", job = "newcomer", state = "running"}]
    """
    assert run_scenario(schedd, tmp_path, text)[0] == 0
    assert run_scenario(schedd, tmp_path, text.replace('"cores"', '"off"'))[0] == 1


def test_the_default_start_is_monday_at_nine_in_the_configured_time_zone(schedd, tmp_path):
    text = """
    nodes = [{count = 1}]
    jobs = [{walltime = "2h"}]
    expect = [{job = 1, booked = "3h"}]
    [config]
    timezone = "Asia/Tokyo"
    reservations.class = {days = ["mon"], start = "10:00:00", end = "12:00:00"}
    """
    assert run_scenario(schedd, tmp_path, text)[0] == 0


def test_a_step_that_the_server_refuses_fails_the_test(schedd, tmp_path):
    events = 'events = [{at = 30, action = "qdel", job = "frist"}]\n'
    status, result = run_scenario(schedd, tmp_path, CLUSTER + events + format_expectations(["at = 60, count = 6"]))
    assert status == 1 and "events[0]" in result["problems"][0]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (CLUSTER, "has no [[expect]]"),
        (format_expectations(["job = 1"]), "expect[0]: the expectation has no condition"),
        (format_expectations(['stat = "done"']), "the nearest is state"),
        (format_expectations(['why = "tired"']), "expect[0].why: Input should be 'unsupported'"),
        (format_expectations(['at = "32d", count = 0']), "at most 31 days"),
        (format_expectations(["at = 1, count = 0"]) + "\n[state.snapshot]", "describes only the start"),
        (format_expectations(["count = 0"]) + "\nconfig.polcy = 1", "config.polcy: no such key; the nearest is policy"),
        (format_expectations(["count = 0"]) + "\nstate.ledger.paused = 7", "state.ledger.paused"),
        (format_expectations(["count = 0"]) + '\njobs = [{queue = "none"}]', "jobs[0]"),
        (format_expectations(["count = 0"]) + '\nfaults = [{effect = "drop"}]', "initial status poll failed"),
        (format_expectations(["at = 9, count = 0"]) + '\nfaults = [{effect = "drop"}]', "no iteration has succeeded"),
        ("nodes = [", "not valid TOML"),
    ],
    ids=lambda text: text[-20:],
)
def test_an_invalid_file_exits_with_2_and_reports_the_cause(schedd, tmp_path, text, expected_text):
    status, result = run_scenario(schedd, tmp_path, text)
    assert status == 2 and expected_text in result["problems"][0]


def test_a_missing_file_does_not_stop_others_and_bom_crlf_and_latin_1_are_accepted(schedd, tmp_path):
    text = ("# caf\xe9\t\n" + CLUSTER + format_expectations(["count = 5"])).replace("\n", " \r\n")
    (tmp_path / "good.toml").write_bytes(b"\xef\xbb\xbf" + text.encode("latin-1"))
    result = schedd("test missing.toml good.toml")
    assert result.exit_code == 2
    assert result.lines[-2:] == ["ok    good.toml: 1 expectation met", "1 of 2 scenarios passed"]
