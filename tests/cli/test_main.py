import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from schedd import __version__
from schedd.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]


def test_version_matches_the_latest_changelog_entry():
    assert CliRunner().invoke(main, ["--version"]).output == f"schedd, version {__version__}\n"
    assert (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].startswith(f"{__version__}\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name):
    result = CliRunner().invoke(main, [name, "--help"])
    assert result.exit_code == 0
    assert result.output.startswith(f"Usage: schedd {name} ")


@pytest.mark.parametrize(("command_line", "expected"), [("schedd sim", "simulate"), ("showq --js", "--json")])
def test_bash_completes_subcommands_and_options(command_line, expected):
    program = command_line.split()[0]
    script = f"""
        source <(schedd completion bash)
        COMP_WORDS=({command_line}) COMP_CWORD=1
        _{program}_completion {program}
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(["bash", "-c", script], env={"PATH": path}, capture_output=True, text=True)
    assert result.stdout.split() == [expected]
