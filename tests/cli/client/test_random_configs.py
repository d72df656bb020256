"""Every command, page and comment works under any valid configuration. `SCHEDD_SEEDS=0:2000` runs more."""

import json
import re

import pytest

from schedd.cli.main import COMMANDS
from schedd.config.settings import Config
from schedd.control.metrics import Metrics
from schedd.control.registry import QUERIES
from schedd.control.web.app import WebApp
from schedd.control.web.pages import PAGES
from schedd.model.units import UNLIMITED_WALLTIME
from tests.support.cli_harness import CliHarness, restored_time_zone  # noqa: F401
from tests.support.daemon_harness import open_harness
from tests.support.random_config import ConfigGenerator, collect_declared_fields, collect_set_fields
from tests.support.seeds import get_seeds

QUICK_SEED_COUNT = 12
JOB_IDS = range(1, 10)
PUBLIC_QUERIES = [
    *(f"showq {option}" for option in ("", "-r", "-i", "-b")),
    *(f"showres {option}" for option in ("", "-n", "-v")),
    *(f"showbf {option}" for option in ("", "-S", "-A", "-u bob -c express -q big -a grant")),
    *(f"showstart -l {request}" for request in ("nodes=1,walltime=60", "nodes=4:ppn=4")),
    *(f"showstart {job_id}" for job_id in JOB_IDS),
    *(f"checkjob -v {job_id}" for job_id in JOB_IDS),
    "idle",
]
VIEWER_QUERIES = [
    "checkjob -A 4",
    *(f"checknode -v {node_name}" for node_name in ("n1", "n4")),
    *(f"diagnose -{option}" for option in "pfqnjrst"),
    *(f"diagnose -v -{option}" for option in "ugacQ"),
    *(f"showstats -{option}" for option in "sugacqn"),
    "showconfig",
    "showconfig -v",
    "schedctl -l",
]
ACTIONS = [
    "setres -n resadmin -u bob -s +30:00 -d 1:00:00 n2",
    "sethold 4",
    "releasehold 4",
    "setspri -r 5 5",
    "setspri 5 6",
    "setqos big 4",
    "runjob 5",
    "runjob -x 7",
    "canceljob 6",
    "releaseres resadmin",
    "schedctl -s",
    "schedctl -r",
]
PAGE_PATHS = {
    "/": ["/"],
    "/jobs": ["/jobs"],
    "/jobs/{job:path}": [f"/jobs/{job_id}" for job_id in JOB_IDS],
    "/nodes": ["/nodes"],
    "/nodes/{name:path}": ["/nodes/n1", "/nodes/n4"],
    "/timeline": ["/timeline"],
}
OTHER_PATHS = ["/metrics", "/healthz", "/api/nodes", "/api/usage"]
INTERNAL_VALUE_PATTERN = re.compile(rf"\b(?:nan|inf|None|{UNLIMITED_WALLTIME})\b")


def submit_workload(server):
    server.set_queue("express", queue_type="Execution", enabled=True, started=True)
    server.add_nodes(2, cores=4, memory="8gb", properties=["fast"])
    server.add_nodes(2, cores=4, memory="16gb", gpus=1, properties=["gold"])
    alice, bob = {"user": "alice", "group": "chem"}, {"user": "bob", "group": "physics", "account": "grant"}
    server.submit(**alice, nodes="1:ppn=4", walltime="2h", hosts="n1:ppn=4", started=-600)
    server.submit(**bob, nodes="1:ppn=1", hosts="n2:ppn=1", started=-60)
    server.submit(**bob, nodes="1:ppn=1", walltime="1h", runtime=20, hosts="n3:ppn=1", started=0)
    server.submit(**alice, nodes="3:ppn=4", walltime="3h", at=-7200)
    server.submit(**bob, nodes="2:ppn=4", walltime="1h", queue="express", resources={"qos": "big"})
    server.submit(**alice, nodes="1:ppn=4", mem="7gb")
    server.submit(**alice, nodes="1:ppn=1:gpus=1", walltime="10m", queue="express")
    server.submit(**bob, nodes="1:ppn=2", walltime="30m", hold="u")
    server.submit(**bob, nodes="1:ppn=3", walltime="20m", array="1-3")


def find_internal_values(text):
    return [line for line in text.splitlines() if INTERNAL_VALUE_PATTERN.search(line)]


