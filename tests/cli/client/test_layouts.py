"""The parts of the output of Maui's commands that scripts parse."""

import re

import pytest

from schedd.cli.client.maui_format import format_duration
from schedd.text import escape_unprintable

SETTINGS = {
    "users": {"bob": {"limits": {"jobs": 1}, "priority": 5, "fairshare_target": 25}},
    "groups": {"chem": {"limits": {"cores": {"soft": 30, "hard": 50}, "jobs": 20}, "qos": ["high"]}},
    "qos": {"high": {"priority": 10, "flags": ["preemptor"]}},
    "fairshare": {"measure": "cores", "decay": 0.5, "window": "1h", "unlisted_shares": 0},
    "priority": {"fairshare_user": {"weight": 10}, "cores": {"weight": 2}},
    "reservations": {"debug": {"period": "always", "hosts": ["n3"], "queues": ["short"], "task_cores": 2}},
}


@pytest.fixture
async def busy_cluster(cli_harness):
    """Two jobs run, one has a job reservation, one is over a limit and one is held, at Fri Jan 15 08:01:00 2027."""
    server = cli_harness.server
    server.add_nodes(3, cores=4, memory="8gb", properties=["fast"])
    server.submit(user="alice", group="chem", nodes="1:ppn=3", walltime="1h", hosts="n1:ppn=3", started=0)
    server.submit(user="bob", group="bio", nodes="1:ppn=1", walltime="10m", hosts="n2:ppn=1", started=0)
    server.submit(user="alice", group="chem", nodes="2:ppn=4", walltime="26h", name="secret", account="grant")
    server.submit(user="bob", group="bio", nodes="1:ppn=1", walltime="10m")
    server.submit(user="carol", group="domain users", nodes="1:ppn=1", hold="u")
    await cli_harness.start_daemon(**SETTINGS)
    await cli_harness.harness.advance_time(60)
    await cli_harness.harness.run_iteration()
    return cli_harness


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "00:00:00"), (1734, "00:28:54"), (7127, "1:58:47"), (93600, "1:02:00:00"), (-76, "-00:01:16"),
     (100 * 86400 - 1, "99:23:59:59"), (100 * 86400, "INFINITY"), (None, "INFINITY")],
)  # fmt: skip
def test_durations_have_mauis_format(seconds, text):
    assert format_duration(seconds) == text


def test_terminal_control_characters_are_escaped():
    assert escape_unprintable("é\x1b[2J\n\x9b\u202e\udcb5") == r"é\x1b[2J\n\x9b\u202e\udcb5"


async def test_showq_has_mauis_layout_to_the_column(busy_cluster):
    assert (await busy_cluster.run_command("showq")).splitlines() == [
        "ACTIVE JOBS--------------------",
        "JOBNAME            USERNAME      STATE  PROC   REMAINING            STARTTIME",
        "",
        "2                       bob    Running     1    00:09:00  Fri Jan 15 08:00:00",
        "1                     alice    Running     3    00:59:00  Fri Jan 15 08:00:00",
        "",
        "     2 Active Jobs       4 of   12 Processors Active (33.33%)",
        "                         2 of    3 Nodes Active      (66.67%)",
        "",
        "IDLE JOBS----------------------",
        "JOBNAME            USERNAME      STATE  PROC     WCLIMIT            QUEUETIME",
        "",
        "3                     alice       Idle     8  1:02:00:00  Fri Jan 15 08:00:00",
        "",
        "1 Idle Job ",
        "",
        "BLOCKED JOBS----------------",
        "JOBNAME            USERNAME      STATE  PROC     WCLIMIT            QUEUETIME",
        "",
        "4                       bob       Idle     1    00:10:00  Fri Jan 15 08:00:00",
        "5                     carol       Hold     1    INFINITY  Fri Jan 15 08:00:00",
        "",
        "Total Jobs: 5   Active Jobs: 2   Idle Jobs: 1   Blocked Jobs: 2",
    ]


async def test_showq_of_an_empty_cluster_keeps_its_three_headers(cli_harness):
    await cli_harness.start_daemon()
    lines = (await cli_harness.run_command("showq")).splitlines()
    assert [lines[index + 1] for index, line in enumerate(lines) if line.startswith("JOBNAME")] == ["", "", ""]


