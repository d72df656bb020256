"""Private Linux namespaces in which third-party daemons run as root.

The network is a loopback and a bridge with no outside route, the root file system is read-only, /etc is a temporary
overlay, and the temporary and spool directories are empty. The init process exits when its pipe from this process
closes, and the kernel then kills the others, so no process outlives the test run even if that is killed.
"""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
HEAD = "head"
USERS = ("user1", "user2", "oper", "service", "datastore")
FIRST_USER_ID = 41000
NETWORK = "192.0.2"  # TEST-NET-1 (RFC 5737), which no real host uses.
EMPTY_DIRECTORIES = {"/tmp": 1777, "/var/tmp": 1777, "/dev/shm": 1777, "/run": 755, "/var/spool": 755}
NAMESPACES = ("--net", "--mount", "--uts", "--ipc", "--pid")
CLONE_NEWNET = 0x40000000


class SandboxError(Exception):
    """A command failed or a wait timed out."""


def get_sandbox_skip_reason():
    """Return why this machine cannot create a sandbox, or None if it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "private namespaces need root on Linux"
    for tool in ("unshare", "nsenter", "setpriv", "ip"):
        if not shutil.which(tool):
            return f"{tool} is not installed (util-linux, iproute2)"
    probe = subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True, text=True)
    return f"cannot create namespaces: {probe.stderr.strip()}" if probe.returncode else None


def wait_until(condition, description, timeout=60):
    """Poll `condition` and return its first true result. Raise SandboxError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SandboxError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(0.1)
    return result


def _read_process_stat(pid):
    """Return the fields of /proc/`pid`/stat that follow the command name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _find_child_pid(parent):
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if int(_read_process_stat(directory.name)[1]) == parent:
                return int(directory.name)
    return None


class SandboxProcess:
    """A background process in a sandbox. Its standard output and standard error go to `log_path`."""

    def __init__(self, launcher, log_path):
        self._launcher = launcher
        self.log_path = log_path
        # nsenter forwards the exit status but not signals, so signals go to its child.
        wait_until(lambda: _find_child_pid(launcher.pid) or not self.is_running, f"{log_path.stem} to start")
        self.pid = _find_child_pid(launcher.pid)

    @property
    def is_running(self):
        return self._launcher.poll() is None

    def read_output(self):
        return self.log_path.read_text(errors="replace")

    def send_signal(self, signal_number):
        if self.is_running and self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)
            if signal_number in (signal.SIGCONT, signal.SIGKILL):
                self._launcher.send_signal(signal.SIGCONT)  # nsenter stops when its child does.

    def wait_for_exit(self, timeout=60):
        return self._launcher.wait(timeout)

    def stop_process(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, wait for the process to exit, and return its exit status."""
        self.send_signal(signal_number)
        return self.wait_for_exit()


