"""A scheduler without a server: tests edit its snapshot, and it runs the real planner and observers."""

from schedd.control.history import History
from schedd.control.metrics import Metrics
from schedd.control.report import IterationReport
from schedd.control.router import RequestRouter
from schedd.control.scheduler_api import IterationResult
from schedd.control.web.server import serve_http
from schedd.model.jobs import Job, JobCredentials, JobState
from schedd.model.nodes import NodeState, Queue, Server
from schedd.model.requests import Chunk, ResourceRequest, make_amounts
from schedd.model.reservations import Reservation
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.planner import create_plan
from tests.support.builders import GB, HOUR, NOW, make_config, make_nodes

EPOCH = NOW
DEFAULT_CREDENTIALS = JobCredentials("alice", "chem")


class FakeScheduler:
    """Implements the read-only part of `Scheduler`."""

    def __init__(self, node_count=1, cores=4, history=None, **settings):
        self.config = make_config(**settings)
        self.history = history or History()
        self.observers = []
        self.state, self.last_result, self.error_message = SchedulerState(), None, ""
        self.iterating = False
        self.current_time, self._job_count = EPOCH, 0
        self._job_updates = {}
        self.snapshot = Snapshot.create_empty().apply_updates(
            nodes=make_nodes(node_count, cores, memory=64 * GB),
            queues=[Queue("batch"), Queue("express")],
            server=Server("head"),
        )

    def get_time(self):
        return self.current_time

    def submit_job(self, cores=1, walltime=HOUR, *, task_count=1, credentials=DEFAULT_CREDENTIALS, **fields):
        self._job_count += 1
        request = ResourceRequest((Chunk(task_count, make_amounts(cores=cores)),))
        job = Job(
            f"{self._job_count}.head", credentials, request, walltime=walltime, submit_time=self.current_time, **fields
        )
        self._job_updates[job.id] = job
        return job

    def update_job(self, job, **fields):
        self._job_updates[job.id] = (self._job_updates.get(job.id) or self.snapshot.jobs[job.id])._replace(**fields)

    def remove_job(self, job):
        self._job_updates[job.id] = None

    def update_node(self, name, **fields):
        nodes = [node._replace(**fields) if node.name == name else node for node in self.snapshot.nodes]
        self.snapshot = self.snapshot.apply_updates(nodes=nodes)

    def run_iteration(self, after_seconds=0):
        self.current_time += after_seconds
        updates, self._job_updates = self._job_updates, {}
        removed_ids = [job_id for job_id, job in updates.items() if job is None]
        self.snapshot = self.snapshot.apply_updates(jobs=filter(None, updates.values()), removed_ids=removed_ids)
        plan = create_plan(self.snapshot, self.config, self.state, self.current_time)
        self.last_result = IterationResult(
            self.last_result.iteration + 1 if self.last_result else 1, self.config, self.state, plan, True
        )
        self.state = self.state.apply_changes(plan.changes)
        report = IterationReport({"plan": 0.02, "total": 0.03}, {"job_started": len(plan.starts)}, {}, plan.starts)
        for observer in (self.history.record_iteration, *self.observers):
            observer(self.last_result, report)
        for start in plan.starts:
            self.update_job(
                start.job, state=JobState.RUNNING, allocation=start.allocation, start_time=self.current_time
            )
        return plan

    def run_iterations(self, seconds, interval_seconds=30):
        for _ in range(seconds // interval_seconds):
            self.run_iteration(interval_seconds)


HTML_INJECTION_NAME = "<img src=x onerror=\"document.title='taken'\"></title></td><script>alert(1)</script>"


def make_busy_scheduler(role="viewer", **http):
    """Three nodes are full and one down. Jobs 1-3 run, 4 has a reservation, 5 is held, 6 never fits, 7-126 wait."""
    scheduler = FakeScheduler(node_count=4, http={"port": 0, "role": role, **http})
    scheduler.update_node("n4", state=NodeState.DOWN, note="secret fault")
    for _ in range(3):
        scheduler.submit_job(4)
    scheduler.submit_job(
        4, task_count=2, name=HTML_INJECTION_NAME, credentials=JobCredentials("bob", "physics", "secret-grant")
    )
    scheduler.submit_job(state=JobState.HELD, holds="u", name="secret-plan")
    scheduler.submit_job(64)
    for _ in range(120):
        scheduler.submit_job(2, credentials=JobCredentials("carol", "chem", queue="express"))
    maintenance = Reservation("secret-repair", ((EPOCH + HOUR // 2, EPOCH + 9 * HOUR),), (("n4", ()),))
    scheduler.state = SchedulerState(reservations={maintenance.name: maintenance})
    scheduler.run_iteration()
    scheduler.run_iterations(120)
    return scheduler


async def serve_fake_scheduler(scheduler, task_status):
    metrics = Metrics(scheduler)
    scheduler.observers.append(metrics.record_iteration)
    await serve_http(scheduler, RequestRouter(scheduler, scheduler.history), metrics, task_status=task_status)
