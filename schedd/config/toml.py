"""The reader of schedd's native TOML configuration."""

import tomllib
from pathlib import Path

from pydantic import ValidationError

from schedd.config.diagnostics import ConfigError
from schedd.config.files import read_text
from schedd.config.load_result import LoadResult
from schedd.config.settings import Config
from schedd.config.validation import format_location, iterate_errors


def read_toml(path: Path) -> LoadResult:
    try:
        values = tomllib.loads(read_text(path))
    except ValueError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: not valid TOML: lists or tables are nested too deeply") from None
    log = values.get("log")
    if isinstance(log, dict) and isinstance(log.get("file"), str):
        if "\0" in log["file"]:
            raise ConfigError(f"{path}: log.file: the path must not contain a NUL character")
        log["file"] = path.absolute().parent / log["file"]
    try:
        return LoadResult(Config.model_validate(values))
    except ValidationError as error:
        lines = (f"{path}: {format_location(location)}: {message}" for location, message in iterate_errors(error))
        raise ConfigError("\n".join(lines)) from None
