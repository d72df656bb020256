"""A random small cluster, its policy and its users' jobs."""

from datetime import UTC, datetime

from schedd.config.settings import POLICIES, Config
from schedd.model.reservations import AccessRule, Reservation

USERS = ("alice", "bob", "carol")
CORES = 4


class RandomSite:
    """Every job that it submits can run once the faults are cleared."""

    def __init__(self, server, random):
        self.server, self.random = server, random
        self.nodes = [node.name for node in server.add_nodes(random.randint(2, 4), cores=CORES, memory="16gb")]
        self.jobs = []
        self.max_user_jobs = self.choose_optional(0.3, random.randint(1, 2))
        self.max_user_cores = self.choose_optional(0.3, 2 * CORES)
        self.max_queue_jobs = self.choose_optional(0.2, random.randint(1, 3))
        self.preemption_method = self.choose_optional(0.4, random.choice(["requeue", "suspend"]))
        self.overrun_seconds = self.choose_optional(0.3, random.choice([0, 30]))
        self.standing_reservation = self.choose_optional(0.25, self.make_reservation("standing"))
        self.settings = self._generate_settings()
        server.set_queue("batch", max_running=self.max_queue_jobs)
        server.set_queue("urgent", Priority=200)
        server.cluster.start_delay_seconds = random.choice([0, 0, 1, 5])
        if not server.dialect.framed:
            server.set_server(keep_completed=random.choice([0, 300]))

    def choose_optional(self, probability, value):
        return value if self.random.random() < probability else None

    def make_reservation(self, name):
        """Return a reservation of one whole node that admits only the user carol."""
        start = int(self.server.get_time()) + self.random.randint(0, 200)
        interval = start, start + self.random.randint(30, 150)
        return Reservation(name, (interval,), ((self.random.choice(self.nodes), ()),), (AccessRule("user", "carol"),))

    def _generate_settings(self):
        random = self.random
        limits = {"jobs": self.max_user_jobs, "cores": self.max_user_cores}
        return {
            "timezone": "UTC",
            "policy": random.choice(list(POLICIES)),
            "server": {
                "poll_interval": random.choice([45, 120, 600, 600]),
                "gather_time": random.choice([0, 5, 15]),
                "timeout": random.choice([20, 60]),
                "connections": random.choice([1, 2, 4]),
            },
            "deferral": {"count": random.choice([0, 2, 24]), "longest": random.choice([60, 600])},
            "scheduling": {"keep_reservations": random.random() < 0.3},
            "placement": {"prefer": random.choice(["tightest", "first", "last"])},
            "fairshare": {"measure": "cores", "window": random.choice([300, 86400]), "depth": 1000},
            "users": {"DEFAULT": {"limits": limits, "fairshare_target": self.choose_optional(0.5, 30)}},
            "preemption": {"by": self.preemption_method, "queue_priority": 100} if self.preemption_method else {},
            "replay": {"size_mb": 64 if random.random() < 0.1 else 0},
            "enforcement": {"overrun": self.overrun_seconds},
        }

    @property
    def config(self):
        if self.standing_reservation is None:
            return Config(**self.settings)
        dates = [[datetime.fromtimestamp(timestamp, UTC) for timestamp in self.standing_reservation.intervals[0]]]
        standing = {
            "period": "dates",
            "dates": dates,
            "hosts": [self.standing_reservation.nodes[0][0]],
            "users": ["carol"],
        }
        return Config(**self.settings, reservations={"standing": standing})

    def submit_job(self):
        random = self.random
        runtime, cores = random.choice([10, 40, 80, 120]), random.choice([1, 2, CORES, CORES])
        request = random.choice(
            [
                {"nodes": f"1:ppn={cores}"},
                {"nodes": f"1:ppn={cores}", "mem": "10gb"},
                {"nodes": f"2:ppn={cores}"},
                {"nodes": f"{random.choice(self.nodes)}:ppn={cores}"},
                {"procs": random.randint(1, 6)},
                {"ncpus": cores},
            ]
        )
        non_array_ids = [job.id for job in self.jobs if job.array is None]
        job = self.server.submit(
            **request,
            user=random.choice(USERS),
            queue=random.choice(["batch", "batch", "urgent"]),
            runtime=runtime,
            walltime=random.choice([runtime, runtime, 2 * runtime, runtime // 2, None]),
            overruns=random.random() < 0.5,
            epilogue=random.choice([0, 0, 0, 8]),
            rerunnable=random.random() < 0.8,
            refused=random.random() < 0.03,
            hold=self.choose_optional(0.05, "u") or "",
            array=self.choose_optional(0.12, random.choice(["1-2", "1-3%1"])),
            depend=self.choose_optional(0.08, f"afterany:{random.choice(non_array_ids)}") if non_array_ids else None,
        )
        self.jobs += job.subjobs or [job]
