"""Conversion of a TORQUE job's status to a `Job`."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from schedd.model.requests import CORES, GPUS, SIZE_RESOURCES, Allocation, Amounts, ResourceRequest, TaskAllocation
from schedd.pbs.jobs import JobReader, ParsedRequest
from schedd.pbs.torque.node_spec import NodeNames
from schedd.pbs.torque.request import PLATFORM_RESOURCES, SHAPE_RESOURCES, add_sizes, parse_request
from schedd.pbs.values import MAX_COUNT, ONE_CORE, is_true, sort_amounts

_SLOT_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


class TorqueJobReader(JobReader):
    START_TIME, END_TIME, START_COUNT, EXIT_STATUS = "start_time", "comp_time", "start_count", "exit_status"
    ALLOCATION_KEYS = ("exec_host", "exec_gpus")
    SIZE_NAMES = ("mem", "pmem", "vmem", "pvmem")
    # A job is listed as running during its prologue, and as exiting if the prologue requeues it.
    STARTING_SESSION_IDS = ("", "0")
    apply_sizes = staticmethod(add_sizes)

    def __init__(self, names: NodeNames) -> None:
        super().__init__()
        self.names = names

    def parse_request(self, attributes: Mapping[str, str], resources: Mapping[str, str]) -> ParsedRequest:
        extension, exclusive = attributes.get("x", ""), is_true(attributes.get("node_exclusive"))
        self.requested_resources.update(resources.keys() & PLATFORM_RESOURCES)
        try:
            if attributes.get("request_version") == "2":
                raise ValueError("requests made with qsub -L are not supported; use -l nodes=")
            parsed = parse_request(resources, extension, self.names, exclusive)
        except ValueError as error:
            with suppress(ValueError):
                parsed = parse_request(resources, extension, self.names, exclusive, strict=False)
                return ParsedRequest(parsed.request, parsed.qos, error_message=str(error))
            return ParsedRequest(self._parse_shape_only(resources, exclusive), error_message=str(error))
        return ParsedRequest(parsed.request, parsed.qos, parsed.immediate)

    def _parse_shape_only(self, resources: Mapping[str, str], exclusive: bool) -> ResourceRequest:
        """Parse as much of invalid `resources` as possible, so that the job's memory is counted if it does run."""
        for resource_names in (SHAPE_RESOURCES, SHAPE_RESOURCES - {"nodes"}):
            with suppress(ValueError):
                subset = {name: resources[name] for name in resource_names.intersection(resources)}
                return parse_request(subset, "", self.names, exclusive).request
        return ONE_CORE

    def parse_allocation(self, hosts_text: str, gpus_text: str, request: ResourceRequest) -> Allocation:
        slot_counts = _count_slots_by_host(hosts_text)
        gpu_counts = _count_slots_by_host(gpus_text) if gpus_text else {}
        gpu_counts = {host.removesuffix("-gpu"): gpu_count for host, gpu_count in gpu_counts.items()}
        total_slot_count = sum(slot_counts.values())
        allocation = []
        for host, slot_count in slot_counts.items():
            gpu_count = gpu_counts.get(host, 0) if gpu_counts else None
            amounts = _compute_host_amounts(request, slot_count, total_slot_count, gpu_count)
            allocation.append(TaskAllocation(host, amounts))
        return tuple(allocation)


@lru_cache(maxsize=4096)
def count_slots(text: str) -> int:
    """Count the slot indexes in a `text` such as `3` or `0,2-3`."""
    slot_count = 0
    for term in text.split(","):
        match = _SLOT_RANGE.fullmatch(term)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{text!r} is not a list of slots")
        slot_count += int(match[2] or match[1]) - int(match[1]) + 1
    return min(slot_count, MAX_COUNT)


def _count_slots_by_host(text: str) -> dict[str, int]:
    slot_counts: dict[str, int] = {}
    for term in text.split("+"):
        host, _, indexes = term.partition("/")
        if ":ppn=" in host:
            # PinnedJobs writes a host list here, which remains if the restart then fails.
            host, _, options = host.partition(":ppn=")
            indexes = f"1-{options.partition(':')[0]}"
        slot_counts[sys.intern(host)] = slot_counts.get(host, 0) + count_slots(indexes or "0")
    return slot_counts


@lru_cache(maxsize=512)
def _compute_host_amounts(
    request: ResourceRequest, slot_count: int, total_slot_count: int, gpus: int | None
) -> Amounts:
    """Return the part of `request` on a host with `slot_count` of its slots. `gpus` is None if none are listed."""
    amounts = {}
    for name in {name for chunk in request.chunks for name, _ in chunk.amounts}:
        numerator = request.get_total(name) * slot_count
        amounts[name] = numerator // total_slot_count if name in SIZE_RESOURCES else -(-numerator // total_slot_count)
    # Other schedulers give an `ncpus` job one slot, although it uses all its cores.
    amounts[CORES] = max(slot_count, amounts[CORES]) if request.task_count == 1 else slot_count
    if gpus is not None:
        amounts[GPUS] = gpus
    return sort_amounts(amounts)
