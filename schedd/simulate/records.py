"""The contents of a job log, independent of its file format."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from schedd.model.jobs import JobCredentials
from schedd.model.requests import ResourceRequest

MAX_JOB_COUNT = 5_000_000
MAX_CORE_COUNT = 1 << 24
MAX_LOG_TIME = 1 << 35
"""About 1,000 years, which keeps simulated times far below the sentinel values for an unlimited time."""


class SimulationInputError(Exception):
    """A job log or a cluster description is invalid."""


class JobRecord(NamedTuple):
    """One completed job. Times are in seconds, and `submit_time` is relative to `JobLog.epoch`."""

    job_id: str
    submit_time: int
    runtime: int
    walltime: int
    core_count: int
    credentials: JobCredentials
    request: ResourceRequest | None = None
    """None if the log gives only the core count."""


@dataclass(slots=True)
class JobLog:
    records: list[JobRecord] = field(default_factory=list)
    """Sorted by submit time."""
    skip_counts: Counter[str] = field(default_factory=Counter)
    """The number of skipped records, by cause."""
    first_skip_locations: dict[str, str] = field(default_factory=dict)
    """The location of the first skipped record, by cause."""
    core_count: int = 0
    """The cluster's core count according to the log, or 0 if unknown."""
    epoch: int = 0
    """The Unix time of the log's second 0."""
    time_zone_name: str | None = None

    def skip_record(self, cause: str, location: str) -> None:
        self.skip_counts[cause] += 1
        self.first_skip_locations.setdefault(cause, location)

    def add_record(self, record: JobRecord, location: str) -> None:
        if record.runtime <= 0:
            self.skip_record("no runtime", location)
        elif record.core_count <= 0:
            self.skip_record("no processors", location)
        elif record.walltime <= 0:
            self.skip_record("no requested time", location)
        elif record.submit_time < 0:
            self.skip_record("no submit time", location)
        elif max(record.submit_time, min(record.runtime, record.walltime)) > MAX_LOG_TIME:
            self.skip_record("a time of over 1,000 years", location)
        elif len(self.records) == MAX_JOB_COUNT:
            raise SimulationInputError(f"{location}: the log exceeds the limit of {MAX_JOB_COUNT:,} jobs")
        elif record.runtime > record.walltime:
            self.records.append(record._replace(runtime=record.walltime))
        else:
            self.records.append(record)
