"""Runs `schedd run` in a sandbox and parses its log."""

import json
import sys

from tests.interop.sandbox import HEAD, SandboxError, wait_until

SCRIPT = ("schedd",)
MODULE = (sys.executable, "-m", "schedd")
# With hourly polls, only a wake-up from the server or a retry can start a job within a test's timeout.
HOURLY_POLL_CONFIG = "[server]\npoll_interval = 3600\n"


class SandboxedDaemon:
    """The daemon on `host`, with its state and control socket in the home of `user`."""

    def __init__(self, sandbox, *arguments, config=None, program=SCRIPT, user="root", capabilities=(), host=HEAD):
        self.sandbox = sandbox
        home = sandbox.get_home(user)
        self._options = {"user": user, "host": host, "environment": {"SCHEDD_SOCKET": home / "schedd.sock"}}
        if config is not None:
            sandbox.write_file(home / "schedd.toml", config)
            arguments += ("--config", home / "schedd.toml")
        self.process = sandbox.spawn_process(
            *(*program, "run", "--state-dir", home / "state", *arguments),
            name="schedd",
            capabilities=capabilities,
            **self._options,
        )

    def find_events(self, name=None):
        """Return the events logged so far, all or those named `name`. Raise SandboxError on a line that is not JSON."""
        *complete_lines, _ = self.process.read_output().split("\n")
        try:
            events = [json.loads(line) for line in complete_lines]
        except ValueError:
            raise SandboxError(f"schedd's output is not JSON lines: {self.process.read_output()}") from None
        return [event for event in events if name in (None, event["event"])]

    def list_warnings_and_errors(self):
        return [event for event in self.find_events() if event["level"] in ("warning", "error")]

    def wait_for_matching_event(self, condition, description, timeout=60):
        """Wait for the first event that satisfies `condition`, and return it."""

        def find_event():
            running = self.process.is_running
            event = next(filter(condition, self.find_events()), None)
            if not event and not running:
                raise SandboxError(f"schedd has exited before {description}: {self.process.read_output()}")
            return event

        return wait_until(find_event, description, timeout)

    def wait_for_event(self, name, timeout=60, **fields):
        expected = {"event": name, **fields}
        return self.wait_for_matching_event(
            lambda event: expected.items() <= event.items(), f"the event {expected}", timeout
        )

    def get_command_output(self, *arguments):
        """Run the schedd command `arguments` against this daemon and return its output. It must succeed."""
        return self.sandbox.run_command(*SCRIPT, *arguments, **self._options).stdout

    def run_command(self, *arguments):
        """Run the schedd command `arguments`, which may fail, and return the CompletedProcess."""
        return self.sandbox.run_command(*SCRIPT, *arguments, check=False, **self._options)
