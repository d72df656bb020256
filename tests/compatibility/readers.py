"""Read the golden files through commands, and return what was read under its documented names."""

import json
import os
import shutil
import time
import tomllib
from pathlib import Path
from unittest.mock import patch

import trio
import trio.testing
from click.testing import CliRunner

from tests.compatibility.internals import ROOT_COMMAND, export_verbatim, open_daemon_harness

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
RECORDING_NAMES = ("torque", "openpbs", "all_fields")
HISTORY_AGE_SECONDS = 1000
"""From the start of the run that wrote the history to the queries that read it."""


def run_schedd(*arguments, expected_status=0):
    result = CliRunner().invoke(ROOT_COMMAND, list(map(str, arguments)), catch_exceptions=False)
    assert expected_status in (None, result.exit_code), result.output
    return result.stdout


def run_with_fake_clock(async_function, *arguments):
    try:
        # Commands set TZ to the daemon's time zone.
        with patch.dict(os.environ):
            return trio.run(async_function, *arguments, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        time.tzset()


def read_inputs(source_path, *iteration, scheduler_state=None):
    """Return `[state]`, `[config]` and `start` of a recorded `iteration`, or of a scenario."""
    with export_verbatim(scheduler_state):
        text = run_schedd("replay", *iteration, "--from", source_path, "--export", expected_status=None)
    scenario = tomllib.loads(text)
    return {"start": scenario["start"].isoformat(), "state": scenario["state"], "config": scenario["config"]}


def read_recording(path):
    """Return the listing entry, the inputs and the replay of each iteration in the recording at `path`."""
    iterations = []
    for entry in json.loads(run_schedd("replay", "--all", "--json", "--from", path))["iterations"]:
        replay = json.loads(run_schedd("replay", entry["iteration"], "--json", "--from", path))
        del replay["replayed_by"]
        iterations.append({"entry": entry, "replay": replay, **read_inputs(path, entry["iteration"])})
    return iterations


async def read_history(directory):
    """Return all that queries take from the golden history, which is copied to `directory`."""
    path = shutil.copy(GOLDEN_DIRECTORY / "history.sqlite3", directory)
    async with open_daemon_harness("torque-2.5", directory / "state") as harness:
        await harness.advance_time(HISTORY_AGE_SECONDS)
        harness.server.add_nodes(1)
        harness.server.submit_jobs(6, hold="u")
        history = harness.open_history(Path(path), is_recording=False)
        await harness.start_daemon(policy="easy")
        result = {"last_day": (await harness.run_json_command("idle"))["last_day"]}
        for period in ("hour", "day", "week"):
            result[f"usage {period}"] = json.loads(await harness.query_api("usage", period=period))["samples"]
        for job_id in range(1, 7):
            explanation = (await harness.run_json_command(f"checkjob {job_id}"))["explanation"]
            result[f"job {job_id}"] = {key: explanation[key] for key in ("waited", "slips")}
        for option in "ugacq":
            response = await harness.run_json_command(f"showstats -{option}")
            result |= {key: response[key] for key in ("since", "finished")}
            result[f"showstats -{option}"] = {row["name"]: row["finished"] for row in response["rows"]}
        history.close()
    return result


def restrict_to_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at any depth, to allow additions."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: restrict_to_keys(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(restrict_to_keys, actual, expected, strict=True))
    return actual
