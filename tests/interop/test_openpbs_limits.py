"""schedd and pbs_sched start the same jobs under the run limits of a real OpenPBS."""

import time
from datetime import UTC, datetime

import pytest

from tests.interop.openpbs_limit_cases import CASES, RESOURCES, parse_job
from tests.interop.sandbox import wait_until

CYCLE_COUNT = 3


def submit_job(openpbs, text):
    _, user, project, resources = parse_job(text)
    options = [word for name, value in resources.items() for word in ("-l", f"{name}={value}")]
    return openpbs.submit_job(*options, *(("-P", project) if project else ()), user=user)


def start_pbs_sched(openpbs):
    """Return a function that runs one cycle of pbs_sched, which checks every resource of the cases."""
    stock_config = openpbs.run_command("cat", openpbs.home / "sched_priv/sched_config")
    openpbs.start_pbs_sched(stock_config.replace('\nresources: "', f'\nresources: "walltime, {", ".join(RESOURCES)}, '))

    def count_cycles():
        return openpbs.sandbox.run_shell(f"cat {openpbs.home}/sched_logs/* || true").count("Leaving Scheduling")

    def run_cycle():
        previous_count = count_cycles()
        openpbs.run_qmgr("set server scheduling = true")
        wait_until(lambda: count_cycles() > previous_count, "a cycle of pbs_sched")

    openpbs.run_qmgr("set sched log_events = 4095")
    return run_cycle


def run_case(openpbs, case, run_cycle):
    """Return the jobs' states after CYCLE_COUNT cycles, and remove the jobs and the limits."""
    settings = [("server", *item) for item in case.server.items()]
    settings += [("queue batch", *item) for item in case.queue.items()]
    openpbs.run_qmgr(
        "set server scheduling = false", *(f'set {scope} {key} = "{value}"' for scope, key, value in settings)
    )
    job_ids = []
    for text in case.jobs:
        job_ids.append(submit_job(openpbs, text))
        if text.startswith("S"):
            openpbs.run_command("qrun", "-H", "(n1:ncpus=1)", job_ids[-1])
            openpbs.wait_until_running(job_ids[-1])
            openpbs.run_command("qsig", "-s", "suspend", job_ids[-1])
    for _ in range(CYCLE_COUNT):
        run_cycle()
    jobs = openpbs.list_jobs()
    openpbs.run_qmgr("set server scheduling = false")
    openpbs.run_command("qdel", "-W", "force", *job_ids)
    wait_until(lambda: not openpbs.run_command("qselect").strip(), "the jobs to end")
    openpbs.run_qmgr(*(f"unset {scope} {key}" for scope, key, _ in settings))
    return [jobs[job_id]["job_state"] for job_id in job_ids]


@pytest.fixture(params=["pbs_sched", "schedd"])
def run_cycle(request, openpbs):
    """Define RESOURCES, and return a function that runs one cycle of the scheduler."""
    for name, (resource_type, flags) in RESOURCES.items():
        openpbs.run_qmgr(f"create resource {name} type={resource_type}" + (f",flag={flags}" if flags else ""))
    home = openpbs.sandbox.get_home("root")
    openpbs.sandbox.write_file(config_path := home / "schedd.toml", 'policy = "easy"\n')

    def run_schedd_cycle():
        openpbs.run_qmgr("set server scheduling = true")
        result = openpbs.sandbox.run_command(
            "schedd", "run", "--once", "--state-dir", home / "state", "--config", config_path
        )
        assert "action_rejected" not in result.stdout + result.stderr

    return start_pbs_sched(openpbs) if request.param == "pbs_sched" else run_schedd_cycle


def test_the_expected_jobs_start_under_each_limit(openpbs, run_cycle):
    actual_states = {name: run_case(openpbs, case, run_cycle) for name, case in CASES.items()}
    assert actual_states == {name: [parse_job(text)[0] for text in case.jobs] for name, case in CASES.items()}


def test_a_running_reservation_holds_its_part_of_a_server_pool(openpbs, run_cycle):
    openpbs.run_qmgr("set server resources_available.licences = 4")
    start_time = datetime.fromtimestamp(time.time() + 15, UTC).strftime("%Y%m%d%H%M.%S")
    options = ("-R", start_time, "-D", "3600", "-l", "select=1:ncpus=2", "-l", "licences=3")
    reservation_id = openpbs.run_command("pbs_rsub", *options, user="user1", environment={"TZ": "UTC"}).split()[0]
    run_cycle()
    wait_until(
        lambda: "RESV_RUNNING" in openpbs.run_command("pbs_rstat", "-f", reservation_id), "the reservation to begin"
    )
    openpbs.run_qmgr("set server scheduling = false")
    job_ids = [submit_job(openpbs, text) for text in ("Q user2 licences=2", "R user2 licences=1")]
    job_ids.append(openpbs.submit_job("-q", reservation_id.partition(".")[0], "-l", "licences=3"))
    for _ in range(CYCLE_COUNT):
        run_cycle()
    assert [openpbs.get_job(job_id)["job_state"] for job_id in job_ids] == ["Q", "R", "R"]
