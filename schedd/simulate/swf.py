"""The reader of the Standard Workload Format: a header of `;` comments, then one line of 18 numbers per job."""

import re
from contextlib import suppress
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from schedd.model.jobs import JobCredentials
from schedd.model.units import UNLIMITED_WALLTIME
from schedd.simulate.records import MAX_LOG_TIME, JobLog, JobRecord, SimulationInputError

_FIELD_COUNT = 18
_HEADER = re.compile(r";+\s*(\w+)\s*:\s*(.*)")
_COUNT = re.compile(r"(\d{1,18})(?:\s+\(.*)?", re.ASCII)
_DEFAULT_EPOCH = 946_857_600
"""Monday 2000-01-03, used if the header has no UnixStartTime."""


class SwfReader:
    def __init__(self, log: JobLog) -> None:
        self._log = log
        self._header: dict[str, tuple[str, str]] = {}

    @staticmethod
    def can_parse(line: str) -> bool:
        return _parse_fields(line) is not None

    def read_line(self, line: str, location: str) -> None:
        if line.startswith(";"):
            if match := _HEADER.fullmatch(line):
                self._header.setdefault(match[1].lower(), (match[2], location))
        elif (fields := _parse_fields(line)) is None:
            self._log.skip_record(f"not a line of {_FIELD_COUNT} numbers", location)
        else:
            job_id, submit_time, _, runtime, allocated, _, _, requested, walltime, _, _, user, group, _, queue = fields
            if user < 0:
                self._log.skip_record("no user", location)
                return
            core_count, walltime = requested if requested > 0 else allocated, min(walltime, UNLIMITED_WALLTIME)
            credentials = _build_credentials(user, group, queue)
            record = JobRecord(str(job_id), submit_time, runtime, walltime, core_count, credentials)
            self._log.add_record(record, location)

    def finalize_log(self) -> None:
        log = self._log
        log.records.sort(key=lambda record: (record.submit_time, int(record.job_id)))
        log.core_count = self._parse_header_count("MaxProcs")
        if not log.core_count and all(
            record.core_count <= self._parse_header_count("MaxNodes") for record in log.records
        ):
            log.core_count = self._parse_header_count("MaxNodes")
        log.epoch = min(self._parse_header_count("UnixStartTime"), MAX_LOG_TIME) or _DEFAULT_EPOCH
        log.time_zone_name = "UTC"
        with suppress(KeyError, ZoneInfoNotFoundError, ValueError, OSError):
            log.time_zone_name = ZoneInfo(self._header["timezonestring"][0]).key

    def _parse_header_count(self, name: str) -> int:
        text, location = self._header.get(name.lower(), ("", ""))
        if text in ("", "-1", "N/A"):
            return 0
        if (match := _COUNT.fullmatch(text)) is None:
            raise SimulationInputError(f"{location}: {name} is {text[:40]!r}, which is not an integer")
        return int(match[1])


def _parse_fields(line: str) -> list[int] | None:
    """Return the first 15 fields of `line`, with fractions rounded, or None if it is not a job record."""
    fields = line.split()
    if len(fields) < _FIELD_COUNT:
        return None
    try:
        return [round(float(field)) if "." in field else int(field) for field in fields[:15]]
    except ValueError, OverflowError:
        return None


@lru_cache(maxsize=16384)
def _build_credentials(user: int, group: int, queue: int) -> JobCredentials:
    return JobCredentials(str(user), str(group) if group >= 0 else "", queue=str(queue) if queue >= 0 else "batch")
