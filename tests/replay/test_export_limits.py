"""An anonymized export preserves the inputs of the server's limits."""

import tomllib

import pytest

from schedd.model.nodes import RunLimit, Server
from schedd.model.requests import REQUESTED_WALLTIME, ResourceRequest
from schedd.model.state import SchedulerState
from schedd.policy.context import PlanInputs
from schedd.replay.export import export_scenario
from tests.support.builders import HOUR, NOW, make_chunk, make_config, make_job, make_nodes, make_snapshot


@pytest.mark.parametrize(
    "limit",
    [
        RunLimit("secret", 0.75, "user", counted_jobs="running"),
        RunLimit("secret", 1.25, counted_jobs="unsuspended", reserved_amount=0.5),
        RunLimit(REQUESTED_WALLTIME, 3 * HOUR, counted_jobs="running"),
    ],
)
def test_an_export_starts_the_same_number_of_jobs(limit):
    request = ResourceRequest((make_chunk(),), job_wide=(("secret", 0.25),))
    jobs = [make_job(index, request=request, queue="batch") for index in range(1, 7)]
    snapshot = make_snapshot(make_nodes(2), jobs, server=Server(limits=(limit,)))
    exported = export_scenario(PlanInputs(snapshot, make_config(), SchedulerState(), NOW), "openpbs")
    assert exported.is_faithful
    assert "secret" not in exported.text
    assert {"action": "start", "count": 3} in tomllib.loads(exported.text)["expect"]
