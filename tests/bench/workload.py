"""The seeded clusters, job queues and maui.cfg files of the benchmarks."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from schedd.mock import MockServer

CORES = 16
USERS = tuple(f"u{number:03}" for number in range(200))
WALLTIMES = (600, 1800, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 48 * 3600)

# With this poll interval, only wake-ups cause iterations.
PLAIN_POLICY = """
RMPOLLINTERVAL 02:00:00
BACKFILLPOLICY FIRSTFIT
RESERVATIONPOLICY CURRENTHIGHEST
NODEALLOCATIONPOLICY MINRESOURCE
JOBNODEMATCHPOLICY EXACTNODE
"""
HARD_POLICY = """
RESERVATIONDEPTH 10
FSPOLICY DEDICATEDPS
FSDEPTH 7
FSINTERVAL 24:00:00
FSDECAY 0.8
FSWEIGHT 1
FSUSERWEIGHT 100
USERCFG[DEFAULT] FSTARGET=0.5 MAXJOB={jobs} MAXPROC={cores}
"""


# These attributes make a job's full status nearly as long as on a real server.
SUBMISSION = {
    "Variable_List": (
        "PBS_O_HOME=/home/user,PBS_O_LANG=en_US.UTF-8,PBS_O_LOGNAME=user,PBS_O_MAIL=/var/spool/mail/user,"
        "PBS_O_PATH=/usr/local/bin:/usr/bin:/bin,PBS_O_SHELL=/bin/bash,PBS_SERVER=head"
    ),
    "submit_args": "-l nodes=1:ppn=1,pmem=2000mb,walltime=01:00:00 job.sh",
    "fault_tolerant": "False",
    "submit_host": "head",
    "init_work_dir": "/home/user/project",
}


def generate_job(rng, hard):
    """Return a job's options: 55% request one core, 37% part or all of a node, and 8% from 2 to 16 nodes."""
    kind = rng.random()
    if kind < 0.55:
        nodes = "1:ppn=1"
    elif kind < 0.92:
        nodes = f"1:ppn={rng.choice((2, 4, 8, CORES))}"
    else:
        nodes = f"{rng.choice((2, 2, 4, 4, 8, 16))}:ppn={rng.choice((4, 8, CORES))}"
    return {
        "user": (user := rng.choice(USERS)),
        "group": user,
        "nodes": nodes + (":fast" if rng.random() < 0.2 else ""),
        "walltime": rng.randint(1200, 48 * 3600) if hard else rng.choice(WALLTIMES[1:]),
        "pmem": f"{rng.randint(100, 4000) if hard else 2000}mb",
        "attributes": SUBMISSION,
    }


def end_one_percent(mock, rng):
    running = mock.list_jobs("R")
    for job in rng.sample(running, min(max(len(running) // 100, 1), len(running))):
        mock.finish_job(job)


@dataclass(frozen=True)
class BenchmarkWorkload:
    nodes: int
    jobs: int
    hard: bool = False
    dialect: str = "torque-2.5"
    seed: int = 1
    configured: bool = True
    extra_policy: str = ""
    prepare: Callable[[MockServer, random.Random], None] = lambda mock, rng: None
    """Runs before the ordinary jobs are submitted."""
    step: Callable[[MockServer, random.Random], None] = end_one_percent
    """Runs before each steady iteration."""

    def __str__(self):
        return f"{self.nodes:,} / {self.jobs:,} {'hard' if self.hard else 'plain'}"

    @property
    def policy(self):
        # About one user in four reaches a limit.
        share = self.nodes * CORES // len(USERS)
        limits = HARD_POLICY.format(jobs=max(share // 6, 3), cores=max(2 * share, 16 * CORES))
        return (PLAIN_POLICY + limits * self.hard + self.extra_policy) * self.configured

    def build_mock(self):
        mock = MockServer(self.dialect)
        mock.add_nodes(self.nodes // 2, cores=CORES, properties=["fast"])
        mock.add_nodes(self.nodes - self.nodes // 2, cores=CORES)
        rng = random.Random(self.seed)
        self.prepare(mock, rng)
        for number in range(self.jobs):
            mock.submit(at=(number - self.jobs) * 7200 / self.jobs, **generate_job(rng, self.hard))
        return mock
