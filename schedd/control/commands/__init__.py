"""Requests that change state. They are available only on the control socket."""

from schedd.control.commands import daemon, jobs, reservations

__all__ = ["daemon", "jobs", "reservations"]
