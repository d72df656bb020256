import gzip
import os
import random
import stat
from dataclasses import replace

import numpy as np
import pytest
from structlog.testing import capture_logs

from schedd.model.nodes import NodeMetrics, NodeState
from schedd.model.reservations import Reservation
from schedd.model.state import RESERVATIONS, PackedWaitTimes, SchedulerState
from schedd.planner import create_plan
from schedd.policy.context import PlanInputs
from schedd.recording import recorder as recorder_module
from schedd.recording.deltas import dump_policy_settings
from schedd.recording.reader import read_iterations
from schedd.recording.recorder import Recorder
from schedd.recording.wait_deltas import apply_wait_delta, diff_wait_times
from schedd.replay.replay import compare_plans, replay_plan
from schedd.replay.state import SerializedSnapshot
from tests.support.builders import NOW, make_config, make_job, make_node, make_nodes, make_snapshot
from tests.support.busy_cluster import read_recorded_iterations
from tests.support.daemon_harness import simulate_full_disk

MIB = 1 << 20


def record_iteration(recorder, iteration, inputs):
    recorder.record_inputs(iteration, inputs)
    recorder.record_decisions(create_plan(*inputs), [], sending=True)
    recorder.record_pending_summary()


def get_comparable_values(inputs):
    state = inputs.state
    return (
        SerializedSnapshot.from_snapshot(inputs.snapshot),
        dump_policy_settings(inputs.config),
        state,
        list(state.reservations),
        inputs.now,
    )


def get_used_bytes(state_directory):
    return sum(path.stat().st_size for path in (state_directory / "replay").iterdir())


def test_every_iteration_of_a_busy_cluster_replays_as_recorded(busy_state):
    iterations = read_recorded_iterations(busy_state)
    assert [iteration.header.iteration for iteration in iterations] == list(range(1, len(iterations) + 1))
    assert sum(len(iteration.decisions) for iteration in iterations) > 15
    for iteration in iterations:
        for recorded_plan, inputs in zip(iteration.rounds, iteration.read_inputs(), strict=True):
            assert recorded_plan.pending_summary is not None
            assert compare_plans(recorded_plan, replay_plan(inputs)) == ([], [], [])


def test_inputs_round_trip_through_a_recording(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "PLANS_PER_FILE", 7)
    generator, recorder, expected_inputs = random.Random(1), Recorder(tmp_path), []
    snapshot, config, state = make_snapshot(make_nodes(3), [make_job(0)]), make_config(), SchedulerState()
    for iteration in range(1, 40):
        for _ in range(generator.randint(0, 2)):
            numbers = generator.sample(range(8), 3)
            changed_jobs = [make_job(numbers[0], generator.randint(1, 9), name=generator.choice(("é\n", "\udcff", "")))]
            nodes = [node._replace(state=generator.choice(list(NodeState))) for node in snapshot.nodes[:2]]
            snapshot = snapshot.apply_updates(
                jobs=changed_jobs,
                removed_ids=[str(numbers[1])],
                nodes=[*nodes, *(make_node(f"x{index}") for index in range(generator.choice((1, 1, 1, 2))))],
                node_metrics={f"n{index}": NodeMetrics(generator.random()) for index in numbers[:2]},
            )
        for name in generator.sample("abc", 2):
            reservation = Reservation(name, ((NOW, NOW + iteration),), ())
            state = state.apply_changes([RESERVATIONS.delete_entry(name), RESERVATIONS.set_entry(name, reservation)])
        state = replace(state, paused=generator.random() < 0.3, charged_until=iteration)
        if iteration % 10 == 0:
            config = make_config(policy="fcfs", users={"zoë": {"limits": {"jobs": iteration}}})
        expected_inputs.append(PlanInputs(snapshot, config, state, NOW + iteration))
        record_iteration(recorder, iteration, expected_inputs[-1])
    assert [
        get_comparable_values(recorded.read_inputs()[0]) for recorded in read_recorded_iterations(tmp_path)
    ] == list(map(get_comparable_values, expected_inputs))


@pytest.mark.parametrize("seed", range(20))
def test_wait_times_round_trip_as_deltas(seed):
    generator = np.random.default_rng(seed)

    def generate_wait_times():
        row_count, array_count = generator.integers(0, 12), generator.integers(2, 4)
        serials = np.sort(generator.integers(0, 15, row_count)) << 59
        other_arrays = generator.choice([-(2**63), -5, 0, 7, 2**63 - 1], (array_count - 1, row_count))
        return PackedWaitTimes(*(array.astype("<i8").tobytes() for array in (serials, *other_arrays)))

    old, new = generate_wait_times(), generate_wait_times()
    assert apply_wait_delta(old, diff_wait_times(old, new)) == new


def test_an_iteration_uses_space_only_for_changes(tmp_path):
    recorder, config = Recorder(tmp_path), make_config()
    snapshot = make_snapshot(make_nodes(50), [make_job(job_number, 9) for job_number in range(3000)])
    record_iteration(recorder, 1, PlanInputs(snapshot, config, SchedulerState(), NOW))
    initial_bytes = get_used_bytes(tmp_path)
    record_iteration(
        recorder,
        2,
        PlanInputs(snapshot.apply_updates(jobs=[make_job(7, 9, comment="new")]), config, SchedulerState(), NOW + 1),
    )
    assert get_used_bytes(tmp_path) - initial_bytes < 250 < initial_bytes / 20


def build_incompressible_inputs(iteration, size, config):
    name = random.Random(iteration).randbytes(size).hex()
    return PlanInputs(make_snapshot(make_nodes(1), [make_job(1, name=name)]), config, SchedulerState(), NOW + iteration)


