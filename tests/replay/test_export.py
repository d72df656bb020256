import tomllib

import pytest
import trio

from schedd.config.reservations import AccessEntry
from schedd.config.settings import Config
from schedd.mock import MockServer
from schedd.mock.scenario import load_scenario
from schedd.mock.scenario_runner import apply_scenario
from schedd.model.codec import get_field_types, get_type_arguments
from schedd.model.nodes import Node, Queue, RunLimit, Server
from schedd.model.requests import Chunk, ResourceRequest, make_amounts
from schedd.model.reservations import AccessRule, Reservation
from schedd.model.state import Deferral, FairshareCharge, ForceRunOptions, JobOverride, NodeBackoff, SchedulerState
from schedd.policy.context import PlanInputs
from schedd.recording.deltas import SERVICE_SECTIONS
from schedd.replay.aliases import AliasTable
from schedd.replay.anonymizer import Anonymizer, list_text_fields
from schedd.replay.export import export_scenario
from schedd.replay.state import SerializedSnapshot
from tests.support.builders import (
    HOUR,
    NOW,
    make_config,
    make_job,
    make_node,
    make_nodes,
    make_running_job,
    make_snapshot,
)
from tests.support.busy_cluster import NAME_MARKER, read_recorded_iterations
from tests.support.daemon_harness import open_harness


def test_exports_leak_no_name_reproduce_the_plan_and_load_on_the_mock(busy_state, tmp_path, schedd):
    iterations = [recorded for recorded in read_recorded_iterations(busy_state) if recorded.decisions]
    for recorded in iterations[::-4]:
        path = tmp_path / f"{recorded.header.iteration}.toml"
        assert schedd(f"replay {recorded.label} --from {busy_state} --export {path}").exit_code == 0
        text = path.read_text()
        assert NAME_MARKER not in text.lower()
        actions = [entry["action"] for entry in tomllib.loads(text)["expect"] if "job" in entry and "action" in entry]
        assert actions == [decision.action for decision in recorded.decisions]
        assert schedd(f"test {path}").stdout.startswith("ok")
        scenario = load_scenario(path)
        apply_scenario(server := MockServer(scenario.dialect, epoch=scenario.start.timestamp()), scenario)
        assert len(server.list_jobs()) >= recorded.header.active_count + recorded.header.pending_count


@pytest.mark.parametrize("dialect", ["torque-2.5", "openpbs"])
async def test_an_ordinary_queue_needs_only_the_mocks_tables(dialect, tmp_path, autojump_clock, schedd):
    async with open_harness(dialect, tmp_path / "state") as harness:
        harness.server.add_nodes(3, properties=["ib"], gpus=1)
        harness.server.set_queue("long", Priority=3, max_running=1)
        first_job = harness.server.submit(nodes="2:ppn=4:ib", mem="4gb", walltime=HOUR)
        await harness.start_daemon(fairshare={"measure": "cores"})
        await harness.advance_time(90)
        harness.server.submit(nodes="3:ppn=4", walltime=HOUR, user="bob")
        harness.server.submit_jobs(3, nodes="1:ppn=1:gpus=1", walltime=600, queue="long")
        harness.server.submit(depend=f"afterok:{first_job.id}")
        harness.server.submit(hold="u")
        await harness.advance_time()
    result = await trio.to_thread.run_sync(schedd, "replay --from state --job 3 --export")
    scenario = tomllib.loads(result.stdout)
    assert result.exit_code == 0 and "snapshot" not in scenario["state"]
    assert scenario["state"]["ledger"]["usage"]
    assert {entry.get("why") for entry in scenario["expect"]} == {None, "booked", "limit", "dependency", "held"}


