"""Incrementally updated data structures that hold the jobs of a snapshot."""
