"""Offline planning: replay of recorded iterations, preview of a new config, and policy tests."""
