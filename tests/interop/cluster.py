"""The base class of the TORQUE and OpenPBS test clusters, and the command line that starts one."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.interop.sandbox import CHECKOUT, HEAD, Sandbox, SandboxError, get_sandbox_skip_reason, wait_until

SERVER_PORT = 15001
OPERATOR = "oper"


def get_installation_skip_reason(variable, program):
    """Return why the installation in the environment variable `variable` cannot run here, or None if it can."""
    if not os.environ.get(variable):
        return f"{variable} is not set; it names the installation to test against"
    if not (Path(os.environ[variable]) / program).exists():
        raise SandboxError(f"{variable} is {os.environ[variable]}, which has no {program}")
    return get_sandbox_skip_reason()


def parse_listing(text):
    """Parse `text`, the output of `qstat -f` or `pbsnodes -a`, into {name: {attribute: value}}."""
    objects = {}
    for line in text.replace("\n\t", "").splitlines():
        if line.startswith(" "):
            name, _, value = line.partition(" = ")
            objects[next(reversed(objects))][name.strip()] = value
        elif line:
            objects[line.removeprefix("Job Id: ")] = {}
    return objects


class RealCluster:
    """A real server on `head` with a MOM on each other host, and no scheduler.

    It has one queue, `batch`, with no defaults. `oper` is an operator. Subclasses start the daemons.
    """

    PREFIX_VARIABLE: str
    LIST_JOBS: tuple[str, ...]
    LIST_NODES: tuple[str, ...]
    FINISHED_STATES: str
    START_COUNT_ATTRIBUTE: str

    def __init__(self, sandbox, prefix):
        self.sandbox = sandbox
        self.prefix = Path(prefix)
        self.moms = {}
        sandbox.add_programs(prefix)

    @classmethod
    def get_skip_reason(cls):
        return get_installation_skip_reason(cls.PREFIX_VARIABLE, "sbin/pbs_server")

    def run_command(self, *arguments, **options):
        """Run `arguments` and return the standard output. `options` are those of `Sandbox.run_command`."""
        return self.sandbox.run_command(*arguments, **options).stdout

    def run_qmgr(self, *directives):
        return self.run_command("qmgr", "-a", input="\n".join(directives) + "\n")

    def submit_job(self, *options, script="sleep 600", user="user1"):
        """Run qsub with `options` and return the job's id."""
        return self.run_command("qsub", *options, input=script + "\n", user=user).strip()

    def submit_jobs(self, option_lists, script="sleep 3600", user="user1"):
        """Submit a job for each list of qsub options in `option_lists`, in one shell, and return the job ids."""
        path = self.sandbox.directory / "job.sh"
        path.write_text(script + "\n")
        lines = "".join(shlex.join(["qsub", *options, str(path)]) + "\n" for options in option_lists)
        return self.run_command("sh", "-e", input=lines, user=user, timeout=1200).split()

    def list_jobs(self):
        """Return the attributes of all jobs by id, including finished jobs and subjobs."""
        return parse_listing(self.run_command(*self.LIST_JOBS))

    def get_job(self, job_id):
        return self.list_jobs()[job_id]

    def list_nodes(self):
        return parse_listing(self.run_command(*self.LIST_NODES))

    def wait_for_job(self, job_id, condition, description, timeout=60):
        """Wait until the attributes of `job_id` satisfy `condition`, and return them."""

        def get_matching_job():
            job = self.list_jobs().get(job_id)
            return job if job and condition(job) else None

        return wait_until(get_matching_job, f"{job_id} {description}", timeout)

    def wait_until_running(self, job_id, timeout=60):
        def is_running(job):
            return (job["job_state"], job.get("substate")) == ("R", "42")

        return self.wait_for_job(job_id, is_running, "to run", timeout)

    def wait_until_finished(self, job_id, timeout=60):
        return self.wait_for_job(job_id, lambda job: job["job_state"] in self.FINISHED_STATES, "to end", timeout)

    def wait_for_comment(self, job_id, substring=""):
        """Wait until `job_id` is queued or held with a comment that contains `substring`, and return the comment."""

        def has_comment(job):
            return job["job_state"] in "QH" and "comment" in job and substring in job["comment"]

        return self.wait_for_job(job_id, has_comment, f"to have a comment that contains {substring!r}")["comment"]

    def wait_for_server(self):
        def is_responding():
            if not self.server.is_running:
                raise SandboxError(f"pbs_server has exited: {self.server.read_output()}")
            listening = self.sandbox.is_listening(SERVER_PORT)
            return listening and self.sandbox.run_command("qstat", "-B", check=False).returncode == 0

        wait_until(is_responding, "pbs_server to respond")

    def wait_for_nodes(self, node_count):
        def has_free_nodes():
            return [node["state"] for node in self.list_nodes().values()].count("free") >= node_count

        wait_until(has_free_nodes, f"{node_count} nodes to be free", timeout=120)

    def stop_server(self):
        """Shut the server down and leave its jobs running."""
        self.server.stop_process()

    def kill_mom(self, host):
        """Kill the MOM of `host` without notifying the server."""
        self.moms[host].stop_process(signal.SIGKILL)

    def _create_queue(self):
        self.run_qmgr(
            "create queue batch queue_type = execution",
            "set queue batch enabled = true",
            "set queue batch started = true",
            "set server default_queue = batch",
            f"set server operators += {OPERATOR}@{HEAD}",
            "set server scheduling = true",
        )


def run_cluster_cli(cluster_class):
    """Start a `cluster_class` cluster, run the command line's command or a shell on `head`, and stop the cluster."""
    parser = argparse.ArgumentParser(
        description=f"Run a command in a temporary cluster from {cluster_class.PREFIX_VARIABLE}.",
        epilog="Inside, `runuser -u user1 -- qsub` submits a job, and `oper` is an operator.",
    )
    parser.add_argument(
        "--share", action="append", default=[], metavar="DIR", help="also mount this directory in the sandbox"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the default is a shell")
    arguments = parser.parse_args()
    try:
        if reason := cluster_class.get_skip_reason():
            sys.exit(reason)
        prefix = os.environ[cluster_class.PREFIX_VARIABLE]
        with Sandbox(shared_directories=[prefix, *arguments.share]) as sandbox:
            cluster_class(sandbox, prefix)
            command = sandbox.build_command(
                *(arguments.command or ["bash", "--norc"]),
                cwd=CHECKOUT,
                environment={"TERM": os.environ.get("TERM", "dumb")},
            )
            sys.exit(subprocess.run(command).returncode)
    except SandboxError as error:
        sys.exit(str(error))
