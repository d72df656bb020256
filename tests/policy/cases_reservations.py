"""Standing reservations, preemption and enforcement."""

from schedd.config.priority import WEEKDAYS
from schedd.model.jobs import ResourcesUsed
from schedd.model.nodes import Queue
from schedd.model.requests import Arrangement, ResourceRequest
from schedd.model.state import SchedulerState
from tests.support.builders import GB, HOUR, NOW, make_chunk, make_job, make_node, make_nodes, make_running_job
from tests.support.policy_cases import (
    ALICE,
    BOB,
    DAY,
    OPEN_QOS,
    TABLES,
    PolicyScenario,
    format_hosts,
    format_starts,
    format_stops,
    get_reservation_hours,
    make_cases,
)


def make_reservation_cases(scenario, observe, before, changes, base_settings=""):
    """Like `make_cases`, with `changes` and `base_settings` relative to the table `reservations.r`."""

    def prefix_settings(text):
        return ";".join(f"reservations.r.{line.strip()}" for line in text.split(";") if line)

    return make_cases(
        scenario,
        observe,
        before,
        {prefix_settings(key): after for key, after in changes.items()},
        prefix_settings(base_settings),
    )


def generate_time_cases():
    """It is Friday at 08:00, and the job's reservation starts when the standing reservation ends."""
    scenario = PolicyScenario(make_nodes(1), [make_job(1)], "reservations.r = {}")
    morning = 'start = "6h"; end = "10h"'
    yield from make_reservation_cases(scenario, get_reservation_hours, {"1": 2}, base_settings=morning, changes={
        'start = "9h"': {},
        'end = "5h"': {"1": 21},
        'period = "week"': {},
        'period = "always"': {},
    })  # fmt: skip
    yield from make_reservation_cases(
        scenario, format_starts, "1", {'period = "always"': ""}, base_settings='start = "12h"'
    )
    weekly = 'period = "week"; start = "5d"'
    yield from make_reservation_cases(
        scenario, get_reservation_hours, {"1": 40}, {'end = "1d"': {"1": 64}}, base_settings=weekly
    )
    dates = "dates = [[2027-01-15T08:30:00, 2027-01-15T{}:00:00]]".format
    base_settings = f'period = "dates"; {dates(11)}'
    yield from make_reservation_cases(scenario, get_reservation_hours, {"1": 3}, {dates(12): {"1": 4}}, base_settings)
    yield from make_reservation_cases(
        scenario, get_reservation_hours, {"1": 2}, {base_settings: {"1": 3}}, base_settings='end = "10h"'
    )
    for days, day in enumerate(WEEKDAYS[4:] + WEEKDAYS[:4]):
        shifted_scenario = PolicyScenario(make_nodes(1), [make_job(1)], now=NOW + days * DAY)
        yield from make_reservation_cases(
            shifted_scenario, get_reservation_hours, {}, {f'days = ["{day}"]': {"1": 16}}, base_settings="days = []"
        )


def generate_extent_cases():
    """The reservation admits no job, so the placements show which resources it leaves free."""
    cluster = [make_node("n1", 2, ["ib"], 4 * GB), make_node("n2", 2, (), 4 * GB), make_node("n10", 2, (), 4 * GB)]
    base_settings = 'reservations.r.period = "always"; nodes.n2.partition = "b"; placement.prefer = "first"'
    scenario = PolicyScenario(cluster, [make_job(number, memory=2 * GB) for number in range(6)], base_settings)
    yield from make_reservation_cases(scenario, format_hosts, "", {
        'hosts = ["N1"]': "n10 n10 n2 n2",
        'features = ["ib"]': "n10 n10 n2 n2",
        'partition = "b"': "n1 n1 n10 n10",
        "tasks = 2": "n1 n1",
        "task_cores = 1": "n1 n10 n2",
        "task_memory_mb = 2048": "n1 n10 n2",
    })  # fmt: skip
    scenario = PolicyScenario(
        cluster, scenario.snapshot.pending.items, f'{base_settings}; reservations.other.hosts = ["n10"]'
    )
    yield from make_reservation_cases(
        scenario, format_hosts, "n1 n1 n2 n2", {"avoid_others = true": "n1 n1"}, "tasks = 1"
    )


