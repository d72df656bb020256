"""Random workloads that use every feature of the planner, including those that the reference planner lacks."""

from schedd.model.jobs import ACTIVE_STATES, JobState, ResourcesUsed
from schedd.model.nodes import NodeMetrics, RunLimit, Server
from schedd.model.plan import ReservationDecision, ResumeAction, StartAction
from schedd.model.requests import Arrangement, Sharing, make_amounts, sum_by_node
from schedd.model.reservations import AccessRule, Reservation, ReservationRequest
from schedd.model.state import STOP_RECORDS, UNCONFIRMED_STARTS, ForceRunOptions, JobOverride, UnconfirmedStart
from schedd.policy.stop_records import create_stop_record
from tests.support.builders import GB, HOUR
from tests.support.workloads import USERS, RandomWorkload


class FullRandomWorkload(RandomWorkload):
    LIMITS = (*RandomWorkload.LIMITS, ("nodes", 3), ("nodes", 4))

    def __init__(self, seed):
        self.reservations, self.reservation_requests = (), ()
        super().__init__(seed)

    def create_nodes(self):
        if self.draw_feature("server limits", 0.5):
            self.server = Server(limits=(RunLimit("jobs", 3, "user"), RunLimit("cores", 14)))
        return super().create_nodes()

    def create_node(self):
        node = super().create_node()
        return node._replace(
            host=f"h{int(node.name[1:]) // 2}" if self.draw_feature("vnodes") else "",
            features=node.features | {f"rack={self.choose([1, 2])}"},
            sharing=self.choose(list(Sharing)) if self.draw_feature("sharing", 0.1) else None,
            queue="fast" if self.draw_feature("bound queues", 0.1) else "",
        )

    def create_user_settings(self):
        user = super().create_user_settings()
        if self.draw_feature("preemption"):
            user["flags"] += self.choose([["preemptor"], ["preemptee"], ["preemptee"], ["preemptor", "preemptee"]])
        if self.draw_feature("sharing", 0.15):
            user["flags"] += ["whole_nodes"]
        if self.draw_feature("limits", 0.2):
            user["idle_limits"] = self.create_limits()
        if self.draw_feature("partitions", 0.3):
            user |= {"partitions": ["left"], "partitions_combine": "only"}
        return user

    def create_node_settings(self):
        rules = [
            *({"access": access} for access in ("single_user", "single_job")),
            *({name: 2} for name in ("max_jobs", "max_cores", "max_user_cores", "cores_per_idle_gpu")),
            {"max_user_jobs": 1},
            {"max_load": 3},
        ]
        settings = self.choose(rules) if self.draw_feature("node rules", 0.6) else {}
        return settings | ({"partition": "left"} if self.draw_feature("partitions", 0.5) else {})

    def create_standing_reservation(self):
        owner = {"credential": "user", "name": self.choose(USERS)}
        return {
            "period": self.choose(["day", "day", "always"]),
            "start": self.choose([7, 8, 9, 11]) * HOUR,
            "end": self.choose([10, 12, 14]) * HOUR,
            "tasks": self.choose([1, 2, 3]),
            "task_cores": self.choose([0, 1, 2]),
            "task_memory_mb": self.choose([0, 0, 2048]),
            "users": [owner["name"], *self.draw_subset(USERS)[:1]],
            "max_time": self.choose([None, None, HOUR]),
            "confines": self.draw_bool(0.15),
            "by_name": self.draw_bool(0.15),
            "preempting_owner": owner if self.draw_feature("preemption", 0.5) else None,
        }

    def create_settings(self):
        settings, choose = super().create_settings(), self.choose
        settings["scheduling"] |= {"keep_reservations": self.draw_feature("persistent reservations", 0.8)}
        if self.draw_bool(0.15):
            settings["scheduling"]["order"] = "sorted"
            settings["sorting"] = {
                "keys": ["shortest_walltime"],
                "queues": choose(["merged", "one_by_one", "round_robin"]),
                "strict_within_queue": self.draw_bool(0.5),
                "starving_after": choose([None, HOUR]),
            }
        settings["placement"] |= {
            "prefer": choose(["tightest", "least_memory", "least_loaded", "contiguous", "formula"]),
            "free_cores": choose(["requested"] * 5 + ["both"]),
            "free_memory": choose(["requested"] * 5 + ["both"]),
            "node_sets": ["rack=1", "rack=2"] * self.draw_feature("node sets", 0.3),
            "node_sets_required": self.draw_bool(0.5),
        }
        settings["queues"]["fast"] |= {
            "default_walltime": choose([None, HOUR]),
            "node_access": choose(["single_user", "single_job"]) if self.draw_feature("sharing", 0.3) else None,
        }
        names = ["r1", "r3"][: self.random.randint(0, 2)] if self.draw_feature("reservations") else []
        return settings | {
            "nodes": {node.name: self.create_node_settings() for node in self.nodes},
            "reservations": {name: self.create_standing_reservation() for name in names},
            "preemption": {"by": choose(["requeue", "suspend"])},
            "enforcement": {"overrun": choose([None, None, 60]), "overrun_action": choose(["cancel", "preempt"])},
        }

    def create_request(self):
        request = super().create_request()
        if self.draw_feature("several chunks", 0.3):
            loose = request.arrangement is Arrangement.NODES and self.draw_bool(0.5)
            request = request._replace(chunks=(*request.chunks, self.create_chunk()._replace(loose=loose)))
        if self.draw_feature("vnodes", 0.3) and request.arrangement is not Arrangement.NODES:
            request = request._replace(arrangement=self.choose([Arrangement.SCATTER, Arrangement.VSCATTER]))
        if self.draw_feature("sharing", 0.2):
            request = request._replace(sharing=self.choose(list(Sharing)))
        if self.draw_feature("node sets", 0.2):
            hosts = frozenset(node.name for node in self.draw_subset(self.nodes))
            restrictions = [{"group_by": "rack"}, {"node_sets": ("big", "rack=1")}, {"hosts": hosts}]
            request = request._replace(**self.choose(restrictions))
        return request

    def create_job(self):
        job = super().create_job()
        return job._replace(rerunnable=self.draw_bool(0.9), immediate=not job.subjobs and self.draw_bool(0.02))

    def create_reservation(self, name):
        reservation = super().create_reservation(name)
        amounts = (
            make_amounts(cores=self.choose([1, 2]), memory=self.choose([0, 2]) * GB) if self.draw_bool(0.4) else ()
        )
        return reservation._replace(nodes=tuple((node, amounts) for node, _ in reservation.nodes))

    def create_override(self):
        return (
            JobOverride(force_run=ForceRunOptions(self.draw_bool(0.3), self.draw_bool(0.3)))
            if self.draw_bool(0.5)
            else super().create_override()
        )

    def execute_action(self, action):
        if isinstance(action, ReservationDecision):
            self.confirm_reservation(action)
        elif isinstance(action, StartAction) and action.subjob_index is None and self.draw_feature("slow server", 0.3):
            self.update_state(
                UNCONFIRMED_STARTS.set_entry(action.job.id, UnconfirmedStart(action.allocation, self.now, 0))
            )
        elif isinstance(action, StartAction):
            super().execute_action(action)
        elif isinstance(action, ResumeAction):
            self.store_job(action.job._replace(state=JobState.RUNNING))
        else:
            self.update_state(STOP_RECORDS.set_entry(action.job.id, create_stop_record(action, self.state, self.now)))
            if not self.draw_feature("slow server", 0.3):
                self.stop_job(action.job, action.method)

    def stop_job(self, job, method):
        if method == "requeue":
            self.store_job(
                job._replace(state=JobState.QUEUED, allocation=(), start_time=0, start_count=job.start_count + 1)
            )
        else:
            self.store_job(job._replace(state=JobState.SUSPENDED if method == "suspend" else JobState.DONE))

    def confirm_reservation(self, decision):
        (request,), self.reservation_requests = self.reservation_requests, ()
        for allocation in decision.allocations:
            nodes = tuple((node, make_amounts(cores=cores)) for node, cores in sum_by_node(allocation).items())
            access = (AccessRule("user", self.choose(USERS)),)
            self.reservations = (
                Reservation(request.id, request.intervals, nodes, access, confines=True, origin="server"),
            )

    def advance_iteration(self, plan):
        for job_id in self.state.unconfirmed_starts:
            self.update_state(UNCONFIRMED_STARTS.delete_entry(job_id))
            if job_id in self.jobs and plan.snapshot.jobs[job_id].state is JobState.STARTING:
                self.store_job(plan.snapshot.jobs[job_id]._replace(state=JobState.RUNNING))
        super().advance_iteration(plan)

    def mutate_jobs(self):
        super().mutate_jobs()
        for job in self.list_jobs_in_states(ACTIVE_STATES):
            self.store_job(job._replace(resources_used=ResourcesUsed(self.now - job.start_time)))
        self.reservations = tuple(entry for entry in self.reservations if entry.intervals[-1][1] > self.now)
        if self.draw_feature("server reservations", 0.2):
            start_time = self.now + self.choose([0, 600, HOUR])
            request = self.create_request()._replace(reservation=None)
            self.reservation_requests = (
                ReservationRequest(f"R{self.choose([1, 2])}", request, ((start_time, start_time + 3 * HOUR),)),
            )

    def get_cluster_status(self):
        metrics = {node.name: NodeMetrics(len(node.used) + self.now % 3, self.now % 16 * GB) for node in self.nodes}
        status = {
            "reservations": self.reservations,
            "reservation_requests": self.reservation_requests,
            "node_metrics": metrics,
        }
        return super().get_cluster_status() | status
