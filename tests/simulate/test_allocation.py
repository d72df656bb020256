"""A logged job is replayed with its logged allocation, and either runs or is reported."""

import json

import pytest
from click.testing import CliRunner

from schedd.cli.main import main
from schedd.model.requests import CORES, get_amount
from schedd.simulate.log_files import read_log
from tests.support.job_logs import format_end_record


def read_record(tmp_path, resources, exec_host, extra_attributes=""):
    (tmp_path / "log").write_text(
        format_end_record(1, 0, 5, 65, resources, exec_host, extra_attributes=extra_attributes)
    )
    [record] = read_log([tmp_path / "log"]).records
    return record


def simulate_policy(tmp_path, lines, config_name, config_text, *options):
    (tmp_path / "log").write_text("".join(lines))
    (tmp_path / config_name).write_text(config_text)
    arguments = ["simulate", str(tmp_path / "log"), "--config", str(tmp_path / config_name), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("resources", "exec_host", "extra_attributes", "expected_tasks"),
    [
        ("select=2", "a/0*4+b/0*4", "exec_vnode=(a:ncpus=4)+(b:ncpus=4) ", [(2, 4)]),
        ("select=2", "a/0*4+a/1*4", "", [(2, 4)]),
        (
            "select=1+1:ncpus=1",
            "a/0*4+b/0",
            "exec_vnode=(a[0]:ncpus=2+a[1]:ncpus=2)+(b:ncpus=1) ",
            [(1, 4), (1, 1)],
        ),
        ("select=1:aoe=image", "a/0*2", "exec_vnode=(a:ncpus=2:aoe=image) ", [(1, 2)]),
        ("walltime=60", "a/0-15+b/0-15", "Resource_Request_2.0=-L tasks=2:lprocs=16 ", [(2, 16)]),
        ("nodes=1", "a/3+a/2+a/1+a/0+b/0", "", [(1, 4), (1, 1)]),
        ("nodes=4", "a/1+a/0+b/1+b/0", "", [(2, 2)]),
        ("nodes=1:ppn=8", "a/0", "", [(1, 1)]),
        ("nodes=2:ppn=2,trl=4", "a/0-1+b/0,3", "", [(2, 2)]),
        ("nodes=1:ppn=lots", "a/0-2", "", [(1, 3)]),
        ("procs=8", "a/0-2+b/0-4", "", [(8, 1)]),
        ("ncpus=8", "a/0", "", [(1, 8)]),
    ],
)
def test_tasks_follow_the_allocation(tmp_path, resources, exec_host, extra_attributes, expected_tasks):
    record = read_record(tmp_path, resources, exec_host, extra_attributes)
    assert [(chunk.count, get_amount(chunk.amounts, CORES)) for chunk in record.request.chunks] == expected_tasks
    assert record.core_count == sum(task_count * core_count for task_count, core_count in expected_tasks)


def test_the_cluster_size_counts_the_cores_of_a_chunk_that_spans_vnodes(tmp_path):
    lines = (
        format_end_record(
            job_id,
            0,
            5,
            65,
            "select=1",
            f"{host}/0*0",
            extra_attributes=f"exec_vnode=({host}[0]:ncpus=2+{host}[1]:ncpus=2) ",
        )
        for job_id, host in ((1, "a"), (2, "b"))
    )
    (tmp_path / "log").write_text("".join(lines))
    assert read_log([tmp_path / "log"]).core_count == 8


def test_default_chunk_gpus_are_counted_and_features_are_kept(tmp_path):
    record = read_record(tmp_path, "select=1:color=red", "a/0*2", "exec_vnode=(a:ncpus=2:ngpus=1) ")
    [chunk] = record.request.chunks
    assert (dict(chunk.amounts), chunk.features) == ({"cores": 2, "gpus": 1}, {"color=red"})


def test_an_unquoted_account_keeps_its_spaces(tmp_path):
    assert read_record(tmp_path, "nodes=1", "a/0", "account=my grant 2 ").credentials.account == "my grant 2"


def test_an_uneven_allocation_runs_under_a_policy_without_multi_part_jobs(tmp_path):
    lines = [format_end_record(1, 0, 5, 65, "nodes=6", "a/0-3+b/0-1")]
    options = ("--procs", "8", "--cores-per-node", "4", "--json")
    metrics = json.loads(simulate_policy(tmp_path, lines, "maui.cfg", "JOBNODEMATCHPOLICY EXACTNODE", *options))
    assert metrics["policies"]["maui.cfg"]["jobs"] == 1


def test_an_unknown_qos_is_replaced_and_a_denied_one_is_reported(tmp_path):
    lines = [
        format_end_record(1, 0, 5, 65, "nodes=1,qos=retired"),
        format_end_record(2, 0, 65, 99, "nodes=1", extra_attributes="x=QOS:retired "),
        format_end_record(3, 0, 99, 120, "nodes=1,qos=high"),
        format_end_record(4, 0, 120, 150, "nodes=1,qos=high", user="bob"),
    ]
    arguments = (tmp_path, lines, "site.toml", '[users.ann]\nqos = ["high"]\n')
    metrics = json.loads(simulate_policy(*arguments, "--json"))["policies"]["site.toml"]
    assert (metrics["jobs"], metrics["never_started"], metrics["unknown_qos"]) == (3, 1, {"retired": 2})
    [(reason, job_count)] = metrics["never_started_because"].items()
    assert ("high" in reason, job_count) == (True, 1)
    assert "site.toml does not name the one in the log:\n        2 retired" in simulate_policy(*arguments)


@pytest.mark.parametrize(
    "config_text",
    [
        "[queues.batch]\nignored = true",
        '[queues.batch]\nfeatures = ["absent"]',
        '[users.ann]\nflags = ["reserved_only"]',
        "[users.ann]\nlimits = { cores = 1 }",
        '[reservations.closed]\nhosts = [".*"]\nperiod = "always"',
    ],
)
def test_every_job_that_never_starts_has_a_reason(tmp_path, config_text):
    lines = [
        format_end_record(job_id, job_id, 9 * job_id, 9 * job_id + 5, "nodes=1:ppn=2", "a/0-1") for job_id in (1, 2, 3)
    ]
    metrics = json.loads(simulate_policy(tmp_path, lines, "site.toml", config_text, "--json"))["policies"]
    assert sum(metrics["site.toml"]["never_started_because"].values()) == 3
    assert metrics["site.toml"]["never_started"] == 3
