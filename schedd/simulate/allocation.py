"""Parse the allocation of a logged job, and build a request that reproduces it."""

from collections import Counter
from collections.abc import Mapping

from schedd.model.requests import CORES, GPUS, Arrangement, Chunk, ResourceRequest, get_amount, make_amounts
from schedd.pbs import values
from schedd.pbs.openpbs.select import ResourceDefinition, ResourceDefinitions, read_exec_vnode
from schedd.pbs.torque.jobs import count_slots

_RESOURCE_DEFINITIONS = ResourceDefinitions(
    (ResourceDefinition("ncpus", "number", "nh"), ResourceDefinition("ngpus", "number", "nh"))
)


def parse_exec_host(text: str) -> list[tuple[str, int]]:
    """Return the host and core count of each term: `a/0-3+b/0` on TORQUE, `a/0*4+b/0` on OpenPBS."""
    terms = []
    for term in filter(None, text.split("+")):
        host, _, slots = term.partition("/")
        slots, _, core_count = slots.partition("*")
        terms.append((host, values.parse_count("exec_host", core_count) if core_count else count_slots(slots or "0")))
    return terms


def parse_exec_vnode(text: str) -> tuple[list[tuple[int, int]], Counter[str]]:
    """Return the core and GPU count of each chunk in `text`, and the core count of each vnode."""
    tasks: list[tuple[int, int]] = []
    cores_by_vnode: Counter[str] = Counter()
    for allocation in read_exec_vnode(text, _RESOURCE_DEFINITIONS):
        core_count, gpu_count = get_amount(allocation.amounts, CORES), get_amount(allocation.amounts, GPUS)
        cores_by_vnode[allocation.node] += core_count
        previous_core_count, previous_gpu_count = tasks.pop() if allocation.continues_task else (0, 0)
        tasks.append((previous_core_count + core_count, previous_gpu_count + gpu_count))
    return tasks, cores_by_vnode


def resize_openpbs_request(request: ResourceRequest, tasks: list[tuple[int, int]]) -> ResourceRequest:
    """Return `request` with the core and GPU counts of `tasks`, which include `default_chunk`."""
    if request.task_count == len(tasks):
        templates = [chunk for chunk in request.chunks for _ in range(chunk.count)]
    else:
        templates = [Chunk(1, ())] * len(tasks)
    counts: Counter[Chunk] = Counter()
    for template, (core_count, gpu_count) in zip(templates, tasks, strict=True):
        gpu_count = gpu_count or get_amount(template.amounts, GPUS)
        counts[template._replace(amounts=make_amounts(cores=core_count, gpus=gpu_count))] += 1
    return request._replace(chunks=tuple(chunk._replace(count=count) for chunk, count in counts.items()))


def resize_torque_request(request: ResourceRequest, cores_by_host: Mapping[str, int]) -> ResourceRequest:
    """Return `request` if it allows `cores_by_host`; otherwise one with a task for each of those hosts."""
    core_count, host_count = sum(cores_by_host.values()), len(cores_by_host)
    min_host_count = 1
    if request.arrangement is not Arrangement.FREE:
        min_host_count = sum(chunk.count for chunk in request.chunks if not chunk.loose)
    if request.get_total(CORES) == core_count and min_host_count <= host_count <= request.task_count:
        return request
    features = frozenset.intersection(*(chunk.features for chunk in request.chunks))
    gpus_per_host = request.get_total(GPUS) // host_count
    sizes = sorted(Counter(cores_by_host.values()).items(), reverse=True)
    # Only the largest size is bound by the arrangement, so that a policy without multi-part jobs runs it too.
    chunks = (
        Chunk(count, make_amounts(cores=size, gpus=gpus_per_host), features, loose=index > 0)
        for index, (size, count) in enumerate(sizes)
    )
    return request._replace(chunks=tuple(chunks), arrangement=Arrangement.NODES)
