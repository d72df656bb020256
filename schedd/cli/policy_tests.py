"""`schedd test`."""

from collections.abc import Iterator
from pathlib import Path

import click

from schedd.cli.offline import Json, exit_on_error, print_json, print_lines
from schedd.cli.options import UNCHECKED_PATH, json_option
from schedd.text import format_count
lazy from schedd.config.diagnostics import ConfigError
lazy from schedd.config.load import load_config
lazy from schedd.config.settings import Config
lazy from schedd.mock.scenario import ScenarioError, load_scenario
lazy from schedd.model.units import format_duration
lazy from schedd.replay.policy_tests import PolicyTest, run_policy_test
lazy from schedd.replay.replay import PlannerError

_EXIT_STATUSES = {"passed": 0, "failed": 1, "invalid": 2}


@click.command("test")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=UNCHECKED_PATH)
@click.option(
    "--config",
    type=UNCHECKED_PATH,
    help="A *.toml file, a sched_config or a maui.cfg. Default: each scenario's [config], else the defaults.",
)
@json_option
def run_policy_tests(files: tuple[Path, ...], config: Path | None, as_json: bool) -> None:
    """Run scenarios against a config, on a mock server, and check their expectations.

    The exit status is 1 if an expectation is not met, and 2 if a file cannot be used.
    """
    with exit_on_error(as_json):
        settings = None if config is None else load_config(config)
    results = []
    for file in files:
        results.append(result := _run_test_file(file, settings))
        if not as_json:
            print_lines(_format_result(result))
    passed_count = sum(result["result"] == "passed" for result in results)
    if as_json:
        print_json({"ok": passed_count == len(results), "files": results})
    elif len(results) > 1:
        print_lines([f"{passed_count} of {len(results)} scenarios passed"])
    raise click.exceptions.Exit(max(_EXIT_STATUSES[result["result"]] for result in results))


def _run_test_file(file: Path, config: Config | None) -> Json:
    result: Json = {"file": str(file), "result": "failed", "expectations": 0, "failures": [], "problems": []}
    try:
        policy_test = load_scenario(file, PolicyTest)
        if not policy_test.expect:
            raise ScenarioError(f"{file}: it has no [[expect]], so there is nothing to check")
        result["expectations"] = len(policy_test.expect)
        failures, error_messages = run_policy_test(policy_test, config or policy_test.config or Config(), str(file))
    except ConfigError as error:
        return result | {"result": "invalid", "problems": str(error).split("\n")}
    except PlannerError as error:
        return result | {"problems": [str(error)]}
    return result | {
        "result": "failed" if failures or error_messages else "passed",
        "failures": [
            {"expect": index, "at": policy_test.expect[index].at, "problems": failures[index]}
            for index in sorted(failures)
        ],
        "problems": error_messages,
    }


def _format_result(result: Json) -> Iterator[str]:
    count_text = format_count(result["expectations"], "expectation")
    if result["result"] == "passed":
        yield f"ok    {result['file']}: {count_text} met"
    elif result["failures"]:
        yield f"FAIL  {result['file']}: {len(result['failures'])} of {count_text} not met"
    else:
        yield f"{'FAIL ' if result['result'] == 'failed' else 'ERROR'} {result['file']}"
    for failure in result["failures"]:
        location = f"expect[{failure['expect']}], at {format_duration(int(failure['at']))}"
        yield from (f"  {location}: {error_message}" for error_message in failure["problems"])
    yield from (f"  {error_message}" for error_message in result["problems"])