async def test_showq_lists_one_user(busy_cluster):
    assert "Total Jobs: 2   Active Jobs: 1   Idle Jobs: 0   Blocked Jobs: 1" in await busy_cluster.run_command(
        "showq -u bob"
    )


async def test_showq_sections_show_hosts_job_reservations_and_reasons(busy_cluster):
    running = (await busy_cluster.run_command("showq -r")).splitlines()
    assert [(row.split()[0], row.split()[8]) for row in running[2:4]] == [("2", "n2"), ("1", "n1")]
    assert (await busy_cluster.run_command("showq -i")).splitlines()[2].split()[0] == "3*"
    blocked = (await busy_cluster.run_command("showq -b")).splitlines()
    assert [row.split()[:2] for row in blocked[2:4]] == [["4", "bob"], ["5", "carol"]]
    assert "limit" in blocked[2]


async def test_a_backfilled_job_keeps_its_mark_while_it_runs(busy_cluster):
    busy_cluster.server.submit(user="dave", nodes="1:ppn=1", walltime="5m")
    await busy_cluster.harness.advance_time(90)
    assert (await busy_cluster.run_command("showq -r")).splitlines()[2].split()[:2] == ["6+", "R"]


async def test_other_users_see_neither_names_nor_accounts(busy_cluster):
    for line in ("showq --json", "showq -i --json", "showres --json", "showstart 3 --json", "showbf --json"):
        assert not re.search("secret|grant", await busy_cluster.run_command(line, user="bob"))
    assert (await busy_cluster.run_json_command("showq", user="alice"))["idle"][0]["name"] == "secret"


async def test_showbf_has_two_lines_and_then_five_or_six_fields(busy_cluster):
    header, blank, *rows = (await busy_cluster.run_command("showbf", user="dave")).splitlines()
    assert header == "backfill window (user: 'dave' group: 'staff' partition: ALL) Fri Jan 15 08:01:00"
    assert blank == ""
    assert rows == ["  6 procs available for      00:59:00", "  2 procs available with no timelimit"]


async def test_showbf_options_filter_the_windows(busy_cluster):
    assert (await busy_cluster.run_command("showbf -d 2:00:00")).splitlines()[2:] == [
        "  2 procs available with no timelimit"
    ]
    assert (await busy_cluster.run_command("showbf -r 3")).splitlines()[2:] == ["  6 procs available for      00:59:00"]
    assert (await busy_cluster.run_command("showbf -n 2")).splitlines()[2:] == ["  6 procs available for      00:59:00"]
    for line in ("showbf -f slow", "showbf -m '>=9000'", "showbf -M 9000", "showbf -p other"):
        assert (await busy_cluster.run_command(line)).splitlines()[2:] == ["no procs available"]
    rows = [row.split() for row in (await busy_cluster.run_command("showbf -S")).splitlines()[3:]]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("n1", "1", "00:59:00"), ("n2", "3", "00:59:00"), ("n3", "2", "INFINITY"),
    ]  # fmt: skip


async def test_showres_lists_jobs_and_reservations(busy_cluster):
    assert (await busy_cluster.run_command("showres")).splitlines()[4:] == [
        "1                    Job R   -00:01:00    00:59:00     1:00:00    1/3    Fri Jan 15 08:00:00",
        "2                    Job R   -00:01:00    00:09:00    00:10:00    1/1    Fri Jan 15 08:00:00",
        "3                    Job I    00:59:00  1:02:59:00  1:02:00:00    2/8    Fri Jan 15 09:00:00",
        "debug.0.0           User -    00:00:00    INFINITY    INFINITY    1/2    Fri Jan 15 08:01:00",
        "",
        "4 reservations located",
    ]


async def test_showres_by_node_has_four_header_lines_eleven_fields_and_a_footer(busy_cluster):
    lines = (await busy_cluster.run_command("showres -n")).splitlines()
    rows = [line.split() for line in lines[4:-1]]
    assert {len(row) for row in rows} == {11}
    assert [(row[0], row[2]) for row in rows] == [
        ("n1", "1"), ("n1", "3"), ("n2", "2"), ("n2", "3"), ("n3", "debug.0.0"),
    ]  # fmt: skip
    assert rows[-1][6] == "INFINITE"
    assert lines[-1] == "5 nodes reserved"


