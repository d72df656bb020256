"""Lists the iterations in recordings and decodes their inputs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from schedd.config.validation import format_location
from schedd.model.codec import validate_value
from schedd.model.units import MAX_DATE_TIME
from schedd.policy.context import PlanInputs
from schedd.recording.decisions import Decision, PendingSummary
from schedd.recording.deltas import DeltaDecoder
from schedd.recording.files import (
    RECORDING_DIRECTORY_NAME,
    FileHeader,
    PlanHeader,
    RecordingError,
    describe_source,
    list_numbered_files,
    read_entries,
)

_SUMMARY_ENTRY_TYPES = frozenset({"origin", "moment", "decided", "waiting"})


@dataclass
class RecordedPlan:
    """One round of an iteration. A field is None if the daemon failed or exited before writing it."""

    plan_index: int
    """The index among the plans of its file."""
    header: PlanHeader
    sending: bool = False
    decisions: tuple[Decision, ...] | None = None
    pending_summary: PendingSummary | None = None


@dataclass
class RecordedIteration:
    source: Path | bytes
    file_header: FileHeader
    rounds: list[RecordedPlan] = field(default_factory=list)

    @property
    def header(self) -> PlanHeader:
        return self.rounds[0].header

    @property
    def label(self) -> str:
        return f"{self.file_header.run_number}:{self.header.iteration}"

    @property
    def decisions(self) -> list[Decision]:
        return [decision for plan in self.rounds for decision in plan.decisions or ()]

    def read_inputs(self) -> list[PlanInputs]:
        """Return the inputs of each round."""
        decoder, inputs, plan_index = DeltaDecoder(), [], 0
        with _translate_errors(self.source):
            for entry_type, data in read_entries(self.source):
                if entry_type == "moment":
                    if plan_index >= self.rounds[0].plan_index:
                        inputs.append(decoder.build_inputs(self.header.now))
                    if len(inputs) == len(self.rounds):
                        return inputs
                    plan_index += 1
                elif entry_type not in _SUMMARY_ENTRY_TYPES:
                    decoder.apply_entry(entry_type, json.loads(data))
            raise ValueError("the file was truncated after its iterations were listed")


def list_recordings(path: Path) -> list[Path]:
    """Return the files in `path`, a state or recording directory, newest first; or `path` if it is a file."""
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        directory = path / RECORDING_DIRECTORY_NAME if (path / RECORDING_DIRECTORY_NAME).is_dir() else path
        return list(list_numbered_files(directory).values())[::-1]
    except PermissionError:
        raise RecordingError(f"only root and the daemon's user may read the recordings in {path}") from None
    except OSError as error:
        raise RecordingError(f"cannot read recordings in {path}: {error.strerror}") from None


def read_iterations(source: Path | bytes, errors: list[str]) -> list[RecordedIteration]:
    """Return the iterations in `source`, oldest first. On corruption, stop and append a message to `errors`."""
    iterations: list[RecordedIteration] = []
    try:
        with _translate_errors(source):
            _scan_iterations(source, iterations)
    except RecordingError as error:
        errors.append(str(error))
    return iterations


def _scan_iterations(source: Path | bytes, iterations: list[RecordedIteration]) -> None:
    file_header, plan_index = FileHeader(0), 0
    for entry_type, data in read_entries(source):
        match entry_type:
            case "origin":
                file_header = validate_value(FileHeader, json.loads(data))
            case "moment":
                header = validate_value(PlanHeader, json.loads(data))
                if not 0 <= header.now <= MAX_DATE_TIME:
                    raise ValueError(f"iteration time {header.now} is out of range")
                if header.round_number == 1 or not iterations:
                    iterations.append(RecordedIteration(source, file_header))
                iterations[-1].rounds.append(RecordedPlan(plan_index, header))
                plan_index += 1
            case "decided":
                plan = iterations[-1].rounds[-1]
                plan.sending, plan.decisions = validate_value(tuple[bool, tuple[Decision, ...]], json.loads(data))
            case "waiting":
                iterations[-1].rounds[-1].pending_summary = validate_value(PendingSummary, json.loads(data))


@contextmanager
def _translate_errors(source: Path | bytes) -> Iterator[None]:
    """Convert decoding errors to RecordingError. Valid checksums do not imply that `source` holds valid values."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        message = f"{format_location(first_error['loc'])}: {first_error['msg']}"
        raise RecordingError(f"{describe_source(source)} has an invalid value: {message}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise RecordingError(f"{describe_source(source)} is damaged: {error!r:.200}") from None
