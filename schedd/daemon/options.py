"""The options of `schedd run`, which override the configuration file."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from schedd.config.fields import Section
from schedd.config.load import LoadResult, load_with_diagnostics


@dataclass(frozen=True, kw_only=True)
class DaemonOptions:
    config_path: Path | None = None
    server_address: str | None = None
    state_directory: Path
    socket_path: Path
    once: bool = False
    dry_run: bool = False
    log_file: Path | None = None
    log_level: str | None = None
    maui_copy_directory: Path | None = None

    def load_config(self) -> LoadResult:
        load_result = load_with_diagnostics(self.config_path)
        config = load_result.config
        server = _override_settings(config.server, address=self.server_address, read_only=self.dry_run or None)
        log, http = config.log, config.http
        if self.dry_run:
            # The configured log file and HTTP port belong to the active scheduler.
            log, http = log.model_copy(update={"file": None}), http.model_copy(update={"port": None})
        log = _override_settings(log, file=self.log_file, level=self.log_level)
        config = _override_settings(config, server=server, log=log, http=http)
        _ = config.time_zone  # Raises ConfigError if the time zone is unknown.
        return replace(load_result, config=config)


def _override_settings[SectionType: Section](section: SectionType, **values: Any) -> SectionType:
    return section.model_copy(update={name: value for name, value in values.items() if value is not None})


def get_default_state_directory() -> Path:
    # A shell can inherit another service's STATE_DIRECTORY, so ignore those that are not schedd's.
    for directory in map(Path, os.environ.get("STATE_DIRECTORY", "").split(":")):
        if directory.name.startswith("schedd"):
            return directory
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "schedd")  # noqa: PTH111
