"""Writes recordings. Every failure is logged and does not interrupt scheduling.

Inputs are written before the planner runs, so that an iteration that crashes or hangs can be replayed.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import structlog

from schedd.model.plan import Plan
from schedd.model.units import MEBIBYTE
from schedd.planner.validation.plan_validator import ValidationFailure
from schedd.policy.context import PlanInputs
from schedd.recording.decisions import PendingSummarizer, list_decisions
from schedd.recording.deltas import RecordingEntry, diff_inputs
from schedd.recording.files import (
    RECORDING_DIRECTORY_NAME,
    PlanHeader,
    RecordingEncoder,
    format_file_name,
    list_numbered_files,
)

PLANS_PER_FILE = 500
"""Amortizes the complete inputs with which each file begins."""
MAX_FILE_COUNT = 100
MIN_FREE_DISK_BYTES = 16 * MEBIBYTE
RETRY_SECONDS = 300

log = structlog.get_logger()


class _RecordingFile:
    def __init__(self, path: Path, run_number: int) -> None:
        self.path = path
        self.encoder = RecordingEncoder(run_number)
        self.size = self.first_plan_size = self.plan_count = 0
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))

    def append_bytes(self, data: bytes) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        try:
            filesystem = os.fstatvfs(descriptor)
            if filesystem.f_blocks and filesystem.f_bavail * filesystem.f_frsize < len(data) + MIN_FREE_DISK_BYTES:
                raise OSError(errno.ENOSPC, "the disk is nearly full: the remaining space is for the state database")
            while data:
                written_count = os.write(descriptor, data)
                self.size, data = self.size + written_count, data[written_count:]
        finally:
            os.close(descriptor)


class Recorder:
    """Not thread-safe. Only the process that has locked the state directory may use it."""

    def __init__(self, state_directory: Path, get_dialect: Callable[[], str | None] = lambda: None) -> None:
        self._directory = state_directory / RECORDING_DIRECTORY_NAME
        self._get_dialect = get_dialect
        self._run_number = self._file_number = 0
        self._file: _RecordingFile | None = None
        self._closed_file_sizes: dict[Path, int] = {}
        self._max_bytes = 0
        self._summarizer = PendingSummarizer()
        self._inputs: PlanInputs | None = None
        self._header: PlanHeader | None = None
        self._unsummarized_plan: Plan | None = None
        self._failure_time: int | None = None

    def record_inputs(self, iteration: int, inputs: PlanInputs) -> None:
        self.record_pending_summary()
        max_bytes, previous = inputs.config.replay.size_mb * MEBIBYTE, self._header
        is_backing_off = self._failure_time is not None and 0 <= inputs.now - self._failure_time < RETRY_SECONDS
        if is_backing_off and max_bytes == self._max_bytes:
            return
        round_number = 1
        if previous is not None and (previous.iteration, previous.now) == (iteration, inputs.now):
            round_number = previous.round_number + 1
        self._header = header = PlanHeader.from_inputs(inputs, iteration, round_number, self._get_dialect() or "")
        with self._log_failures():
            if max_bytes != self._max_bytes or previous is None:
                self._max_bytes = max_bytes
                self._scan_directory()
            if max_bytes:
                self._write_inputs(inputs, header)

    def record_decisions(self, plan: Plan, rejections: Sequence[ValidationFailure], sending: bool) -> None:
        if self._file is not None:
            with self._log_failures():
                self._write_entries(self._file, [("decided", [sending, list_decisions(plan, rejections)])])
                self._unsummarized_plan = plan

    def record_pending_summary(self) -> None:
        """Record the last plan's pending summary. It is computed late so that it does not delay run requests."""
        plan, self._unsummarized_plan = self._unsummarized_plan, None
        if plan is not None and self._file is not None:
            with self._log_failures():
                self._write_entries(self._file, [("waiting", self._summarizer.summarize_plan(plan))])

    def _close_file(self) -> None:
        file, self._file, self._inputs = self._file, None, None
        if file is not None:
            self._closed_file_sizes[file.path] = file.size
            with suppress(OSError):
                if not file.plan_count:
                    file.path.unlink()
                    del self._closed_file_sizes[file.path]

    @contextmanager
    def _log_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._close_file()
            if self._failure_time is None and isinstance(error, OSError):
                log.warning("recording_failed", folder=str(self._directory), problem=error.strerror)
            elif self._failure_time is None:
                log.warning("recording_failed", problem=f"schedd has a bug: {error!r}", exc_info=error)
            self._failure_time = self._header.now if self._header else 0

    def _write_inputs(self, inputs: PlanInputs, header: PlanHeader) -> None:
        file = self._file
        if file is None or (header.round_number == 1 and self._needs_rotation(file)):
            file = self._open_file()
        self._write_entries(file, chain(diff_inputs(self._inputs, inputs), [("moment", header)]))
        file.first_plan_size = file.first_plan_size or file.size
        file.plan_count += 1
        self._inputs = inputs
        if self._failure_time is not None:
            self._failure_time = None
            log.info("recording_resumed")

    def _needs_rotation(self, file: _RecordingFile) -> bool:
        """Return whether `file` has reached its plan count or size limit, or has been deleted."""
        delta_bytes = file.size - file.first_plan_size
        return file.plan_count >= PLANS_PER_FILE or delta_bytes > self._max_bytes // 8 or not file.path.exists()

    def _open_file(self) -> _RecordingFile:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._scan_directory()
        self._file_number += 1
        self._run_number = self._run_number or self._file_number
        self._file = _RecordingFile(self._directory / format_file_name(self._file_number), self._run_number)
        return self._file

    def _scan_directory(self) -> None:
        self._close_file()
        files = list_numbered_files(self._directory) if self._directory.exists() else {}
        self._file_number = max([self._file_number, *files])
        self._closed_file_sizes = {path: path.stat().st_size for path in files.values()}
        self._delete_old_files(0)

    def _write_entries(self, file: _RecordingFile, entries: Iterable[RecordingEntry]) -> None:
        data = file.encoder.encode_entries(entries)
        if file.size + len(data) > (self._max_bytes if file.plan_count else self._max_bytes // 2):
            raise OSError(errno.EFBIG, f"replay.size_mb = {self._max_bytes // MEBIBYTE} is too small for this queue")
        self._delete_old_files(file.size + len(data))
        file.append_bytes(data)

    def _delete_old_files(self, required_bytes: int) -> None:
        """Delete the oldest closed files until an open file of `required_bytes` fits within the limits."""
        sizes = self._closed_file_sizes
        while sizes and (len(sizes) >= MAX_FILE_COUNT or sum(sizes.values()) + required_bytes > self._max_bytes):
            oldest_path = next(iter(sizes))
            oldest_path.unlink(missing_ok=True)
            del sizes[oldest_path]
