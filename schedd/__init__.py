"""A batch scheduler for TORQUE and OpenPBS clusters."""

__version__ = "0.2.0.dev0"