async def test_showstart_begins_with_mauis_four_lines(busy_cluster):
    assert (await busy_cluster.run_command("showstart 3")).splitlines()[:4] == [
        "job 3 requires 8 procs for 1:02:00:00",
        "Earliest start in         00:59:00 on Fri Jan 15 09:00:00",
        "Earliest completion in  1:02:59:00 on Sat Jan 16 11:00:00",
        "Best Partition: DEFAULT",
    ]


async def test_checkjob_has_mauis_fields(busy_cluster):
    pending_report = await busy_cluster.run_command("checkjob 3")
    assert "checking job 3\n\nState: Idle\n" in pending_report
    assert "Creds:  user:alice  group:chem  account:grant  class:batch  qos:DEFAULT\n" in pending_report
    assert "WallTime: 00:00:00 of 1:02:00:00\n" in pending_report
    assert "Reservation '3' (00:59:00 -> 1:02:59:00  Duration: 1:02:00:00)\nPE:  8.00" in pending_report
    assert "Allocated Nodes:\n[n1:3]\n" in await busy_cluster.run_command("checkjob 1.head")
    assert "Holds:    User" in await busy_cluster.run_command("checkjob 5")
    assert re.search(r"^n1 +rejected : ", await busy_cluster.run_command("checkjob -v 3"), re.MULTILINE)
    (line,) = (await busy_cluster.run_command("checkjob -A 2")).splitlines()
    assert line.startswith("NAME=2;STATE=Running;UNAME=bob;GNAME=bio;ACCOUNT=[NONE];RCLASS=batch;WCLIMIT=600;")


async def test_checknode_shows_how_long_a_node_has_been_in_its_state(busy_cluster):
    text = await busy_cluster.run_command("checknode n1")
    assert "State:   Running  (in current state for 00:01:00)\n" in text
    assert "Configured Resources: PROCS: 4  MEM: 8192M" in text
    assert "Dedicated  Resources: PROCS: 3\n" in text
    assert "  Job '3'(x4)  00:59:00 -> 1:02:59:00 (1:02:00:00)\nJobList:  1\n" in text
    busy_cluster.server.set_node("n1", state="offline")
    await busy_cluster.harness.run_iteration()
    await busy_cluster.harness.advance_time(10)
    assert "State:   Drained  (in current state for 00:00:10)" in await busy_cluster.run_command("checknode n1")


async def test_diagnose_n_has_cores_in_column_3_and_classes_in_column_13(busy_cluster):
    lines = (await busy_cluster.run_command("diagnose -n")).splitlines()
    assert lines[2] == ""
    rows = [line.split() for line in lines[3:6]]
    assert [(row[0], row[2], row[12], row[14]) for row in rows] == [
        ("n1", "1:4", "[batch_1:4]", "[fast]"),
        ("n2", "3:4", "[batch_3:4]", "[fast]"),
        ("n3", "4:4", "[batch_4:4]", "[fast]"),
    ]
    assert lines[-1] == "Total Nodes: 3  (Active: 2  Idle: 1  Down: 0)"


async def test_diagnose_g_has_maxjob_first_under_limits(busy_cluster):
    _, header, _, *rows = (await busy_cluster.run_command("diagnose -g")).splitlines()
    assert header.split()[:2] == ["Name", "Priority"]
    (chem,) = (row for row in rows if row.startswith("chem"))
    assert chem[header.index("Limits") :] == "MAXJOB=20 MAXPROC=30,50"
    assert "domain_users" in [row.split()[0] for row in rows]
    assert "In use:  JOB=1 PROC=3" in await busy_cluster.run_command("diagnose -g chem -v")


async def test_diagnose_r_has_its_indented_lines_in_order(busy_cluster):
    lines = (await busy_cluster.run_command("diagnose -r --host=localhost --keyfile=/nowhere")).splitlines()
    assert lines[3].split()[:2] == ["debug.0.0", "User"]
    assert lines[4:9] == [
        "    Flags: STANDINGRES",
        "    ACL: RES==debug.0= CLASS==short+ ",
        "    CL:  RES==debug.0 ",
        "    Task Resources: PROCS: 2",
        "    Attributes (HostList='n3')",
    ]


