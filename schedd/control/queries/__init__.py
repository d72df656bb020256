"""Read-only requests. In results, times are epoch seconds, sizes are bytes, and null means unlimited."""

from schedd.control.queries import diagnose, forecasts, inputs, jobs, nodes, queue, reservations, settings, statistics

__all__ = ["diagnose", "forecasts", "inputs", "jobs", "nodes", "queue", "reservations", "settings", "statistics"]
