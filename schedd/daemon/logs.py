"""The destination and the format of the log."""

import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from schedd.config.service import LogSettings
from schedd.daemon.errors import FatalError

_encode_json = json.JSONEncoder(default=str, separators=(",", ":"), check_circular=False).encode


class LogOutput:
    """A structlog logger that writes complete lines to standard output or to a file."""

    def __init__(self) -> None:
        self._descriptor = os.dup(sys.stdout.fileno())

    def configure_logging(self, settings: LogSettings, *, human_readable: bool = False) -> None:
        """Send all events to the destination in `settings`. Each call reopens the file, as log rotation requires."""
        descriptor = _open_log_file(settings.file) if settings.file else os.dup(sys.stdout.fileno())
        # Replacing the descriptor in place is safe while other threads write to it.
        os.dup2(descriptor, self._descriptor, inheritable=False)
        os.close(descriptor)
        structlog.configure(
            processors=[structlog.processors.format_exc_info, *self._build_renderers(human_readable)],
            wrapper_class=structlog.make_filtering_bound_logger(settings.level),
            logger_factory=lambda *names: self,
        )

    def _build_renderers(self, human_readable: bool) -> list[Processor]:
        is_terminal = os.isatty(self._descriptor)
        if not is_terminal and not human_readable:
            return [_render_json]
        colors = is_terminal and not os.environ.get("NO_COLOR")
        return [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            _escape_control_characters,
            structlog.dev.ConsoleRenderer(colors=colors, pad_event_to=18, sort_keys=False),
        ]

    def write(self, line: str) -> None:
        data = f"{line}\n".encode("utf-8", "backslashreplace")
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            return  # A full disk or a closed pipe must not stop scheduling.

    debug = info = warning = error = critical = write


def _open_log_file(path: Path) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
    except OSError as error:
        raise FatalError(f"cannot open the log file {path}: {error.strerror}") from error


def _render_json(logger: WrappedLogger, method: str, event: EventDict) -> str:
    timestamp = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    # The placeholder makes "event" the third key.
    return _encode_json({"timestamp": timestamp, "level": method, "event": None, **event})


def _escape_control_characters(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    """Escape the strings in `event`, so that job names and server messages cannot inject terminal sequences."""
    for name, value in event.items():
        if isinstance(value, str) and not value.isprintable():
            lines = value.split("\n") if name == "exception" else [value]
            event[name] = "\n".join(repr(line)[1:-1] for line in lines)
    return event
