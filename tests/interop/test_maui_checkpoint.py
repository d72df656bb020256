"""Migration from a real Maui on a real TORQUE, with the state files that Maui wrote."""

import re
import shlex
import time

from schedd.config.load import load_with_diagnostics
from schedd.config.maui.state import read_maui_state
from schedd.daemon.state_store import open_state_store
from schedd.model.jobs import shorten_job_id
from schedd.model.nodes import Node
from schedd.model.requests import make_amounts
from schedd.model.reservations import AccessRule
from schedd.model.snapshot import Snapshot
from schedd.model.state import JobOverride, SchedulerState
from schedd.model.units import FOREVER
from tests.interop.daemon import SandboxedDaemon
from tests.interop.sandbox import wait_until

CONFIG = """
RMPOLLINTERVAL 1
CHECKPOINTINTERVAL 1
FSPOLICY DEDICATEDPS
QOSCFG[high] PRIORITY=5
USERCFG[DEFAULT] QLIST=high
SRCFG[weekly] HOSTLIST=n1 PERIOD=WEEK WSTARTTIME=0:00:01 WENDTIME=0:00:02 USERLIST=user1:user2
"""
PARTITIONS = "NODECFG[n1] PARTITION=east\nNODECFG[n2] PARTITION=east\nNODECFG[n3] PARTITION=west\n"


def wait_for_text(directory, file_pattern, text_pattern):
    def has_text():
        return any(re.search(text_pattern, path.read_text()) for path in directory.glob(file_pattern))

    wait_until(has_text, f"{text_pattern!r} in {file_pattern}")


def stop_maui(maui):
    maui.get_command_output("schedctl", "-k")
    maui.process.wait_for_exit()


def test_the_readme_migration_keeps_holds_priorities_reservations_and_usage(start_maui, torque, sandbox):
    maui = start_maui(CONFIG)
    config_path = maui.home / "maui.cfg"
    running = torque.submit_job("-l", "walltime=600", "-A", "my grant#2")
    torque.wait_until_running(running)
    # Maui defers this job with a message that ends in a newline.
    deferred = torque.submit_job("-l", "mem=9000gb", user="user2")
    wait_for_text(maui.home / "stats", "FS.*", r"my grant#2 +[1-9]")
    wait_for_text(maui.home, "maui.ck", r'Messages="[^"]*\n"')
    torque.run_qmgr("set queue batch started = false")
    batch_held, doubly_held, plain, with_qos, prioritized = (
        torque.submit_job("-l", "nodes=1:ppn=4,walltime=600", user=user)
        for user in ("user1", "user2", "user1", "user2", "user1")
    )
    torque.run_command("qhold", doubly_held, user="user2")
    wait_for_text(maui.home, "maui.ck", rf"JOB +{shorten_job_id(prioritized)} ")
    maui.get_command_output("sethold", "-b", shorten_job_id(batch_held))
    maui.get_command_output("sethold", "-s", shorten_job_id(doubly_held))
    maui.get_command_output("setqos", "high", shorten_job_id(with_qos))
    maui.get_command_output("setspri", "10", shorten_job_id(prioritized))
    maui.get_command_output("setspri", "-r", "5", shorten_job_id(deferred))
    idle_node, reserved_node = (
        name for name in torque.list_nodes() if name not in torque.get_job(running)["exec_host"]
    )
    maui.get_command_output("setres", "-n", "repair", "-d", "1:00:00", reserved_node)

    assert "error" not in sandbox.run_command("schedd", "config", "check", config_path).stdout
    assert (
        "state_imported" in sandbox.run_command("schedd", "run", "--config", config_path, "--dry-run", "--once").stdout
    )
    sandbox.run_command("schedd", "install", "--config", config_path, "--root", "/run/install")
    unit = sandbox.run_command("cat", "/run/install/etc/systemd/system/schedd.service").stdout
    stop_maui(maui)
    torque.run_command("qrls", doubly_held, user="user2")
    torque.run_qmgr("set queue batch started = true")

    # The sandbox has no systemd: run the unit's commands with the users and the capability that it specifies.
    sandbox.run_shell("install -d -o oper /run/schedd")
    sandbox.run_command(*shlex.split(re.search(r"^ExecStartPre=-\+(.*)", unit, re.MULTILINE)[1]))
    run_arguments = shlex.split(re.search(r"^ExecStart=.* run (.*)", unit, re.MULTILINE)[1])
    daemon = SandboxedDaemon(sandbox, *run_arguments, user="oper", capabilities=["net_bind_service"])
    daemon.wait_for_event("state_imported")
    assert torque.wait_until_running(prioritized)["exec_host"].startswith(idle_node)
    for job_id in (batch_held, doubly_held):
        torque.wait_for_comment(job_id, "hold")
    assert torque.get_job(plain)["job_state"] == "Q"
    assert "repair.0" in daemon.get_command_output("showres")
    daemon.process.stop_process()
    with open_state_store(sandbox.get_home("oper") / "state") as store:
        assert store.saved_state.job_overrides[with_qos] == JobOverride(qos="high")
        assert store.saved_state.job_overrides[deferred] == JobOverride(priority_offset=5)
        assert plain not in store.saved_state.job_overrides
        assert sum(window["account:my grant#2"].raw for window in store.saved_state.usage.values()) >= 1


