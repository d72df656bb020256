from tests.support.daemon_harness import harness, openpbs_harness, torque25_harness, torque_harness

__all__ = ["harness", "openpbs_harness", "torque25_harness", "torque_harness"]
