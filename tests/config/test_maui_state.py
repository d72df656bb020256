import pytest

from schedd.config.load import ConfigError
from schedd.config.maui.state import read_maui_state
from schedd.model.jobs import Job, JobCredentials, JobState
from schedd.model.nodes import Node
from schedd.model.requests import Chunk, ResourceRequest, make_amounts
from schedd.model.reservations import AccessRule
from schedd.model.snapshot import Snapshot
from schedd.model.state import FairshareCharge, JobOverride, SchedulerState
from schedd.model.units import FOREVER

WINDOW = 1_800_057_600
NOW = WINDOW + 100
DAY = 86400


@pytest.fixture
def import_state(load_maui_text):
    def import_files(text="", jobs=()):
        result = load_maui_text(f"FSPOLICY DEDICATEDPS\nFSINTERVAL 24:00:00\nFSDEPTH 2\n{text}")
        nodes = [Node(name, make_amounts(cores=4)) for name in ("n1", "n2", "n10")]
        snapshot = Snapshot.create_empty().apply_updates(nodes=nodes, jobs=jobs)
        changes, notes = read_maui_state(result.maui_files, result.config, NOW).build_changes(snapshot)
        return SchedulerState().apply_changes(changes), notes

    return import_files


def make_job(name, qos="", **fields):
    return Job(
        f"{name}.head", JobCredentials("ann", qos=qos), ResourceRequest((Chunk(1, make_amounts(cores=1)),)), **fields
    )


def format_job_record(name, hold=0, priority=0, extra_attributes=""):
    return f'JOB {name:>20} {NOW} <job AWDuration="0" Hold="{hold}" {extra_attributes} SysPrio="{priority}"></job>\n'


def format_reservation_record(name, hosts, node_count, acl="", resources="PROCS=[ALL]", end=NOW + 900, flags=32):
    return (
        f'RESERVATION {name} {NOW} <res ACL="RES=%=r=;{acl}" HostExp="{hosts}" MaxTasks="0" Name="{name}" '
        f'NodeCount="{node_count}" Resources="{resources}" endtime="{end}" '
        f'flags="{flags}" starttime="{NOW - 900}"></res>\n'
    )


def test_history_comes_from_the_windows_that_still_count(import_state, write_file):
    write_file(f"old/FS.{WINDOW}", "# Header\r\n\r\nuser  ann  10.5\r\nclass batch 10.5\r\nsched junk 30\r\n")
    write_file(f"old/FS.{WINDOW - DAY}", "user bob 7\nacct lab 7")
    write_file(f"old/FS.{WINDOW - 2 * DAY}", "user bob 1000")
    write_file(f"old/FS.{WINDOW - 3600}", "user bob 1000")
    state, notes = import_state("STATDIR old")
    assert state.usage == {
        WINDOW: {
            "user:ann": FairshareCharge(10.5, 10.5),
            "queue:batch": FairshareCharge(10.5, 10.5),
            "total": FairshareCharge(30, 30),
        },
        WINDOW - DAY: {
            "user:bob": FairshareCharge(7, 7),
            "account:lab": FairshareCharge(7, 7),
            "total": FairshareCharge(7, 7),
        },
    }
    assert "another FSINTERVAL" in notes[0]


def test_a_site_without_state_starts_empty(import_state):
    state, [note] = import_state()
    assert state == SchedulerState()
    assert "no history" in note


@pytest.mark.parametrize("content", ["user ann", "user ann nan", "user ann -1", "moon ann 1", b"\0\0\0"])
def test_unreadable_history_is_an_error(import_state, write_file, content):
    write_file(f"stats/FS.{WINDOW}", content)
    with pytest.raises(ConfigError, match=f"FS.{WINDOW}"):
        import_state()


def test_a_history_path_that_is_not_a_directory_is_an_error(import_state, write_file):
    write_file("stats", "")
    with pytest.raises(ConfigError, match="cannot list"):
        import_state()


def test_holds_priorities_and_qos_are_imported_for_pending_jobs(import_state, write_file):
    records = [
        format_job_record("1", hold=8),
        format_job_record("2", priority=7),
        format_job_record("3[1]", priority=1_999_999_980),
        format_job_record("4", extra_attributes='QOSReq="high"'),
        format_job_record("5", hold=4),
        format_job_record("6", hold=2),
        format_job_record("7", hold=16, extra_attributes='QOSReq="high"'),
        format_job_record("8", hold=8),
    ]
    write_file("maui.ck", "".join(records))
    jobs = [
        *map(make_job, ["1", "2", "3[1]", "4", "5"]),
        make_job("6", state=JobState.HELD, holds="u"),
        make_job("7", "high"),
    ]
    assert import_state(jobs=jobs)[0].job_overrides == {
        "1.head": JobOverride(held_by="maui"),
        "2.head": JobOverride(system_priority=7),
        "3[1].head": JobOverride(priority_offset=-20),
        "4.head": JobOverride(qos="high"),
        "5.head": JobOverride(held_by="maui"),
        "6.head": JobOverride(held_by="maui"),
    }