async def test_diagnose_p_splits_priority_into_components(busy_cluster):
    lines = (await busy_cluster.run_command("diagnose -p")).splitlines()
    assert lines[2].startswith("Job                    PRIORITY*   Cred( User)    FS( User)  Serv(QTime)   Res( Proc)")
    assert lines[5] == "3                            17     0.0(  0.0)   0.0(  0.0)   5.9(  1.0)  94.1( 16.0)"


async def test_diagnose_f_shows_usage_and_targets(busy_cluster):
    await busy_cluster.harness.advance_time(240)
    text = await busy_cluster.run_command("diagnose -f user")
    assert "USER\n-------------\nalice            75.00 -------   75.00\n" in text
    assert "\nbob              25.00  25.00    25.00\n" in text
    assert "GROUP" not in text


async def test_diagnose_q_names_the_limit_and_its_usage(busy_cluster):
    text = await busy_cluster.run_command("diagnose -q")
    assert "job 4 violates active HARD MAXJOB limit of 1 for user bob  (R: 1, U: 1)\n" in text
    assert "job 5 is blocked" in text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("diagnose -j", r"^3 +Idle ALL +8 DEF +1:02:00:00 1 +8 +alice +chem +grant "),
        ("diagnose -j 2", r"^Total Jobs: 1  Active Jobs: 1$"),
        ("diagnose -u", r"^bob +5 .* 25.00  MAXJOB=1$"),
        ("diagnose -a", r"^grant +0 "),
        ("diagnose -c", r"^batch +0 "),
        ("diagnose -Q", r"^high +10 .* PREEMPTOR "),
        ("diagnose -t", r"^DEFAULT +12 +12 100.00% +4 +33.33%$"),
        ("diagnose -s", r"^    SRAttributes .* Days: ALL\)$"),
        ("showstats", r"^Current Active/Total Procs: +4/12 +\(33.333%\)$"),
        ("showstats -u", r"^alice +1 +3 +2.95 ----"),
        ("showstats -n", r"^ +n1 +100.00% +75.00% +Running$"),
        ("showconfig", r"^BACKFILLPOLICY\[0\] +FIRSTFIT$"),
        ("showconfig", r"^users.bob.limits.jobs.hard +1$"),
        ("schedctl -l poll", r"^server.poll_interval +30$"),
    ],
)
async def test_each_report_contains_its_expected_row(busy_cluster, line, expected):
    assert re.search(expected, await busy_cluster.run_command(line), re.MULTILINE)


async def test_showstats_counts_finished_jobs(busy_cluster):
    await busy_cluster.harness.advance_time(600)
    assert re.search(r"Successful/Completed Jobs: +1/1 ", await busy_cluster.run_command("showstats"))
    (row,) = (await busy_cluster.run_command("showstats -u bob")).splitlines()[4:]
    assert row.split()[:6] == ["bob", "1", "1", "0.16", "1", "100.00"]
    assert len(row.split()) == 16


@pytest.mark.parametrize(
    "line",
    ["checkjob 99", "checkjob 3.elsewhere", "checknode n9", "showstart 99", "showres nothing", "diagnose -u nobody"],
)
async def test_a_query_for_an_unknown_object_fails(busy_cluster, line):
    assert "cannot locate" in await busy_cluster.run_failing_command(line)


async def test_control_characters_in_job_and_node_attributes_are_escaped(cli_harness):
    cli_harness.server.add_nodes(1)
    cli_harness.server.submit(name="a\x1b[2Jb\nState: Running", account="caf\udce9", hold="u")
    cli_harness.server.set_node("n1", attributes={"note": "\x1b]0;owned\x07"})
    await cli_harness.start_daemon()
    for command_line in (
        "checkjob 1",
        "checkjob -A 1",
        "checkjob 1 --json",
        "diagnose -j",
        "diagnose -n",
        "checknode n1",
    ):
        assert all(line.isprintable() for line in (await cli_harness.run_command(command_line)).split("\n"))
    assert r"JobName: a\x1b[2Jb\nState: Running" in await cli_harness.run_command("checkjob 1")
    assert r"'\x1b[2J'" in await cli_harness.run_failing_command("checkjob '\x1b[2J'")
