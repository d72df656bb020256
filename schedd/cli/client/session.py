"""Code shared by the client commands: common options, requests, `--json`, output and errors."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NoReturn
lazy from getpass import getuser

import click

from schedd import __version__
from schedd.cli.client.connection import CommandError, require_local_host, send_request
from schedd.cli.client.maui_format import escape_strings, format_duration
from schedd.text import escape_unprintable

type Json = dict[str, Any]
type Lines = Iterable[str]

_MAUI_CONNECTION_OPTIONS = ("--port", "--configfile", "--keyfile", "--loglevel")


class CommandSession:
    """The requests of one command, and the notes and errors to print after its output."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.now = 0
        self.error_messages: list[str] = []
        """The errors of a command that may have partly succeeded."""
        self.notes: list[str] = []

    def send_query(self, query: str, /, **parameters: Any) -> Json:
        response = self._send_request(query, parameters, is_action=False)
        if response["stale"]:
            age = format_duration(response["age"])
            self.notes.append(f"schedd last got a complete status from the server {age} ago")
        if error_message := response.get("problem"):
            self.notes.append(f"the last iteration failed: {escape_unprintable(error_message)}")
        if response["paused"]:
            self.notes.append("scheduling is paused; schedctl -r resumes it")
        return response

    def send_action(self, action: str, /, **parameters: Any) -> Json:
        return self._send_request(action, parameters, is_action=True)

    def format_date(self, timestamp: int | None, *, include_year: bool = False) -> str:
        """Format `timestamp` as exactly four fields, or five with `include_year`."""
        if timestamp is None:
            return "N/A N/A -- --:--:--" + " ----" * include_year
        return time.ctime(timestamp)[: None if include_year else 19]

    def _send_request(self, name: str, parameters: Json, *, is_action: bool) -> Json:
        set_parameters = {key: value for key, value in parameters.items() if value is not None}
        body = send_request(name, set_parameters, is_action=is_action)
        try:
            response: Json = json.loads(body)
            if "error" in response:
                raise CommandError(str(response["error"]))
            self.now = response["now"]
        except ValueError, KeyError, TypeError:
            raise CommandError("the response is truncated, or is not from schedd") from None
        self.error_messages = response.get("problems", [])
        # Nearly every response is printable ASCII, which needs no traversal to escape its strings.
        is_printable = body.isascii() and b"\\" not in body and b"\x7f" not in body
        if self.as_json:
            is_terminal = sys.stdout.isatty()
            indent = 2 if is_terminal else None
            _write_lines([body.decode() if is_printable and not is_terminal else json.dumps(response, indent=indent)])
            sys.exit(1 if self.error_messages else 0)
        return self.load_response(response, is_printable)

    def load_response(self, response: Json, is_printable: bool = False) -> Json:
        """Adopt the time and time zone of `response`. Return it with its strings escaped, unless `is_printable`."""
        self.now = response["now"]
        if response["timezone"]:
            os.environ["TZ"] = response["timezone"]
            time.tzset()
        return response if is_printable else escape_strings(response)


def define_command(function: Callable[..., Lines]) -> click.Command:
    """Create a command from `function`, which takes a CommandSession and its options and returns the output lines."""
    name = function.__name__

    @wraps(function)
    def run_command(as_json: bool, host: str | None, **options: Any) -> None:
        session = CommandSession(as_json)
        try:
            if host:
                require_local_host(host)
            _write_lines(function(session, **options))
        except CommandError as error:
            if as_json:
                click.echo(json.dumps({"error": str(error)}))
            _exit_with_errors(name, [str(error)])
        for note in session.notes:
            click.echo(f"NOTE:  {note}", err=True)
        if session.error_messages:
            _exit_with_errors(name, session.error_messages)

    command = click.command(name, context_settings={"help_option_names": ["-h", "--help"]})(run_command)
    command.params += [
        click.Option(["--json", "as_json"], is_flag=True, help="Print the daemon's response as JSON."),
        click.Option(["--host"], hidden=True),
        *(click.Option([flag], hidden=True, expose_value=False) for flag in _MAUI_CONNECTION_OPTIONS),
    ]
    return click.version_option(__version__, prog_name="schedd")(command)


def get_http_user() -> str | None:
    """Return the local user name if requests use HTTP, over which the daemon cannot identify the caller."""
    return getuser() if os.environ.get("SCHEDD_URL") else None


def _write_lines(lines: Lines) -> None:
    text = "".join(f"{line}\n" for line in lines)
    try:
        click.echo(text.encode(sys.stdout.encoding, "backslashreplace"), nl=False)
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Without the redirection, Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise CommandError(f"cannot write the output: {error.strerror}") from None


def _exit_with_errors(name: str, error_messages: list[str]) -> NoReturn:
    for line in (f"'{name}' failed", *error_messages):
        click.echo(f"ERROR:    {escape_unprintable(line)}", err=True)
    sys.exit(1)
