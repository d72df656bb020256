"""Read a configuration file. `*.toml` is schedd's format, `sched_config` is pbs_sched's, and any other name is Maui's."""

from pathlib import Path

from schedd.config.diagnostics import ConfigDiagnostic, ConfigError, DirectiveStatus
from schedd.config.load_result import LoadResult
from schedd.config.maui.reader import read_maui_config
from schedd.config.pbs_sched.reader import read_sched_config
from schedd.config.settings import Config
from schedd.config.toml import read_toml

__all__ = ["ConfigDiagnostic", "ConfigError", "DirectiveStatus", "LoadResult", "load_config", "load_with_diagnostics"]


def load_with_diagnostics(path: Path | str | None) -> LoadResult:
    """Return the configuration in `path` with the status of each directive, or the defaults if `path` is None."""
    if path is None:
        return LoadResult(Config())
    path = Path(path)
    if path.suffix.lower() == ".toml":
        return read_toml(path)
    return read_sched_config(path) if path.name == "sched_config" else read_maui_config(path)


def load_config(path: Path | str | None) -> Config:
    return load_with_diagnostics(path).config
