"""The driver for OpenPBS servers."""
