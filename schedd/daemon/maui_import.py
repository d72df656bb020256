"""Read Maui's state files. Other users cannot read them, so root copies them before the service starts."""

import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

from schedd.config.diagnostics import ConfigError
from schedd.config.load_result import MauiFiles
from schedd.config.maui.state import MauiState, read_maui_state
from schedd.config.settings import Config


def _get_copy_paths(directory: Path) -> MauiFiles:
    return MauiFiles(directory / "stats", directory / "maui.ck")


def copy_maui_files(files: MauiFiles, directory: Path) -> None:
    """Atomically create `directory` with copies of `files`, readable only by the owner of its parent."""
    temporary_directory = Path(mkdtemp(dir=directory.parent))
    copies = _get_copy_paths(temporary_directory)
    if files.checkpoint_file.exists():
        shutil.copyfile(files.checkpoint_file, copies.checkpoint_file)
    if files.statistics_directory.exists():
        copies.statistics_directory.mkdir()
        for window_file in files.statistics_directory.glob("FS.*"):
            shutil.copyfile(window_file, copies.statistics_directory / window_file.name)
    parent_status = directory.parent.stat()
    for path in [*temporary_directory.rglob("*"), temporary_directory]:
        os.chown(path, parent_status.st_uid, parent_status.st_gid, follow_symlinks=False)
    temporary_directory.rename(directory)


def load_maui_state(files: MauiFiles, directory: Path | None, config: Config, now: int) -> MauiState:
    """Read `files`, or their copies in `directory` if it exists. Messages always name the original paths."""
    if directory is None or not directory.exists():
        return read_maui_state(files, config, now)
    copies = _get_copy_paths(directory)

    def restore_paths(message: str) -> str:
        for copy, original in zip(copies, files, strict=True):
            message = message.replace(str(copy), str(original))
        return message

    try:
        state = read_maui_state(copies, config, now)
    except ConfigError as error:
        raise ConfigError(restore_paths(str(error))) from None
    state.notes[:] = map(restore_paths, state.notes)
    return state
