"""An exported TORQUE job is parsed into the request that it was exported from."""

import pytest

from schedd.pbs.torque.node_spec import NodeNames
from schedd.pbs.torque.request import parse_request
from schedd.replay.mock_tables import build_mock_tables
from tests.support.builders import NOW, make_job, make_nodes, make_snapshot


@pytest.mark.parametrize(
    "resources",
    [
        {"procs": "10", "tpn": "4"},
        {"nodes": "2:ppn=2", "nmatchpolicy": "exactnode"},
        {"nodes": "1:ppn=2", "excludenodes": "n[1-2]"},
    ],
)
def test_export_preserves_the_request(resources):
    request = parse_request(resources, "", NodeNames()).request
    (table,) = build_mock_tables(make_snapshot(make_nodes(3), [make_job(1, request=request)]), NOW, is_openpbs=False)[
        "jobs"
    ]
    exported = {name: str(value) for name, value in table["resources"].items()} | {"nodes": table["nodes"]}
    assert parse_request(exported, "", NodeNames()).request == request
