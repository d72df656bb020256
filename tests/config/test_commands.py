import json
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import trio
from click.testing import CliRunner

from schedd.cli.config import config_group
from schedd.cli.config_lint import lint_config
from schedd.config.load import DirectiveStatus, load_config, load_with_diagnostics
from schedd.config.settings import Config
from schedd.mock import MockServer
from tests.interop.maui_cases import generate_site
from tests.interop.maui_runs import run_schedd
from tests.support.builders import NOW, make_config, make_job, make_node, make_snapshot

PROJECT_ROOT = Path(__file__).parents[2]
EXAMPLE = (PROJECT_ROOT / "conf/schedd.toml").read_text()
UNCOMMENTED = re.sub(r"^# (\[|\w+ = )", r"\1", EXAMPLE, flags=re.MULTILINE)
EDGE_CASE_MAUI = """
SYSCFG PLIST=
USERCFG[a."b"] MAXJOB=-1 QLIST=x&
QOSCFG[x] QFLAGS=IGNALL:PREEMPTOR XFTARGET=2.5
NODEALLOCATIONPOLICY PRIORITY
NODECFG[n1.example.org] PRIORITYF=-0.001*AMEM GRES=tape:2
RESERVATIONQOSLIST[0] x
RESOURCELIMITPOLICY MEM:ALWAYS:CANCEL
SRCFG[r] HOSTLIST=n[12] PERIOD=WEEK WENDTIME=2:00:00:00 USERLIST=!a
SRCFG[r] PROCLIMIT=60 FLAGS=OWNERPREEMPT OWNER=USER:a
"""


def invoke_config(*arguments):
    return CliRunner().invoke(config_group, list(map(str, arguments)), catch_exceptions=False)


def test_check_reports_the_status_of_every_line_and_exits_0_for_ineffective_ones(write_file):
    path = write_file("maui.cfg", "JOBNODEMATCHPOLICY EXACTNODE\nRESDEPTH 3\n\nFSPOLICY PSDEDICATED")
    result = invoke_config("check", path)
    assert result.exit_code == 0
    assert result.output.replace(f"{path.parent}/", "").splitlines() == [
        "maui.cfg:1: applied: JOBNODEMATCHPOLICY EXACTNODE",
        "maui.cfg:2: unneeded: RESDEPTH 3: schedd has no fixed-size tables",
        "maui.cfg:4: dead: FSPOLICY PSDEDICATED: Maui has no value PSDEDICATED; write DEDICATEDPS",
        "maui.cfg: 1 applied, 1 unneeded, 1 dead",
    ]


@pytest.mark.parametrize("action", ["check", "convert"])
def test_a_line_that_cannot_be_applied_exits_2_with_its_number(write_file, action):
    result = invoke_config(action, write_file("maui.cfg", "DEFERCOUNT 3\nAMCFG[bank] TYPE=GOLD"))
    assert result.exit_code == 2
    assert "maui.cfg:2: error: AMCFG[bank] TYPE=GOLD" in result.stderr


def test_check_prints_json(write_file):
    report = json.loads(invoke_config("check", "--json", write_file("maui.cfg", "DEFERCOUNT 3\nBANKTYPE GOLD")).stdout)
    assert (report["ok"], len(report["errors"])) == (False, 1)
    assert [(line["line"], line["verdict"]) for line in report["lines"][:2]] == [(1, "applied"), (2, "error")]
    assert json.loads(invoke_config("check", "--json", write_file("a.toml", "")).stdout)["ok"]


def test_a_files_control_characters_do_not_reach_the_terminal(write_file):
    assert "\x1b" not in invoke_config("check", write_file("sched_config", "\x1b[2J true")).output


async def test_check_with_a_server_warns_of_settings_that_do_not_match_the_cluster(write_file, nursery):
    server = MockServer("torque-2.5")
    server.add_nodes(2, properties=["ib"])
    server.set_queue("gpu", {"resources_default.neednodes": "tesla"})
    server.set_queue("mpi", {"resources_default.neednodes": "ib"})
    port = await nursery.start(server.serve_tcp, 0)
    text = "SRCFG[a] HOSTLIST=x1\nSRCFG[b] TASKCOUNT=3\nSRCFG[c] HOSTLIST=n1\n"
    text += "NODECFG[n3] MAXJOB=1\nUSERCFG[u] PLIST=p"
    arguments = ("check", "--json", "--server", f"127.0.0.1:{port}", write_file("maui.cfg", text))
    result = await trio.to_thread.run_sync(invoke_config, *arguments)
    assert result.exit_code == 0
    assert json.loads(result.stdout)["warnings"] == [
        "the server has no node n3",
        "no node is in the partition p",
        "the reservation a matches no node",
        "the reservation b gets only 2 of its 3 tasks",
        "no node can serve the queue gpu, which needs features tesla",
    ]


