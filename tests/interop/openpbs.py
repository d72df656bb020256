"""A real OpenPBS cluster in a sandbox, from the installation that OPENPBS_PREFIX names.

It needs PostgreSQL's programs, and starts its own database. To start one manually:
`python -m tests.interop.openpbs [COMMAND...]`.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.interop.cluster import RealCluster, run_cluster_cli
from tests.interop.sandbox import HEAD, wait_until

HOMES = Path("/var/spool")
COMM_PORT = 17001


@dataclass(frozen=True)
class OpenPbsHost:
    """An execution host. With `vnodes`, each of `name[0]`, `name[1]`... has `cores` and `memory`, and `name` none."""

    name: str
    cores: int = 4
    memory: str = "8gb"
    vnodes: int = 0

    def format_vnode_definitions(self):
        amounts = {f"{self.name}[{index}]": (self.cores, self.memory) for index in range(self.vnodes)}
        amounts = {self.name: (0, "0kb") if amounts else (self.cores, self.memory)} | amounts
        lines = ["$configversion 2"]
        for vnode, (cores, memory) in amounts.items():
            lines.append(f"{vnode}: resources_available.ncpus = {cores}")
            lines.append(f"{vnode}: resources_available.mem = {memory}")
        return "\n".join(lines) + "\n"


HOSTS = (OpenPbsHost("n1"), OpenPbsHost("n2", cores=2, memory="4gb", vnodes=2), OpenPbsHost("n3"))


def count_cores_by_vnode(exec_vnode):
    """Count the cores in `exec_vnode`, such as `(n1:ncpus=2)+(n2[0]:ncpus=2:mem=1gb+n2[1]:ncpus=1)`."""
    counts = Counter()
    for vnode, cores in re.findall(r"([\w\[\]]+):(?:[^+]*:)?ncpus=(\d+)", exec_vnode):
        counts[vnode] += int(cores)
    return +counts


def count_cores_by_host(exec_vnode):
    return Counter(vnode.partition("[")[0] for vnode in count_cores_by_vnode(exec_vnode).elements())


class OpenPbsCluster(RealCluster):
    """With `simulate_jobs`, MOMs start no processes, so thousands of jobs can run; each ends at its walltime.

    With `munge`, the server accepts munge credentials as well as reserved ports. `settings` go into pbs.conf.
    """

    PREFIX_VARIABLE = "OPENPBS_PREFIX"
    LIST_JOBS = ("qstat", "-f", "-t", "-x", "-w")
    LIST_NODES = ("pbsnodes", "-a", "-v")
    FINISHED_STATES = "FX"
    START_COUNT_ATTRIBUTE = "run_count"

    def __init__(self, sandbox, prefix, hosts=HOSTS, *, simulate_jobs=False, munge=False, settings=None):
        super().__init__(sandbox, prefix)
        self.home = HOMES / "pbs"
        self._mom_options = ["-m"] if simulate_jobs else []
        methods = "resvport,munge" if munge else "resvport"
        settings = {"PBS_SUPPORTED_AUTH_METHODS": methods, **(settings or {})}
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        sandbox.write_file("/etc/pbs.conf", self._format_pbs_conf(self.home) + lines)
        if munge:
            self._start_munge()
        for host in hosts:
            sandbox.add_host(host.name)
            self._create_mom_home(host)
        self._create_database()
        self._start_comm()
        for host in hosts:
            self.start_mom(host.name)
        self.start_server("-t", "create")
        self._create_queue()
        self.run_qmgr("set server job_history_enable = true", *(f"create node {host.name}" for host in hosts))
        self.wait_for_nodes(sum(1 + host.vnodes for host in hosts))

    def _format_pbs_conf(self, home):
        return (
            f"PBS_EXEC={self.prefix}\nPBS_HOME={home}\nPBS_SERVER={HEAD}\n"
            "PBS_START_SERVER=1\nPBS_START_COMM=1\nPBS_START_SCHED=0\nPBS_START_MOM=0\n"
        )

    def _create_home(self, home, **environment):
        # "sameconf" makes it create only the directories, without a service or a shell profile.
        version = self.run_command("qstat", "--version").split()[-1]
        self.run_command(
            *(self.prefix / "libexec/pbs_postinstall", "server", version, self.prefix, home),
            *("datastore", "sameconf"),
            environment=environment,
        )

    def _create_database(self):
        self._create_home(self.home)
        self.sandbox.run_shell("mkdir -m 1777 /run/postgresql")
        self.run_command(
            *("sh", "-c", '. "$0/pbs_db_env"; "$0/pbs_db_utility" install_db', self.prefix / "libexec"),
            environment={"PBS_DATA_SERVICE_USER": "datastore"},
        )

    def _create_mom_home(self, host):
        home, conf = HOMES / host.name, f"/etc/pbs-{host.name}.conf"
        self.sandbox.write_file(conf, self._format_pbs_conf(home))
        self._create_home(home, PBS_CONF_FILE=conf)
        self.sandbox.write_file(home / "mom_priv/config", f"$clienthost {HEAD}\n$usecp *:/ /\n")
        self.run_command("mkdir", home / "mom_priv/config.d")
        self.sandbox.write_file(home / "mom_priv/config.d/vnodes", host.format_vnode_definitions())

    def _start_munge(self):
        self.sandbox.run_shell("mkdir -m 755 /run/munge && mungekey --create --keyfile=/run/munge/key")
        files = [f"--{name}-file=/run/munge/{name}" for name in ("key", "pid", "seed")]
        self.sandbox.spawn_process("munged", "--foreground", *files)
        wait_until(lambda: self.sandbox.run_command("munge", "-n", check=False).returncode == 0, "munged to answer")

    def require_munge(self):
        """Restart every daemon with munge as the only way to authenticate."""
        self.stop_server()
        for process in (*self.moms.values(), self.comm):
            process.stop_process()
        self.sandbox.run_shell("""
            for file in /etc/pbs*.conf; do
                sed -i /_AUTH_/d $file
                printf 'PBS_AUTH_METHOD=munge\\nPBS_SUPPORTED_AUTH_METHODS=munge\\n' >> $file
            done
        """)
        self._start_comm()
        for host in self.moms:
            self.start_mom(host)
        self.start_server()
        self.wait_for_nodes(len(self.list_nodes()))

    def add_hook(self, event, script):
        self.sandbox.write_file("/tmp/hook.py", script)
        self.run_qmgr(
            f"create hook {event} event = {event}",
            f"import hook {event} application/x-python default /tmp/hook.py",
        )
        if event.startswith("execjob"):
            copies = [HOMES / host / f"mom_priv/hooks/{event}.PY" for host in self.moms]
            wait_until(
                lambda: not self.sandbox.run_command("ls", *copies, check=False).returncode,
                "the hook to reach the MOMs",
            )

    def reject_user_jobs(self, user):
        script = f"import pbs\nif pbs.event().job.euser == {user!r}:\n    pbs.event().reject('not you')\n"
        self.add_hook("execjob_begin", script)

    def _start_comm(self):
        self.comm = self.sandbox.spawn_process("pbs_comm", "-N")
        wait_until(lambda: self.sandbox.is_listening(COMM_PORT), "pbs_comm to listen")

    def start_server(self, *options):
        self.server = self.sandbox.spawn_process("pbs_server", "-N", *options)
        self.wait_for_server()

    def start_mom(self, host):
        self.moms[host] = self.sandbox.spawn_process(
            *("pbs_mom", "-N", *self._mom_options),
            host=host,
            name=host,
            environment={"PBS_CONF_FILE": f"/etc/pbs-{host}.conf"},
        )

    def start_pbs_sched(self, config=None):
        """Start pbs_sched with `config` as its sched_config, or with the stock file if `config` is None."""
        if config is not None:
            self.sandbox.write_file(self.home / "sched_priv/sched_config", config)
        return self.sandbox.spawn_process("pbs_sched", "-N")


if __name__ == "__main__":
    run_cluster_cli(OpenPbsCluster)
