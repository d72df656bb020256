"""Default sizes for a node that does not report its memory, swap or disk."""

from collections.abc import Collection, Iterable, Mapping

from schedd.model.requests import DISK, SIZE_RESOURCES

UNLIMITED_SIZE = 1 << 50

type DefaultSizes = Mapping[str, tuple[int, int]]
"""By resource: the amount for a node that is in service, and for one that is down."""


def compute_default_sizes(requested: Collection[str], node_sizes: Iterable[Mapping[str, int]]) -> DefaultSizes:
    """Return the defaults for the size resources in `requested`, from the `node_sizes` that nodes report.

    A node in service gets the smallest reported size. One that is down gets the largest, so that a job waits for it
    instead of being unsatisfiable. A size that no node reports is unlimited, and so is disk, which nodes report only
    if configured to.
    """
    reported: dict[str, list[int]] = {name: [] for name in SIZE_RESOURCES if name in requested}
    for sizes in node_sizes:
        for name, size in sizes.items():
            if size and name in reported and name != DISK:
                reported[name].append(size)
    return {
        name: (min(amounts, default=UNLIMITED_SIZE), max(amounts, default=UNLIMITED_SIZE))
        for name, amounts in reported.items()
    }
