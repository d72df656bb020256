"""Tokenize a maui.cfg into keys, indexes and attributes, following Maui's rules."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from schedd.config.builder import Directive
from schedd.config.diagnostics import ConfigError, DirectiveStatus
from schedd.config.files import read_text

MAX_FILE_COUNT = 1000
MAX_LINE_LENGTH = 1 << 20

_WHITESPACE = re.compile(r"[\s\x00-\x1f\x7f\u200b\ufeff]+")
_KEY_INDEX_VALUE = re.compile(r"([^ =\[]*)(?:\[([^\]]*)\])?[ =]*(.*)")
_WORD = re.compile(r"""(?:[^ '"]+|'[^']*'?|"[^"]*"?)+""")
_ATTRIBUTE = re.compile(r"([^=<>+\[]*)(?:\[([^\]]*)\])?(\+?=|[<>]=?)?(.*)")
_SECRET = re.compile(r"CSKEY|(?:KEY|PASSWORD|SECRET) ?=", re.IGNORECASE)
_PUBLIC_ATTRIBUTE = re.compile(r" (?:TYPE|HOST|E?PORT|TIMEOUT)=\S*")


class ConfigLine(NamedTuple):
    directive: Directive
    indented: bool = False


class LineAttribute(NamedTuple):
    directive: Directive
    qualifier: str
    """The text in brackets after the name, as in `MAXJOB[USER]`."""
    operator: str


def read_lines(path: Path) -> Iterator[ConfigLine]:
    """Yield the lines of `path`, then those of its included files, whose values therefore take precedence."""
    files = [path]
    for file in files:
        for line_number, text, include_name in _read_logical_lines(file):
            if text.strip():
                yield _parse_line(file, line_number, text)
            if include_name:
                yield ConfigLine(
                    _include_file(Directive(file, line_number, f"#INCLUDE {include_name}"), include_name, files)
                )


def _read_logical_lines(file: Path) -> Iterator[tuple[int, str, str]]:
    """Join continued lines, and yield each one's first line number, text without comments, and `#INCLUDE` target."""
    parts: list[str] = []
    first_line_number = 0
    for line_number, raw_line in enumerate([*read_text(file).split("\n"), "#"], 1):
        text, comment_sign, comment = _WHITESPACE.sub(" ", raw_line).partition("#")
        first_line_number = first_line_number if parts else line_number
        is_continued = text.rstrip().endswith("\\") or (bool(parts) and not text.strip())
        parts.append(text.replace("\\", " "))
        if is_continued and not comment_sign:
            continue
        logical_line, parts = _WHITESPACE.sub(" ", " ".join(parts)), []
        if len(logical_line) > MAX_LINE_LENGTH:
            raise ConfigError(
                f"{file}:{first_line_number}: the line is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB"
            )
        include = re.match(r"INCLUDE (\S+)", comment)
        yield first_line_number, logical_line, include[1] if include else ""


def _include_file(directive: Directive, name: str, files: list[Path]) -> Directive:
    """Append the file `name` to `files`, or set the status of `directive` to explain why it is not included."""
    target = files[0].parent / name
    try:
        target.stat()
    except FileNotFoundError, NotADirectoryError:
        directive.set_status(DirectiveStatus.INEFFECTIVE, f"there is no file {target}")
    except OSError as error:
        directive.set_status(DirectiveStatus.ERROR, f"{target}: {error.strerror}")
    else:
        if not target.is_file():
            directive.set_status(DirectiveStatus.INEFFECTIVE, f"{target} is not a file")
        elif any(map(target.samefile, files)):
            directive.set_status(DirectiveStatus.UNNEEDED, "the file is already included")
        elif len(files) >= MAX_FILE_COUNT:
            directive.set_status(DirectiveStatus.ERROR, f"the file count exceeds the limit of {MAX_FILE_COUNT}")
        else:
            files.append(target)
    return directive


def _parse_line(file: Path, line_number: int, logical_line: str) -> ConfigLine:
    text = logical_line.strip()
    if client := re.search(r"CLIENTCFG(\[[^\] ]*\])?", text, re.IGNORECASE):
        text = text[: client.end()]
    if secret := _SECRET.search(text):
        # A secret may contain spaces and quotes, so only attributes known to be public are kept after it.
        text = f"{text[: secret.end()].rstrip(' =')}=..." + "".join(_PUBLIC_ATTRIBUTE.findall(text, secret.end()))
    head = _KEY_INDEX_VALUE.fullmatch(text)
    assert head is not None
    directive = Directive(file, line_number, text, name=head[1], value=head[3], index=(head[2] or "").strip())
    return ConfigLine(directive, indented=logical_line.startswith(" "))


def parse_attributes(line: Directive) -> Iterator[LineAttribute]:
    """Yield the attributes of `line`. `ATTR = value`, which Maui ignores, yields one attribute without an operator."""
    head = f"{line.name}[{line.index}]" if line.index else line.name
    words: list[str] = []
    for word in _WORD.findall(line.value):
        if words and (word.startswith("=") or words[-1].endswith(" =")):
            words[-1] += f" {word}"
        else:
            words.append(word)
    for word in words:
        spaced_name = re.match(r"([^ =]+) =", word)
        parts = _ATTRIBUTE.fullmatch(spaced_name[1] if spaced_name else word)
        assert parts is not None
        value = parts[4].replace("'", "").replace('"', "")
        directive = Directive(line.file, line.line, f"{head} {word}", parts[1], value, line.index)
        yield LineAttribute(directive, parts[2] or "", parts[3] or "")
