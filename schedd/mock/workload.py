"""A seeded stream of random jobs, sized to the cluster."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress

from schedd.mock.cluster import MockCluster
from schedd.mock.factories import add_jobs
from schedd.mock.records import MockNode
from schedd.mock.scenario import JobSpec, StreamSpec
from schedd.mock.values import MockRequestError

_GROUPS_BY_USER = {"alice": "physics", "bob": "physics", "carol": "biology", "dave": "biology", "erin": "chemistry"}
_JOB_NAMES = ("align", "assemble", "fold", "mesh", "relax", "render", "sample", "solve", "train")


def generate_random_jobs(nodes: Sequence[MockNode], spec: StreamSpec) -> Iterator[tuple[JobSpec, float]]:
    """Yield (job, seconds until the next job) for `nodes`. Most jobs request one core, and a few several nodes."""
    generator = random.Random(spec.seed)
    nodes = [node for node in nodes if node.capacity["ncpus"]]
    total_cores = sum(node.capacity["ncpus"] for node in nodes)
    while nodes:
        cores = generator.choice(nodes).capacity["ncpus"]
        max_node_count = min(16, max(1, sum(node.capacity["ncpus"] >= cores for node in nodes) // 2))
        partial_node = 1, generator.randint(1, cores)
        whole_nodes = generator.randint(min(2, max_node_count), max_node_count), cores
        shapes = [(1, 1), partial_node, whole_nodes]
        (node_count, cores), *_ = generator.choices(shapes, weights=(55, 37, 8))
        runtime = max(1, round(spec.mean_runtime * generator.uniform(0.1, 1.9)))
        user = generator.choice(list(_GROUPS_BY_USER))
        job = JobSpec(
            name=generator.choice(_JOB_NAMES),
            user=user,
            group=_GROUPS_BY_USER[user],
            nodes=f"{node_count}:ppn={cores}",
            runtime=runtime,
            walltime=round(runtime * generator.uniform(1.05, 2)) + 1,
        )
        yield job, node_count * cores * runtime / (total_cores * spec.load)


def start_job_stream(cluster: MockCluster, spec: StreamSpec) -> None:
    """Submit enough jobs to fill `cluster`, then more over time. Skip arrivals while `spec.backlog` jobs are queued."""
    jobs = generate_random_jobs(list(cluster.nodes.values()), spec)

    def count_queued_jobs() -> int:
        return sum(count for (_, state), count in cluster.jobs_by_queue_and_state.items() if state == "Q")

    def submit_due_jobs(lead_seconds: float = 0) -> None:
        for job, interarrival_seconds in jobs:
            if count_queued_jobs() < spec.backlog:
                # Submission fails if an admin has removed the default queue.
                with suppress(MockRequestError):
                    add_jobs(cluster, job, cluster.timers.get_time())
            lead_seconds -= interarrival_seconds
            if lead_seconds < 0:
                cluster.timers.call_later_scaled(-lead_seconds, submit_due_jobs)
                return

    submit_due_jobs(2 * spec.mean_runtime)
