"""The seeds of the property tests. Set `SCHEDD_SEEDS=0:5000` for a longer search."""

import os


def get_seeds(default_count):
    start, _, stop = os.environ.get("SCHEDD_SEEDS", f"0:{default_count}").partition(":")
    return range(int(start), int(stop))
