"""Fuzz the resource request parsers: `python -m tests.fuzz.fuzz_requests -max_total_time=60`, with atheris.

Each input line is one job attribute, whose name the first byte selects. Every job must parse, fit in a snapshot and
encode for the log. As a command line's resource list, the input may instead raise ValueError.
"""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["schedd.pbs", "schedd.model.units"]):
    from protocol import StatusObject
    from schedd.pbs.openpbs.jobs import OpenPbsJobReader
    from schedd.pbs.openpbs.select import ResourceDefinition, ResourceDefinitions
    from schedd.pbs.resource_list import parse_resource_list
    from schedd.pbs.torque.jobs import TorqueJobReader
    from schedd.pbs.torque.node_spec import NodeNames
    from schedd.pbs.torque.resource_table import HANDLING_BY_NAME

from schedd.config.settings import Config
from schedd.model.nodes import Node, Queue
from schedd.model.requests import make_amounts
from schedd.model.snapshot import Snapshot
from schedd.model.state import SchedulerState
from schedd.planner import create_plan
from schedd.planner.validation.plan_validator import validate_plan

CONFIG = Config(timezone="UTC")
NODES = [Node(name, make_amounts(cores=4, gpus=2, memory=1 << 32), frozenset("f")) for name in ("a", "b")]
NODE_NAMES = NodeNames.from_names("ab", "f")
RESOURCE_DEFINITIONS = ResourceDefinitions(
    (
        *(
            ResourceDefinition("ncpus", "number", "qnh"),
            ResourceDefinition("mem", "size", "qnh"),
            ResourceDefinition("host", "text", "h"),
        ),
        *(
            ResourceDefinition("n", "number", "nh"),
            ResourceDefinition("q", "number", "q"),
            ResourceDefinition("b", "boolean", "h"),
        ),
    )
)
KEYS = [
    *(f"Resource_List.{name}" for name in sorted(HANDLING_BY_NAME.keys() | {"walltime", "cput", "place", "q"})),
    *("x", "schedselect", "exec_host", "exec_gpus", "exec_vnode", "array_indices_remaining", "depend"),
    *("job_state", "max_run_subjobs", "Priority", "Execution_Time", "Account_Name", "Job_Name"),
]


def fuzz_input(data):
    attributes = {"job_state": "Q", "Job_Owner": "ann@a", "queue": "batch"} | {
        KEYS[line[0] % len(KEYS)]: line[1:].decode(errors="surrogateescape") for line in data.split(b"\n") if line
    }
    torque, openpbs = TorqueJobReader(NODE_NAMES), OpenPbsJobReader(RESOURCE_DEFINITIONS)
    jobs = [torque.read_job(StatusObject.of(2, "1.a", attributes))]
    jobs += filter(
        None, (openpbs.read_schedulable_job(StatusObject.of(2, name, attributes)) for name in ("2.a", "3[].a"))
    )
    for job in jobs:
        "".join((job.error_message, job.name, job.dependency, *job.credentials)).encode()
        assert job.request.chunks
        assert all(chunk.count > 0 and chunk.amounts for chunk in job.request.chunks)
    snapshot = Snapshot.create_empty().apply_updates(nodes=NODES, queues=[Queue("batch")], jobs=jobs)
    plan = create_plan(snapshot, CONFIG, SchedulerState(), 1000)
    list(plan.iterate_pending_jobs())
    assert not validate_plan(plan, CONFIG, SchedulerState())[1]
    with contextlib.suppress(ValueError):
        parse_resource_list(data.decode(errors="replace"), NODES)


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz_input)
    atheris.Fuzz()
