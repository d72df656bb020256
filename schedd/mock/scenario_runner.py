"""Execution of a scenario on a mock server."""

from collections.abc import Callable
from functools import partial

from schedd.mock import factories, job_lifecycle
from schedd.mock.scenario import EventSpec, Scenario, ScenarioError
from schedd.mock.server import MockServer
from schedd.mock.values import MockRequestError
from schedd.mock.workload import start_job_stream


def apply_scenario(
    server: MockServer,
    scenario: Scenario,
    source: str = "scenario",
    on_refusal: Callable[[str], object] = lambda message: None,
) -> None:
    """Apply the initial state of `scenario` to `server`, and schedule its later steps relative to now.

    A refused initial step raises `ScenarioError`, prefixed with `source`. The message of a refused later step, such
    as deleting a job that has ended, is passed to `on_refusal`.
    """
    cluster, base_time = server.cluster, server.get_time()

    def run_step(key: str, step: Callable[[], object], *, is_fatal: bool) -> None:
        try:
            step()
        except MockRequestError as error:
            if is_fatal:
                raise ScenarioError(f"{source}: {key}: {error}") from None
            on_refusal(f"{source}: {key}: {error}")

    def schedule_step(table: str, index: int, offset_seconds: float, step: Callable[[], object]) -> None:
        if offset_seconds > 0:
            server.call_later(offset_seconds, partial(run_step, f"{table}[{index}]", step, is_fatal=False))
        else:
            run_step(f"{table}[{index}]", step, is_fatal=True)

    run_step("server", partial(server.set_server, scenario.server), is_fatal=True)
    for name, resource in scenario.resources.items():
        server.define_resource(name, **resource.model_dump())
    for name, attributes in scenario.queues.items():
        server.set_queue(name, attributes)
    for index, nodes in enumerate(scenario.nodes):
        schedule_step("nodes", index, 0, partial(factories.add_nodes, cluster, nodes))
    for index, reservation in enumerate(scenario.reservations):
        schedule_step(
            "reservations", index, reservation.at, partial(factories.add_reservation, cluster, reservation, base_time)
        )
    for index, jobs in enumerate(scenario.jobs):
        schedule_step("jobs", index, jobs.at, partial(factories.add_jobs, cluster, jobs, base_time))
    for index, fault in enumerate(scenario.faults):
        schedule_step("faults", index, fault.at, partial(server.add_fault, fault))
    for index, event in enumerate(scenario.events):
        if event.node is not None and event.node not in cluster.nodes:
            raise ScenarioError(f"{source}: events[{index}].node: there is no node {event.node}")
        schedule_step("events", index, event.at, partial(_apply_event, server, event))
    if scenario.stream:
        start_job_stream(cluster, scenario.stream)


def _apply_event(server: MockServer, event: EventSpec) -> None:
    job = event.job or ""
    actions: dict[str, Callable[[], None]] = {
        "qdel": lambda: server.qdel(job),
        "qhold": lambda: server.qhold(job, event.hold),
        "qrls": lambda: server.qrls(job, event.hold),
        "qalter": lambda: job_lifecycle.alter_job(
            server.cluster, server.get_job(job), factories.stringify_values(event.attributes)
        ),
        "qrun": lambda: server.qrun(job, event.hosts),
        "qrerun": lambda: server.qrerun(job),
        "suspend": lambda: server.suspend_job(job),
        "resume": lambda: server.resume_job(job),
        "checkpoint": lambda: job_lifecycle.checkpoint_job(server.cluster, server.get_job(job)),
        "finish": lambda: server.finish_job(job, event.exit_status),
        "set_node": lambda: server.set_node(event.node or "", event.state, event.behaviour, event.attributes),
        "set_queue": lambda: server.set_queue(event.queue or "", event.attributes),
        "set_server": lambda: server.set_server(event.attributes),
        "restart": lambda: server.simulate_restart(event.downtime),
    }
    actions[event.action]()
