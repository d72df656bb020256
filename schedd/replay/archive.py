"""Selects a recorded iteration, replays its rounds and builds the JSON report."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from schedd import __version__
from schedd.config.settings import Config
from schedd.daemon.options import get_default_state_directory
from schedd.model.jobs import shorten_job_id
from schedd.policy.context import PlanInputs
from schedd.recording.decisions import Decision
from schedd.recording.files import RECORDING_DIRECTORY_NAME, RecordingError
from schedd.recording.reader import RecordedIteration, list_recordings, read_iterations
from schedd.replay.replay import PlanDifferences, ReplayResult, build_decision_row, compare_plans, replay_plan
lazy from schedd.mock.scenario import ScenarioError, load_scenario
lazy from schedd.replay.policy_tests import PolicyTest, build_initial_inputs

LABEL_PATTERN = re.compile(r"last|(\d{1,18}:)?\d{1,18}", re.ASCII)
SERVICE_STATE_DIRECTORY = Path("/var/lib/schedd")


class RecordingArchive:
    """The recordings in a state directory, a recording directory or a single file."""

    def __init__(self, path: Path | None) -> None:
        """`path` defaults to the user's state directory if it has recordings, and otherwise to the service's."""
        default_path = get_default_state_directory()
        if os.path.lexists(SERVICE_STATE_DIRECTORY) and not os.path.lexists(default_path / RECORDING_DIRECTORY_NAME):
            default_path = SERVICE_STATE_DIRECTORY
        self.path = path or default_path
        self.errors: list[str] = []
        """The errors in the files read so far."""

    def iterate_newest_first(self) -> Iterator[RecordedIteration]:
        has_iterations = False
        for path in list_recordings(self.path):
            for recorded in reversed(read_iterations(path, self.errors)):
                has_iterations = True
                yield recorded
        if not has_iterations:
            errors, self.errors = self.errors, []
            raise RecordingError(
                "\n".join(errors)
                or f"{self.path} has no recorded iteration. --from names another state directory, "
                "and replay.size_mb = 0 turns recording off"
            )

    def find_by_label(self, label: str) -> RecordedIteration:
        """Return the newest iteration that matches `label`: `last`, RUN:NUMBER or NUMBER."""
        for recorded in self.iterate_newest_first():
            if label in ("last", recorded.label, str(recorded.header.iteration)):
                return recorded
        raise RecordingError(f"iteration {label} is not recorded; `schedd replay` lists those that are")

    def find_by_time(self, timestamp: int) -> RecordedIteration:
        for recorded in self.iterate_newest_first():
            if recorded.header.now <= timestamp:
                return recorded
        raise RecordingError("the time of --at precedes all recorded iterations; `schedd replay --all` lists them")

    def find_by_job(self, job_id: str) -> RecordedIteration:
        """Return the last iteration with an action on `job_id`, or the last iteration if there is none."""
        newest = None
        for recorded in self.iterate_newest_first():
            newest = newest or recorded
            if _has_job(recorded.decisions, job_id):
                return recorded
        assert newest is not None
        return newest


def _has_job(decisions: Sequence[Decision] | None, job_id: str) -> bool:
    return any(shorten_job_id(decision.job_id) == shorten_job_id(job_id) for decision in decisions or ())


class RoundResult(NamedTuple):
    round_index: int
    replayed: ReplayResult
    sent: bool | None = None
    differences: PlanDifferences | None = None
    """None if no decisions were recorded."""


@dataclass(frozen=True)
class ReplayableIteration:
    inputs: list[PlanInputs]
    """One per round."""
    dialect: str
    recorded: RecordedIteration | None = None
    """None for the start of a scenario."""

    def select_round(self, job_id: str | None) -> int:
        """Return the index of the last round with an action on `job_id`, or else of the last round.

        If `job_id` is None, return the index of a round whose planning did not finish, or else 0.
        """
        rounds = self.recorded.rounds if self.recorded else []
        last_index = len(self.inputs) - 1
        if job_id is None:
            return last_index if rounds and rounds[-1].decisions is None else 0
        return max((index for index, plan in enumerate(rounds) if _has_job(plan.decisions, job_id)), default=last_index)

    def replay_round(self, round_index: int) -> RoundResult:
        replayed = replay_plan(self.inputs[round_index])
        if self.recorded is None or (recorded_plan := self.recorded.rounds[round_index]).decisions is None:
            return RoundResult(round_index, replayed)
        return RoundResult(round_index, replayed, recorded_plan.sending, compare_plans(recorded_plan, replayed))

    def build_report(self, results: Sequence[RoundResult]) -> dict[str, Any]:
        comparisons = [result.differences for result in results]
        has_differences = any(any(differences) for differences in comparisons if differences is not None)
        return {
            "iteration": self.recorded and self.recorded.label,
            "time": self.inputs[0].now,
            "recorded_by": self.recorded and self.recorded.file_header.schedd_version,
            "replayed_by": __version__,
            "matches": None if None in comparisons and not has_differences else not has_differences,
            "rounds": list(map(_build_round_report, results)),
        }


def _build_round_report(result: RoundResult) -> dict[str, Any]:
    replayed, differences = result.replayed, result.differences or PlanDifferences([], [], [])

    def build_rows(decisions: Sequence[Decision]) -> list[dict[str, Any]]:
        return [build_decision_row(decision, replayed.plan) for decision in decisions]

    return {
        "round": result.round_index + 1,
        "sent": result.sent,
        "decisions": build_rows([*replayed.decisions, *replayed.pending_summary.job_reservations]),
        "waiting": replayed.pending_summary.reason_counts,
        "only_then": build_rows(differences.only_recorded),
        "only_now": build_rows(differences.only_replayed),
        "other_differences": differences.others,
    }


def is_scenario(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".toml"


def load_iteration(
    archive: RecordingArchive, label: str | None = None, timestamp: int | None = None, job_id: str | None = None
) -> ReplayableIteration:
    if is_scenario(archive.path):
        if label is not None or timestamp is not None:
            raise ScenarioError(f"{archive.path} is a scenario, of which only the start can be replayed")
        policy_test = load_scenario(archive.path, PolicyTest)
        return ReplayableIteration(
            [build_initial_inputs(policy_test, policy_test.config or Config(), str(archive.path))],
            policy_test.dialect or "",
        )
    if timestamp is not None:
        recorded = archive.find_by_time(timestamp)
    else:
        recorded = archive.find_by_job(job_id) if job_id and label is None else archive.find_by_label(label or "last")
    return ReplayableIteration(recorded.read_inputs(), recorded.header.dialect, recorded)
