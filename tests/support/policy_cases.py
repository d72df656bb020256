"""Builders for test cases in which one setting changes a decision. Settings are written as TOML."""

import tomllib
from collections.abc import Callable
from typing import NamedTuple

from schedd.model.plan import StopAction
from schedd.model.requests import sum_by_node
from schedd.model.state import TOTAL, FairshareCharge, SchedulerState
from tests.support.builders import HOUR, NOW, create_validated_plan, make_config, make_snapshot

DAY = 24 * HOUR
ALICE = {"user": "alice", "group": "chem", "account": "grant", "queue": "fast", "qos": "high"}
BOB = {"user": "bob", "group": "bio", "account": "gift", "queue": "slow", "qos": "low"}
TABLES = {"user": "users", "group": "groups", "account": "accounts", "queue": "queues", "qos": "qos"}
ALICE_ENTRIES = [f"{table}.{ALICE[credential]}" for credential, table in TABLES.items()]
OPEN_QOS = 'system.qos = ["high", "low"]'


def merge_settings(*texts):
    """Merge the TOML `texts`, in which `;` separates lines, into one dict. Later values override earlier ones."""

    def merge_values(old, new):
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {key: merge_values(old.get(key), value) for key, value in new.items()}

    result = {}
    for line in ";".join(texts).split(";"):
        result = merge_values(result, tomllib.loads(line))
    return result


class PolicyScenario:
    """The inputs of a plan. NOW is Friday 2027-01-15, 08:00 UTC. `snapshot_options` go to `make_snapshot`."""

    def __init__(self, cluster, jobs, base_settings="", state=None, now=NOW, **snapshot_options):
        self.snapshot = make_snapshot(cluster, jobs, **snapshot_options)
        self.base_settings, self.state, self.now = base_settings, state, now

    def create_plan(self, *settings):
        return create_validated_plan(
            self.snapshot, make_config(**merge_settings(self.base_settings, *settings)), self.state, self.now
        )


class SettingCase(NamedTuple):
    scenario: PolicyScenario
    observe: Callable
    base_settings: str
    before: object
    change: str
    after: object


def make_cases(scenario, observe, before, changes, base_settings=""):
    """Return a case for each entry of `changes`, which maps a setting to the result of `observe` with it.

    `before` is the result of `observe` on the plan of `scenario` with only `base_settings`.
    """
    return [SettingCase(scenario, observe, base_settings, before, change, after) for change, after in changes.items()]


def format_starts(plan):
    return " ".join(start.job.id for start in plan.starts)


def format_hosts(plan):
    return " ".join("+".join(sum_by_node(start.allocation)) for start in plan.starts)


def get_reservation_hours(plan):
    """Return the hours until each job reservation of `plan` starts, by job id."""
    return {
        job_reservation.job.id: (job_reservation.start_time - plan.now) / HOUR
        for job_reservation in plan.job_reservations
    }


def format_stops(plan):
    return ", ".join(
        sorted(f"{action.method} {action.job.id}" for action in plan.actions if isinstance(action, StopAction))
    )


def make_usage_window(*usage):
    """Return a fairshare window. `usage` holds pairs of credentials and their core-seconds."""
    entries = {
        f"{credential}:{name}": FairshareCharge(amount, amount)
        for credentials, amount in usage
        for credential, name in credentials.items()
    }
    total = sum(amount for _, amount in usage)
    return entries | {TOTAL: FairshareCharge(total, total)}


def make_usage_state(*windows):
    """Return a state with the one-day fairshare `windows`, today's first."""
    today = NOW - NOW % DAY
    return SchedulerState(usage={today - age * DAY: window for age, window in enumerate(windows)}, charged_until=NOW)
