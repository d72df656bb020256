"""The simulator on the accounting logs that real servers write."""

import json

from schedd.model.jobs import shorten_job_id
from schedd.model.requests import CORES, get_amount
from schedd.simulate.log_files import read_log

SCRIPT = "sleep 2"


def run_job(cluster, qsub_options, *qrun_options):
    job_id = cluster.submit_job(*qsub_options, script=SCRIPT)
    cluster.run_command("qrun", *qrun_options, job_id)
    cluster.wait_until_finished(job_id)
    return shorten_job_id(job_id)


def assert_replayed_tasks(cluster, expected_tasks):
    """Assert that each job has its `expected_tasks`, and that the simulator runs them all."""
    log_path = cluster.sandbox.directory / "accounting"
    log_path.write_text(cluster.sandbox.run_shell(f"cat {cluster.home}/server_priv/accounting/*"))
    print(log_path.read_text())  # pytest shows this only for a test that failed.
    records = read_log([log_path]).records
    actual_tasks = {
        record.job_id: [(chunk.count, get_amount(chunk.amounts, CORES)) for chunk in record.request.chunks]
        for record in records
    }
    assert actual_tasks == expected_tasks
    report = json.loads(
        cluster.run_command("schedd", "simulate", log_path, "--procs", 12, "--cores-per-node", 4, "--json")
    )
    assert (report["skipped"], report["policies"]["urgency"]["jobs"]) == ({}, len(expected_tasks))
    return records


def test_torque_jobs_are_replayed_with_their_exec_host(torque):
    expected_tasks = {
        run_job(torque, ["-A", "my grant", "-l", "nodes=2:ppn=2,qos=retired"], "-H", "n1:ppn=2+n2:ppn=2"): [(2, 2)],
        run_job(torque, ["-l", "nodes=3"], "-H", "n1:ppn=3"): [(1, 3)],
        run_job(torque, ["-l", "walltime=60"], "-H", "n1:ppn=4+n2:ppn=2"): [(1, 4), (1, 2)],
        run_job(torque, ["-l", "ncpus=3"], "-H", "n3"): [(1, 3)],
    }
    records = assert_replayed_tasks(torque, expected_tasks)
    assert (records[0].credentials.account, records[0].credentials.qos) == ("my grant", "retired")


def test_openpbs_jobs_are_replayed_with_their_exec_vnode(openpbs):
    openpbs.run_qmgr("set server default_chunk.ncpus = 4")
    expected_tasks = {
        run_job(openpbs, ["-A", "my grant", "-l", "select=2"], "-H", "(n1:ncpus=4)+(n3:ncpus=4)"): [(2, 4)],
        run_job(openpbs, ["-l", "select=1+1:ncpus=1"], "-H", "(n2[0]:ncpus=2+n2[1]:ncpus=2)+(n1:ncpus=1)"): [
            (1, 4),
            (1, 1),
        ],
    }
    assert assert_replayed_tasks(openpbs, expected_tasks)[0].credentials.account == "my grant"
