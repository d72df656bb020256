"""The start-up checks of `schedd run`, for commands that run while the old scheduler is still live."""

import time

from schedd.config.load import ConfigError, LoadResult
from schedd.config.maui.state import MauiState, read_maui_state
lazy from schedd.daemon.service import get_server_address


def run_preflight_checks(load_result: LoadResult) -> MauiState:
    """Return Maui's state, which is empty unless `load_result` is from a maui.cfg.

    Raise ConfigError if the server address, the time zone or the state would stop `schedd run`.
    """
    config = load_result.config
    get_server_address(config)
    _ = config.time_zone
    if load_result.maui_files is None:
        return MauiState()
    try:
        return read_maui_state(load_result.maui_files, config, int(time.time()))
    except ConfigError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        # The service reads a copy that root makes, so this user's permissions do not stop it.
        return MauiState(notes=[f"Maui's state was not checked ({error}); run this as root"])
