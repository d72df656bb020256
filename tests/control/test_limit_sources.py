"""checkjob and diagnose name a limit as the site configured it."""

import pytest

from schedd.config.load import load_config
from schedd.control.callers import Caller, Role
from schedd.control.router import RequestRouter
from schedd.model.jobs import JobCredentials
from schedd.model.nodes import Queue, RunLimit, Server
from tests.support.cli_harness import run_without_checkpoint
from tests.support.fake_scheduler import FakeScheduler


async def assert_limit_source(scheduler, config_syntax, expected):
    """Submit four jobs, and check that both queries name `expected` for the last one."""
    for _ in range(4):
        scheduler.submit_job(2, credentials=JobCredentials("alice", "chem", queue="batch"))
    scheduler.run_iteration()
    scheduler.run_iteration(30)
    router = RequestRouter(scheduler, executor=run_without_checkpoint, config_syntax=config_syntax)
    viewer = Caller("admin", Role.VIEWER)
    explanation = (await router.handle_query("checkjob", {"job": "4"}, viewer)).data["explanation"]
    blocked_jobs = (await router.handle_query("diagnose", {"topic": "blocked"}, viewer)).data["jobs"]
    assert explanation["blockers"][0]["text"].endswith(f" ({expected})")
    assert blocked_jobs[-1]["reason"].endswith(f" ({expected})")


@pytest.mark.parametrize(
    ("line", "other_lines"),
    [
        ("USERCFG[DEFAULT] MAXIJOB=1", "USERCFG[alice] PRIORITY=5"),
        ("USERCFG[alice] MAXJOB=1", "USERCFG[DEFAULT] MAXJOB=2"),
        ("GROUPCFG[chem] MAXPROC=2,3", ""),
        ("QOSCFG[low] OMAXJOB=1", "USERCFG[alice] QDEF=low MAXJOB=9"),
        ("CLASSCFG[batch] MAXJOBPERUSER=1", ""),
        ("CLASSCFG[batch] MAXPROCPERJOB=1", ""),
        ("CLASSCFG[batch] MAX.WCLIMIT=0:30:00", ""),
        ("SYSTEMMAXPROCPERJOB 1", ""),
        ("SYSTEMMAXJOBWALLTIME 0:30:00", ""),
        ("USERCFG[alice] FSTARGET=100^", "FSPOLICY DEDICATEDPS"),
    ],
)
async def test_maui_limit_is_shown_as_its_line(tmp_path, line, other_lines):
    (tmp_path / "maui.cfg").write_text(f"{other_lines}\n{line}\n")
    scheduler = FakeScheduler()
    scheduler.config = load_config(tmp_path / "maui.cfg")
    await assert_limit_source(scheduler, "maui", line)


@pytest.mark.parametrize(
    "line",
    [
        "users.DEFAULT.idle_limits.jobs = 1",
        "groups.chem.limits.cores = {soft = 2, hard = 3}",
        "queues.batch.user_limits.jobs = 1",
        'system.job_limits.walltime = "0:30:00"',
        'users.alice.fairshare_target = {value = 100, kind = "usage_cap"}',
    ],
)
async def test_toml_limit_is_shown_as_its_key(tmp_path, line):
    (tmp_path / "schedd.toml").write_text(f'fairshare.measure = "cores"\n{line}\n')
    scheduler = FakeScheduler()
    scheduler.config = load_config(tmp_path / "schedd.toml")
    await assert_limit_source(scheduler, "toml", line)


@pytest.mark.parametrize("owner", ["server", "queue"])
@pytest.mark.parametrize(
    ("limit", "attribute"),
    [
        (RunLimit("jobs", 1), "max_running"),
        (RunLimit("jobs", 1, "user"), "max_user_run"),
        (RunLimit("cores", 2), "resources_available.ncpus"),
        (RunLimit("jobs", 1, "group", counted_jobs="running"), "max_run or max_group_run"),
        (RunLimit("cores", 2, counted_jobs="running"), "max_run_res.ncpus"),
    ],
)
async def test_server_limit_is_shown_as_its_attribute(owner, limit, attribute):
    scheduler = FakeScheduler()
    scheduler.snapshot = scheduler.snapshot.apply_updates(
        server=Server("head", limits=(limit,) if owner == "server" else ()),
        queues=[Queue("batch", limits=(limit,) if owner == "queue" else ())],
    )
    await assert_limit_source(scheduler, "maui", f"{owner} attribute {attribute}")
