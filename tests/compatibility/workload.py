"""Runs of the daemon that produce every JSON response, every metric and the log events of scheduling."""

import json

from tests.compatibility.internals import open_daemon_harness

SETTINGS = {
    "fairshare": {"measure": "cores"},
    "users": {
        "alice": {"priority": 5, "fairshare_target": 20, "qos": ["high"]},
        "carol": {"limits": {"jobs": {"soft": 1, "hard": 1}}},
    },
    "groups": {"chem": {"fairshare_target": 30}},
    "accounts": {"grant": {"fairshare_target": 40}},
    "queues": {"batch": {"fairshare_target": 50}},
    "qos": {"high": {"priority": 100, "fairshare_target": 10}},
    "reservations": {"course": {"period": "day", "hosts": ["n3"], "users": ["dave"], "max_time": 60, "max_cores": 0}},
}
QUERIES = [
    *("showq", "showres -n", "showbf -S", "showstart 4", "showstart -l nodes=1", "idle"),
    *(f"checkjob -v {job_id}" for job_id in (1, 3, 4, 5, 6, 7, 8, "9[1]")),
    *("checknode n1", "checknode n4", "showconfig -v"),
    *(f"diagnose -{option}" for option in "pfqnjrsugacQt"),
    *(f"showstats -{option}" for option in "sugacqn"),
]
ACTIONS = [
    *("sethold 4", "releasehold 4", "setspri 5 4", "setqos high 4", "runjob -x 7", "canceljob 5"),
    *("releaseres repair", "schedctl -s", "schedctl -r"),
]


def submit_workload(server):
    server.add_nodes(3, cores=4, memory="8gb")
    server.add_node("n4", state="offline")
    server.add_node("n5", state="down")
    server.add_node("n6", cores=1)
    alice = {"user": "alice", "group": "chem", "account": "grant"}
    server.submit(**alice, nodes="1:ppn=4", walltime="1h", hosts="n1:ppn=4", started=0)
    server.submit(**alice, nodes="1:ppn=1", walltime="1h", hosts="n2:ppn=1", started=0, runtime=20)
    server.submit(user="carol", nodes="1:ppn=1", walltime="1h", hosts="n2:ppn=1", started=0)
    server.submit(**alice, nodes="2:ppn=4", walltime="2h", at=-600)
    server.submit(user="bob", nodes="1:ppn=4", walltime="9h")
    server.submit(user="bob", nodes="1:ppn=1", walltime="10m", hold="u")
    server.submit(user="carol", nodes="1:ppn=1", walltime="10m")
    server.submit(user="bob", nodes="1:ppn=64", walltime="10m")
    server.submit(user="bob", nodes="1:ppn=4", walltime="1h", array="1-2")


async def collect_responses(directory):
    """Return pairs of a command and its JSON response, the text of the metrics, and the log events."""
    responses, metrics_texts, log_events = [], [], []
    for dialect, policy in (("torque-2.5", "easy"), ("openpbs", "urgency")):
        async with open_daemon_harness(dialect, directory / dialect) as harness:
            submit_workload(harness.server)
            await harness.start_daemon(policy=policy, **SETTINGS)
            await harness.advance_time(40)
            responses.append(("setres", await harness.run_json_command("setres -n repair -s +1:30:00 -d 600 n1")))
            harness.server.submit(user="dave", nodes="1:ppn=1", walltime="10m")
            await harness.advance_time(40)
            for command_line in QUERIES + ACTIONS:
                command_name = " ".join(command_line.split()[: 1 + command_line.startswith("diagnose")])
                responses.append((command_name, await harness.run_json_command(command_line)))
                if command_name == "schedctl":
                    # Only an iteration logs and counts sending_stopped and sending_resumed.
                    await harness.run_iteration()
            responses.append(("refusal", json.loads(await harness.attempt_command("sethold 4 --json", "bob"))))
            await harness.attempt_command("sethold 99", "root")
            responses += [(f"/api/{name}", json.loads(await harness.query_api(name))) for name in ("nodes", "usage")]
            metrics_texts.append(harness.scrape_metrics())
            log_events += harness.log_events
    return responses, "".join(metrics_texts), log_events


async def collect_failure_events(directory):
    """Return the log events of failed starts, preemption, an outage and a read-only daemon."""
    async with open_daemon_harness("torque-2.5", directory / "starts") as harness:
        server = harness.server
        server.add_nodes(3, cores=4)
        server.set_node("n1", behaviour="refuse")
        server.submit(nodes="1:ppn=4", walltime=60)
        server.submit(resources={"nodes": "1:odd=3"})
        await harness.start_daemon(policy="easy", deferral={"count": 1, "longest": 60})
        await harness.advance_time(100)
        server.set_node("n1", behaviour="ok")
        refused_job = server.submit(nodes="1:ppn=1", walltime=60, refused=True)
        await harness.advance_time(1500)
        server.qrls(refused_job, "o")
        await harness.advance_time(40)
        server.qdel(refused_job)
        for effect, options in (("error", {"failure": "not_permitted"}), ("drop", {})):
            await harness.advance_time(4000)
            server.inject_fault(effect, "run", times=1, **options)
            server.submit(nodes="3:ppn=4", walltime=60)
        await harness.advance_time(300)
        server.simulate_restart(downtime=100)
        await harness.advance_time(300)
        for is_scheduling in (False, True):
            server.set_server(scheduling=is_scheduling)
            await harness.advance_time(60)
        log_events = list(harness.log_events)

    for is_read_only in (False, True):
        async with open_daemon_harness("openpbs", directory / f"read-only-{is_read_only}") as harness:
            server = harness.server
            server.add_nodes(1, cores=4)
            server.add_nodes(1, cores=1)
            server.submit(user="alice", nodes="1:ppn=4", walltime="1h", hosts="n1:ppn=4", started=0)
            server.submit(user="bob", nodes="1:ppn=4", walltime=60)
            server.submit(user="carol", nodes="1:ppn=1", walltime=60)
            server.submit_reservation(start=7200, duration=600)
            users = {"alice": {"flags": ["preemptee"]}, "bob": {"flags": ["preemptor"], "priority": 100}}
            await harness.start_daemon(
                policy="easy", users=users, preemption={"by": "suspend"}, server={"read_only": is_read_only}
            )
            await harness.advance_time(100)
            if is_read_only:
                server.qdel(2)
                server.suspend_job(1)
                await harness.advance_time(100)
            log_events += harness.log_events
    return log_events
