"""Options and parameter types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

UNCHECKED_PATH = click.Path(path_type=Path, readable=False)
"""A path that click does not check, because the code that opens it reports errors."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def define_optional_value_option(flag: str, name: str, help_text: str, metavar: str = "NAME") -> Callable[[Any], Any]:
    """Return a click option for `flag` whose value is optional, and empty if omitted."""
    return click.option(flag, name, help=help_text, metavar=f"[{metavar}]", is_flag=False, flag_value="")


def get_exclusive_option(**flags: object) -> str | None:
    """Return the name of the one option that is set among the mutually exclusive `flags`, or None."""
    set_names = [name for name, value in flags.items() if value is not None and value is not False]
    if len(set_names) > 1:
        options = {parameter.name: parameter.opts[0] for parameter in click.get_current_context().command.params}
        raise click.UsageError(f"{' and '.join(options[name] for name in set_names)} exclude each other")
    return set_names[0] if set_names else None
