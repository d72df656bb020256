"""Fuzz the configuration readers: `python -m tests.fuzz.fuzz_config -max_total_time=60`, with atheris installed.

The first byte selects the file type. The file must raise ConfigError, or load and round-trip through TOML.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["schedd.config"]):
    from schedd.config.export import format_config
    from schedd.config.load import ConfigError, load_with_diagnostics
    from schedd.config.maui.state import read_maui_state

from schedd.model.nodes import Node
from schedd.model.requests import make_amounts
from schedd.model.snapshot import Snapshot

SNAPSHOT = Snapshot.create_empty().apply_updates(nodes=[Node("n1", make_amounts(cores=4))])
BASE = {"maui.cfg": "FSPOLICY ON\nSTATDIR .", "sched_config": "fair_share: true prime\ndedicated_prefix: ded"}
# Pairs of the file that receives the input and the file that is loaded.
FILE_PAIRS = [
    ("site.toml", "site.toml"),
    *((name, "maui.cfg") for name in ("maui.cfg", "maui.ck", "FS.0")),
    *((name, "sched_config") for name in ("sched_config", "holidays", "dedicated_time", "resource_group")),
]


def fuzz_input(data):
    # An #INCLUDE could read a file outside the temporary directory.
    if not data or b"#INCLUDE" in data:
        return
    written, main = FILE_PAIRS[data[0] % len(FILE_PAIRS)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / main).write_text(BASE.get(main, ""))
        (directory / written).write_bytes(data[1:])
        try:
            loaded = load_with_diagnostics(directory / main)
            if written in ("maui.ck", "FS.0"):
                read_maui_state(loaded.maui_files, loaded.config, 100).build_changes(SNAPSHOT)
        except ConfigError:
            return
        text = format_config(loaded.config)
        (directory / "converted.toml").write_text(text)
        assert format_config(load_with_diagnostics(directory / "converted.toml").config) == text


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz_input)
    atheris.Fuzz()
