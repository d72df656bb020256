"""A workload that uses every category of name. All of its names and free text contain NAME_MARKER."""

import random

from schedd.config.settings import Config
from schedd.model.reservations import AccessRule, Reservation
from schedd.model.state import JOB_OVERRIDES, RESERVATIONS, JobOverride
from schedd.recording.reader import list_recordings, read_iterations

NAME_MARKER = "zq"
USERS = ("zqann", "zqchem1", "zqchem2", "zqbo", "zqvip")
POLICY_VARIANTS = (
    {"policy": "urgency"},
    {"policy": "easy", "priority": {"bypass": {"weight": 5}, "fairshare": {"weight": 10}}},
    {"policy": "conservative", "scheduling": {"keep_reservations": True}},
    {"scheduling": {"order": "sorted"}, "sorting": {"queues": "round_robin", "keys": ["fairshare"]}},
)


def build_busy_config(seed):
    return Config.model_validate(
        {
            "timezone": "Asia/Tokyo",
            "server": {"address": "zqhead"},
            "access": {"admins": ["zqann"]},
            "fairshare": {
                "measure": "cores",
                "window": "10m",
                "tree": {"zqdept": {"shares": 3}, "zqchem1": {"parent": "zqdept"}},
            },
            "users": {
                "DEFAULT": {"limits": {"jobs": {"soft": 2, "hard": 4}}},
                "zqbo": {"idle_limits": {"jobs": 2}, "default_account": "zqgrant"},
                "zqvip": {"default_qos": "zqhigh"},
            },
            "groups": {"zqstaff": {"priority": 7}},
            "accounts": {"zqgrant": {"fairshare_target": 20, "default_partition": "zqisland"}},
            "queues": {"zqlow": {"flags": ["preemptee"], "hosts": ["ZQN1", "zqn2.zqsite", "zqn3", "zqbig"]}},
            "qos": {"zqhigh": {"flags": ["preemptor"], "priority": 1000}},
            "placement": {"prefer": ("tightest", "least_loaded")[seed % 2]},
            "nodes": {"zqbig": {"partition": "zqisland", "features": ["zqextra"]}, "ZQN3": {"max_jobs": 2}},
            "reservations": {
                "zqclass": {
                    "period": "always",
                    "hosts": ["zqn[56].*"],
                    "users": [{"name": "zqchem*", "effect": "require"}],
                    "queues": ["zqlow", "batch"],
                }
            },
            **POLICY_VARIANTS[seed % len(POLICY_VARIANTS)],
        }
    )


async def run_busy_cluster(harness, seed, steps):
    generator, server = random.Random(seed), harness.server
    server.cluster.name = "zqhead.zqsite"
    server.set_queue("zqlow", Priority=5, max_running=5)
    for number in range(1, 7):
        server.add_node(f"zqn{number}.zqsite", properties=["zqfast"] * (number % 2))
    server.add_node("zqbig", cores=8, resources={"zqlicence": 2})
    server.add_node("zqdown", state="offline", attributes={"note": "zq fan", "comment": "zq fan"})
    server.set_node("zqn4.zqsite", behaviour="refuse")
    jobs = [server.submit(user="zqann", name="zqheld", hold="u", walltime=600)]
    await harness.start_daemon(build_busy_config(seed))
    now = int(server.get_time())
    repair = Reservation(
        "zqrepair.0",
        ((now + 400, now + 900),),
        (("zqn1.zqsite", ()),),
        (AccessRule("group", "zqstaff"),),
        created_by="zqann",
    )
    await harness.daemon.commit_changes([RESERVATIONS.set_entry(repair.name, repair)])
    for step in range(steps):
        jobs += [server.submit(**_generate_job(generator, server, jobs)) for _ in range(generator.randint(1, 4))]
        if step % 5 == 3:
            override = generator.choice(
                (JobOverride(held_by="zqann"), JobOverride(qos="zqhigh"), JobOverride(system_priority=9))
            )
            await harness.daemon.commit_changes([JOB_OVERRIDES.set_entry(jobs[-1].id, override)])
        if step == 4 and server.cluster.is_openpbs:
            server.submit_reservation(user="zqbo", name="zqdemo", start=300, duration=200)
        await harness.advance_time(generator.randint(5, 60))


def _generate_job(generator, server, earlier_jobs):
    job = {
        "user": generator.choice(USERS),
        "group": generator.choice(("zqstaff", "zqguests")),
        "queue": generator.choice(("batch", "zqlow")),
        "name": "zqsecret",
        "nodes": generator.choice(("1", "1:ppn=4", "2:ppn=2", "3:ppn=4", "1:ppn=2:zqfast", "9:ppn=4")),
        "walltime": generator.choice((120, 600, 3000)),
        "runtime": generator.randint(10, 400),
    }
    if server.cluster.is_openpbs:
        variants = [{"nodes": None, "select": "1:ncpus=1:zqlicence=1"}, {"nodes": None, "select": "1:host=zqbig"}]
    else:
        variants = [{"nodes": "zqn2:ppn=2"}, {"nodes": "1:zqodd=3"}, {"resources": {"advres": "zqclass.0.0"}}]
    variants += [
        {"array": "1-3%2"},
        {"account": "zqgrant"},
        {"mem": "6gb"},
        {"not_before": 200},
        {"depend": f"afterok:{earlier_jobs[-1].id}"},
    ]
    return job | (generator.choice(variants) if generator.random() < 0.4 else {})


def read_recorded_iterations(state_directory):
    """Return the iterations recorded in `state_directory`, oldest first."""
    errors = []
    iterations = [
        iteration for path in list_recordings(state_directory)[::-1] for iteration in read_iterations(path, errors)
    ]
    assert errors == []
    return iterations
