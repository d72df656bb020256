"""The driver for TORQUE servers."""
