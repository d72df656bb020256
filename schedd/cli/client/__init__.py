"""Commands that send a request to the daemon. Their only third-party import is click."""