class Sandbox:
    """A context manager for the namespaces of the host `head` and of any hosts added to it.

    The temporary `directory`, the checkout, this Python and `shared_directories` have the same paths inside and
    outside. Commands inherit only the variables in `environment`.
    """

    def __init__(self, shared_directories=()):
        self._shared = [CHECKOUT, sys.prefix, sys.base_prefix, *shared_directories]
        self._hosts = []
        self._processes = []
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
        }

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sandbox-")))
            self.directory.chmod(0o755)
            # Ignoring SIGCHLD makes the kernel reap the orphans that the first process inherits.
            init_script = "echo ready && exec env --ignore-signal=CHLD cat"
            self._unshare_process = subprocess.Popen(
                ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", "sh", "-c", init_script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            cleanup.callback(self._stop_processes)
            if not self._unshare_process.stdout.readline():
                raise SandboxError(get_sandbox_skip_reason() or "unshare failed")
            self._init_pid = _find_child_pid(self._unshare_process.pid)
            self._mount_private_directories()
            self._create_users()
            self._create_network()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def _stop_processes(self):
        self._unshare_process.stdin.close()
        for process in self._processes:
            process.stop_process(signal.SIGKILL)
        self._unshare_process.wait()
        self._unshare_process.stdout.close()

    def _mount_private_directories(self):
        absolute_paths = {Path(directory).absolute() for directory in [*self._shared, self.directory]}
        resolved_paths = {directory.resolve() for directory in absolute_paths}
        # A path may go through a symbolic link, as pyenv's do, that the mounts below hide.
        shared = [*sorted(resolved_paths), *sorted(absolute_paths - resolved_paths)]
        # Unprivileged users must reach this Python even if it is in a home directory that they cannot enter.
        inaccessible_parents = {
            str(parent): 755
            for directory in shared
            for parent in directory.parents
            if not parent.stat().st_mode & stat.S_IXOTH
        }
        # Open each shared directory first, because the mounts below may hide its path.
        script = [f"exec {10 + index}<{shlex.quote(str(directory))}" for index, directory in enumerate(shared)]
        for directory, mode in sorted((inaccessible_parents | EMPTY_DIRECTORIES).items()):
            script.append(f"mount --mkdir -t tmpfs -o mode={mode} tmpfs {shlex.quote(directory)}")
        for index, directory in enumerate(shared):
            source = f"/proc/self/fd/{10 + index}"
            script.append(f"mount --mkdir --no-canonicalize --bind {source} {shlex.quote(str(directory))}")
        script += [
            "mkdir /run/etc /run/etc-work /run/uts",
            "mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc",
            "mount -o remount,bind,ro /",
        ]
        self.run_command("bash", "-ec", "\n".join(script), cwd="/")

    def _create_network(self):
        self.write_file("/etc/hosts", f"127.0.0.1 localhost\n{NETWORK}.1 {HEAD}\n")
        self.write_file("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
        self.run_shell(f"""
            hostname {HEAD}
            ip link set lo up
            ip link add cluster up type bridge
            ip address add {NETWORK}.1/24 dev cluster
        """)

    def _create_users(self):
        accounts = ["root:*:0:0::/root:/bin/sh"]
        groups = ["root:*:0:", "tty:*:5:"]
        self.get_home("root").mkdir(parents=True)
        self.get_home("root").parent.chmod(0o755)
        for user_id, user in enumerate(USERS, FIRST_USER_ID):
            accounts.append(f"{user}:*:{user_id}:{user_id}::{self.get_home(user)}:/bin/sh")
            groups.append(f"{user}:*:{user_id}:")
            self.get_home(user).mkdir()
            os.chown(self.get_home(user), user_id, user_id)
        self.write_file("/etc/passwd", "\n".join(accounts) + "\n")
        self.write_file("/etc/group", "\n".join(groups) + "\n")
        self.write_file("/etc/profile", "")  # Jobs run in login shells, which would otherwise read the host's profile.

    def get_home(self, user):
        return self.directory / "home" / user

    def add_users(self, *names):
        """Create an account and a group for each of `names`, for programs that look up job owners."""
        first_user_id = FIRST_USER_ID + len(self.run_command("cat", "/etc/passwd").stdout.splitlines())
        users = list(enumerate(names, first_user_id))
        accounts = "".join(f"{name}:*:{user_id}:{user_id}::/tmp:/bin/sh\n" for user_id, name in users)
        self.run_command("tee", "-a", "/etc/passwd", input=accounts)
        self.run_command("tee", "-a", "/etc/group", input="".join(f"{name}:*:{user_id}:\n" for user_id, name in users))

    def add_host(self, name):
        """Add a host with its own name and address on the bridge. All hosts see the same files."""
        self._hosts.append(name)
        number = len(self._hosts) + 1
        self.run_shell(f"""
            ip netns add {name}
            ip link add port{number} up master cluster type veth peer name eth0 netns {name}
            ip -n {name} address add {NETWORK}.{number}/24 dev eth0
            ip -n {name} link set eth0 up
            ip -n {name} link set lo up
            touch /run/uts/{name}
            unshare --uts=/run/uts/{name} hostname {name}
            echo {NETWORK}.{number} {name} >> /etc/hosts
        """)

    def add_programs(self, prefix):
        """Add the commands of the installation at `prefix` to PATH."""
        self.environment["PATH"] += f":{prefix}/bin:{prefix}/sbin"

    def build_command(self, *arguments, user="root", capabilities=(), host=HEAD, cwd=None, environment=None):
        """Return the command line that runs `arguments` in the sandbox, with `capabilities` like `net_bind_service`."""
        command = ["nsenter", f"--target={self._init_pid}", *NAMESPACES]
        if host != HEAD:
            command += ["nsenter", f"--net=/run/netns/{host}", f"--uts=/run/uts/{host}"]
        if user != "root":
            capability_list = ",".join(["-all", *(f"+{name}" for name in capabilities)])
            command += ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
            command += [f"--inh-caps={capability_list}", f"--ambient-caps={capability_list}"]
        variables = {"HOME": self.get_home(user), "USER": user, "LOGNAME": user}
        variables |= self.environment | (environment or {})
        command += ["env", "-i", f"--chdir={cwd or self.get_home(user)}"]
        return [*command, *(f"{name}={value}" for name, value in variables.items()), *map(str, arguments)]

    def run_command(self, *arguments, input="", check=True, timeout=120, **options):
        """Run `arguments` and return the CompletedProcess. `options` are those of `build_command`."""
        result = subprocess.run(
            self.build_command(*arguments, **options),
            input=input,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
        if check and result.returncode:
            line = shlex.join(map(str, arguments))
            raise SandboxError(f"{line} exited with {result.returncode}: {result.stdout}{result.stderr}")
        return result

    def run_shell(self, script, **options):
        """Run `script` with `sh -e` and return its standard output."""
        return self.run_command("sh", "-ec", script, **options).stdout

    def spawn_process(self, *arguments, name=None, **options):
        """Start `arguments` in the background. The process is killed when the sandbox closes."""
        log = self.directory / f"{len(self._processes)}-{name or Path(arguments[0]).name}.log"
        with log.open("wb") as output:
            launcher = subprocess.Popen(
                self.build_command(*arguments, **options),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._processes.append(SandboxProcess(launcher, log))
        return self._processes[-1]

    def write_file(self, path, text):
        """Write `text` to `path` in the sandbox, after removing an existing file, which may be a symbolic link."""
        self.run_command("sh", "-ec", 'rm -f "$0"; umask 022; cat > "$0"', path, input=text, cwd="/")

    def is_listening(self, port):
        return bool(self.run_command("ss", "--no-header", "--listening", "--tcp", f"sport = {port}").stdout)

    def create_tcp_socket(self):
        """Return a socket in the network namespace of `head`, for use by this process."""

        def create_socket():
            with Path(f"/proc/{self._init_pid}/ns/net").open("rb") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise SandboxError(f"cannot enter the network namespace: {os.strerror(ctypes.get_errno())}")
            return socket.socket()

        # setns affects only the calling thread, and a socket stays in the namespace in which it was created.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(create_socket).result()

    def format_output_tails(self, line_count=40):
        """Return the last `line_count` lines of each background process's output, for a failure report."""
        return "\n".join(
            "\n".join([f"==> {process.log_path.name} <==", *process.read_output().splitlines()[-line_count:]])
            for process in self._processes
        )
