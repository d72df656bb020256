"""The mock's Python API: building a cluster, serving it, admin actions, fault injection and inspection."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import trio
import trio.testing

from protocol import DIALECTS, Failure, Request, Trigger
from schedd.mock import admission, factories, job_lifecycle, reservations
from schedd.mock.cluster import MockCluster
from schedd.mock.connection import MockFrontend
from schedd.mock.faults import MockFault
from schedd.mock.handlers import change_settings
from schedd.mock.job_start import MockStartAttempt
from schedd.mock.records import LoggedRequest, MockJob, MockNode, MockReservation, MockViolation, NodeBehaviour
from schedd.mock.scenario import FaultSpec, JobSpec, MockNodeSpec, ReservationSpec, ResourceSpec, StreamSpec
from schedd.mock.timers import TimerQueue
from schedd.mock.values import AttributeValue, MockRequestError, try_parse_amount
from schedd.mock.wakeups import PendingQrun, SchedulerConnector
from schedd.mock.workload import start_job_stream

DEFAULT_DIALECT = "torque-2.5"
DEAD_NODE_DETECTION_SECONDS = 150
NODE_FAIL_REQUEUE_SECONDS = 310

JobReference = MockJob | str | int
type AttributeChanges = Mapping[str, AttributeValue | None]


class MockServer:
    """A mock pbs_server, initially with the queue `batch` and no nodes. `options` parameters take scenario keys.

    Methods raise `MockRequestError` where a real command would fail. A `job` parameter takes a `MockJob`, an id, a
    sequence number or a name.
    """

    def __init__(
        self,
        dialect: str = DEFAULT_DIALECT,
        *,
        epoch: float | None = None,
        speed: float = 1,
        name: str = "head",
        connect_scheduler: SchedulerConnector | None = None,
        start_delay: float = 0,
        seed: int = 0,
    ) -> None:
        self.dialect = DIALECTS[dialect]
        self.connect_scheduler = connect_scheduler
        self.timers = TimerQueue(epoch, speed)
        self.cluster = MockCluster(self.dialect, name, self.timers)
        self.cluster.start_delay_seconds = start_delay
        self._frontend = MockFrontend(self.cluster, seed)
        self._nursery: trio.Nursery | None = None
        self.cluster.notify_scheduler = self._frontend.notifier.queue_trigger
        self.set_queue("batch")

    # Serving

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run timers and send wake-ups to the scheduler, until cancelled."""
        async with trio.open_nursery() as self._nursery:
            if not self.cluster.is_openpbs:
                self._nursery.start_soon(
                    self._frontend.notifier.send_wakeups, self._open_wakeup_stream, self.serve_connection
                )
            self._frontend.notifier.notify_server_started()
            self._set_iteration_timer()
            task_status.started()
            while True:
                with self._frontend.measure_busy_time():
                    self.timers.run_due_timers()
                await self.timers.sleep_until_due()

    async def _open_wakeup_stream(self) -> trio.abc.Stream:
        if self.connect_scheduler is None or not self._frontend.is_up:
            raise ConnectionRefusedError
        return await self.connect_scheduler()

    def _set_iteration_timer(self) -> None:
        def trigger_iteration() -> None:
            self.cluster.notify_scheduler(Trigger.TIMER)
            self._set_iteration_timer()

        interval_seconds = try_parse_amount(self.cluster.settings.get("scheduler_iteration", "")) or 600
        self.timers.call_later(interval_seconds, trigger_iteration)

    async def serve_connection(self, stream: trio.abc.Stream) -> None:
        """Serve the client on `stream` until it disconnects. This is a handler for `trio.serve_listeners`."""
        await self._frontend.serve_connection(stream)

    async def connect(self) -> trio.abc.Stream:
        """Return the client's end of a new in-memory connection. `run` must have started."""
        await trio.lowlevel.checkpoint()
        if self._nursery is None or not self._frontend.is_up:
            raise ConnectionRefusedError("the mock server is down")
        client, server = trio.testing.memory_stream_pair()
        self._nursery.start_soon(self.serve_connection, server)
        return client

    async def serve_tcp(
        self, port: int = 0, host: str = "127.0.0.1", task_status: trio.TaskStatus[int] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Call `run`, and also accept TCP connections on `host` and `port`. `nursery.start` returns the bound port."""
        listeners = await trio.open_tcp_listeners(port, host=host)
        async with trio.open_nursery() as nursery:
            await nursery.start(self.run)
            await nursery.start(trio.serve_listeners, self.serve_connection, listeners)
            task_status.started(listeners[0].socket.getsockname()[1])

    def get_time(self) -> float:
        return self.timers.get_time()

    def call_later(self, seconds: float, action: Callable[[], object]) -> None:
        self.timers.call_later_scaled(seconds, action)

    # Cluster set-up

    def add_nodes(self, count: int, name: str = "n", **options: Any) -> list[MockNode]:
        return factories.add_nodes(self.cluster, MockNodeSpec(name=name, count=count, **options))

    def add_node(self, name: str, **options: Any) -> MockNode:
        return factories.add_nodes(self.cluster, MockNodeSpec(name=name, **options))[0]

    def define_resource(self, name: str, **options: Any) -> None:
        spec = ResourceSpec(**options)
        self.cluster.resources[name] = spec.type, spec.flags

    def set_queue(
        self, name: str, changes: AttributeChanges | None = None, /, **keyword_changes: AttributeValue | None
    ) -> None:
        """Create or change the queue `name`. Keys are qmgr's attribute names, and None removes an attribute."""
        defaults = {"queue_type": "Execution", "enabled": "True", "started": "True"}
        self._change_settings(self.cluster.queues.setdefault(name, defaults), changes, keyword_changes)

    def set_server(self, changes: AttributeChanges | None = None, /, **keyword_changes: AttributeValue | None) -> None:
        self._change_settings(self.cluster.settings, changes, keyword_changes)

    def set_scheduler(self, **changes: AttributeValue | None) -> None:
        self._change_settings(self.cluster.scheduler_settings, None, changes)
        self.cluster.notify_scheduler(Trigger.RECONFIGURE)

    def _change_settings(
        self, settings: dict[str, str], changes: AttributeChanges | None, keyword_changes: AttributeChanges
    ) -> None:
        change_settings(self.cluster, settings, factories.stringify_values({**(changes or {}), **keyword_changes}))

    def set_clients_privileged(self, is_privileged: bool) -> None:
        """OpenPBS lets a client set the scheduler's `state` only from a privileged port."""
        self._frontend.are_clients_privileged = is_privileged

    def set_node(
        self,
        name: str,
        state: str | None = None,
        behaviour: NodeBehaviour | None = None,
        attributes: AttributeChanges | None = None,
    ) -> None:
        """Change the node `name`. `state` is free, down, offline or a list of them. `attributes` override its own."""
        node = self.cluster.get_node(name)
        node.cached_status = None
        self._change_settings(node.attributes, attributes, {})
        if behaviour is not None:
            if node.behaviour == "dead":
                node.flags.discard("down")
            node.behaviour = behaviour
        if state is not None:
            node.flags = factories.parse_node_flags(state)
        if behaviour == "dead":
            self.timers.call_later(DEAD_NODE_DETECTION_SECONDS, lambda: self._mark_down_if_dead(node))

    def _mark_down_if_dead(self, node: MockNode) -> None:
        if node.behaviour == "dead":
            node.flags.add("down")
            node.cached_status = None
            if self.cluster.is_openpbs:
                self.timers.call_later(NODE_FAIL_REQUEUE_SECONDS, lambda: self._requeue_if_dead(node))

    def _requeue_if_dead(self, node: MockNode) -> None:
        if node.behaviour == "dead":
            job_lifecycle.requeue_node_jobs(self.cluster, node)

    def submit(self, **options: Any) -> MockJob:
        """Submit one job. Times in `options` are relative to now, and with `hosts` the job is already running."""
        return factories.add_jobs(self.cluster, JobSpec(count=1, **options), self.get_time())[0]

    def submit_jobs(self, count: int, **options: Any) -> list[MockJob]:
        return factories.add_jobs(self.cluster, JobSpec(count=count, **options), self.get_time())

    def stream_jobs(self, **options: Any) -> None:
        start_job_stream(self.cluster, StreamSpec(**options))

    def submit_reservation(self, **options: Any) -> MockReservation:
        return factories.add_reservation(self.cluster, ReservationSpec(**options), self.get_time())

    # Admin actions and faults

    def qdel(self, job: JobReference) -> None:
        job_lifecycle.delete_job(self.cluster, self.get_job(job))

    def qhold(self, job: JobReference, hold: str = "u") -> None:
        admission.hold_job(self.cluster, self.get_job(job), hold, "root")

    def qrls(self, job: JobReference, hold: str = "u") -> None:
        admission.change_holds(self.cluster, self.get_job(job), remove=hold)

    def qalter(self, job: JobReference, **options: Any) -> None:
        changes = factories.build_job_attributes(JobSpec(**options), self.get_time())
        job_lifecycle.alter_job(self.cluster, self.get_job(job), changes)

    def qrun(self, job: JobReference, hosts: str = "") -> None:
        """Start `job` as an admin on `hosts`: a host list, an exec_vnode, or if empty the first nodes that fit."""
        MockStartAttempt(self.cluster, self.get_job(job), records_violations=False).start_job(hosts, wait=True)

    def request_scheduler_run(self, job: JobReference) -> PendingQrun:
        """Send OpenPBS's `qrun` without hosts for `job`. Await the result's `finished`, then read its `reply`."""
        return self._frontend.notifier.request_job_run(self.get_job(job).id)

    def qrerun(self, job: JobReference) -> None:
        job_lifecycle.rerun_job(self.cluster, self.get_job(job))

    def suspend_job(self, job: JobReference) -> None:
        job_lifecycle.suspend_job(self.cluster, self.get_job(job))

    def resume_job(self, job: JobReference) -> None:
        job_lifecycle.resume_job(self.cluster, self.get_job(job), records_violations=False)

    def finish_job(self, job: JobReference, exit_status: int = 0) -> None:
        """End the running `job` now with `exit_status`."""
        if self.get_job(job).state not in "RS":
            raise MockRequestError(Failure.WRONG_STATE)
        job_lifecycle.finish_job(self.cluster, self.get_job(job), exit_status)

    def delete_reservation(self, name: str) -> None:
        reservations.delete_reservation(self.cluster, reservations.get_reservation(self.cluster, name))

    def inject_fault(self, effect: str, request: str = "any", **options: Any) -> MockFault:
        return self.add_fault(FaultSpec.model_validate({"effect": effect, "request": request, **options}))

    def add_fault(self, spec: FaultSpec) -> MockFault:
        return self._frontend.faults.add_fault(spec)

    def clear_faults(self) -> None:
        self._frontend.faults.clear_faults()

    def simulate_restart(self, downtime: float = 0) -> None:
        """Close every connection, and accept none for `downtime` seconds. Jobs keep running."""

        def finish_restart() -> None:
            self._frontend.is_up = True
            self._frontend.notifier.notify_server_started()

        self._frontend.is_up = False
        for connection in self._frontend.connections:
            connection.cancel()
        self.call_later(downtime, finish_restart)

    def step_clock(self, seconds: float) -> None:
        self.timers.step_clock(seconds)

    # Inspection

    def get_job(self, reference: JobReference) -> MockJob:
        """Return the job for `reference`, even if the server no longer lists it."""
        if isinstance(reference, MockJob):
            return reference
        job_id = self.cluster.resolve_job_id(str(reference))
        job = self.cluster.jobs.get(job_id) or self.cluster.purged_jobs.get(job_id)
        if job is None:
            raise MockRequestError(Failure.UNKNOWN_JOB, str(reference))
        return job

    def list_jobs(self, states: str = "") -> list[MockJob]:
        """Return the listed jobs, filtered by the state letters `states` if any. Arrays are expanded to subjobs."""
        jobs = self.cluster.jobs.values()
        return [job for job in jobs if not job.is_array and (not states or job.state in states)]

    def get_node(self, name: str) -> MockNode:
        return self.cluster.get_node(name)

    def watch(self, watcher: Callable[[Request], object]) -> None:
        """Call `watcher` with each request on arrival, before the request takes effect."""
        self._frontend.watchers.append(watcher)

    def list_requests(self, request_type: type[Request] = Request) -> list[Any]:
        return [entry.request for entry in self.log if isinstance(entry.request, request_type)]

    @property
    def log(self) -> deque[LoggedRequest]:
        return self._frontend.log

    @property
    def violations(self) -> list[MockViolation]:
        return list(self.cluster.violations)

    @property
    def accepted_connection_count(self) -> int:
        return self._frontend.accepted_count

    @property
    def is_scheduler_registered(self) -> bool:
        return self._frontend.notifier.secondary is not None

    @property
    def busy_seconds(self) -> float:
        """Real time spent on requests and timers, which a benchmark subtracts from its measurements."""
        return self._frontend.busy_seconds
