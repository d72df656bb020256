"""No sequence of requests may crash the mock, or make its resource accounting or cached status inconsistent."""

import dataclasses
import random

import pytest
import trio

from protocol import Attribute, requests
from tests.support.protocol_client import EPOCH, connect_client, serve_mock

JOBS = [f"{number}.head" for number in ("1", "2", "3", "3[]", "3[1]", "3[2]", "4", "6", "7", "8", "99")]
HOSTS = [
    "",
    "n1",
    "n1:ppn=2+n2",
    "n1+n1",
    "2",
    "(n1:ncpus=2)+(n2:ncpus=1:mem=1gb)",
    "(n2:ncpus=1)",
    "(n1:ncpus=9999999999)",
]
VALUES = [
    "",
    "0",
    "2",
    "1-3%1",
    "o",
    "us",
    "True",
    "1gb",
    "x:y",
    "2:ncpus=1",
    "afterok:1.head",
    "offline",
    "Route",
    str(EPOCH + 50),
]
KEYS = [
    *("comment", "Hold_Types", "depend", "Execution_Time", "job_array_request", "state", "np", "queue_type"),
    *("route_destinations", "keep_completed", "job_history_enable", "job_history_duration", "reserve_start"),
    *("reserve_duration", "executable"),
    *(f"Resource_List.{name}" for name in ("nodes", "walltime", "mem", "select", "place", "procs", "ncpus")),
    *("resources_default.walltime", "resources_max.mem", "default_chunk.mem", "scheduling", "max_run_subjobs"),
]
CONNECTION_STATE_REQUESTS = (requests.Disconnect, requests.RegisterScheduler, requests.Authenticate)


def generate_request(generator, dialect):
    def generate_attributes():
        return tuple(
            Attribute(generator.choice(KEYS), generator.choice(VALUES), generator.choice([0, 0, 0, 1, 4, 7]))
            for _ in range(generator.randrange(3))
        )

    choices = {
        "job": JOBS,
        "jobs": [(job,) for job in JOBS],
        "hosts": HOSTS,
        "name": ["", "n1", "batch", ":x", *JOBS[:4]],
        "queue": ["", "batch", "R5"],
        "reservation": ["R5.head"],
        "signal": ["suspend", "resume", "SIGTERM", "?"],
        "queries": [("nodes=2",), ("nodes=:",)],
        "extension": [None, None, "t", "S", "x", "summarize_arrays", "array_range=2", requests.CONFIRM_SUCCESS],
        "attributes": [generate_attributes()],
        "criteria": [generate_attributes()],
    }
    types = [candidate for candidate in dialect.request_types.values() if candidate not in CONNECTION_STATE_REQUESTS]
    request_type = generator.choice([*types, *[requests.AsyncRunJob, requests.ModifyJob, requests.Manager] * 3])
    fields = {
        field.name: choices.get(field.name, range(4) if field.type is int else VALUES)
        for field in dataclasses.fields(request_type)
    }
    return request_type(**{name: generator.choice(options) for name, options in fields.items()})


@pytest.mark.parametrize("dialect", ["torque-2.5", "torque-6.1", "openpbs"])
@pytest.mark.parametrize("seed", range(2))
async def test_accounting_and_cached_status_stay_consistent_after_random_requests(autojump_clock, dialect, seed):
    generator = random.Random(seed)
    async with serve_mock(dialect) as (server, client):
        server.submit_jobs(2, runtime=60)
        server.submit(array="1-3%2", walltime=40)
        server.submit(depend="afterany:3[]")
        if dialect == "openpbs":
            server.submit_reservation(start=30, duration=100, select="1:ncpus=2")
        for _ in range(300):
            with trio.move_on_after(3):
                await client.send_request(generate_request(generator, server.dialect))
                while True:
                    await client.receive_reply()
            if generator.random() < 0.2:
                await client.get_status(requests.StatusJob())
        client = await connect_client(server)
        cached = await client.get_status(requests.StatusJob())
        for job in server.cluster.jobs.values():
            job.cached_status = None
        uncached = await client.get_status(requests.StatusJob())
        for attributes in (*cached.values(), *uncached.values()):
            attributes |= {"resources_used.mem": "", "resources_used.vmem": ""}
        assert cached == uncached
        for name, node in server.cluster.nodes.items():
            assert node.assigned["ncpus"] == sum(job.placement.get(name, 0) for job in server.list_jobs("R"))
