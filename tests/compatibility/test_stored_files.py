"""Every value in the files that the release wrote is read back unchanged."""

import json
import shutil
import tomllib

import pytest

from tests.compatibility.internals import read_state_database
from tests.compatibility.inventories import list_key_paths
from tests.compatibility.readers import (
    GOLDEN_DIRECTORY,
    RECORDING_NAMES,
    read_history,
    read_inputs,
    read_recording,
    restrict_to_keys,
    run_schedd,
    run_with_fake_clock,
)

SCENARIO_NAMES = ("plain", "anonymized", "tables_only")


def load_golden_json(name):
    return json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())


def load_golden_scenario(name):
    return tomllib.loads((GOLDEN_DIRECTORY / f"{name}.toml").read_text())


def test_the_state_database_is_read_completely(tmp_path):
    """The database stores values by position, and plain.toml has the same values by name."""
    shutil.copy(GOLDEN_DIRECTORY / "ledger.sqlite", tmp_path)
    scheduler_state, server_name = read_state_database(tmp_path)
    inputs = read_inputs(GOLDEN_DIRECTORY / "plain.toml", scheduler_state=scheduler_state)
    assert inputs["state"] == load_golden_scenario("plain")["state"]
    assert server_name == "head"


def test_the_history_is_read_completely(tmp_path):
    actual, expected = run_with_fake_clock(read_history, tmp_path), load_golden_json("history")
    assert restrict_to_keys(actual, expected) == expected


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_a_recording_is_read_completely_and_replays_as_recorded(name):
    actual_iterations = read_recording(GOLDEN_DIRECTORY / f"{name}.gz")
    for actual, expected in zip(actual_iterations, load_golden_json(name), strict=True):
        assert actual["replay"]["matches"] is True
        assert actual["state"] == expected["state"]
        assert restrict_to_keys(actual, expected) == expected


@pytest.mark.parametrize("name", ["plain", "anonymized"])
def test_a_scenario_is_read_completely(name):
    actual, expected = read_inputs(GOLDEN_DIRECTORY / f"{name}.toml"), load_golden_scenario(name)
    assert actual["state"] == expected["state"]
    assert restrict_to_keys(actual["config"], expected["config"]) == expected["config"]


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_a_scenario_meets_its_expectations(name):
    (result,) = json.loads(run_schedd("test", "--json", GOLDEN_DIRECTORY / f"{name}.toml"))["files"]
    assert (result["result"], result["expectations"]) == ("passed", len(load_golden_scenario(name)["expect"]))


def test_a_new_export_has_the_released_keys():
    text = run_schedd("replay", "last", "--from", GOLDEN_DIRECTORY / "all_fields.gz", "--export")
    actual_paths = set(list_key_paths(tomllib.loads(text), ""))
    assert sorted(set(list_key_paths(load_golden_scenario("anonymized"), "")) - actual_paths) == []
