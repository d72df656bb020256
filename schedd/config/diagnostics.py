"""Configuration errors, and the status of each directive in a Maui or pbs_sched file."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from schedd.model.stored_names import store_as
from schedd.text import escape_unprintable


class DirectiveStatus(StrEnum):
    APPLIED = "applied"
    UNNEEDED = "unneeded"
    """The directive does not apply to schedd, and no scheduling decision depended on it."""
    INEFFECTIVE = "dead"
    """The directive had no effect under the previous scheduler, and has none under schedd."""
    ERROR = "error"
    """The previous scheduler applied the directive, and schedd cannot."""


@store_as("file line text verdict note")
class ConfigDiagnostic(NamedTuple):
    file: Path
    line: int
    """0 for a note on the whole file."""
    text: str
    """The directive as written, with secrets removed."""
    status: DirectiveStatus
    note: str = ""

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.line else str(self.file)
        return escape_unprintable(": ".join(filter(None, (location, self.status, self.text, self.note))))


class ConfigError(Exception):
    """`message` has one line per error. `diagnostics` covers every directive, if the file could be parsed."""

    def __init__(self, message: str, diagnostics: Sequence[ConfigDiagnostic] = ()) -> None:
        super().__init__("\n".join(map(escape_unprintable, message.split("\n"))))
        self.diagnostics = tuple(diagnostics)


class NotAppliedError(Exception):
    """Raised by a handler to give the current directive `status`, with the message as its note."""

    status: DirectiveStatus


class UnneededError(NotAppliedError):
    status = DirectiveStatus.UNNEEDED


class IneffectiveError(NotAppliedError):
    status = DirectiveStatus.INEFFECTIVE


class UnsupportedError(NotAppliedError):
    status = DirectiveStatus.ERROR
