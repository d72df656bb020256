"""Authorization and HTTP settings."""

from typing import Literal

from schedd.config.fields import Section
from schedd.config.service import Port


class AccessSettings(Section):
    admins: tuple[str, ...] = ()
    """Users who may run every command (Maui's ADMIN1). root and the daemon's own user are always admins."""
    operators: tuple[str, ...] = ()
    """Users who may modify jobs and reservations (ADMIN2)."""
    viewers: tuple[str, ...] = ()
    """Users who may run every query (ADMIN3). `ALL` means all users."""


class HttpSettings(Section):
    port: Port | None = None
    """The port of the dashboard, the JSON API and the metrics. Unset: HTTP is disabled."""
    bind: str = "127.0.0.1"
    """The address to listen on."""
    role: Literal["anyone", "viewer"] = "anyone"
    """The role of HTTP clients, which determines what they may see. HTTP is always read-only."""
    hosts: tuple[str, ...] = ()
    """Names accepted in the Host header, besides localhost and the bound address."""
