"""A mock pbs_server for every protocol dialect, used by tests, benchmarks, the demo and policy tests."""

from schedd.mock.records import MockJob, MockNode, MockReservation, MockViolation
from schedd.mock.scenario import Scenario, ScenarioError, load_scenario
from schedd.mock.scenario_runner import apply_scenario
from schedd.mock.server import MockServer
from schedd.mock.values import MockRequestError

__all__ = [
    "MockJob",
    "MockNode",
    "MockRequestError",
    "MockReservation",
    "MockServer",
    "MockViolation",
    "Scenario",
    "ScenarioError",
    "apply_scenario",
    "load_scenario",
]
