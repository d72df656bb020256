"""Parsing of the job attributes that TORQUE and OpenPBS have in common.

Attributes are parsed in groups whose values many jobs share (credentials, state, resource request), and each group's
result is cached.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

from protocol import StatusObject
from schedd.model.jobs import PENDING_STATES, Job, JobState
from schedd.model.requests import Allocation, Arrangement, Chunk, ResourceRequest
from schedd.model.units import UNLIMITED_WALLTIME, parse_duration
from schedd.pbs import values
from schedd.pbs.values import intern_text, parse_integer

type _Values = tuple[str, ...]

RESOURCE_PREFIX = "Resource_List."
JOB_EXEC_FAIL2 = -2
"""The exit status after a prologue exits with 1, or the MOM cannot enter the user's home directory.

A script cannot produce a negative status. A user can cause the other negative ones, with an output path, a shell, an
exceeded limit or a disconnected interactive session.
"""
COMMON_ATTRIBUTES = (
    *("job_state", "substate", "Job_Name", "Job_Owner", "euser", "egroup", "queue", "Account_Name", "Priority"),
    *("Rerunable", "interactive", "Hold_Types", "depend", "qtime", "etime", "Execution_Time", "Resource_List"),
    "comment",
)
_REQUEUE_SUBSTATES = ("60", "61", "62", "63")
_DEFAULT_VALUES = ("", "True", "False")
"""Prepended to a job's values, so that an absent attribute has an index too."""
_DEFAULT_INDEXES = {"Rerunable": 1, "interactive": 2}


def get_resource_list(attributes: Mapping[str, str]) -> dict[str, str]:
    prefix = RESOURCE_PREFIX
    return {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}


class ParsedRequest(NamedTuple):
    request: ResourceRequest
    qos: str = ""
    immediate: bool = False
    cpu_time: int = 0
    error_message: str = ""
    can_fail_launch: bool = False
    """The request has an option, such as the user's own prologue, that can cause JOB_EXEC_FAIL2."""


class _ParsedJobState(NamedTuple):
    state: JobState
    has_run: bool
    """Whether the listed hosts and start time are current. A requeued job keeps those of its earlier run."""
    start_count: int
    not_before: int
    holds: str
    exit_status: int | None
    priority: int
    rerunnable: bool
    interactive: bool
    preempted: bool
    error_message: str


class _AttributeExtractor:
    """Splits the values of a job with `keys` into groups. Keys that are in no other group belong to the request."""

    def __init__(self, keys: _Values, reader: JobReader) -> None:
        unassigned = {key: index for index, key in enumerate(keys, len(_DEFAULT_VALUES))}
        for key in ("Walltime.Remaining", *reader.NON_REQUEST_KEYS):
            unassigned.pop(key, None)

        def create_getter(*group_keys: str) -> Callable[[_Values], _Values]:
            indexes = [unassigned.pop(key, _DEFAULT_INDEXES.get(key, 0)) for key in group_keys]
            return itemgetter(*indexes) if len(indexes) > 1 else lambda row: tuple(row[index] for index in indexes)

        self.get_general_values = create_getter(
            "Job_Name", "comment", "qtime", "etime", "Resource_List.walltime", "depend"
        )
        self.get_run_values = create_getter("session_id", reader.START_TIME, reader.END_TIME, *reader.ALLOCATION_KEYS)
        self.get_state_values = create_getter(
            *("job_state", "substate", "Hold_Types", "Priority", "Execution_Time", "Rerunable", "interactive"),
            *(reader.START_COUNT, reader.EXIT_STATUS),
        )
        self.get_credential_values = create_getter("euser", "Job_Owner", "egroup", "Account_Name", "queue", "project")
        self.size_names = [name for name in reader.SIZE_NAMES if RESOURCE_PREFIX + name in unassigned]
        size_keys = [RESOURCE_PREFIX + name for name in self.size_names]
        self.request_keys = (*(key for key in unassigned if key not in size_keys), *size_keys)
        self.get_request_values = create_getter(*self.request_keys)


