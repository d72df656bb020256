"""Build a `Config` from a Maui or pbs_sched file, tracking which line set each value."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from schedd.config.diagnostics import (
    ConfigDiagnostic,
    ConfigError,
    DirectiveStatus,
    NotAppliedError,
    UnneededError,
    UnsupportedError,
)
from schedd.config.load_result import LoadResult, MauiFiles
from schedd.config.settings import Config
from schedd.config.validation import ErrorLocation, format_location, iterate_errors

MAX_DIRECTIVE_COUNT = 200_000

type KeyPath = tuple[str, ...]
"""The nested keys of a value in `ConfigBuilder.values`."""


@dataclass(eq=False)
class Directive:
    """One setting in the file: a whole line, or one attribute of a line such as `USERCFG[ann] MAXJOB=2 MAXPROC=8`."""

    file: Path
    line: int
    text: str
    name: str = ""
    value: str = ""
    index: str = ""
    """The text in brackets after a Maui key."""
    status: DirectiveStatus = DirectiveStatus.APPLIED
    notes: list[str] = field(default_factory=list)
    partial_read_error: str = ""
    """If set, a directive that would otherwise be applied is an error with this message."""

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def set_status(self, status: DirectiveStatus, message: str) -> None:
        self.status, self.notes = status, [message]

    def reject_partial_read(self, text: str, parsed: object, expected_format: str) -> None:
        """Record that `text` is not `expected_format`, and that only a part of it gave `parsed`."""
        self.partial_read_error = self.partial_read_error or (
            f"only part of {text!r} can be read, which gives {parsed}; write {expected_format}"
        )

    def build_diagnostic(self) -> ConfigDiagnostic:
        if self.status is DirectiveStatus.APPLIED and self.partial_read_error:
            return ConfigDiagnostic(self.file, self.line, self.text, DirectiveStatus.ERROR, self.partial_read_error)
        return ConfigDiagnostic(self.file, self.line, self.text, self.status, "; ".join(self.notes))


@contextmanager
def record_status(directive: Directive) -> Iterator[None]:
    """Catch a `NotAppliedError` from the block, and store its status and message in `directive`."""
    try:
        yield
    except NotAppliedError as error:
        directive.set_status(error.status, str(error))


class ConfigBuilder:
    """Unvalidated configuration `values` as nested dicts, with the directive that set each one in `origins`."""

    def __init__(self, path: Path, defaults: dict[str, Any]) -> None:
        self.path = path
        self.values = deepcopy(defaults)
        self.directives: list[Directive] = []
        self.origins: dict[KeyPath, Directive] = {}
        self._value_counts: Counter[Directive] = Counter()
        """The number of values of each directive that no later directive has overridden."""

    def add_directives(self, directives: list[Directive]) -> None:
        self.directives += directives
        if len(self.directives) > MAX_DIRECTIVE_COUNT:
            raise ConfigError(f"{self.path}: the setting count exceeds the limit of {MAX_DIRECTIVE_COUNT:,}")

    def get_value(self, *key_path: str, default: Any = None) -> Any:
        value: Any = self.values
        for key in key_path:
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def set_derived_value(self, key_path: KeyPath, value: object) -> None:
        """Store `value` at `key_path` without recording a directive as its origin."""
        table = self.values
        for key in key_path[:-1]:
            table = table.setdefault(key, {})
        table[key_path[-1]] = value

    def set_value(self, directive: Directive, key_path: KeyPath, value: object) -> None:
        """Store `value` at `key_path`. A previous directive becomes ineffective once all its values are overridden."""
        previous = self.origins.get(key_path)
        if previous is not directive:
            self._value_counts[directive] += 1
        if previous not in (None, directive) and previous in self._value_counts and self.get_value(*key_path) != value:
            self._value_counts[previous] -= 1
            if not self._value_counts[previous]:
                file_suffix = "" if directive.file == previous.file else f" of {directive.file.name}"
                previous.set_status(DirectiveStatus.INEFFECTIVE, f"line {directive.line}{file_suffix} replaces it")
        self.origins[key_path] = directive
        self.set_derived_value(key_path, value)

    def extend_list(self, directive: Directive, key_path: KeyPath, items: list[Any]) -> None:
        self.origins[key_path] = directive
        if (existing_items := self.get_value(*key_path)) is None:
            self.set_derived_value(key_path, list(items))
        else:
            existing_items.extend(items)

    def mark_not_applied(
        self, key_path: KeyPath, message: str, status: DirectiveStatus = DirectiveStatus.INEFFECTIVE
    ) -> None:
        """Set `status` and `message` on the directive that set `key_path`, if there is one and it is applied."""
        if (directive := self.origins.get(key_path)) and directive.status is DirectiveStatus.APPLIED:
            directive.set_status(status, message)

    def add_file_note(self, note: str) -> None:
        self.directives.append(Directive(self.path, 0, "", notes=[note]))

    def build_result(self, scratch_key: str, maui_files: MauiFiles | None = None) -> LoadResult:
        """Validate `values`, except the reader's intermediate table `scratch_key`. Raise ConfigError on any error."""
        config = None
        try:
            config = Config.model_validate({key: value for key, value in self.values.items() if key != scratch_key})
        except ValidationError as error:
            for location, message in iterate_errors(error):
                self._find_origin(location).set_status(DirectiveStatus.ERROR, f"{format_location(location)}: {message}")
        diagnostics = tuple(directive.build_diagnostic() for directive in self.directives)
        errors = [str(diagnostic) for diagnostic in diagnostics if diagnostic.status is DirectiveStatus.ERROR]
        if errors or config is None:
            raise ConfigError("\n".join(errors), diagnostics)
        return LoadResult(config, diagnostics, maui_files)

    def _find_origin(self, location: ErrorLocation) -> Directive:
        """Return the directive that set `location`, a parent or a child of it; otherwise a new file-level one."""
        key_path = tuple(map(str, location))
        for length in range(len(key_path), 0, -1):
            if key_path[:length] in self.origins:
                return self.origins[key_path[:length]]
        for origin_path, directive in self.origins.items():
            if origin_path[: len(key_path)] == key_path:
                return directive
        self.add_file_note("")
        return self.directives[-1]


type DirectiveHandler = Callable[[ConfigBuilder, Directive], None]
type DirectiveParser = Callable[[Directive], object]


def make_setter(dotted_path: str, parse_value: DirectiveParser) -> DirectiveHandler:
    """Return a handler that stores the parsed value at `dotted_path`, in which `*` stands for the directive's index."""

    def handle_directive(builder: ConfigBuilder, directive: Directive) -> None:
        key_path = tuple(directive.index if key == "*" else key for key in dotted_path.split("."))
        builder.set_value(directive, key_path, parse_value(directive))

    return handle_directive


def reject_keys(error: NotAppliedError, keys: str) -> dict[str, DirectiveHandler]:
    """Return handlers for the whitespace-separated `keys` that report `error` for any value."""
    return dict.fromkeys(keys.split(), lambda _, directive: directive.set_status(error.status, str(error)))


def reject_if_enabled(is_enabled: DirectiveParser, message: str) -> DirectiveHandler:
    """Return a handler for an unsupported feature: an error with `message` if `is_enabled`, otherwise unneeded."""

    def handle_directive(_: ConfigBuilder, directive: Directive) -> None:
        if is_enabled(directive):
            raise UnsupportedError(message)
        raise UnneededError("it disables a feature that schedd does not have")

    return handle_directive
