"""Cases in which one job's failure or default must not affect another job."""

from schedd.model.jobs import JobState
from schedd.model.requests import ResourceRequest, Sharing
from tests.support.builders import (
    HOUR,
    get_job_reservation_times,
    get_started_jobs,
    make_chunk,
    make_job,
    make_nodes,
    make_running_job,
    plan_jobs,
)


def test_a_failed_single_user_job_does_not_prune_its_users_shared_jobs():
    single_user = ResourceRequest((make_chunk(),), sharing=Sharing.SAME_USER)
    jobs = [make_running_job(1, "n1", 1, user="bob"), make_job(2, request=single_user), make_job(3, walltime=60)]
    assert get_started_jobs(plan_jobs(make_nodes(1), jobs)) == {"3": {"n1": 1}}


def test_a_resumed_job_without_a_walltime_is_planned_with_the_default_walltime():
    suspended = make_running_job(1, "n1", remaining_seconds=0, state=JobState.SUSPENDED, preempted=True)
    plan = plan_jobs(make_nodes(1), [suspended, make_job(2, cores=4)], queues={"batch": {"default_walltime": HOUR}})
    assert get_job_reservation_times(plan) == {"2": HOUR}


def test_a_preemptor_over_its_node_limit_does_not_prune_another_users_preemptor():
    request = ResourceRequest((make_chunk(8),))
    victims = [make_running_job(job_id, node) for job_id, node in ((1, "n1"), (2, "n2"))]
    jobs = [*victims, make_job(3, request=request, user="bob"), make_job(4, request=request, user="carol")]
    users = {
        "alice": {"flags": ["preemptee"]},
        "bob": {"flags": ["preemptor"], "limits": {"nodes": 1}},
        "carol": {"flags": ["preemptor"]},
    }
    assert [action.subject for action in plan_jobs(make_nodes(2), jobs, users=users).actions] == ["4", "4"]
