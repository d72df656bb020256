import csv
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from schedd.cli import simulate
from schedd.cli.main import main
from tests.support.job_logs import (
    MONDAY,
    format_end_record,
    format_swf,
    format_swf_line,
    generate_workload,
    make_record,
)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs = [make_record(11, 0, 100, 3), make_record(12, 1, 100, 4), make_record(13, 2, 50, 1), make_record(14, 3, 9, 5)]
    Path("log.swf").write_text(format_swf(jobs, 4))
    return lambda line: CliRunner().invoke(main, ["simulate", *line.split()], catch_exceptions=False)


def test_the_table_has_a_column_per_policy_and_skipped_records_are_counted(run_command):
    assert run_command("log.swf --policy fcfs --policy easy").output.splitlines() == [
        "log.swf: 3 jobs on one pool of 4 processors",
        "Skipped 1 record:",
        "        1 wider than the machine (first: job 14)",
        "",
        "                       fcfs         easy",
        "Jobs                      3            3",
        "Slowdown                2.6   1.3 (0.50)",
        "Mean wait (s)            99    33 (0.33)",
        "p99 wait (s)            196    97 (0.49)",
        "Longest wait (s)        198    99 (0.50)",
        "Wide jobs' wait (s)      50    50 (1.00)",
        "Use                   75.0%        93.8%",
    ]


def test_jobs_out_uses_the_job_ids_and_time_base_of_the_log(run_command):
    Path("small.toml").write_text("[system.job_limits]\ncores = 3\n")
    output = run_command("log.swf --policy easy --config small.toml --jobs-out jobs.csv").output
    assert Path("jobs.csv").read_text().splitlines() == [
        "job,submit,start,end,procs,policy",
        *("11,0,0,100,3,easy", "12,1,100,200,4,easy", "13,2,2,52,1,easy"),
        *("11,0,0,100,3,small.toml", "12,1,,,4,small.toml", "13,2,2,52,1,small.toml"),
    ]
    assert "1 can never start: on its own it exceeds the limit of 3 cores" in output


def test_toml_defaults_to_urgency_and_a_maui_cfg_to_mauis_order(run_command):
    Path("log.swf").write_text(format_swf(generate_workload(1, 80)))
    Path("maui.cfg").write_text("BACKFILLPOLICY FIRSTFIT\n")
    Path("empty.toml").write_text("")
    line = "log.swf --json --policy easy --policy urgency --config maui.cfg --config empty.toml"
    results = json.loads(run_command(line).stdout)["policies"]
    assert results["maui.cfg"] == results["easy"] != results["urgency"] == results["empty.toml"]
    assert json.loads(run_command("log.swf --json").stdout)["policies"] == {"urgency": results["urgency"]}


def test_requested_properties_are_matched_against_the_nodes_file(run_command):
    Path("nodes").write_text("n1 np=4 fast\nn2 np=4\n")
    Path("day").write_text(
        "".join(format_end_record(job, 0, 0, 60, "nodes=1:ppn=4:fast,mem=1gb", "n1/0-3") for job in (1, 2))
    )
    for cluster_options, second_start_time in (("--nodes nodes", 60), ("--procs 8 --cores-per-node 4", 0)):
        assert "2 jobs on 2 nodes with 8 processors" in run_command(f"day {cluster_options} --jobs-out out").output
        rows = csv.DictReader(Path("out").read_text().splitlines())
        assert [int(row["start"]) - MONDAY for row in rows] == [0, second_start_time]


def test_a_time_zone_without_a_name_is_reported(run_command, unnamed_time_zone):
    Path("day").write_text(format_end_record(1, 0, 0, 60, "nodes=1"))
    Path("maui.cfg").write_text("SRCFG[a] PERIOD=DAY STARTTIME=1:00:00 ENDTIME=2:00:00 TASKCOUNT=1\n")
    result = run_command("day --config maui.cfg")
    assert (result.exit_code, "time zone has no name" in result.output) == (2, True)


def test_the_report_is_self_contained_and_escapes_names(run_command):
    Path("day").write_text(format_end_record(1, 0, 0, 60, "nodes=1", user="<script>alert(1)</script>"))
    assert run_command("day --policy easy --policy urgency --report page.html").exit_code == 0
    page = Path("page.html").read_text()
    for part in ("by job size", "by job length", "by user", "Use over time", "<path", "&lt;script&gt;alert"):
        assert part in page
    assert not any(part in page for part in ("<script", "<link", "src=", "url("))


def test_a_long_run_reports_progress_without_a_terminal(run_command, monkeypatch):
    monkeypatch.setattr(simulate, "_PROGRESS_INTERVAL_SECONDS", 0)
    assert run_command("log.swf").stderr == "urgency: 3 of 3 jobs\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("missing.swf", 1, "missing.swf: No such file"),
        ("notes.toml", 1, "notes.toml is not a job log"),
        ("bare.swf", 1, "give the machine's size with --procs"),
        ("bare.swf --procs 1", 1, "no job that can be replayed. Skipped 1 record: 1 wider than the machine"),
        ("log.swf bare.swf", 1, "cannot be combined"),
        ("log.swf --config notes.toml", 2, "notes.toml"),
        ("log.swf --nodes x --cores-per-node 4", 2, "leave out"),
        ("log.swf --jobs-out log.swf", 2, "would destroy"),
        ("log.swf --jobs-out out --report out", 2, "would destroy"),
        ("log.swf --report nowhere/page.html", 2, "directory is missing"),
    ],
)
def test_invalid_input_reports_the_cause_and_modifies_no_file(run_command, line, status, message):
    Path("notes.toml").write_text("Dear diary\n")
    Path("bare.swf").write_text(format_swf_line(1, 0, 5, 2, 9))
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    result = run_command(line)
    assert (result.exit_code, message in result.stderr) == (status, True), result.output
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files
