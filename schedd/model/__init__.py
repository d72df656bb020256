"""Immutable values shared by all other packages.

Timestamps are integer epoch seconds, durations are integer seconds and sizes are bytes. High-volume values are
named tuples, which are constructed several times faster than frozen dataclasses.
"""