def test_admin_reservations_keep_their_nodes_times_and_access(import_state, write_file):
    records = [
        format_reservation_record("course.0", "n1", 2, acl="USER=%=ann+:%=bob-;GROUP=%=chem+!;", flags=40),
        format_reservation_record("chosen.0", "n1|n2", 2, resources="PROCS=2;MEM=1"),
        format_reservation_record("SYSTEM.0", "ALL", 3, end=NOW - 900 + 10**8),
        format_reservation_record("over.0", "ALL", 3, end=NOW - 1),
        format_reservation_record("lost.0", "gone", 1),
    ]
    write_file("saved.ck", "".join(records))
    state, notes = import_state("CHECKPOINTFILE saved.ck")
    course, chosen, system = state.reservations.values()
    assert (course.intervals, course.nodes, course.by_name) == (
        ((NOW - 900, NOW + 900),),
        (("n1", ()), ("n10", ())),
        True,
    )
    assert course.access == (
        AccessRule("user", "ann"),
        AccessRule("user", "bob", affinity=-1),
        AccessRule("group", "chem", "deny"),
    )
    assert dict(chosen.nodes) == dict.fromkeys(["n1", "n2"], make_amounts(cores=2, memory=1 << 20))
    assert (system.intervals[0][1], len(system.nodes), system.access) == (FOREVER, 3, ())
    assert "lost.0 matches no node" in notes[-1]


@pytest.mark.parametrize(
    "message",
    [
        "no reservation for job '1'\n",
        "first line\n\nJOB 9 was rejected\nlast line",
        "the server said: 'bad \"name\" <here>'",
        'quoted" Hold="0" SysPrio="900" QOSReq="other" and more',
        "",
    ],
)
def test_the_free_text_of_messages_changes_no_other_attribute(import_state, write_file, message):
    deferred = format_job_record("1", hold=24, priority=7, extra_attributes=f'Messages="{message}" QOSReq="high"')
    write_file(
        "maui.ck",
        deferred
        + format_job_record("2", hold=16, extra_attributes=f'Messages="{message}"')
        + format_job_record("3", hold=4),
    )
    assert import_state(jobs=map(make_job, "123"))[0].job_overrides == {
        "1.head": JobOverride(system_priority=7, qos="high", held_by="maui"),
        "3.head": JobOverride(held_by="maui"),
    }


def test_an_empty_checkpoint_is_reported(import_state, write_file):
    write_file("maui.ck", "")
    assert "maui.ck is empty" in import_state()[1][-1]


def test_a_truncated_message_does_not_consume_the_next_record(import_state, write_file):
    write_file(
        "maui.ck", format_job_record("1") + 'JOB 2 5 <job Hold="8" Messages="cut\n' + format_job_record("3", hold=8)
    )
    with pytest.raises(ConfigError, match=r"maui\.ck:2: .*truncated"):
        import_state()


def test_history_keeps_account_names_with_spaces_and_number_signs(import_state, write_file):
    write_file(
        f"stats/FS.{WINDOW}",
        "acct   my grant#2 7   20.500\nuser ann 41.000 # a comment\nsched batch 41.000\n",
    )
    assert import_state()[0].usage[WINDOW] == {
        "account:my grant#2 7": FairshareCharge(20.5, 20.5),
        "user:ann": FairshareCharge(41, 41),
        "total": FairshareCharge(41, 41),
    }


@pytest.mark.parametrize(
    ("expression", "node_count", "expected_nodes"),
    [
        ("2", 1, ["n2"]),
        ("0|2", 2, ["n2", "n10"]),
        ("n1", 1, ["n1"]),
        ("n1|n2", 3, ["n1", "n2", "n10"]),
        ("ALL", 1, ["n2"]),
        ("n", 2, ["n1", "n10"]),
    ],
)
def test_the_node_count_identifies_a_name_list_an_expression_or_a_partition(
    import_state, write_file, expression, node_count, expected_nodes
):
    write_file("maui.ck", format_reservation_record("r.0", expression, node_count))
    state, notes = import_state("NODECFG[n1] PARTITION=east\nNODECFG[n10] PARTITION=east\nNODECFG[n2] PARTITION=west")
    assert [name for name, _ in state.reservations["r.0"].nodes] == expected_nodes
    assert not any("r.0" in note for note in notes)


def test_a_reservation_of_memory_alone_leaves_the_cores_available(import_state, write_file):
    write_file("maui.ck", format_reservation_record("r.0", "n2", 1, resources="MEM=10"))
    assert import_state()[0].reservations["r.0"].nodes == (("n2", make_amounts(memory=10 << 20)),)


def test_reservation_details_missing_from_the_checkpoint_are_reported(import_state, write_file):
    acl = "USER=%=ann+^:%=bob+*;JFEATURE=%=PREEMPTEE+;"
    write_file("maui.ck", format_reservation_record('a"b.0', "n.", 2, acl=acl, resources="PROCS=2"))
    state, notes = import_state()
    assert state.reservations['a"b.0'].access == (AccessRule("user", "bob", "require"),)
    report = "\n".join(notes)
    assert "admits no job by USER=%=ann+^, JFEATURE=%=PREEMPTEE+" in report
    assert "one task of PROCS=2 on each node" in report
    assert "had 2 nodes in Maui and has 3 now" in report


@pytest.mark.parametrize(
    "content",
    ['JOB 1 5 <job Hold="8', 'RESERVATION a 5 <res Name="a"></res>', format_job_record("1", hold="x"), "prose"],
)
def test_a_corrupt_checkpoint_is_an_error(import_state, write_file, content):
    write_file("maui.ck", content)
    with pytest.raises(ConfigError, match=r"maui\.ck"):
        import_state()
