"""A real Maui in a sandbox, from the installation that MAUI_PREFIX names.

with Sandbox(Maui.list_shared_directories()) as sandbox:
    ...  # Start a pbs_server, real or mock, on `port` inside.
    maui = Maui(sandbox, "BACKFILLPOLICY FIRSTFIT", port)
    print(maui.get_command_output("showq"))
"""

import os
import re
import subprocess
from pathlib import Path

from tests.interop.cluster import SERVER_PORT, get_installation_skip_reason
from tests.interop.sandbox import HEAD, SandboxError, wait_until

MAUI_PORT = 42559
# The directives that name hosts, ports and paths. A site's values would point outside the sandbox.
LOCATION_LINE = re.compile(
    r"^[ \t]*(SERVER(HOST|PORT|HOMEDIR)|RM(CFG|TYPE|HOST|PORT|SERVER)|ADMIN1|AMCFG|LOGFILE)\b.*$",
    re.MULTILINE | re.IGNORECASE,
)


class Maui:
    """Maui, running as root with the policy in `config`, for the pbs_server at `server_host`:`server_port`.

    `files` maps paths under `home` to their initial text, such as `{"stats/FS.0": text}`. `home` is readable from
    outside the sandbox. A sandbox can run only one Maui at a time.
    """

    def __init__(self, sandbox, config="", server_port=SERVER_PORT, *, server_host="localhost", files=None):
        self.sandbox = sandbox
        self.prefix = Path(os.environ["MAUI_PREFIX"])
        self.home = sandbox.directory / "maui"
        for directory in ("log", "spool", "stats", "tools", "traces"):
            (self.home / directory).mkdir(parents=True, exist_ok=True)
        locations = f"""
SERVERHOST {HEAD}
SERVERPORT {MAUI_PORT}
ADMIN1 root
RMCFG[base] TYPE=PBS HOST={server_host} PORT={server_port}
LOGFILE maui.log
"""
        for name, text in {
            "maui.cfg": locations + LOCATION_LINE.sub("", config) + "\n",
            **(files or {}),
        }.items():
            (self.home / name).write_text(text)
        self._environment = {"MAUIHOMEDIR": self.home}
        # With enlarged tables Maui overflows the default stack. MAUIDEBUG keeps it in the foreground.
        self.process = sandbox.spawn_process(
            *("prlimit", "--stack=unlimited", self.prefix / "sbin/maui"),
            name="maui",
            environment=self._environment | {"MAUIDEBUG": "0"},
        )
        wait_until(self._is_listening, "Maui to listen")

    @staticmethod
    def get_skip_reason():
        return get_installation_skip_reason("MAUI_PREFIX", "sbin/maui")

    @staticmethod
    def list_shared_directories():
        """Return the prefixes of Maui and of the TORQUE whose library and pbs_iff it uses."""
        prefix = Path(os.environ["MAUI_PREFIX"])
        libraries = subprocess.run(["ldd", prefix / "sbin/maui"], capture_output=True, text=True).stdout
        return [prefix, *re.findall(r"=> (\S+)/lib(?:64)?/libtorque", libraries)]

    def _is_listening(self):
        if not self.process.is_running:
            raise SandboxError(f"Maui has exited: {self.process.read_output()}{self.read_log()[-2000:]}")
        return self.sandbox.is_listening(MAUI_PORT)

    def run_command(self, name, *arguments, **options):
        """Run Maui's command `name` (not schedd's command of that name) and return the CompletedProcess."""
        return self.sandbox.run_command(
            self.prefix / "bin" / name, *arguments, environment=self._environment, **options
        )

    def get_command_output(self, name, *arguments, **options):
        """Run Maui's command `name`, which must succeed, and return its output."""
        return self.run_command(name, *arguments, **options).stdout

    def read_log(self):
        path = self.home / "log/maui.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def stop_process(self):
        return self.process.stop_process()