def test_size_mb_bounds_the_space_across_restarts_and_deletes_the_oldest_first(tmp_path):
    config = make_config(replay={"size_mb": 1})
    for iteration in range(1, 61):
        if iteration % 25 == 1:
            recorder = Recorder(tmp_path)
        record_iteration(recorder, iteration, build_incompressible_inputs(iteration, 40_000, config))
        assert get_used_bytes(tmp_path) <= MIB
    retained = [recorded.header.iteration for recorded in read_recorded_iterations(tmp_path)]
    assert retained == list(range(retained[0], 61)) and 15 < len(retained) < 30

    record_iteration(recorder, 61, build_incompressible_inputs(61, 1, make_config(replay={"size_mb": 0})))
    assert get_used_bytes(tmp_path) == 0


def test_a_queue_too_large_for_the_space_is_reported_once_and_deletes_no_older_recording(tmp_path):
    config = make_config(replay={"size_mb": 1})
    record_iteration(Recorder(tmp_path), 1, build_incompressible_inputs(1, 10, config))
    recorder = Recorder(tmp_path)
    with capture_logs() as log_events:
        for iteration in (2, 3, 400):
            record_iteration(recorder, iteration, build_incompressible_inputs(iteration, 600_000, config))
        assert [recorded.header.iteration for recorded in read_recorded_iterations(tmp_path)] == [1]
        record_iteration(recorder, 401, build_incompressible_inputs(401, 600_000, make_config(replay={"size_mb": 8})))
    assert [event["event"] for event in log_events] == ["recording_failed", "recording_resumed"]
    assert "replay.size_mb" in log_events[0]["problem"]


def test_only_the_daemons_user_can_read_recordings_regardless_of_umask(tmp_path):
    umask = os.umask(0)
    try:
        record_iteration(Recorder(tmp_path), 1, build_incompressible_inputs(1, 1, make_config()))
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


async def test_neither_environments_nor_the_daemons_own_settings_are_recorded(torque25_harness):
    torque25_harness.server.add_nodes(1)
    torque25_harness.server.submit(
        name="visible", attributes={"Variable_List": "TOKEN=secret", "submit_args": "secret"}
    )
    await torque25_harness.start_daemon(server={"address": "secret"}, http={"hosts": ["secret"]})
    (path,) = (torque25_harness.state_directory / "replay").iterdir()
    with gzip.open(path) as file:
        text = file.read1(MIB)
    assert b"visible" in text and b"secret" not in text


def test_a_file_truncated_at_any_offset_yields_the_preceding_iterations(tmp_path):
    recorder, config, end_offsets = Recorder(tmp_path), make_config(), []
    for iteration in range(1, 5):
        record_iteration(recorder, iteration, build_incompressible_inputs(iteration, 20, config))
        end_offsets.append(get_used_bytes(tmp_path))
    (path,) = (tmp_path / "replay").iterdir()
    content = path.read_bytes()
    for length in (0, *range(2, len(content), 13), *end_offsets):
        errors = []
        iterations = read_iterations(content[:length], errors)
        assert errors == []
        assert len(iterations) - sum(offset <= length for offset in end_offsets) in (0, 1)
        assert not iterations or iterations[-1].read_inputs()[0].now == NOW + len(iterations)


async def test_a_restart_after_a_kill_begins_a_new_run(torque25_harness):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon()
    await torque25_harness.kill_daemon()
    await torque25_harness.start_daemon()
    labels = [recorded.label for recorded in read_recorded_iterations(torque25_harness.state_directory)]
    assert labels[0] == "1:1" and "2:1" in labels


async def test_with_a_full_disk_jobs_start_and_recording_resumes_automatically(torque25_harness):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon()
    with simulate_full_disk():
        job = torque25_harness.server.submit()
        await torque25_harness.advance_time(700)
    assert job.state == "R"
    await torque25_harness.advance_time(330)
    assert (
        len(torque25_harness.find_log_events("recording_failed"))
        == len(torque25_harness.find_log_events("recording_resumed"))
        == 1
    )
    assert job.id in read_recorded_iterations(torque25_harness.state_directory)[-1].read_inputs()[0].snapshot.jobs


def test_the_last_free_disk_space_is_reserved_for_the_state_database(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((1, MIB, 99, 15, 15, 0, 0, 0, 0, 0)))
    with capture_logs() as log_events:
        record_iteration(Recorder(tmp_path), 1, build_incompressible_inputs(1, 1, make_config()))
    assert get_used_bytes(tmp_path) == 0 and "nearly full" in log_events[0]["problem"]


async def test_a_bug_in_the_recorder_stops_no_job(torque25_harness, monkeypatch):
    monkeypatch.setattr(recorder_module, "diff_inputs", lambda old, new: 1 / 0)
    torque25_harness.server.add_nodes(1)
    job = torque25_harness.server.submit()
    await torque25_harness.start_daemon()
    assert job.state == "R"
    assert "ZeroDivisionError" in torque25_harness.find_log_events("recording_failed")[0]["problem"]


async def test_recording_continues_after_its_files_are_deleted(torque25_harness):
    torque25_harness.server.add_nodes(1)
    await torque25_harness.start_daemon()
    for path in (torque25_harness.state_directory / "replay").iterdir():
        path.unlink()
    await torque25_harness.run_iteration()
    assert len(read_recorded_iterations(torque25_harness.state_directory)[-1].read_inputs()[0].snapshot.nodes) == 1
    assert torque25_harness.find_log_events("recording_failed") == []
