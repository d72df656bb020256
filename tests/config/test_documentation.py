"""The examples and tables of docs/configuration.md and docs/migrating.md."""

import re
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from schedd.cli.config import config_group
from schedd.config.load import DirectiveStatus, load_config
from tests.interop.maui_kinds import KINDS

DOCS = Path(__file__).parents[2] / "docs"
MIGRATING = (DOCS / "migrating.md").read_text()


def find_code_blocks(page, language):
    matches = re.findall(rf'^ *```{language}(?: title="(.*?)")?\n(.*?)^ *```', page, re.DOTALL | re.MULTILINE)
    return [(title, dedent(text)) for title, text in matches]


def read_first_column(heading):
    section = MIGRATING.partition(heading)[2].partition("\n#")[0]
    return re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)


@pytest.mark.parametrize(("name", "example_count"), [("configuration.md", 1), ("migrating.md", 3)])
def test_the_commands_print_the_documented_output(name, example_count, write_file, tmp_path, monkeypatch):
    page = (DOCS / name).read_text()
    monkeypatch.chdir(tmp_path)
    for title, text in find_code_blocks(page, "text"):
        write_file(title, text)
    assert len(find_code_blocks(page, "console")) == example_count
    for _, text in find_code_blocks(page, "console"):
        line, _, expected = text.partition("\n")
        output = CliRunner().invoke(config_group, line.removeprefix("$ schedd config ").split()).output
        assert re.fullmatch(".*".join(map(re.escape, expected.split("...\n"))), output, re.DOTALL), output


def test_the_toml_example_has_the_documented_values(write_file):
    [(_, text)] = find_code_blocks((DOCS / "configuration.md").read_text(), "toml")
    config = load_config(write_file("site.toml", text))
    assert (config.scheduling.order, config.scheduling.reservation_depth) == ("priority", 3)
    assert [user.limits.gpus.hard for user in config.users.values()] == [4, -1]


@pytest.mark.parametrize("line", read_first_column("### Lines that had no effect"))
def test_the_documented_ineffective_lines_are_reported_as_ineffective(load_maui_text, line):
    assert {diagnostic.status for diagnostic in load_maui_text(line).diagnostics if diagnostic.line} == {
        DirectiveStatus.INEFFECTIVE
    }


def test_the_page_lists_each_kind_of_difference_that_the_comparison_with_maui_accepts():
    assert sorted(read_first_column("### Different decisions")) == sorted(KINDS)
