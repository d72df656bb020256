"""schedd against a real Maui: the same decisions on random sites, and the import of Maui's stored state.

MAUI_SEEDS=FIRST:STOP chooses the sites. With `-s`, the run ends with the count of each category of difference.
"""

import os
import re
import time
from collections import Counter
from pprint import pformat

import pytest

from tests.interop.maui import Maui
from tests.interop.maui_cases import GROUPS, USERS, generate_site
from tests.interop.maui_differences import UNEXPLAINED, classify_differences, compare_site
from tests.interop.maui_runs import run_maui
from tests.interop.sandbox import HEAD, Sandbox, wait_until

SEEDS = range(*map(int, os.environ.get("MAUI_SEEDS", "0:20").split(":")))


@pytest.fixture(scope="module")
def maui_sandbox():
    """Yield one sandbox for all sites, and a counter of the categories of their differences."""
    if reason := Maui.get_skip_reason():
        pytest.skip(reason)
    category_counts = Counter()
    with Sandbox(shared_directories=Maui.list_shared_directories()) as sandbox:
        sandbox.add_users(*USERS, *GROUPS)
        sandbox.environment["TZ"] = "UTC"
        yield sandbox, category_counts
    print("", *(f"{count:5} {kind}" for kind, count in category_counts.most_common()), sep="\n")


@pytest.mark.parametrize("seed", SEEDS)
def test_decisions_equal_mauis_except_for_documented_differences(maui_sandbox, tmp_path, seed):
    sandbox, category_counts = maui_sandbox
    site = generate_site(seed, int(time.time()))
    comparison = compare_site(site, run_maui(sandbox, site), tmp_path / "site")
    category_counts["sites"] += 1
    assert comparison.find_priority_mismatches() == {}, site.config
    categories, last = classify_differences(comparison, tmp_path / "site")
    category_counts.update(set(categories.values()) or ["the same jobs on the same nodes"])
    assert UNEXPLAINED not in categories.values(), pformat(
        (categories, last.site, last.maui.decisions, last.schedd_decisions)
    )


def test_schedd_takes_over_from_a_maui_that_has_been_stopped(start_maui, sandbox):
    mock = sandbox.spawn_process("schedd", "mock-server", "--name", HEAD, "--nodes", 3, "--cores", 4)
    wait_until(lambda: "listening" in mock.read_output(), "the mock to listen")

    def submit_job(user):
        sandbox.run_command("schedd", "mock-server", "submit", "--user", user, "-l", "nodes=1:ppn=4,walltime=600")

    def list_jobs():
        return sandbox.run_shell("schedd mock-server list").splitlines()[1:]

    submit_job("user1")
    policy = "FSPOLICY DEDICATEDPS\nFSUSERWEIGHT 100\nUSERCFG[DEFAULT] FSTARGET=50"
    maui = start_maui(f"{policy}\nRMPOLLINTERVAL 1\nCHECKPOINTINTERVAL 1")
    stats = maui.home / "stats"
    wait_until(lambda: any(re.search(r"user1 +[1-9]", path.read_text()) for path in stats.glob("FS.*")), "usage")
    maui.get_command_output("setres", "-n", "repair", "-d", "1:00:00", "n2")
    maui.get_command_output("setres", "-n", "lid", "-d", "1:00:00", "n1")
    for user in ("user2", "user1", "user2"):
        submit_job(user)
    wait_until(lambda: re.search(r"^4 ", maui.get_command_output("showq"), re.MULTILINE), "Maui to see the jobs")
    maui.get_command_output("sethold", "-b", "2")
    maui.get_command_output("schedctl", "-s")
    maui.get_command_output("releaseres", "lid.0")
    maui.get_command_output("schedctl", "-k")
    maui.process.wait_for_exit()

    sandbox.run_command("schedd", "run", "--once", "--config", maui.home / "maui.cfg")
    # Job 2 is held, job 3's user is above the fairshare target, and n2 is reserved.
    assert [line.split()[2] for line in list_jobs()] == ["R", "Q", "Q", "R"]
    assert "n1" in list_jobs()[-1]
