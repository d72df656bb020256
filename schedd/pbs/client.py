"""The `ResourceManager` for TORQUE and OpenPBS."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import trio

from protocol import Attribute, Dialect, Failure, Reply, Request, assignments, requests, wanted
from protocol.replies import DeleteReply, PreemptReply, StatusReply
from schedd.executor import Executor
from schedd.model.jobs import Job
from schedd.model.plan import Action, ReservationDecision, ResumeAction, StartAction, StopAction
from schedd.model.snapshot import Snapshot
from schedd.pbs.address import ServerAddress, connect_unprivileged
from schedd.pbs.auth import PRIVILEGED_PORT_METHOD, AuthMethod, create_null_auth_method, list_auth_methods
from schedd.pbs.connection import Connector, classify_error_reply
from schedd.pbs.driver import ServerDriver
from schedd.pbs.lease import Lease
from schedd.pbs.openpbs.driver import OpenPbsDriver
from schedd.pbs.polling import Poller
from schedd.pbs.pool import ConnectionPool, ServerIdentity
from schedd.pbs.registration import SchedulerRegistration
from schedd.pbs.torque.driver import TorqueDriver
from schedd.pbs.wakeups import WakeupListener
from schedd.resource_manager import (
    FailureSource,
    PollError,
    RequestFailedError,
    RequestFailure,
    UsageJobIds,
    sanitize_comment,
)

_MAX_HISTORY_QUERIES = 100
_OPERATOR_HOLD = assignments({"Hold_Types": "o"})
_STOP_MESSAGES = {
    "preempted": "preempted",
    "walltime": "it exceeded its walltime",
    "resources": "it exceeded its requested resources",
    "now_or_never": "it could not start immediately",
}
_JOB_REQUEST_FAILURES = {
    Failure.HOST_NOT_ALLOWED: (FailureSource.NODE, "the server cannot resolve the node's name, or the node rejects it"),
    Failure.UNSUPPORTED: (FailureSource.JOB, "the server or the node does not support this request for the job"),
}
"""Failures that mean missing rights when a client connects, with their meaning in a request about a job."""


@lru_cache(maxsize=256)
def _build_comment_attributes(text: str | None, estimated_start_time: int | None) -> tuple[Attribute, ...]:
    values = {} if text is None else {"comment": sanitize_comment(text)}
    if estimated_start_time is not None:
        values["estimated.start_time"] = str(estimated_start_time or "")
    return assignments(values)


class PbsClient(trio.abc.AsyncResource):
    """A client of one pbs_server. `ResourceManager` documents the public members."""

    def __init__(
        self,
        connect: Connector,
        *,
        timeout: float = 60,
        connection_count: int = 4,
        executor: Executor | None = None,
        auth_methods: Callable[[Dialect], Sequence[AuthMethod]] | None = None,
    ) -> None:
        self.connection_count = connection_count
        auth_methods = auth_methods or (lambda _: [create_null_auth_method(connect)])
        self._pool = ConnectionPool(connect, auth_methods, timeout, connection_count)
        self._executor = executor
        self._registration = SchedulerRegistration(self._pool)
        self.wakeups = WakeupListener(self._registration)
        self.lease = Lease(self._pool, self._registration)
        self._poller: Poller | None = None
        self._poller_release: tuple[Dialect, str] | None = None

    @classmethod
    def from_address(
        cls, address: ServerAddress, *, timeout: float = 60, connection_count: int = 4, executor: Executor | None = None
    ) -> PbsClient:
        connect, methods = partial(connect_unprivileged, address), partial(list_auth_methods, address)
        return cls(connect, timeout=timeout, connection_count=connection_count, executor=executor, auth_methods=methods)

    @property
    def timeout(self) -> float:
        return self._pool.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._pool.timeout = seconds

    @property
    def dialect_name(self) -> str | None:
        return self._pool.identity.dialect.name if self._pool.identity else None

    @property
    def snapshot(self) -> Snapshot:
        return self._poller.snapshot if self._poller else Snapshot.create_empty()

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def poll_status(self, with_node_metrics: bool = False, usage_job_ids: UsageJobIds = ()) -> Snapshot:
        try:
            identity = await self._pool.identify_server()
            poller = self._get_poller(identity)
            if identity.auth_method.has_user_rights_only:
                await self._check_rights(poller.driver)
            await self.lease.acquire_or_renew()
            snapshot = await poller.poll_status(with_node_metrics, usage_job_ids, self._executor)
            await poller.driver.release_leaked_nodes(self._send_request)
            return snapshot
        except RequestFailedError as error:
            raise PollError(error.failure) from None

    async def fetch_finished_jobs(self, job_ids: Sequence[str]) -> dict[str, Job]:
        """Query at most `_MAX_HISTORY_QUERIES` of `job_ids`. Stop at the first error, such as disabled history."""
        jobs: dict[str, Job] = {}
        if not (self._pool.is_openpbs and self._poller):
            return jobs
        driver = self._poller.driver
        attributes = wanted(*driver.job_query.required_keys)
        for job_id in job_ids[:_MAX_HISTORY_QUERIES]:
            try:
                reply = await self._pool.send_request(requests.StatusJob(job_id, attributes, extension="x"))
            except RequestFailedError:
                break
            if isinstance(reply, StatusReply):
                jobs |= {job.id: job for job in map(driver.read_job, reply.objects) if job}
            elif self._pool.dialect.failure(reply.code) is not Failure.UNKNOWN_JOB:
                break
        return jobs

    async def perform_action(self, action: Action) -> RequestFailure | None:
        match action:
            case StartAction():
                failure = await self._start_job(action)
                return failure and self._attribute_to_node(failure, action)
            case StopAction(method="cancel"):
                return await self.cancel_job(action.job.id, _STOP_MESSAGES[action.cause])
            case StopAction():
                return await self._preempt_job(action)
            case ResumeAction():
                return await self._signal_job(action.job.id, "resume")
            case ReservationDecision():
                return await self._build_and_send(lambda driver: driver.build_reservation_reply(action))

    async def set_comment(
        self, job_id: str, text: str | None, estimated_start_time: int | None = None
    ) -> RequestFailure | None:
        def build_request(driver: ServerDriver) -> Request | None:
            changes = _build_comment_attributes(text, estimated_start_time if driver.supports_start_estimates else None)
            return requests.ModifyJob(job_id, changes) if changes and driver.can_modify_job(job_id) else None

        # OpenPBS runs the site's modifyjob hooks for every client except its registered scheduler.
        return await self._build_and_send(build_request, as_scheduler=self._registration.is_responsive)

    async def hold_job(self, job_id: str) -> RequestFailure | None:
        return await self._send_request(requests.HoldJob(job_id, _OPERATOR_HOLD))

    async def release_job(self, job_id: str) -> RequestFailure | None:
        return await self._send_request(requests.ReleaseJob(job_id, _OPERATOR_HOLD))

    async def cancel_job(self, job_id: str, reason: str = "") -> RequestFailure | None:
        return await self._build_and_send(lambda driver: driver.build_delete_request(job_id, sanitize_comment(reason)))

    def _get_poller(self, identity: ServerIdentity) -> Poller:
        if self._poller is None or self._poller_release != identity.release:
            driver = OpenPbsDriver() if identity.dialect.is_openpbs else TorqueDriver(identity.dialect)
            self._poller, self._poller_release = Poller(driver, self._pool, self.snapshot), identity.release
        return self._poller

    async def _get_driver(self) -> ServerDriver:
        return self._get_poller(self._pool.identity or await self._pool.identify_server()).driver

    async def _check_rights(self, driver: ServerDriver) -> None:
        """Raise RequestFailedError without scheduler rights: the server would silently omit jobs or attributes."""
        failure = self._get_failure(await self._pool.send_request(driver.rights_check_request))
        if failure and failure.source is FailureSource.CREDENTIALS:
            raise RequestFailedError(failure)

    async def _start_job(self, start: StartAction) -> RequestFailure | None:
        try:
            driver = await self._get_driver()
        except RequestFailedError as error:
            return error.failure
        return await driver.start_job(start, self._send_request)

    async def _preempt_job(self, stop: StopAction) -> RequestFailure | None:
        if self._registration.link and self._poller and self._poller.driver.can_preempt_by(stop.method):
            return await self._send_request(requests.PreemptJobs((stop.job.id,)), as_scheduler=True)
        if stop.method == "suspend":
            return await self._signal_job(stop.job.id, "suspend")
        return await self._send_request(requests.RerunJob(stop.job.id))

    async def _signal_job(self, job_id: str, signal: str) -> RequestFailure | None:
        identity, is_registered = self._pool.identity, self._registration.link is not None
        is_privileged = identity and identity.auth_method.name == PRIVILEGED_PORT_METHOD
        if self._pool.is_openpbs and not (is_registered or is_privileged):
            # The server would acknowledge `resume` and leave the job suspended.
            message = (
                f"schedd cannot {signal} jobs with only manager rights on this server. Run it as root or with"
                " CAP_NET_BIND_SERVICE, or preempt by requeueing"
            )
            return RequestFailure(FailureSource.CREDENTIALS, message)
        return await self._send_request(requests.SignalJob(job_id, signal), as_scheduler=is_registered)

    async def _send_request(
        self, request: Request, *, as_scheduler: bool = False, max_wait_seconds: float | None = None
    ) -> RequestFailure | None:
        return await self._build_and_send(lambda _: request, as_scheduler, max_wait_seconds)

    async def _build_and_send(
        self,
        build_request: Callable[[ServerDriver], Request | None],
        as_scheduler: bool = False,
        max_wait_seconds: float | None = None,
    ) -> RequestFailure | None:
        """Send the result of `build_request`, if any. With `as_scheduler`, use the registered connection."""
        try:
            driver = await self._get_driver()
            request = build_request(driver)
            if request is None:
                return None
            if as_scheduler:
                reply = await self._registration.send_request(request)
            else:
                reply = await self._pool.send_request(request, max_wait_seconds=max_wait_seconds)
            if reply.code and (cause := _JOB_REQUEST_FAILURES.get(self._pool.dialect.failure(reply.code))):
                # The code means missing rights only if a request that names no job is refused too.
                await self._check_rights(driver)
                source, message = cause
                return RequestFailure(source, f"{message} ({reply.code})", reply.code)
        except RequestFailedError as error:
            return error.failure
        return self._get_failure(reply)

    def _get_failure(self, reply: Reply) -> RequestFailure | None:
        # These two replies can report a failure in their body and success in their header.
        if isinstance(reply, DeleteReply) and reply.failures:
            reply = Reply(code=reply.failures[0][1])
        elif isinstance(reply, PreemptReply) and any(method.startswith("0") for _, method in reply.outcomes):
            reply = PreemptReply(reply.outcomes, code=reply.code or 1)
        return classify_error_reply(self._pool.dialect, reply, self._pool.user) if reply.code else None

    def _attribute_to_node(self, failure: RequestFailure, start: StartAction) -> RequestFailure:
        """Return `failure` with `node` set to the one node of `start` that can have caused it, or to None."""
        nodes = list(dict.fromkeys(task.node for task in start.allocation))
        if failure.node in nodes:
            return failure
        possible_nodes: list[str] = []
        if failure.source is FailureSource.NODE and failure.code:
            is_sister_failure = self._pool.dialect.failure(failure.code) is Failure.SISTERS_UNREACHABLE
            possible_nodes = nodes[1:] if is_sister_failure else nodes[:1]
        return failure._replace(node=possible_nodes[0] if len(possible_nodes) == 1 else None)