def test_reservations_of_every_kind_keep_the_nodes_that_maui_reported(start_maui, torque):
    maui = start_maui(CONFIG + PARTITIONS)
    wait_for_text(maui.home, "maui.ck", r"NODE +n3 ")
    arguments_by_name = {
        "anchored": ("^n1$",),
        "substring": ("2",),
        "range": ("n[23]",),
        "all": ("ALL",),
        "tasks": ("TASKS==2",),
        "feature": ("-f", "fast", "ALL"),
        "west": ("-p", "west", "ALL"),
        "east": ("-p", "east", "n"),
        "cores": ("-r", "PROCS=2:MEM=10", "n2"),
        "memory": ("-r", "MEM=10", "n2"),
        "access": ("-u", "user1-,!user2,oper^", "-g", "user1*", "-a", "grant", "n2"),
        'a"quote': ("n1",),
    }
    expected_nodes = {}
    for day, (name, arguments) in enumerate(arguments_by_name.items(), 1):
        output = maui.get_command_output("setres", "-n", name, "-s", f"+{day}:00:00:00", "-d", "1:00:00", *arguments)
        expected_nodes[f"{name}.0"] = set(re.findall(r"^(n\d):\d", output, re.MULTILINE))
    maui.get_command_output("setres", "-s", "+90:00:00:00", "n3")
    stop_maui(maui)

    loaded = load_with_diagnostics(maui.home / "maui.cfg")
    snapshot = Snapshot.create_empty().apply_updates(
        nodes=[Node(name, make_amounts(cores=4)) for name in torque.list_nodes()]
    )
    changes, _ = read_maui_state(loaded.maui_files, loaded.config, int(time.time())).build_changes(snapshot)
    reservations = SchedulerState().apply_changes(changes).reservations
    actual_nodes = {name: set(dict(reservation.nodes)) for name, reservation in reservations.items()}
    assert actual_nodes == expected_nodes | {"SYSTEM.0": {"n3"}}
    assert reservations["SYSTEM.0"].intervals[0][1] == FOREVER
    assert reservations["cores.0"].nodes == (("n2", make_amounts(cores=2, memory=10 << 20)),)
    assert reservations["memory.0"].nodes == (("n2", make_amounts(memory=10 << 20)),)
    assert reservations["access.0"].access == (
        AccessRule("user", "user1", affinity=-1),
        AccessRule("user", "user2", "deny"),
        AccessRule("group", "user1", "require"),
        AccessRule("account", "grant"),
    )
