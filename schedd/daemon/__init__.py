"""The scheduler daemon: its main loop, request dispatch, state database and logging."""