def raise_logged_exception(harness):
    for event in harness.log_events:
        if "exc_info" in event:
            raise event["exc_info"]


def reject_json_constant(constant):
    raise AssertionError(f"{constant} is not valid JSON")


async def run_command(console, command_line, user="root"):
    """Run `command_line` with and without `--json`, and return both outputs. A refusal is a valid result."""
    text_result = await console.invoke_command(command_line, user)
    json_result = await console.invoke_command(f"{command_line} --json", user)
    assert {text_result.exit_code, json_result.exit_code} <= {0, 1}, command_line
    json.loads(json_result.stdout, parse_constant=reject_json_constant)
    text = text_result.stdout + text_result.stderr
    assert text and find_internal_values(text) == [], command_line
    may_be_refused = command_line in ACTIONS or command_line.startswith(("showstart", "checkjob"))
    assert text_result.exit_code == 0 or may_be_refused, f"{command_line}\n{text}"
    return text + json_result.stdout


async def fetch_page(application, path):
    messages = []

    async def record_message(message):
        messages.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "raw_path": path.encode(), "query_string": b""}
    scope |= {"headers": [(b"host", b"localhost")], "server": ("127.0.0.1", 80)}
    await application(scope, None, record_message)
    return messages[0]["status"], b"".join(message.get("body", b"") for message in messages).decode()


async def list_reservation_names(console, user):
    rows = (await console.run_json_command("showres", user))["reservations"]
    return {row["id"].partition(".")[0] for row in rows if row["type"] == "User"}


@pytest.mark.usefixtures("restored_time_zone")
@pytest.mark.parametrize("seed", get_seeds(QUICK_SEED_COUNT))
async def test_every_command_page_and_comment_works(seed, tmp_path, autojump_fixture_clock):
    config = ConfigGenerator(seed).generate_config()
    dialect = "openpbs" if seed % 5 == 0 else "torque-2.5"
    async with open_harness(dialect, tmp_path / "state") as harness:
        console = CliHarness(harness)
        submit_workload(harness.server)
        await harness.start_daemon(config)
        raise_logged_exception(harness)
        await console.run_command(ACTIONS[0])
        for _ in range(2):
            await harness.advance_time(15)
            await harness.run_iteration()
        raise_logged_exception(harness)

        for command_line in PUBLIC_QUERIES + VIEWER_QUERIES:
            await run_command(console, command_line)
        hidden_names = await list_reservation_names(console, "root")
        hidden_names -= await list_reservation_names(console, "alice")
        owner_texts = [await run_command(console, command_line, "alice") for command_line in PUBLIC_QUERIES]
        comments = {job.id: job.comment for job in harness.server.list_jobs() if job.comment}
        owner_texts += [text for job_id, text in comments.items() if harness.server.get_job(job_id).user == "alice"]
        assert [text for text in owner_texts if any(name in text for name in hidden_names)] == []
        assert find_internal_values("\n".join(comments.values())) == []

        application = WebApp(console.router, Metrics(harness.daemon))
        for path in [*(path for paths in PAGE_PATHS.values() for path in paths), *OTHER_PATHS]:
            status, body = await fetch_page(application, path)
            assert status in {"/jobs/": (200, 404), "/healt": (200, 503)}.get(path[:6], (200,)), (path, body)
            assert find_internal_values(body) == [], path

        for command_line in ACTIONS[1:]:
            # runjob waits for the next iteration, and the mock's timers would run for all of that time.
            if command_line.startswith("runjob") and config.server.gather_time > 86400:
                continue
            await run_command(console, command_line)
            await harness.run_iteration()
        raise_logged_exception(harness)


def test_the_quick_seeds_cover_every_setting():
    configs = [ConfigGenerator(seed).generate_config() for seed in range(QUICK_SEED_COUNT)]
    assert collect_declared_fields(Config) - set().union(*map(collect_set_fields, configs)) == set()


def test_every_command_query_and_page_is_covered():
    command_names = {line.split()[0] for line in PUBLIC_QUERIES + VIEWER_QUERIES + ACTIONS}
    assert command_names == {name for name, target in COMMANDS.items() if ".client." in target}
    # `inputs` returns a recording, which tests/replay covers.
    assert QUERIES.keys() - command_names == {"inputs", "nodes", "usage"}
    assert PAGE_PATHS.keys() == PAGES.keys()
