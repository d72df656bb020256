"""A seeded random cluster over many iterations, in which jobs are submitted, altered and ended, and nodes change."""

from collections import Counter
from itertools import count
from random import Random

from schedd.model.jobs import ACTIVE_STATES, PENDING_STATES, Job, JobCredentials, JobState, PendingSubjobs
from schedd.model.nodes import Node, NodeState, Queue, Server
from schedd.model.plan import StartAction
from schedd.model.requests import Arrangement, Chunk, ResourceRequest, Sharing, make_amounts
from schedd.model.reservations import AccessLimit, AccessRule, Reservation
from schedd.model.snapshot import Snapshot
from schedd.model.state import (
    DEFERRALS,
    JOB_OVERRIDES,
    NODE_BACKOFFS,
    RESERVATIONS,
    Deferral,
    JobOverride,
    NodeBackoff,
    SchedulerState,
)
from schedd.model.units import UNLIMITED_WALLTIME
from tests.support.builders import GB, HOUR, NOW, make_config

USERS = ("ann", "bob", "cy", "di")


class RandomWorkload:
    """Uses only the features that the reference planner supports."""

    LIMITS = (
        ("jobs", 3),
        ("cores", 8),
        ("walltime", 9 * HOUR),
        ("memory_mb", 16384),
        ("core_seconds", 24 * HOUR),
    )

    def __init__(self, seed):
        self.random = Random(seed)
        self.choose = self.random.choice
        self._enabled_features = {}
        self._id_counter = count(1)
        self.now, self.state, self.server = NOW, SchedulerState(), Server()
        self.nodes = self.create_nodes()
        self.queues = [Queue("batch"), Queue("fast", priority=self.choose([0, 0, 30]))]
        self.settings = self.create_settings()
        self.config = make_config(**self.settings)
        self.jobs, self._polled_jobs = {}, {}
        self.snapshot = Snapshot.create_empty()
        self.submit_jobs(self.random.randint(3, 14))
        self.update_snapshot()

    def draw_bool(self, probability):
        return self.random.random() < probability

    def draw_feature(self, feature, probability=1.0):
        """Return True with `probability`, if this seed enables `feature`. Each enables half, so that they interact."""
        if feature not in self._enabled_features:
            self._enabled_features[feature] = self.draw_bool(0.5)
        return self._enabled_features[feature] and self.draw_bool(probability)

    def draw_subset(self, items):
        return self.random.sample(list(items), self.random.randint(1, len(items)))

    def create_nodes(self):
        return [self.create_node() for _ in range(self.random.randint(2, 6))]

    def create_node(self):
        capacity = make_amounts(
            cores=self.choose([2, 4, 4, 8]), memory=self.choose([8, 16]) * GB, gpus=2 * self.draw_feature("gpus", 0.5)
        )
        return Node(f"n{next(self._id_counter)}", capacity, frozenset(["big"] * self.draw_bool(0.5)))

    def create_limits(self):
        measure, bound = self.choose(self.LIMITS)
        return {measure: {"hard": bound, "soft": bound // 2 if self.draw_feature("soft limits") else None}}

    def create_user_settings(self):
        flags = [self.choose(["no_backfill", "no_booking", "always_book"])] if self.draw_feature("flags", 0.4) else []
        return {
            "priority": self.choose([-20, 10, 100]) if self.draw_feature("priorities", 0.5) else None,
            "limits": self.create_limits() if self.draw_feature("limits", 0.6) else {},
            "fairshare_target": self.choose([None, 10, 50]),
            "flags": flags,
        }

    def create_settings(self):
        choose = self.choose
        return {
            "scheduling": {
                "order": choose(["urgency", "urgency", "priority", "priority", "submitted"]),
                "backfill": choose(["first_fit"] * 4 + ["best_fit", "none"]),
                "best_fit_measure": choose(["cores", "seconds", "core_seconds"]),
                "backfill_depth": choose([0] * 6 + [1, 2]),
                "reservation_depth": choose([0, 1, 1, 1, 2, 1000]),
                "wait_counts": choose(["while_eligible", "always"]),
            },
            "urgency": {"patience": choose([HOUR, 24 * HOUR]), "protect_after": choose([HOUR, 72 * HOUR])},
            "priority": {
                "expansion": {"weight": choose([0, 0, 50])},
                "cores": {"weight": choose([0, 0, 5, -5])},
                "fairshare": {"weight": choose([1, 3])},
            },
            "fairshare": {"measure": choose(["off", "cores"]), "window": 4 * HOUR},
            "placement": {"prefer": choose(["tightest", "first", "last"]), "pack_nodes": self.draw_bool(0.2)},
            "users": {user: self.create_user_settings() for user in USERS},
            "queues": {"fast": {"limits": self.create_limits() if self.draw_feature("limits", 0.5) else {}}},
        }

    def create_chunk(self):
        amounts = make_amounts(
            cores=self.choose([1, 1, 2, 2, 4]),
            memory=self.random.randint(1, 9) * GB * self.draw_feature("memory", 0.6),
            gpus=int(self.draw_feature("gpus", 0.3)),
        )
        features = frozenset(["big"] * self.draw_feature("properties", 0.3))
        host = self.choose(self.nodes).name if self.draw_feature("hosts", 0.1) else None
        return Chunk(1 if host else self.choose([1, 1, 1, 2, 2, 3, 5]), amounts, features, host)

    def create_request(self):
        return ResourceRequest(
            (self.create_chunk(),),
            self.choose([Arrangement.NODES] * 3 + [Arrangement.FREE] * 2 + [Arrangement.PACK]),
            Sharing.WHOLE_NODE if self.draw_feature("exclusive", 0.25) else Sharing.SHARED,
            reservation=self.choose(["r1", "r2"])
            if self.draw_feature("reservations") and self.draw_feature("reservation requests", 0.2)
            else None,
        )

    def create_walltime(self):
        if self.draw_feature("no walltime", 0.25):
            return UNLIMITED_WALLTIME
        return self.choose([600, HOUR, 2 * HOUR, self.random.randint(1, 6 * HOUR)])

    def create_job(self):
        credentials = JobCredentials(self.choose(USERS), "staff", queue=self.choose(self.queues).name)
        job_number, submit_time = next(self._id_counter), self.now - self.choose([0, self.random.randint(0, 3 * HOUR)])
        job = Job(
            str(job_number),
            credentials,
            self.create_request(),
            walltime=self.create_walltime(),
            submit_time=submit_time,
        )
        if self.jobs and self.draw_bool(0.3):
            job = job._replace(request=self.choose(list(self.jobs.values())).request)
        if self.draw_feature("arrays", 0.15):
            subjobs = PendingSubjobs(((0, self.random.randint(1, 6), 1),), self.choose([None, 2]))
            return job._replace(id=f"{job_number}[]", subjobs=subjobs)
        return job._replace(not_before=self.now + HOUR) if self.draw_feature("holds", 0.05) else job

    def create_reservation(self, name):
        start_time = self.now + self.choose([0, 600, HOUR, 3 * HOUR])
        return Reservation(
            name,
            ((start_time, start_time + self.choose([HOUR, 5 * HOUR])),),
            tuple((node.name, ()) for node in self.draw_subset(self.nodes)),
            tuple(AccessRule("user", user, affinity=self.choose([1, 0, -1])) for user in self.draw_subset(USERS)[:2]),
            max_overlap=AccessLimit(HOUR // 2) if self.draw_bool(0.2) else None,
            max_cores=AccessLimit(1) if self.draw_bool(0.1) else None,
        )

    def submit_jobs(self, job_count):
        for _ in range(job_count):
            self.store_job(self.create_job())

    def store_job(self, job):
        self.jobs[job.id] = job

    def update_state(self, change):
        self.state = self.state.apply_changes([change])

    def list_jobs_in_states(self, states):
        return [job for job in self.jobs.values() if job.state in states]

    def execute_action(self, action):
        assert isinstance(action, StartAction)
        job = action.job
        if action.subjob_index is not None:
            array = self.jobs.pop(job.array_id)
            if (subjobs := array.subjobs.remove_index(action.subjob_index)).subjob_count:
                self.store_job(array._replace(subjobs=subjobs))
        self.store_job(job._replace(state=JobState.RUNNING, allocation=action.allocation, start_time=self.now))

    def advance_iteration(self, plan):
        self.state = self.state.apply_changes(plan.changes)
        for action in plan.actions:
            self.execute_action(action)
        self.now += self.choose([1, 30, 600, 600, HOUR, self.random.randint(1, 2 * HOUR)])
        self.mutate_jobs()
        self.mutate_nodes()
        self.submit_jobs(self.choose([0, 1, 2, 5]) if len(self.jobs) < 30 else 0)
        self.update_snapshot()

    def mutate_jobs(self):
        for job in self.list_jobs_in_states({JobState.DONE}):
            del self.jobs[job.id]
        for job in self.list_jobs_in_states(ACTIVE_STATES):
            if self.draw_bool(0.8 if job.start_time + job.walltime <= self.now else 0.15):
                self.store_job(job._replace(state=JobState.DONE, end_time=self.now))
            elif self.draw_feature("qalter", 0.05):
                self.store_job(job._replace(walltime=self.create_walltime()))
        for job in self.list_jobs_in_states(PENDING_STATES):
            if self.draw_bool(0.05):
                del self.jobs[job.id]
            elif self.draw_feature("qalter", 0.1):
                self.store_job(job._replace(request=self.create_request(), walltime=self.create_walltime()))
            elif job.holds and self.draw_bool(0.5):
                self.store_job(job._replace(state=JobState.QUEUED, holds="", eligible_time=self.now))
            elif self.draw_feature("holds", 0.05):
                self.store_job(job._replace(state=JobState.HELD, holds="u"))
            elif self.draw_feature("holds", 0.03):
                self.update_state(DEFERRALS.set_entry(job.id, Deferral(self.now + 900, "refused")))
            elif self.draw_feature("overrides", 0.05):
                self.update_state(JOB_OVERRIDES.set_entry(job.id, self.create_override()))

    def create_override(self):
        return self.choose(
            [JobOverride(system_priority=5), JobOverride(priority_offset=40), JobOverride(held_by="root"), None]
        )

    def mutate_nodes(self):
        for index, node in enumerate(self.nodes):
            if self.draw_feature("faults", 0.1):
                self.nodes[index] = node._replace(state=self.choose(list(NodeState)))
            elif node.state is not NodeState.UP and self.draw_bool(0.4):
                self.nodes[index] = node._replace(state=NodeState.UP)
            elif self.draw_feature("faults", 0.02):
                self.update_state(NODE_BACKOFFS.set_entry(node.name, NodeBackoff(self.now + 900, "refused")))
        if self.draw_feature("new nodes", 0.1):
            self.nodes.insert(self.random.randrange(len(self.nodes)), self.create_node())
        if self.draw_feature("new nodes", 0.1) and len(self.nodes) > 2:
            self.nodes.remove(self.choose(self.nodes))
        if self.draw_feature("holds", 0.1):
            self.queues[1] = self.queues[1]._replace(started=not self.queues[1].started)
        if self.draw_feature("reservations", 0.3):
            name = self.choose(["r1", "r2"])
            self.update_state(RESERVATIONS.set_entry(name, self.create_reservation(name)))

    def get_reported_usage(self, node):
        """Return the usage that `node` reports, which sometimes includes a job that is missing from the job list."""
        used = Counter(cores=int(self.draw_feature("faults", 0.05)))
        for job in self.list_jobs_in_states(ACTIVE_STATES - {JobState.SUSPENDED}):
            for task in job.allocation:
                if task.node == node.name:
                    used.update({name: amount * task.count for name, amount in task.amounts})
        return make_amounts(**used)

    def update_snapshot(self):
        for index, node in enumerate(self.nodes):
            if (used := self.get_reported_usage(node)) != node.used:
                self.nodes[index] = node._replace(used=used)
        changed_jobs = [job for job in self.jobs.values() if job is not self._polled_jobs.get(job.id)]
        removed_ids = [job_id for job_id in self._polled_jobs if job_id not in self.jobs]
        self.snapshot = self.snapshot.apply_updates(
            jobs=changed_jobs, removed_ids=removed_ids, **self.get_cluster_status()
        )
        self._polled_jobs = dict(self.jobs)

    def get_cluster_status(self):
        return {"nodes": list(self.nodes), "queues": self.queues, "server": self.server}

    def build_fresh_snapshot(self):
        return Snapshot.create_empty().apply_updates(jobs=reversed(self.jobs.values()), **self.get_cluster_status())
