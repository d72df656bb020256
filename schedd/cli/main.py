"""The `schedd` command."""

import os
from importlib import import_module

import click

from schedd import __version__

# Each subcommand's module and attribute, which is imported on first use.
COMMANDS = {
    "run": "schedd.cli.run:run_daemon",
    "demo": "schedd.cli.demo:run_demo",
    "install": "schedd.cli.install:install_service",
    "copy-maui-state": "schedd.cli.install:copy_maui_state",
    "config": "schedd.cli.config:config_group",
    "mock-server": "schedd.cli.mock_server:run_mock_server",
    "completion": "schedd.cli.completion:print_completion",
    "replay": "schedd.cli.replay:replay_iterations",
    "preview": "schedd.cli.preview:print_preview",
    "test": "schedd.cli.policy_tests:run_policy_tests",
    "simulate": "schedd.cli.simulate:simulate_logs",
    "idle": "schedd.cli.client.nodes:idle",
    "showq": "schedd.cli.client.showq:showq",
    "checkjob": "schedd.cli.client.jobs:checkjob",
    "checknode": "schedd.cli.client.nodes:checknode",
    "showstart": "schedd.cli.client.jobs:showstart",
    "showbf": "schedd.cli.client.nodes:showbf",
    "showres": "schedd.cli.client.reservations:showres",
    "showstats": "schedd.cli.client.statistics:showstats",
    "showconfig": "schedd.cli.client.statistics:showconfig",
    "diagnose": "schedd.cli.client.diagnose:diagnose",
    "setres": "schedd.cli.client.reservations:setres",
    "releaseres": "schedd.cli.client.reservations:releaseres",
    "sethold": "schedd.cli.client.admin:sethold",
    "releasehold": "schedd.cli.client.admin:releasehold",
    "runjob": "schedd.cli.client.admin:runjob",
    "canceljob": "schedd.cli.client.admin:canceljob",
    "setspri": "schedd.cli.client.admin:setspri",
    "setqos": "schedd.cli.client.admin:setqos",
    "schedctl": "schedd.cli.client.admin:schedctl",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # numpy would otherwise start a thread per core for linear algebra, which schedd does not use.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(module), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List each command with the full first sentence of its help, which click would truncate."""
        commands = filter(None, (self.get_command(ctx, name) for name in COMMANDS))
        rows = [(command.name or "", command.get_short_help_str(200)) for command in commands if not command.hidden]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


@click.group("schedd", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="schedd")
def main() -> None:
    """A batch scheduler for TORQUE and OpenPBS clusters."""
