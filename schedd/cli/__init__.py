"""The commands. Each is imported only when it runs, so that the daemon's client commands start quickly."""
