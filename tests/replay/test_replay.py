import gzip
import json
import random
import zlib

import pytest

from schedd.model.state import ForceRunOptions, SchedulerState
from schedd.planner import create_plan
from schedd.policy.context import PlanInputs
from schedd.recording.files import RecordingEncoder, read_entries
from schedd.recording.recorder import Recorder
from tests.support.builders import NOW, make_config, make_job, make_nodes, make_snapshot


def build_small_inputs(jobs=None, **settings):
    return PlanInputs(
        make_snapshot(make_nodes(1), jobs or [make_job(1, 4), make_job(2, 2), make_job(3, 1)]),
        make_config(**settings),
        SchedulerState(),
        NOW,
    )


def write_recording(directory, inputs, decision_inputs=None):
    recorder = Recorder(directory)
    recorder.record_inputs(1, inputs)
    recorder.record_decisions(create_plan(*(decision_inputs or inputs)), [], sending=True)
    recorder.record_pending_summary()
    return max((directory / "replay").iterdir())


async def test_a_refused_start_and_the_plan_that_follows_are_rounds_of_one_iteration(torque25_harness, schedd):
    torque25_harness.server.add_nodes(2)
    torque25_harness.server.submit()
    torque25_harness.server.inject_fault("error", "run", failure="node_refused", times=1)
    await torque25_harness.start_daemon()
    report = json.loads(schedd("replay 1 --from state --json").stdout)
    assert report["matches"] is True
    assert [round_report["decisions"][0]["cores"] for round_report in report["rounds"]] == [{"n1": 1}, {"n2": 1}]
    assert "start 2, in 2 rounds" in schedd("replay --from state").stdout
    assert "[n2:1]" in schedd("replay 1 --from state --job 1").stdout
    assert "[n1:1]" in schedd("replay 1 --from state --job 1 --round 1").stdout
    assert schedd("replay 1 --from state --round 3").exit_code == 2


async def test_a_forced_run_is_part_of_the_inputs(torque25_harness, schedd):
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit()
    await torque25_harness.start_daemon(users={"alice": {"limits": {"jobs": 0}}})
    await torque25_harness.daemon.run_job(job.id, ForceRunOptions(ignore_limits=True))
    await torque25_harness.advance_time(100)
    report = json.loads(schedd("replay --from state --job 1 --json").stdout)["replay"]
    assert report["matches"] and report["rounds"][0]["decisions"][0]["action"] == "start"


async def test_a_plan_that_was_not_sent_is_reported_as_such(torque25_harness, schedd):
    torque25_harness.server.add_nodes(1)
    torque25_harness.server.submit()
    await torque25_harness.start_daemon(server={"read_only": True})
    assert "start 1, not sent" in schedd("replay --from state").stdout
    assert "nothing was sent" in schedd("replay last --from state").stdout


async def test_an_iteration_is_found_by_time_number_and_run(torque25_harness, schedd):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon()
    await torque25_harness.advance_time(100)
    await torque25_harness.stop_daemon()
    await torque25_harness.start_daemon()

    def find_iteration(arguments):
        report = json.loads(schedd(f"replay {arguments} --from state --json").stdout)
        return report.get("iteration") or report["error"], report.get("time", NOW) - NOW

    assert find_iteration("1") == ("2:1", 100) and find_iteration("1:1") == ("1:1", 0)
    assert find_iteration("--at 2027-01-15T08:01:10.104211Z")[1] == 60
    assert "precedes all recorded iterations" in find_iteration("--at 2027-01-14")[0]
    assert "iteration 99 is not recorded" in find_iteration("99")[0]


async def test_inputs_that_crash_the_planner_are_recorded_and_exportable(torque25_harness, schedd, monkeypatch):
    torque25_harness.allow_bug_events = True
    torque25_harness.server.add_nodes(1)
    with monkeypatch.context() as patch:
        patch.setattr("schedd.planner.planning.build_context", lambda *arguments: 1 / 0)
        await torque25_harness.start_daemon()
        assert "planning did not finish" in schedd("replay --from state").stdout
        result = schedd("replay 1 --from state")
        assert result.exit_code == 1 and "the planner fails with ZeroDivisionError" in result.stderr
        assert schedd("replay 1 --from state --export bug.toml").exit_code == 0
        assert "ZeroDivisionError" in schedd("test bug.toml").stdout
    assert "nothing to compare it with" in schedd("replay 1 --from state").stdout


@pytest.mark.parametrize(
    ("decision_inputs", "expected_texts"),
    [
        (
            build_small_inputs(users={"alice": {"limits": {"cores": 2}}}),
            ("Only then:\n  start   2 ", "Only now:\n  start   1 "),
        ),
        (
            build_small_inputs([make_job(1, 4), make_job(2, 2), make_job(3, 1, holds="u")]),
            ("jobs pending with reason 'held': 1 recorded, 0 replayed",),
        ),
        (
            build_small_inputs([make_job(1, 4, walltime=9), make_job(2, 2), make_job(3, 1)]),
            ("Only then:\n  book    2 ",),
        ),
    ],
)
def test_a_plan_that_differs_reports_the_differences_and_exits_with_1(
    tmp_path, schedd, decision_inputs, expected_texts
):
    write_recording(tmp_path, build_small_inputs(), decision_inputs=decision_inputs)
    result = schedd("replay last --from .")
    assert result.exit_code == 1 and "DIFFERS" in result.stdout
    assert all(text in result.stdout for text in expected_texts), result.stdout
    assert "not what was decided then" in schedd("replay --from . --export").stderr