def test_names_in_rarely_used_fields_are_replaced_without_changing_decisions(tmp_path, schedd):
    def make_requesting_job(number, *features, **fields):
        request = ResourceRequest((Chunk(1, make_amounts(cores=1), frozenset(features)),), **fields)
        return make_job(number, request=request, queue="zqq", project="zqp", user="zqu")

    nodes = [
        make_node("zqa[0]", features=["zqrack=zq1"], host="zqa.zq.org", note="zq"),
        make_node("zqa[1]", features=["zqrack=zq2"], host="zqa.zq.org"),
        make_node("zqb.zq.org"),
        make_node("zqc", queue="zqother", error_message="zq"),
    ]
    jobs = [
        make_requesting_job(1, "ZQB"),
        make_requesting_job(2, group_by="zqrack"),
        make_requesting_job(3, hosts=frozenset({"zqa"}), job_wide=(("zqlicence", 1),)),
        make_requesting_job(4, "zqnothing", partitions=frozenset({"zqpart"}), node_sets=("zqset",)),
        make_requesting_job(5, reservation="zqmine"),
        make_requesting_job(6)._replace(id="6.zqelsewhere", dependency="afterok:1.zq@zq,zqkind:zqjob", holds="s"),
        make_requesting_job(7)._replace(error_message="zq", name="zq", comment="zq"),
        make_requesting_job(8),
        make_requesting_job(9),
        make_running_job(10, "zqb.zq.org", cores=1, user="zqv"),
    ]
    reservation = Reservation("zqmine.3", ((NOW, NOW + 9 * HOUR),), (("zqa[1]", ()),), (AccessRule("user", "zq*"),))
    state = SchedulerState(
        usage={NOW: {"user:zqgone": FairshareCharge(1, 1), "total": FairshareCharge(1, 1)}},
        reservations={reservation.name: reservation._replace(by_name=True, owner=AccessRule("account", "zqowner"))},
        job_overrides={"9": JobOverride(force_run=ForceRunOptions(hosts=frozenset({"zqb"})))},
        deferrals={"8": Deferral(NOW + 9, "zqb refused", 1, ("zqb.zq.org",))},
        node_backoffs={"zqc": NodeBackoff(NOW + 9, "zq", 1, "8", "zqu")},
        violations={"10 memory": NOW},
    )
    queue = Queue("zqq", limits=(RunLimit("zqlicence", 5, "project", "zqp"), RunLimit("jobs", 9, "user", "zqu")))
    snapshot = make_snapshot(nodes, jobs, [queue], Server("zqhead", "6.1-zq"))
    exported = export_scenario(PlanInputs(snapshot, make_config(log={"file": "/zq"}), state, NOW), "openpbs")
    assert exported.is_faithful and NAME_MARKER not in exported.text.lower()
    assert {"action": "start", "count": 5} in tomllib.loads(exported.text)["expect"]
    (tmp_path / "bug.toml").write_text(exported.text)
    assert schedd("test bug.toml").exit_code == 0
    assert "deferred until" in schedd("replay --from bug.toml --job 8").stdout


def collect_record_types(hint):
    if hasattr(hint, "model_fields"):
        child_hints = [field.annotation for name, field in hint.model_fields.items() if name not in SERVICE_SECTIONS]
    elif hasattr(hint, "_fields") or hint is SchedulerState:
        child_hints = get_field_types(hint).values()
    else:
        return {record for child_hint in get_type_arguments(hint) for record in collect_record_types(child_hint)}
    return {hint}.union(*map(collect_record_types, child_hints))


def test_every_field_that_holds_text_has_a_rule():
    """A field without a rule does not leak, but its aliases differ from those of the same names elsewhere."""
    anonymizer = Anonymizer(
        AliasTable(PlanInputs(make_snapshot(make_nodes(1), []), make_config(), SchedulerState(), NOW))
    )
    record_types = collect_record_types(tuple[SerializedSnapshot, Config, SchedulerState])
    fields_without_rule = {
        (record_type, name)
        for record_type in record_types
        for name in list_text_fields(record_type)
        if not anonymizer.find_rule(record_type, name)
    }
    assert {"capacity", "used"} <= list_text_fields(Node), "these hold site-defined resource names"
    assert len(record_types) > 40 and fields_without_rule == {(AccessEntry, "name")}, "the access lists have the rule"
