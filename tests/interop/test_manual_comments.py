"""On real servers, schedd keeps manually set job comments and replaces those that the server wrote."""

import pytest

from tests.interop.daemon import SandboxedDaemon

TEXT = "Do not release: see ticket 4711"


@pytest.fixture(params=["torque", "openpbs"])
def cluster(request):
    return request.getfixturevalue(request.param)


def set_comment(cluster, job_id):
    cluster.run_command("qalter", "-W", f"comment={TEXT}", job_id)


def test_a_manual_comment_survives_a_hold_a_start_and_a_requeue(cluster):
    held, plain = (cluster.submit_job("-h", user=user) for user in ("user1", "user2"))
    started = cluster.submit_job("-r", "y", user="user2")
    cluster.run_command("qhold", "-h", "o", held, plain)
    for job_id in (held, started):
        set_comment(cluster, job_id)
    SandboxedDaemon(cluster.sandbox, config="[server]\npoll_interval = 1\n")
    cluster.wait_for_comment(plain, "held by its owner and an operator")

    def is_running_with_text(start_count):
        expected = {"job_state": "R", "substate": "42", "comment": TEXT, cluster.START_COUNT_ATTRIBUTE: start_count}
        return lambda job: expected.items() <= job.items()

    cluster.wait_for_job(started, is_running_with_text("1"), "to run with its comment")
    cluster.run_command("qrerun", started)
    cluster.wait_for_job(started, is_running_with_text("2"), "to run again with its comment")
    assert cluster.get_job(held)["comment"] == TEXT


def test_the_comment_of_an_earlier_run_is_replaced(cluster):
    job_id = cluster.submit_job("-r", "y")
    SandboxedDaemon(cluster.sandbox, config="[server]\npoll_interval = 1\n")
    cluster.wait_until_running(job_id)
    cluster.run_qmgr("set queue batch started = false")
    cluster.run_command("qrerun", job_id)
    assert cluster.wait_for_comment(job_id, "stopped") == "queue batch is stopped"
