"""Allocator and garbage collector settings for a process with many long-lived objects and few reference cycles."""

import ctypes
import gc

from schedd.control.report import IterationObserver, IterationReport
from schedd.control.scheduler_api import IterationResult

_GC_THRESHOLD = 20_000
_STARTUP_GC_THRESHOLD = 500_000
"""The first iteration allocates an object graph for every job and node, and almost none of it is garbage."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
"""Parameters of glibc's mallopt, from malloc.h."""
_RETAINED_HEAP_BYTES = 16 << 20


def tune_memory_management() -> IterationObserver:
    """Set the collector's threshold for the first iteration, and return an observer that lowers it afterwards."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # With one arena per thread, a thread cannot reuse the memory that another has freed.
        mallopt(_M_ARENA_MAX, 1)
        # Each iteration replaces its columns. Pages returned to the kernel would be faulted in again.
        mallopt(_M_MMAP_THRESHOLD, _RETAINED_HEAP_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _RETAINED_HEAP_BYTES)
    gc.freeze()
    gc.set_threshold(_STARTUP_GC_THRESHOLD)
    return _lower_threshold


def _lower_threshold(result: IterationResult, report: IterationReport) -> None:
    if gc.get_threshold()[0] > _GC_THRESHOLD:
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
