from tests.support.cli_harness import cli_harness, restored_time_zone
from tests.support.daemon_harness import both_families_harness as harness
from tests.support.daemon_harness import torque25_harness

__all__ = ["cli_harness", "harness", "restored_time_zone", "torque25_harness"]