def generate_access_list_cases():
    jobs = [make_job(1, 1, walltime=HOUR, **ALICE), make_job(2, 2, walltime=2 * HOUR, **BOB)]
    closed = PolicyScenario(make_nodes(1), jobs, f"{OPEN_QOS}; reservations.r = {{}}")
    # By default a job takes the first node. The reservation is on the first or on the second.
    base_settings = f'{OPEN_QOS}; placement.prefer = "first"; reservations.r.hosts = ["{{}}"]'.format
    on_first, on_second = (
        PolicyScenario(make_nodes(2), jobs[:1], base_settings("n1")),
        PolicyScenario(make_nodes(2), jobs[:1], base_settings("n2")),
    )
    for credential, table in TABLES.items():
        name = ALICE[credential]
        entry = f'{table} = [{{{{name = "{name}", {{}}}}}}]'.format
        bare, everyone = f'{table} = ["{name}"]', "max_cores = 8"
        yield from make_reservation_cases(closed, format_starts, "", {bare: "1", f'{table} = ["{name[:2]}*"]': "1"})
        changes = {entry('effect = "require"'): "1", entry('effect = "deny"'): "2"}
        yield from make_reservation_cases(closed, format_starts, "1 2", changes, f"{bare}; {everyone}")
        yield from make_reservation_cases(on_second, format_hosts, "n2", {entry('affinity = "neutral"'): "n1"}, bare)
        yield from make_reservation_cases(on_first, format_hosts, "n1", {entry('affinity = "last"'): "n2"}, bare)
    for bound, max_value in (("max_time", HOUR), ("max_cores", 1)):
        small = f"{bound}.most = {max_value}"
        yield from make_reservation_cases(closed, format_starts, "", {small: "1"})
        yield from make_reservation_cases(
            closed, format_starts, "1 2", {f"{bound}.required = true": "1"}, f'{small}; users = ["bob"]'
        )
        yield from make_reservation_cases(on_second, format_hosts, "n2", {f'{bound}.affinity = "neutral"': "n1"}, small)
        yield from make_reservation_cases(on_first, format_hosts, "n1", {f'{bound}.affinity = "last"': "n2"}, small)

    requesting_job = make_job(2, request=ResourceRequest((make_chunk(),), Arrangement.NODES, reservation="r.0.0"))
    scenario = PolicyScenario(make_nodes(1), [make_job(1), requesting_job])
    yield from make_reservation_cases(scenario, format_starts, "1 2", {"by_name = true": "2"}, 'users = ["alice"]')
    scenario = PolicyScenario(make_nodes(2), [make_job(1, 4), make_job(2, 4)])
    yield from make_reservation_cases(
        scenario, format_hosts, "n2 n1", {"confines = true": "n2"}, 'users = ["alice"]; hosts = ["n2"]'
    )


def generate_preemption_cases():
    queues = [Queue("fast", priority=150), Queue("slow", priority=149)]
    scenario = PolicyScenario(
        make_nodes(1), [make_running_job("R", "n1", **BOB), make_job(1, **ALICE)], OPEN_QOS, queues=queues
    )
    express = "preemption.queue_priority = 150"
    yield from make_cases(scenario, format_stops, "", {express: "requeue R"})
    yield from make_cases(scenario, format_stops, "requeue R", {'preemption.by = "suspend"': "suspend R"}, express)
    for credential, name in ALICE.items():
        owner = 'max_cores = 8; preempting_owner = {{credential = "{}", name = "{}"}}'.format
        other = owner("group" if credential == "user" else "user", name)
        changes = {f'preempting_owner.credential = "{credential}"': "requeue R"}
        yield from make_reservation_cases(scenario, format_stops, "", changes, other)
    yield from make_reservation_cases(
        scenario, format_stops, "requeue R", {'preempting_owner.name = "x"': ""}, owner("user", "alice")
    )


def generate_enforcement_cases():
    """The job has exceeded each requested resource for five minutes, and its walltime for ten."""
    request = ResourceRequest((make_chunk(memory=GB, swap=GB),), Arrangement.NODES)
    used = ResourcesUsed(HOUR, 2 * HOUR, 2 * GB, 2 * GB)
    violating_job = make_running_job("R", "n1", request=request, remaining_seconds=-600, resources_used=used)
    violations = {f"R {resource}": NOW - 300 for resource in ("walltime", "cores", "memory", "swap")}
    scenario = PolicyScenario(make_nodes(1), [violating_job], state=SchedulerState(violations=violations))
    overrun = "enforcement.overrun = 599"
    yield from make_cases(scenario, format_stops, "", {overrun: "cancel R", "queues.batch.overrun = 599": "cancel R"})
    yield from make_cases(scenario, format_stops, "cancel R", base_settings=overrun, changes={
        "enforcement.overrun = 600": "",
        "queues.batch.overrun = 600": "",
        'enforcement.overrun_action = "preempt"': "requeue R",
    })  # fmt: skip
    for resource in ("cores", "memory", "swap"):
        rule = f"enforcement.{resource}"
        actions = {f'{rule}.action = "{method}"': f"{method} R" for method in ("cancel", "requeue", "suspend")}
        yield from make_cases(scenario, format_stops, "", actions)
        yield from make_cases(scenario, format_stops, "cancel R", {f"{rule}.after = 301": ""}, f"{rule}.after = 300")


CASES = [
    *generate_time_cases(),
    *generate_extent_cases(),
    *generate_access_list_cases(),
    *generate_preemption_cases(),
    *generate_enforcement_cases(),
]