def test_check_resolves_node_names_like_the_planner():
    cluster = make_snapshot(
        [make_node("n1"), make_node("N2.lab"), make_node("big[0]", host="big")], [make_job(1)]
    ).cluster
    for name in ("n1.example.org", "n2", "big"):
        settings = make_config(nodes={name: {"max_jobs": 1}}, queues={"batch": {"hosts": [name]}})
        assert list(lint_config(settings, cluster)) == []
    assert list(lint_config(make_config(nodes={"n2.elsewhere": {}}), cluster)) == [
        "the server has no node n2.elsewhere"
    ]


@pytest.fixture(params=["example", "edge_cases", "native", "pbs_sched"])
def source_path(request, write_file):
    write_file("holidays", "YEAR 2027\nweekday 0600 1730\n1 Jan 1")
    write_file("dedicated_time", "3/15/2027 12:00 3/15/2027 15:30")
    write_file("resource_group", "chem 1 root 3\nann.b 2 chem 1")
    return {
        "example": PROJECT_ROOT / "conf/maui.cfg",
        "edge_cases": write_file("maui.cfg", EDGE_CASE_MAUI),
        "native": write_file("site.toml", UNCOMMENTED.replace('policy = "urgency"', "")),
        "pbs_sched": write_file("sched_config", "fair_share: true non_prime\ndedicated_prefix: ded"),
    }[request.param]


def test_converted_files_load_as_the_same_configuration(write_file, source_path):
    assert load_config(write_file("converted.toml", invoke_config("convert", source_path).stdout)) == load_config(
        source_path
    )


def test_mauis_log_file_which_the_service_could_not_open_is_not_converted(write_file, tmp_path):
    (tmp_path / "log").mkdir()
    source = write_file("maui.cfg", "LOGFILE maui.log")
    assert load_config(source).log.file
    assert load_config(write_file("converted.toml", invoke_config("convert", source).stdout)).log.file is None


@pytest.mark.parametrize("seed", range(20))
def test_a_converted_random_site_gets_the_same_plan(tmp_path, write_file, seed):
    def load_converted(path):
        return replace(
            load_with_diagnostics(path),
            config=load_config(write_file("converted.toml", invoke_config("convert", path).stdout)),
        )

    def compute_decisions(read_config):
        plan, decisions = run_schedd(generate_site(seed, NOW), tmp_path / "site", NOW, read_config)
        return decisions, plan.priority.tolist(), list(plan.iterate_pending_jobs())

    assert compute_decisions(load_converted) == compute_decisions(load_with_diagnostics)


def test_converted_files_state_every_value(source_path):
    def find_omitted_keys(model, table):
        for name, value in model:
            if hasattr(value, "model_fields_set") and isinstance(table.get(name, {}), dict):
                yield from find_omitted_keys(value, table.get(name, {}))
            elif isinstance(value, dict):
                for key, entry in value.items():
                    yield from find_omitted_keys(entry, table[name][key]) if hasattr(entry, "model_fields_set") else ()
            elif name not in table and value not in (None, ()):
                yield name

    config = load_config(source_path)
    unused = {"urgency": Config().urgency, "sorted": Config().sorting}
    del unused[config.scheduling.order if config.scheduling.order in unused else "urgency"]
    allowed = {name for section in (*unused.values(), Config().urgency) for name, _ in section}
    assert set(find_omitted_keys(config, tomllib.loads(invoke_config("convert", source_path).stdout))) <= allowed


def test_the_example_toml_equals_and_documents_the_defaults(write_file):
    assert load_config(PROJECT_ROOT / "conf/schedd.toml") == Config()
    example_config = load_config(write_file("site.toml", UNCOMMENTED))
    assert example_config.server.model_copy(update={"address": None}) == Config().server
    assert (example_config.log, example_config.scheduling, example_config.deferral) == (
        Config().log,
        Config().scheduling,
        Config().deferral,
    )


def test_the_example_maui_cfg_has_no_ineffective_line():
    assert DirectiveStatus.INEFFECTIVE not in {
        diagnostic.status for diagnostic in load_with_diagnostics(PROJECT_ROOT / "conf/maui.cfg").diagnostics
    }


def test_the_settings_page_is_current():
    page = (PROJECT_ROOT / "docs/settings.md").read_text()
    assert page == invoke_config("reference").stdout, "run: schedd config reference > docs/settings.md"
    assert "| None |" not in page, "every setting needs a docstring"
