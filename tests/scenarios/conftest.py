from tests.support.daemon_harness import (
    both_families_harness,
    harness,
    openpbs_harness,
    torque25_harness,
    torque_harness,
)

__all__ = ["both_families_harness", "harness", "openpbs_harness", "torque25_harness", "torque_harness"]
