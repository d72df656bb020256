"""Checks that apply to every page. The tests of each subject run that page's examples and compare their output."""

import re
import shlex
from pathlib import Path

import click
import pytest

from schedd.cli.main import COMMANDS, main
from schedd.config.load import load_config

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/*/*.md")]
FENCED = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
for_each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


def read_prose(page):
    return FENCED.sub("", page.read_text())


def list_code_blocks(page, *kinds):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind in kinds]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iterate_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def iterate_command_lines(page):
    """Yield the arguments of each schedd command that `page` shows, in a code block or inline."""
    lines = re.findall(r"`([^`]+)`", read_prose(page))
    lines += [line for text in list_code_blocks(page, "sh") for line in text.replace("\\\n", "").splitlines()]
    lines += [line for text in list_code_blocks(page, "console") for line in re.findall(r"^ *\$ (.*)", text, re.M)]
    for line in lines:
        if match := re.match(rf"(?:\S*/bin/)?schedd (.*)|((?:{'|'.join(COMMANDS)}) -.*)", line, re.DOTALL):
            yield shlex.split(re.split(r" [|>&]", match[1] or match[2])[0], comments=True)


def iterate_unknown_arguments(command, arguments):
    context = click.Context(command, **main.context_settings)
    options = [name for parameter in command.get_params(context) for name in parameter.opts]
    for index, word in enumerate(arguments):
        if word.startswith("-"):
            yield from [] if word in options else [word]
        elif isinstance(command, click.Group) and (inner := command.get_command(context, word)):
            yield from iterate_unknown_arguments(inner, arguments[index + 1 :])
            return
        elif isinstance(command, click.Group) and index == 0:
            yield word


@for_each_page
def test_link_targets_and_anchors_exist(page):
    broken = [
        (target, anchor)
        for target, anchor in iterate_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {target for target, _ in iterate_links(ROOT / "README.md")}


@for_each_page
def test_the_commands_and_options_that_a_page_names_exist(page):
    assert [
        (line, word) for line in iterate_command_lines(page) for word in iterate_unknown_arguments(main, line)
    ] == []


@pytest.mark.parametrize("name", ["dashboard.md", "urgency.md"])
def test_the_settings_that_a_page_shows_load(name, tmp_path):
    [text] = list_code_blocks(ROOT / "docs" / name, "toml")
    (tmp_path / "shown.toml").write_text(re.sub(r"^# ", "", text, flags=re.MULTILINE))
    assert load_config(tmp_path / "shown.toml").model_fields_set & {"http", "urgency"}
