"""The path of the control socket. This module uses only the standard library, so that commands start quickly."""

import os
from pathlib import Path

SERVICE_SOCKET = Path("/run/schedd/control.sock")


def get_daemon_socket_path() -> Path:
    """Return the path on which a daemon with this process's environment listens."""
    if path := os.environ.get("SCHEDD_SOCKET"):
        return Path(path)
    # A shell can inherit another service's RUNTIME_DIRECTORY, so only schedd's own is used.
    for directory in map(Path, os.environ.get("RUNTIME_DIRECTORY", "").split(":")):
        if directory.name.startswith("schedd"):
            return directory / SERVICE_SOCKET.name
    if os.geteuid() == 0:
        return SERVICE_SOCKET
    user_directory = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("XDG_STATE_HOME")
    return Path(user_directory or os.path.expanduser("~/.local/state"), "schedd", SERVICE_SOCKET.name)  # noqa: PTH111


def list_socket_paths() -> list[Path]:
    """Return the paths that a command tries, in order: the user's own daemon, then the system service."""
    if path := os.environ.get("SCHEDD_SOCKET"):
        return [Path(path)]
    return list(dict.fromkeys([get_daemon_socket_path(), SERVICE_SOCKET]))