def test_one_job_with_another_reason_is_a_difference(tmp_path, schedd):
    write_recording(
        tmp_path,
        build_small_inputs([make_job(1, holds="u")]),
        decision_inputs=build_small_inputs([make_job(1, holds="o")]),
    )
    assert "some jobs have different pending reasons" in schedd("replay last --from .").stdout


def test_control_characters_in_recorded_text_are_escaped(tmp_path, schedd):
    write_recording(
        tmp_path, build_small_inputs([make_job(1, user="a\x1b[2J\nb\udcff", name="\x1b]0;x\x07\nState: Fake")])
    )
    for arguments in ("replay last", "replay --job 1"):
        output = schedd(f"{arguments} --from .").stdout
        assert "\\x1b" in output and "\x1b" not in output and "\nState: Fake" not in output and "\nb" not in output


def encode_line(body):
    return b"%08x %b" % (zlib.crc32(body), body)


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"\x80\x04K\x01.", "is damaged or is not a recording"),
        (gzip.compress(b"hello\n"), "is not a schedd recording"),
        (gzip.compress(b"schedd recording 2\n"), "format 2, and this schedd reads only format 1"),
        (gzip.compress(b"schedd recording 1\n00000000 origin [1]\n"), "does not match its checksum"),
        (
            gzip.compress(b"schedd recording 1\n" + encode_line(b"moment " + b"[" * 100_000 + b"\n")),
            "RecursionError",
        ),
        (gzip.compress(b"schedd recording 1\n" + encode_line(b'moment ["x"]\n')), "invalid value: [0]"),
        (b"", "has no recorded iteration"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_recording_is_rejected_with_its_file_name(tmp_path, schedd, content, expected_text):
    (tmp_path / "bad.gz").write_bytes(content)
    result = schedd("replay last --from bad.gz")
    assert result.exit_code == 1 and expected_text in result.stderr and "bad.gz" in result.stderr


def test_an_oversized_line_is_rejected(tmp_path, schedd, monkeypatch):
    monkeypatch.setattr("schedd.recording.files.MAX_LINE_BYTES", 1 << 20)
    (tmp_path / "bad.gz").write_bytes(gzip.compress(b"schedd recording 1\n" + bytes(2 << 20)))
    assert "decompresses to more than 1 MiB per line" in schedd("replay --from bad.gz").stderr


def test_a_damaged_file_does_not_prevent_reading_the_others(tmp_path, schedd):
    write_recording(tmp_path, build_small_inputs())
    write_recording(tmp_path, build_small_inputs()).write_bytes(b"lost")
    result = schedd("replay --from .")
    assert result.exit_code == 0 and "1:1" in result.stdout and "00000002.gz is damaged" in result.stderr


def test_a_flipped_bit_never_silently_changes_the_result(tmp_path, schedd):
    content, generator = write_recording(tmp_path, build_small_inputs()).read_bytes(), random.Random(1)
    expected_result = schedd("replay last --from .")
    for offset in generator.sample(range(len(content)), 40):
        (tmp_path / "bad.gz").write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        result = schedd("replay last --from bad.gz")
        assert "DIFFERS" not in result.stdout
        assert result == expected_result or "bad.gz" in result.stderr or "nothing to compare" in result.stdout


def corrupt_value(value, generator):
    if isinstance(value, dict | list) and value and generator.random() < 0.9:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = corrupt_value(value[key], generator)
        return value
    return generator.choice((None, -1, 0, 1 << 62, 1 << 80, 1e300, "", "x", [], {}, [[]], True))


def test_corrupt_values_with_valid_checksums_give_a_result_or_an_error_message(busy_state, tmp_path, schedd):
    entries, generator = list(read_entries(max((busy_state / "replay").iterdir())))[1:60], random.Random(2)
    rejected_count = 0
    for _ in range(40):
        parsed = [[entry_type, json.loads(data)] for entry_type, data in entries]
        entry = generator.choice(parsed)
        entry[1] = corrupt_value(entry[1], generator)
        (tmp_path / "bad.gz").write_bytes(RecordingEncoder(1).encode_entries(parsed))
        result = schedd(f"replay {generator.choice(('', 'last', '--job 1'))} --from bad.gz")
        assert result.stdout or result.stderr.startswith("schedd: ")
        rejected_count += "bad.gz" in result.stderr
    assert rejected_count > 10


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("yesterday --from .", 2, "RUN:NUMBER"),
        ("1 --at 10:00 --from .", 2, "exclude each other"),
        ("--at noon", 2, "as the log does"),
        ("--job 77 --from .", 1, "cannot locate job '77'"),
        ("--from nowhere", 1, "nowhere: No such file"),
        ("--from . --export --json", 2, "needs a FILE"),
        ("--from . --export replay/00000001.gz", 1, "File exists"),
    ],
)
def test_bad_usage_names_its_cause(tmp_path, schedd, arguments, status, expected_text):
    write_recording(tmp_path, build_small_inputs())
    result = schedd(f"replay {arguments}")
    assert result.exit_code == status and expected_text in result.stderr
