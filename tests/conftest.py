from itertools import count

import pytest
import trio
import trio.testing


@pytest.fixture(autouse=True)
def _deterministic_task_order(monkeypatch):
    """Seed the order in which trio runs ready tasks, as pytest-trio does for hypothesis."""
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    trio._core._run._r.seed(0)


@pytest.fixture
def autojump_fixture_clock(request):
    """An `autojump_clock` that other fixtures can request; that one works only if the test itself requests it."""

    def run_test(test, clock, instruments):
        clock = clock or trio.testing.MockClock(autojump_threshold=0)
        return trio.run(test, clock=clock, instruments=instruments)

    request.node.get_closest_marker("trio").kwargs["run"] = run_test


@pytest.fixture(autouse=True)
def _deterministic_query_cost(monkeypatch):
    """Fix the CPU time of queries. It determines their throttling, so machine load would affect the fake clock."""
    monkeypatch.setattr("schedd.control.router.thread_time", count(step=0.005).__next__)


@pytest.fixture(params=["CET-1CEST", "../nowhere", "Europe"])
def unnamed_time_zone(request, monkeypatch):
    monkeypatch.setenv("TZ", request.param)
    monkeypatch.setattr("tzlocal.unix._cache_tz", None)
