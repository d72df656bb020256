"""The interface between the daemon and a batch server, independent of the server family. `schedd.pbs` implements it."""

import hashlib
import socket
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from schedd.model.jobs import Job
from schedd.model.plan import Action
from schedd.model.snapshot import Snapshot

type UsageJobIds = Literal["all"] | Collection[str]

_MAX_COMMENT_LENGTH = 250
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


class FailureSource(StrEnum):
    """What caused a request to fail. The values appear in logs and metrics as `party`."""

    STALE_VIEW = "stale_view"
    """The server's state has changed since the last poll."""
    NODE = "node"
    JOB = "job"
    REQUEST = "request"
    NO_ANSWER = "no_answer"
    """The request may or may not have been executed."""
    SERVER = "server"
    """The request was not executed, and may not have been sent."""
    CREDENTIALS = "credentials"


class RequestFailure(NamedTuple):
    source: FailureSource
    message: str
    """For the admin. If `source` is CREDENTIALS, it includes how to grant the rights."""
    code: int | None = None
    """The error code of the server's reply."""
    node: str | None = None
    """The node that caused the failure, if the reply names or implies one."""


class RequestFailedError(Exception):
    def __init__(self, failure: RequestFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class PollError(RequestFailedError):
    """A poll did not obtain a complete status. The previous snapshot is unchanged."""


class SchedulerLease(Protocol):
    """The exclusive right to send requests that change jobs."""

    other_scheduler: str
    """A description of the scheduler that holds the lease instead; empty if none is known."""

    def set_owner(self, owner_id: str, clock: Callable[[], float]) -> None:
        """Acquire the lease as `owner_id` at each poll, and require it for sending. `clock` returns epoch seconds."""

    def renew_in_background(self, notify: Callable[[], None]) -> AbstractAsyncContextManager[None]:
        """Renew the lease between polls, and release it on exit. Call `notify` if it changes holder or a read fails."""


class ServerCycle(Protocol):
    """One iteration, as the server sees it."""

    qrun_job_ids: tuple[str, ...]
    """The jobs for which a `qrun` command is waiting."""
    has_found_change: bool
    """Set by the caller if the iteration found a change, so that its wake-up is not rate-limited."""

    async def reply_to_qrun(self, job_id: str, error_message: str | None = None) -> None:
        """Report the result to the `qrun` for `job_id`, if any. An `error_message` of None means success."""


class WakeupSource(Protocol):
    """Requests for an iteration, from the server or from the daemon itself."""

    def request_iteration(self) -> None: ...

    async def wait_for_wakeup(self) -> None:
        """Return when an iteration has been requested."""

    def open_cycle(self) -> AbstractAsyncContextManager[ServerCycle]:
        """Consume the pending wake-ups. One that arrives during the cycle is pending for the next."""


class ResourceManager(Protocol):
    """A batch server. Requests may be concurrent, polls may not. A request returns None on success."""

    connection_count: int
    """The maximum number of concurrent requests."""
    timeout: float
    """Seconds to wait for each reply."""

    @property
    def lease(self) -> SchedulerLease: ...

    @property
    def wakeups(self) -> WakeupSource: ...

    @property
    def dialect_name(self) -> str | None:
        """None until the server has been reached."""

    @property
    def snapshot(self) -> Snapshot:
        """The result of the last successful poll."""

    async def poll_status(self, with_node_metrics: bool = False, usage_job_ids: UsageJobIds = ()) -> Snapshot:
        """Return the current status, with `resources_used` for the jobs in `usage_job_ids`. Raise PollError."""

    async def fetch_finished_jobs(self, job_ids: Sequence[str]) -> dict[str, Job]:
        """Return those of `job_ids` that are in the server's job history, which polls omit."""

    async def perform_action(self, action: Action) -> RequestFailure | None: ...

    async def set_comment(
        self, job_id: str, text: str | None, estimated_start_time: int | None = None
    ) -> RequestFailure | None:
        """An argument of None leaves the server's value unchanged. An `estimated_start_time` of 0 clears it."""

    async def hold_job(self, job_id: str) -> RequestFailure | None:
        """Place an operator hold on `job_id`."""

    async def release_job(self, job_id: str) -> RequestFailure | None:
        """Release the operator hold on `job_id`."""

    async def cancel_job(self, job_id: str, reason: str = "") -> RequestFailure | None: ...


def sanitize_comment(text: str) -> str:
    """Return `text` as `set_comment` stores it: truncated, and printable ASCII, because qstat prints it unescaped."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(character if " " <= character <= "~" else "?" for character in text)
    return text[:_MAX_COMMENT_LENGTH].strip()


def compute_owner_id(state_directory: Path) -> str:
    """Return a lease owner id that identifies the kernel's exclusive lock on `state_directory`.

    A restarted daemon gets its predecessor's id. A daemon on another host or on a copy gets a different one.
    """
    try:
        kernel_id = _BOOT_ID_PATH.read_text()
    except OSError:
        kernel_id = socket.gethostname()
    status = state_directory.stat()
    return hashlib.sha256(f"{kernel_id}:{status.st_dev}:{status.st_ino}".encode()).hexdigest()[:12]
