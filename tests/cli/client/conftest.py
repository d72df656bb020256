from tests.support.cli_harness import both_families_cli_harness, cli_harness, restored_time_zone  # noqa: F401
