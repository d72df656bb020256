"""A partially parsed value is never reported as applied."""

import pytest

from schedd.config.load import ConfigError, DirectiveStatus, load_with_diagnostics
from tests.config.test_documentation import read_first_column

FAIRSHARE_LINES = "FSPOLICY DEDICATEDPS\nFSUSERWEIGHT 1\n"


def get_only_error(path):
    with pytest.raises(ConfigError) as raised:
        load_with_diagnostics(path)
    [diagnostic] = [diagnostic for diagnostic in raised.value.diagnostics if diagnostic.status is DirectiveStatus.ERROR]
    return diagnostic


@pytest.mark.parametrize(
    ("line", "parsed"),
    [
        ("FSDECAY 0,8", "0"),
        ("FSDECAY 0.8%", "0.8"),
        ("FSDEPTH 7.5", "7"),
        ("FSINTERVAL 24h", "24"),
        ("FSINTERVAL 24 hours", "24"),
        ("FSINTERVAL 1-12:00:00", "3600 seconds"),
        ("FSINTERVAL 1:00:00:00:30", "86400 seconds"),
        ("PROCWEIGHT 1,000", "1"),
        ("PROCWEIGHT 1 000", "1"),
        ("BACKFILLPOLICY FIRSTFIT BESTFIT", "FIRSTFIT"),
        ("NODEAVAILABILITYPOLICY COMBINED\nRESOURCELIMITPOLICY MEM:EXTENDEDVIOLATION:CANCEL:5m", "5"),
        ("USERCFG[ann] FSTARGET=25,5+", "25"),
        ("USERCFG[ann] MAXPROC=2k", "2"),
        ("USERCFG[ann] MAXPROC=4, 8", "4"),
        ("USERCFG[ann] MAXPROC=4,8,16", "8"),
        ("USERCFG[ann] QDEF=low,high", "low"),
        ("NODECFG[n1] MAXLOAD=4,5", "4"),
        ("SRCFG[r] HOSTLIST=n1 RESOURCES=PROCS:2;MEM:1.5G", "PROC:2;MEM:1"),
    ],
)
def test_a_partly_read_maui_value_is_an_error_that_names_the_part(write_file, line, parsed):
    diagnostic = get_only_error(write_file("maui.cfg", FAIRSHARE_LINES + line))
    assert diagnostic.line == 3 + line.count("\n")
    assert f"which gives {parsed}; write " in diagnostic.note


@pytest.mark.parametrize("line", read_first_column("### Partially parsed values"))
def test_the_documented_examples_are_errors(write_file, line):
    assert get_only_error(write_file("maui.cfg", FAIRSHARE_LINES + line)).text == line


@pytest.mark.parametrize("text", ["FSDECAY 0,8", f"{FAIRSHARE_LINES}FSDECAY 0,8\nFSDECAY 0.8"])
def test_a_partly_read_value_without_effect_is_not_an_error(load_maui_text, text):
    assert [diagnostic.status for diagnostic in load_maui_text(text).diagnostics if "0,8" in diagnostic.text] == [
        DirectiveStatus.INEFFECTIVE
    ]


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("sched_config", "max_starve: 24 hours"),
        ("sched_config", "unknown_shares: 1 000"),
        ("sched_config", "ignore_queue: test debug"),
        ("sched_config", "round_robin: 0,5 ALL"),
        ("sched_config", "sort_by: shortest_job_first ALL longest_job_first"),
        ("sched_config", 'node_sort_key: "ncpus HIGH unused mem LOW" ALL'),
        ("holidays", "YEAR 2027,2028"),
        ("holidays", "YEAR 2027\nweekday 0600 0530 PM"),
        ("dedicated_time", "04/15/2027 01:00 04/15/2027 03:30 PM"),
        ("resource_group", "ann 1 root 1 000"),
    ],
)
def test_a_partly_read_pbs_sched_value_is_an_error(write_file, file_name, text):
    base = "fair_share: true ALL\nhelp_starving_jobs: true ALL\nstrict_fifo: true prime\n"
    path = write_file("sched_config", base)
    write_file(file_name, base + text if file_name == "sched_config" else text)
    diagnostic = get_only_error(path)
    assert (diagnostic.file.name, diagnostic.text) == (file_name, text.split("\n")[-1])
    assert diagnostic.note.startswith("only part of ")
