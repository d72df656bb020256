"""Readers for Maui's files: maui.cfg, the fairshare history and the checkpoint."""