class JobReader(ABC):
    # The server family's attribute keys.
    START_TIME: str
    END_TIME: str
    START_COUNT: str
    EXIT_STATUS: str
    ALLOCATION_KEYS: tuple[str, str]
    """For the hosts, and for the GPUs."""
    NON_REQUEST_KEYS: Sequence[str] = ()
    SIZE_NAMES: Sequence[str] = ()
    """The resources that `apply_sizes` adds. Thousands of requests often differ only in these."""
    STARTING_SESSION_IDS: tuple[str, ...] = ()
    """The values of `session_id` before the job's script has started."""
    PREEMPTED_SUBSTATE: str | None = None

    def __init__(self) -> None:
        self.requested_resources: set[str] = set()
        """The resources and features that jobs have requested. Nodes get some of these only on demand."""
        self._get_extractor = lru_cache(maxsize=1024)(partial(_AttributeExtractor, reader=self))
        self._get_state = lru_cache(maxsize=1024)(self._parse_state)
        self._get_sized_request = lru_cache(maxsize=1024)(self._parse_sized_request)
        self._get_request = lru_cache(maxsize=1024)(self._parse_request_values)

    @abstractmethod
    def parse_request(self, attributes: Mapping[str, str], resources: Mapping[str, str]) -> ParsedRequest:
        """Parse a job's request `attributes`, of which `resources` is the resource list."""

    def apply_sizes(self, request: ResourceRequest, sizes: Iterable[tuple[str, str]]) -> ResourceRequest:
        """Return `request` with `sizes`, which are (name, text) pairs. Raise ValueError if one is invalid."""
        return request

    @abstractmethod
    def parse_allocation(self, hosts_text: str, gpus_text: str, request: ResourceRequest) -> Allocation:
        """Parse the values of ALLOCATION_KEYS for a job with `request`. Raise ValueError if they are malformed."""

    def read_job(self, status: StatusObject) -> Job:
        extractor, row = self._get_extractor(status.keys), _DEFAULT_VALUES + status.values
        name, comment, submit_text, eligible_text, walltime_text, dependency_text = extractor.get_general_values(row)
        session_id, start_text, end_text, hosts_text, gpus_text = extractor.get_run_values(row)
        parsed = self._get_sized_request(extractor, extractor.get_request_values(row))
        run_state = self._get_state(
            extractor.get_state_values(row), session_id in self.STARTING_SESSION_IDS, bool(hosts_text), bool(start_text)
        )
        error_message = run_state.error_message or parsed.error_message
        try:
            walltime = values.parse_walltime(walltime_text)
        except ValueError as error:
            walltime, error_message = UNLIMITED_WALLTIME, f"walltime: {error}"
        allocation: Allocation = ()
        if hosts_text and run_state.has_run:
            try:
                allocation = self.parse_allocation(hosts_text, gpus_text, parsed.request)
            except ValueError as error:
                error_message = f"{self.ALLOCATION_KEYS[0]}: {error}"
        submit_time = parse_integer(submit_text)
        was_aborted = run_state.exit_status == JOB_EXEC_FAIL2 and run_state.has_run
        return Job(
            id=status.name,
            credentials=values.parse_credentials(extractor.get_credential_values(row), parsed.qos),
            request=parsed.request,
            state=run_state.state,
            walltime=walltime,
            submit_time=submit_time,
            eligible_time=submit_time if eligible_text == submit_text else parse_integer(eligible_text),
            name=intern_text(name),
            comment=intern_text(comment),
            allocation=allocation,
            start_time=parse_integer(start_text) if run_state.has_run else 0,
            end_time=parse_integer(end_text) if run_state.state is JobState.DONE else 0,
            start_count=run_state.start_count,
            not_before=run_state.not_before,
            holds=run_state.holds,
            dependency=dependency_text and values.parse_dependency(dependency_text),
            exit_status=run_state.exit_status,
            user_priority=run_state.priority,
            cpu_time=parsed.cpu_time,
            rerunnable=run_state.rerunnable,
            interactive=run_state.interactive,
            immediate=parsed.immediate,
            preempted=run_state.preempted,
            array_id=get_array_id(status.name) if "[" in status.name else "",
            error_message=error_message and values.replace_surrogates(error_message),
            launch_failed=was_aborted and not (parsed.can_fail_launch or run_state.interactive),
        )

    def _parse_state(self, texts: _Values, has_no_session: bool, has_hosts: bool, has_start: bool) -> _ParsedJobState:
        letter, substate, holds, priority, not_before, rerunnable, interactive, start_count, exit_status = texts
        state, error_message = values.parse_job_state(letter, substate), ""
        if has_no_session and (letter == "R" or substate in _REQUEUE_SUBSTATES):
            state = JobState.STARTING
        if state is None:
            state = JobState.RUNNING if has_hosts else JobState.WAITING
            error_message = f"unknown job_state {letter!r}"
        return _ParsedJobState(
            state=state,
            has_run=bool(exit_status and has_start) if state is JobState.DONE else state not in PENDING_STATES,
            start_count=parse_integer(start_count),
            not_before=parse_integer(not_before),
            holds=values.parse_holds(holds),
            exit_status=parse_integer(exit_status) if exit_status else None,
            priority=parse_integer(priority),
            rerunnable=values.is_true(rerunnable),
            interactive=interactive not in ("False", "0"),
            preempted=substate == self.PREEMPTED_SUBSTATE and state is JobState.SUSPENDED,
            error_message=error_message,
        )

    def _parse_sized_request(self, extractor: _AttributeExtractor, texts: _Values) -> ParsedRequest:
        """Add the sizes, which end `texts`, to the cached request without them. On an error, parse `texts` whole."""
        if size_count := len(extractor.size_names):
            unsized = self._get_request(extractor, texts[:-size_count])
            if not unsized.error_message:
                with suppress(ValueError):
                    sizes = zip(extractor.size_names, texts[-size_count:], strict=True)
                    request = self.apply_sizes(unsized.request, sizes)
                    self._record_requested_resources(request)
                    return unsized._replace(request=request)
        return self._get_request(extractor, texts)

    def _parse_request_values(self, extractor: _AttributeExtractor, texts: _Values) -> ParsedRequest:
        attributes = dict(zip(extractor.request_keys, map(values.replace_surrogates, texts), strict=False))
        resources = get_resource_list(attributes)
        parsed = self.parse_request(attributes, resources)
        self._record_requested_resources(parsed.request)
        if not resources.keys().isdisjoint(("prologue", "file")):
            parsed = parsed._replace(can_fail_launch=True)
        if "cput" not in resources:
            return parsed
        try:
            return parsed._replace(cpu_time=parse_duration(resources["cput"]))
        except ValueError as error:
            return parsed._replace(error_message=f"cput: {error}")

    def _record_requested_resources(self, request: ResourceRequest) -> None:
        self.requested_resources.update(name for chunk in request.chunks for name, _ in chunk.amounts)


def pin_request(request: ResourceRequest, chunks: Iterable[Chunk]) -> ResourceRequest:
    """Return `request` with `chunks`, which each name a node or host, as its only placement constraints."""
    chunks = tuple(chunks)
    is_one_per_node = len({(chunk.host, chunk.features) for chunk in chunks}) == len(chunks)
    is_scattered = is_one_per_node and request.arrangement not in (Arrangement.FREE, Arrangement.PACK)
    return ResourceRequest(
        chunks,
        Arrangement.VSCATTER if is_scattered else Arrangement.FREE,
        request.sharing,
        partitions=request.partitions,
        reservation=request.reservation,
        job_wide=request.job_wide,
    )


def get_array_id(job_id: str) -> str:
    """Return `12[].head` for the `job_id` `12[3].head`."""
    return intern_text(f"{job_id[: job_id.find('[')]}[{job_id[job_id.find(']') :]}")
