"""Inject random server faults, node faults, daemon restarts and admin commands, and clear them at the end."""

from contextlib import suppress

import trio

from protocol import Failure
from schedd.mock import MockRequestError
from schedd.model.state import JOB_OVERRIDES, RESERVATIONS, JobOverride
from tests.faults.invariants import ALL_JOBS
from tests.faults.site import CORES

REPLY_FAULTS = ("cut", "garble", "delay", "drop", "silence", "wrong_kind", "wrong_listing")
REQUESTS = ("any", "any", "run", "run", "run", "status", "status_job", "status_node", "modify", "hold",
            "rerun", "signal", "preempt", "delete", "register", "confirm")  # fmt: skip
SERVER_ERRORS = ("system", "internal", "not_permitted", "expired_credential", "shutting_down", "unknown_job")
START_ERRORS = ("node_refused", "resources_busy", "bad_user", "bad_value", "wrong_state")


class FaultInjector:
    def __init__(self, harness, site, checker):
        self.harness, self.site, self.checker = harness, site, checker
        self.server, self.random = harness.server, site.random
        self.trace = []
        self._restart_time = None
        self._weights = {
            self.corrupt_replies: 5,
            self.refuse_requests: 2,
            self.fail_starts_silently: 2,
            self.restart_server: 2,
            self.fail_node: 3,
            self.run_qrun: 2,
            self.run_qdel: 1,
            self.run_qalter: 1,
            self.run_qhold: 1,
            self.step_clock: 1,
            self.restart_daemon: 3,
            self.run_sethold: 1,
            self.run_setres: 1,
            self.run_pbs_rsub: 1 if self.server.dialect.framed else 0,
            self.reload_config: 0.5,
        }

    def add_trace(self, *details):
        self.trace.append((round(trio.current_time()), *details))

    async def inject_fault(self):
        """Inject one random fault, sometimes in the middle of an iteration."""
        await self.start_stopped_daemon(only_if_due=True)
        if self.random.random() < 0.4:
            self.site.submit_job()
            for _ in range(self.random.randrange(120)):
                await trio.lowlevel.checkpoint()
        [inject] = self.random.choices(list(self._weights), list(self._weights.values()))
        self.add_trace(inject.__name__)
        with suppress(MockRequestError):
            await inject()

    def _add_server_fault(self, effect, request, **options):
        random = self.random
        fault_limits = random.choice([{"times": 1}, {"times": 3}, {"duration": 40, "probability": 0.4}])
        self.add_trace(effect, request, options, fault_limits)
        return self.server.inject_fault(effect, request, **options, **fault_limits)

    def _choose_job(self, states):
        jobs = self.server.list_jobs(states)
        if not jobs:
            raise MockRequestError(Failure.UNKNOWN_JOB)
        self.add_trace((job := self.random.choice(jobs)).id)
        self.checker.record_admin_change(job.id)
        return job

    async def corrupt_replies(self):
        effect, request = self.random.choice(REPLY_FAULTS), self.random.choice(REQUESTS)
        if effect == "delay":
            self.checker.delay_faults.append(
                self._add_server_fault(effect, request, seconds=self.random.choice([2, 15, 70]))
            )
        else:
            self._add_server_fault(effect, request, carried_out=self.random.random() < 0.6)

    async def refuse_requests(self):
        request = self.random.choice(REQUESTS)
        failures = SERVER_ERRORS + START_ERRORS * 2 if request == "run" else SERVER_ERRORS
        self._add_server_fault("error", request, failure=self.random.choice(failures))

    async def fail_starts_silently(self):
        self._add_server_fault("fail_start", "run")

    async def restart_server(self):
        self.server.simulate_restart(self.random.choice([0, 5, 60]))

    async def fail_node(self):
        node = self.random.choice(self.site.nodes)
        mode = self.random.choice(["dead", "refuse", "hang", "lie", "ok", "down", "offline"])
        self.add_trace(node, mode)
        self.server.set_node(node, **{"state" if mode in ("down", "offline") else "behaviour": mode})

    async def run_qrun(self):
        job = self._choose_job("Q")
        self.checker.record_admin_change(ALL_JOBS)
        if self.server.is_scheduler_registered and self.random.random() < 0.3:
            self.checker.forced_job_ids.add(job.id)
            self.server.request_scheduler_run(job)
        else:
            self.server.qrun(job)

    async def run_qdel(self):
        self.server.qdel(self._choose_job("QHRS"))

    async def run_qalter(self):
        job = self._choose_job("QHR")
        if job.state == "R" or job.array or "Resource_List.nodes" not in job.attributes:
            self.server.qalter(job, walltime=self.random.choice([20, 400]))
        else:
            self.server.qalter(job, nodes=f"{self.random.randint(1, 2)}:ppn={self.random.randint(1, CORES)}")

    async def run_qhold(self):
        job = self._choose_job("Q")
        self.server.qhold(job.array.parent if job.array else job)
        self.checker.record_admin_change(job.array and job.array.parent.id)

    async def step_clock(self):
        seconds = self.random.choice([-86400 * 30, -3600, -45, 45, 3600])
        self.add_trace(seconds)
        self.checker.clock_steps.append(seconds)
        self.checker.record_admin_change(ALL_JOBS)
        self.server.step_clock(seconds)

    async def restart_daemon(self):
        if self._restart_time is None:
            await self.random.choice([self.harness.kill_daemon, self.harness.kill_daemon, self.harness.stop_daemon])()
            self._restart_time = trio.current_time() + self.random.choice([0, 0, 30])
            await self.start_stopped_daemon(only_if_due=True)

    async def start_stopped_daemon(self, only_if_due):
        if self._restart_time is not None and (not only_if_due or trio.current_time() >= self._restart_time):
            self._restart_time = None
            self.add_trace("daemon restarted")
            await self.harness.start_daemon(self.site.config)

    async def run_sethold(self):
        if self._restart_time is None and not (job := self._choose_job("Q")).array:
            await self.harness.daemon.commit_changes([JOB_OVERRIDES.set_entry(job.id, JobOverride(held_by="root"))])
            self.checker.record_admin_change(job.id)
            self.checker.batch_holds.add(job.id)

    async def run_setres(self):
        if self._restart_time is None:
            reservation = self.site.make_reservation(f"admin.{len(self.trace)}")
            self.add_trace(reservation.nodes, reservation.intervals)
            await self.harness.daemon.commit_changes([RESERVATIONS.set_entry(reservation.name, reservation)])
            self.checker.record_admin_change(ALL_JOBS)
            self.checker.reservations[reservation.name] = reservation

    async def run_pbs_rsub(self):
        start, duration = self.random.randint(30, 150), self.random.randint(30, 150)
        self.add_trace(self.server.submit_reservation(start=start, duration=duration, select=f"1:ncpus={CORES}").id)

    async def reload_config(self):
        if self._restart_time is None:
            self.harness.daemon.apply_config(self.site.config)

    async def clear_faults(self):
        """Clear all faults, and remove the holds and reservations that would keep jobs from running."""
        server, site, checker = self.server, self.site, self.checker
        self.add_trace("faults cleared")
        server.clear_faults()
        for node in site.nodes:
            server.set_node(node, state="free", behaviour="ok")
        deletions = [JOB_OVERRIDES.delete_entry(job_id) for job_id in checker.batch_holds]
        checker.batch_holds.clear()
        if min(checker.clock_steps, default=0) < 0:
            # Reservations that were soon to end may now be weeks away.
            deletions += [RESERVATIONS.delete_entry(name) for name in checker.reservations]
            site.standing_reservation, checker.reservations = None, {}
            for name in list(server.cluster.reservations):
                server.delete_reservation(name)
            await self.reload_config()
        await self.start_stopped_daemon(only_if_due=False)
        if deletions:
            await self.harness.daemon.commit_changes(deletions)
        for job in site.jobs:
            job.refused = False
            if job.state in "QHW":
                # Short jobs need fewer iterations, which dominate the run time of a seed.
                job.runtime, job.epilogue = 2, 0
        self.release_holds()
        checker.faults_cleared = True

    def release_holds(self):
        """Release all holds, including those that schedd and OpenPBS place after many failed starts."""
        for job in list(self.server.cluster.jobs.values()):
            if job.end_time is None and (holds := "".join(set(job.holds) & set("uo"))):
                self.server.qrls(job, holds)
            if job.end_time is None and "s" in job.holds:
                self.server.qrls(job, "s")
