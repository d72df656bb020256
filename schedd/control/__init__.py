"""Queries and admin commands, served over the control socket and HTTP."""
