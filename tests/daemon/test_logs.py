import ast
import json
import re
from pathlib import Path

import pytest
import structlog

from schedd.config.service import LogSettings
from schedd.daemon.errors import FatalError
from schedd.daemon.logs import LogOutput
from tests.faults.simulation import simulate_seed

ROOT = Path(__file__).parents[2]
CONTROL_TEXT = "a\x1b[2J\nforged line\x9b\udce9"


@pytest.fixture
def log_output():
    yield LogOutput()
    structlog.reset_defaults()


def test_an_event_with_control_characters_is_one_json_line(log_output, tmp_path):
    log_output.configure_logging(LogSettings(file=tmp_path / "log"))
    structlog.get_logger().info("job_started", name=CONTROL_TEXT)
    structlog.get_logger().debug("hidden")
    [line] = (tmp_path / "log").read_text().splitlines()
    assert list(json.loads(line).items())[1:] == [("level", "info"), ("event", "job_started"), ("name", CONTROL_TEXT)]


def test_human_readable_lines_contain_no_control_characters(log_output, tmp_path):
    log_output.configure_logging(LogSettings(file=tmp_path / "log"), human_readable=True)
    structlog.get_logger().info("job_started", name=CONTROL_TEXT, tasks={CONTROL_TEXT: 1})
    line = (tmp_path / "log").read_text().removesuffix("\n")
    assert line.isprintable()
    assert line.count("forged line") == 2


def test_a_failed_log_write_raises_no_error(log_output, tmp_path):
    log_output.configure_logging(LogSettings(file=Path("/dev/full")))
    structlog.get_logger().info("lost")
    log_output.configure_logging(LogSettings(file=tmp_path / "log"))
    structlog.get_logger().info("kept")
    assert json.loads((tmp_path / "log").read_text())["event"] == "kept"


def test_an_error_opening_the_log_file_names_its_path(log_output, tmp_path):
    with pytest.raises(FatalError, match=r"cannot open the log file .*missing/log: No such file"):
        log_output.configure_logging(LogSettings(file=tmp_path / "missing" / "log"))


def iterate_source_events():
    for path in (ROOT / "schedd").rglob("*.py"):
        text = path.read_text()
        if "structlog" not in text and "event_logger" not in text:
            continue
        for call in ast.walk(ast.parse(text)):
            method = getattr(getattr(call, "func", None), "attr", None)
            if method in ("debug", "info", "warning", "error", "exception", "log_summary", "log_new_entries"):
                name = call.args[method == "log_new_entries"]
                yield from (node.value for node in ast.walk(name) if isinstance(node, ast.Constant))


def test_the_documented_events_are_exactly_those_in_the_source():
    documented = re.findall(r"^\| `(\w+)` \| (?:debug|info|warning|error)", (ROOT / "docs/events.md").read_text(), re.M)
    assert set(documented) == set(iterate_source_events())


def test_the_operations_page_names_every_error():
    errors = re.findall(r"^\| `(\w+)` \| error", (ROOT / "docs/events.md").read_text(), re.M)
    operations = (ROOT / "docs/operations.md").read_text()
    assert [event for event in errors if f"`{event}`" not in operations] == []


def test_events_have_the_documented_levels_and_fields(tmp_path):
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|.*\|(.*)\|$", (ROOT / "docs/events.md").read_text(), re.M)
    documented = {name: (levels, fields) for name, levels, fields in rows}
    trace = []
    for seed in range(10):
        simulate_seed(seed, tmp_path / str(seed), trace)
    events = [entry for entry in trace if isinstance(entry, dict) and "event" in entry]
    assert len({event["event"] for event in events}) >= 10
    for event in events:
        levels, fields = documented[event["event"]]
        assert event["log_level"] in levels
        if "action fields" not in fields:
            expected_fields = set(re.findall(r"`(\w+)`", fields.replace("failure fields", "`party` `code` `problem`")))
            assert event.keys() - {"event", "log_level", "at", "iteration"} == expected_fields, event
