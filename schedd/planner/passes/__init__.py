"""The traversal of the ranked queue that starts, preempts, reserves and backfills."""
