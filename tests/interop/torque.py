"""A real TORQUE cluster in a sandbox, from the installation (2.5 or 6.1) that TORQUE_PREFIX names.

To start one manually: `python -m tests.interop.torque [COMMAND...]`.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.interop.cluster import RealCluster, run_cluster_cli
from tests.interop.sandbox import HEAD, wait_until

HOMES = Path("/var/spool")
SERVER_DIRECTORIES = (
    "server_logs job_logs sched_logs sched_priv/accounting server_priv/jobs server_priv/queues "
    "server_priv/arrays server_priv/accounting server_priv/acl_svr server_priv/acl_hosts "
    "server_priv/acl_users server_priv/acl_groups server_priv/hostlist server_priv/disallowed_types "
    "server_priv/credentials"
)
MOM_DIRECTORIES = "aux mom_logs mom_priv/jobs"


@dataclass(frozen=True)
class TorqueNodeSpec:
    name: str
    cores: int = 4
    gpus: int = 0
    properties: tuple[str, ...] = ()

    def format_definition(self):
        gpus = [f"gpus={self.gpus}"] if self.gpus else []
        return " ".join([self.name, f"np={self.cores}", *gpus, *self.properties])


NODES = (
    TorqueNodeSpec("n1", properties=("fast",)),
    TorqueNodeSpec("n2", properties=("fast",)),
    TorqueNodeSpec("n3", gpus=2),
)


def count_slots_by_host(exec_host):
    """Count the core slots in `exec_host`, such as `n1/1+n1/0+n2/0` (2.5) or `n1/0,2-3+n2/0` (6.1)."""
    counts = Counter()
    for term in exec_host.split("+"):
        host, _, ranges = term.partition("/")
        for slot_range in ranges.split(","):
            first, _, last = slot_range.partition("-")
            counts[host] += int(last or first) - int(first) + 1
    return counts


class TorqueCluster(RealCluster):
    PREFIX_VARIABLE = "TORQUE_PREFIX"
    LIST_JOBS = ("qstat", "-f", "-t")
    LIST_NODES = ("pbsnodes", "-a")
    FINISHED_STATES = "C"
    START_COUNT_ATTRIBUTE = "start_count"

    def __init__(self, sandbox, prefix, nodes=NODES):
        super().__init__(sandbox, prefix)
        self.version = self.run_command("pbs-config", "--version").strip()
        self.has_trqauthd = (self.prefix / "sbin/trqauthd").exists()
        # Clients and trqauthd look for the server's name in the home that was compiled in.
        about = sandbox.run_command("pbs_server", "--about", check=False)
        self.home = Path(re.search(r"(?i)serverhome:\s*(\S+)", about.stdout + about.stderr)[1])
        self.run_command("mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "tmpfs", self.home)
        self._create_home(self.home, SERVER_DIRECTORIES)
        for node in nodes:
            sandbox.add_host(node.name)
            self._create_home(HOMES / node.name, MOM_DIRECTORIES)
            sandbox.write_file(HOMES / node.name / "mom_priv/config", self._format_mom_config())
        if self.has_trqauthd:
            self.trqauthd = sandbox.spawn_process("trqauthd", "-F")
            wait_until(lambda: "trqauthd" in self.run_command("ss", "--listening", "--unix"), "trqauthd to listen")
        self.start_server("-f", "-t", "create")
        self._create_queue()
        self.run_qmgr("set server keep_completed = 3600")
        # Nodes created with qmgr start offline, and `-t create` empties the nodes file, so write it and restart.
        self.stop_server()
        sandbox.write_file(self.home / "server_priv/nodes", "".join(f"{node.format_definition()}\n" for node in nodes))
        self.start_server()
        for node in nodes:
            self.start_mom(node.name)
        self.wait_for_nodes(len(nodes))

    def _create_home(self, home, directories):
        self.sandbox.run_shell(f"""
            umask 022
            mkdir -p {home}
            cd {home}
            mkdir -p {directories}
            mkdir -m 1777 spool checkpoint undelivered
            echo {HEAD} > server_name
            echo PATH=/bin:/usr/bin > pbs_environment
        """)

    def _format_mom_config(self):
        return f"$pbsserver {HEAD}\n$usecp *:/ /\n$status_update_time 5\n$check_poll_time 5\n"

    def start_server(self, *options):
        self.server = self.sandbox.spawn_process("pbs_server", "-D", *options)
        self.wait_for_server()

    def stop_server(self):
        # On SIGTERM, 2.5 waits for its jobs to end.
        self.run_command("qterm", "-t", "quick", check=False)  # The server may close the connection before it replies.
        self.server.wait_for_exit()

    def start_mom(self, host):
        self.moms[host] = self.sandbox.spawn_process("pbs_mom", "-D", "-d", HOMES / host, host=host, name=host)

    def reject_user_jobs(self, user):
        for host in self.moms:
            self.set_prologue(host, f'[ "$2" != {user} ] || exit 2')

    def set_prologue(self, host, script):
        """Install `script` as the prologue of `host`. Exit status 2 requeues the job."""
        self.sandbox.write_file(HOMES / host / "mom_priv/prologue", f"#!/bin/sh\n{script}\n")
        self.run_command("chmod", "500", HOMES / host / "mom_priv/prologue")

    def start_pbs_sched(self, config):
        """Start TORQUE's pbs_sched with `config` as its sched_config."""
        for name, text in {"sched_config": config, "resource_group": "", "dedicated_time": ""}.items():
            self.sandbox.write_file(self.home / "sched_priv" / name, text)
        self.sandbox.spawn_process("pbs_sched")
        wait_until(lambda: self.sandbox.is_listening(15004), "pbs_sched to listen")


if __name__ == "__main__":
    run_cluster_cli(TorqueCluster)
