"""Settings of the daemon process. They do not affect planning."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from schedd.config.fields import Count, Duration, PositiveDuration, Section

Port = Annotated[int, Field(ge=0, le=65535)]


class ServerSettings(Section):
    address: str | None = None
    """The pbs_server as HOST or HOST:PORT. Unset: PBS_DEFAULT, else localhost:15001."""
    poll_interval: PositiveDuration = 30
    """The maximum time between iterations."""
    gather_time: Duration = 0
    """The delay after a wake-up, during which further wake-ups are merged into one iteration."""
    timeout: PositiveDuration = 60
    """The timeout of each request to the server."""
    connections: Annotated[int, Field(ge=1, le=32)] = 4
    """The maximum number of concurrent requests."""
    wakeup_port: Port = 15004
    """The port on which TORQUE sends wake-ups. 0 disables wake-ups."""
    obey_scheduling: bool = True
    """Send no actions while the server's `scheduling` attribute is false."""
    read_only: bool = False
    """Plan and answer queries, but send no actions to the server."""
    write_comments: bool = True
    """Write each pending job's reason to its `comment` and, on OpenPBS, its reserved start time to `estimated.start_time`."""


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The minimum level to log. `debug` logs each request to the server."""
    file: Path | None = None
    """Log to this file instead of standard output. SIGHUP reopens it."""


class ReplaySettings(Section):
    size_mb: Annotated[int, Field(ge=0, le=1 << 20)] = 64
    """The maximum disk space for recordings of recent iterations, which `schedd replay` reads. 0 disables recording."""


class DeferralSettings(Section):
    longest: Duration = 3600
    """The maximum deferral of a job that repeatedly fails to start; the backoff begins at 30 s. 0: the deferral never grows and the job is never held."""
    count: Count = 24
    """A job that is deferred more often than this gets an operator hold."""
