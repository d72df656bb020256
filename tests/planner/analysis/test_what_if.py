from schedd.analysis import estimate_start, explain_job, plan_with_job
from schedd.analysis.what_if import get_next_inputs
from tests.support.builders import HOUR, NOW, make_job, make_nodes, make_running_job, plan_jobs


def test_what_if_queries_add_nothing_to_the_schedulers_intern_tables():
    jobs = [make_running_job(1, "n1", cores=2), make_job(2, cores=4, wait_seconds=60)]
    plan = plan_jobs(make_nodes(1), jobs)
    size = len(plan.snapshot.interners)
    for index in range(20):
        what_if_plan = plan_with_job(plan, make_job(3, cores=4, user=f"user{index}"))
        assert estimate_start(what_if_plan, "3")[:3] == (NOW + 2 * HOUR, "estimate", 1)
    assert [suggestion.job.request.get_total("cores") for suggestion in explain_job(plan, "2").suggestions] == [2]
    assert len(plan.snapshot.interners) == size


def test_the_starts_of_a_plan_count_towards_their_users_short_jobs():
    jobs = [make_job(job_id, cores=1, walltime=600) for job_id in (1, 2, 3)]
    plan = plan_jobs(make_nodes(1, cores=2), jobs, policy="urgency")
    assert get_next_inputs(plan).state.short_job_counters == {"alice": (1.0, NOW)}
