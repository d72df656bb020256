"""The result of reading a configuration file in any format."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from schedd.config.diagnostics import ConfigDiagnostic
from schedd.config.settings import Config


class MauiFiles(NamedTuple):
    """The paths of Maui's state, which is imported into a new state database."""

    statistics_directory: Path
    checkpoint_file: Path


@dataclass(frozen=True)
class LoadResult:
    config: Config
    diagnostics: tuple[ConfigDiagnostic, ...] = ()
    maui_files: MauiFiles | None = None
