"""Run limits, and the jobs that pbs_sched of OpenPBS 23.06 starts under them."""

from typing import NamedTuple

RESOURCES = {
    "tokens": ("long", ""),
    "ratio": ("float", ""),
    "scratch": ("size", ""),
    "licences": ("long", "q"),
    "bandwidth": ("float", "q"),
    "jobs": ("long", ""),
}
"""The type and flags of each custom resource."""


class LimitCase(NamedTuple):
    server: dict
    queue: dict
    jobs: list
    """In order of submission: the expected state, the user, and `NAME=VALUE` for the project and resources.

    Each user's group has the user's name. A job in state S is started and suspended manually.
    """


def parse_job(text):
    """Return the expected state, the user, the project and the resources of an entry of `LimitCase.jobs`."""
    state, user, *assignments = text.split()
    resources = dict(assignment.split("=", 1) for assignment in assignments)
    return state, user, resources.pop("project", None), resources


CASES = {
    "overall_generic_and_named": LimitCase(
        {"max_run": "[o:PBS_ALL=3],[u:PBS_GENERIC=1],[u:user2=2]"},
        {},
        ["R user1", "Q user1", "R user2", "R user2", "Q user2", "Q service", "Q service"],
    ),
    "user_and_group_limits_both_apply": LimitCase(
        {"max_run": "[u:PBS_GENERIC=2],[u:user1=3],[u:service=0],[g:user1=1],[g:PBS_GENERIC=3]"},
        {},
        ["R user1", "Q user1", "R user2", "R user2", "Q user2", "Q service"],
    ),
    "projects_on_server_and_queue": LimitCase(
        {"max_run": "[p:PBS_GENERIC=1],[p:apollo=3]"},
        {"max_run": "[p:apollo=2],[u:service=9]"},
        [
            *("R user1 project=apollo", "R user2 project=apollo", "Q service project=apollo"),
            *("R user1 project=gemini", "Q user2 project=gemini", "R user1", "Q user2"),
        ],
    ),
    "walltime": LimitCase(
        {"max_run_res.walltime": "[u:PBS_GENERIC=02:00:00],[u:user2=00:30:00]"},
        {},
        [
            *("R user1 walltime=01:00:00", "R user1 walltime=01:00:00", "Q user1 walltime=00:10:00"),
            *("R user1", "Q user2 walltime=01:00:00", "R user2 walltime=00:30:00"),
        ],
    ),
    "cput": LimitCase(
        {},
        {"max_run_res.cput": "[o:PBS_ALL=01:00:00],[u:user1=00:20:00]"},
        [
            "R user1 cput=00:20:00",
            "Q user1 cput=00:01:00",
            "R user2 cput=00:40:00",
            "Q service cput=00:01:00",
        ],
    ),
    "resources_without_flags": LimitCase(
        {
            "max_run_res.tokens": "[u:PBS_GENERIC=3],[u:user2=5]",
            "max_run_res.scratch": "[o:PBS_ALL=3gb]",
            "max_run_res.jobs": "[o:PBS_ALL=2]",
        },
        {},
        [
            *("R user1 tokens=2", "Q user1 tokens=2", "R user2 tokens=5", "R service scratch=2gb"),
            *("Q user1 scratch=1025mb", "R user1 scratch=1024mb", "R service jobs=2", "Q user2 jobs=1"),
        ],
    ),
    "fractions": LimitCase(
        {"max_run_res.ratio": "[u:PBS_GENERIC=0.75],[u:user2=1.5]", "resources_available.bandwidth": "1.25"},
        {},
        [
            *("R user1 ratio=0.25", "R user1 ratio=0.5", "Q user1 ratio=0.125", "R user2 ratio=1.5"),
            *("R service bandwidth=0.5", "R user2 bandwidth=0.75", "Q user1 bandwidth=0.25"),
        ],
    ),
    "nodect_counts_chunks": LimitCase(
        {"max_run_res.nodect": "[u:PBS_GENERIC=3],[u:user2=1]"},
        {},
        [
            "R user1 select=2:ncpus=1",
            "Q user1 select=2:ncpus=1",
            "Q user2 select=2:ncpus=1",
            "R user2 select=1:ncpus=2",
        ],
    ),
    "mpiprocs": LimitCase(
        {"max_run_res.mpiprocs": "[u:PBS_GENERIC=5],[u:user2=1]"},
        {},
        ["R user1 select=2:ncpus=1:mpiprocs=2", "Q user1 select=1:ncpus=1:mpiprocs=2", "R user1"],
    ),
    "default_memory_outside_chunks": LimitCase(
        {"max_run_res.mem": "[u:PBS_GENERIC=2gb],[u:user2=1gb]"},
        {"resources_default.mem": "1gb"},
        [f"{state} select=1:ncpus=1" for state in ("R user1", "R user1", "Q user1", "R user2", "Q user2")],
    ),
    "pool_below_limit": LimitCase(
        {"max_run_res.licences": "[o:PBS_ALL=9]", "resources_available.licences": "2"},
        {},
        ["R user1 licences=2", "Q user2 licences=1"],
    ),
    "limit_below_pool": LimitCase(
        {},
        {"max_run_res.licences": "[o:PBS_ALL=2]", "resources_available.licences": "9"},
        ["R user1 licences=2", "Q user2 licences=1"],
    ),
    "pool_without_flags_limits_each_job": LimitCase(
        {"resources_available.tokens": "4"},
        {"resources_available.walltime": "01:00:00"},
        [
            *("R user1 tokens=3", "R user2 tokens=3", "Q service tokens=5"),
            *("R user1 walltime=01:00:00", "R user2 walltime=01:00:00", "Q service walltime=01:00:01"),
        ],
    ),
    "older_forms": LimitCase(
        {"max_user_run": "2", "max_user_res.walltime": "01:00:00"},
        {"max_running": "4", "max_group_res.tokens": "1"},
        [
            *("R user1", "R user1", "Q user1", "R user2 walltime=01:00:00", "Q user2 walltime=00:01:00"),
            *("Q service tokens=2", "R service tokens=1", "Q service"),
        ],
    ),
    "older_form_of_zero": LimitCase({}, {"max_user_run": "0"}, ["Q user1", "Q user2"]),
    "suspended_jobs_do_not_count": LimitCase(
        {"max_run": "[u:PBS_GENERIC=1],[u:user2=2]", "resources_available.licences": "2"},
        {},
        ["S user1 licences=2", "R user1 licences=2", "Q user1", "Q user2 licences=1"],
    ),
    "suspended_jobs_keep_unreleased_resources": LimitCase(
        {"restrict_res_to_release_on_suspend": "ncpus", "resources_available.licences": "2"},
        {},
        ["S user1 licences=2", "Q user2 licences=1", "R user2"],
    ),
}
