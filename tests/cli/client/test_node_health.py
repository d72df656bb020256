"""The message of a failed health check is shown to viewers, and to nobody else."""

from schedd.model.nodes import NodeState
from tests.support.fake_scheduler import FakeScheduler, serve_fake_scheduler
from tests.support.http_client import HttpTestClient

MOM_STATUS = "gres=,message=ERROR: /scratch is full,loadave=0.00,physmem=1000000kb"


async def test_checknode_and_diagnose_show_the_health_check_message(cli_harness):
    cli_harness.server.add_nodes(1)
    await cli_harness.start_daemon()
    cli_harness.server.set_node("n1", attributes={"status": MOM_STATUS})
    await cli_harness.harness.advance_time(60)
    expected_text = "node 'n1' is treated as down: its health check reports ERROR: /scratch is full\n"
    report = await cli_harness.run_command("checknode n1")
    assert "State:      Down" in report and f"ALERT:  {expected_text}" in report
    assert f"WARNING:  {expected_text}" in await cli_harness.run_command("diagnose -n")
    assert "ERROR: /scratch is full" in (await cli_harness.run_json_command("checknode n1"))["node"]["problem"]


async def test_the_node_page_shows_the_health_check_message_only_to_viewers(nursery):
    pages_by_role = {}
    for role in ("viewer", "anyone"):
        scheduler = FakeScheduler(http={"port": 0, "role": role})
        scheduler.update_node("n1", state=NodeState.DOWN, error_message="its health check reports ERROR: <disk>")
        scheduler.run_iteration()
        client = HttpTestClient(await nursery.start(serve_fake_scheduler, scheduler))
        pages_by_role[role] = (await client.get("/nodes/n1")).text
    assert "its health check reports ERROR: &lt;disk&gt;" in pages_by_role["viewer"]
    assert "Down" in pages_by_role["anyone"] and "health check" not in pages_by_role["anyone"]
