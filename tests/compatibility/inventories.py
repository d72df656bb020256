"""The documented names of each interface, as sets of lines. golden/NAME.txt has the released ones."""

import ast
import dataclasses
import inspect
import json
import re
from enum import Enum
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

import protocol
import schedd
import schedd.mock
from tests.compatibility.internals import ROOT_COMMAND, get_config_schema, get_scenario_schema
from tests.compatibility.readers import GOLDEN_DIRECTORY, run_schedd, run_with_fake_clock
from tests.compatibility.workload import collect_failure_events, collect_responses

PACKAGE_DIRECTORY = Path(schedd.__file__).parent
ENUM_KEYS = {"why", "state", "obstacle", "kind", "type", "origin", "outcome", "how", "verdict", "result"}
ENUM_KEYS |= {"action", "deed", "effect", "credential", "lifted", "holds", "flags", "measure", "party"}
LOG_ENUM_KEYS = {"party", "how", "action", "state", "request", "dialect"}
SWF_LOG = "; MaxProcs: 4\n" + "".join(f"{n} {n} 0 60 4 -1 -1 4 90 -1 1 1 1 -1 1 1 -1 -1\n" for n in (1, 2, 3))
MAUI_CONFIG = "RMPOLLINTERVAL 00:00:30\nSERVERPORT 42559\nNOSUCHPARAMETER 1\nUSERCFG[alice] MAXJOB=1\n"


def list_key_paths(value, path, enum_keys=ENUM_KEYS):
    """Yield the path of every key in the JSON `value`, and `path = text` for the values of `enum_keys`."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from list_key_paths(child, f"{path}.{key}", enum_keys)
    elif isinstance(value, list):
        for child in value:
            yield from list_key_paths(child, f"{path}[]", enum_keys)
    elif isinstance(value, str) and path.rpartition(".")[2].removesuffix("[]") in enum_keys:
        yield f"{path} = {value}"


def list_schema_paths(schema, definitions, path=""):
    """Yield the key paths and literals of a JSON `schema`. `*` stands for a name that the site chooses."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for literal in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} = {literal}"
    for key, child in schema.get("properties", {}).items():
        yield f"{path}.{key}".lstrip(".")
        yield from list_schema_paths(child, definitions, f"{path}.{key}".lstrip("."))
    children = [(path, child) for child in (*schema.get("anyOf", ()), *schema.get("prefixItems", ()))]
    for keyword, suffix in (("items", ""), ("additionalProperties", ".*"), ("propertyNames", ".*")):
        if isinstance(schema.get(keyword), dict):
            children.append((path + suffix, schema[keyword]))
    for child_path, child in children:
        yield from list_schema_paths(child, definitions, child_path)


def list_toml_keys():
    schema = get_config_schema()
    return set(list_schema_paths(schema, schema["$defs"]))


def list_scenario_keys():
    """`config` has its own inventory, and the golden scenarios hold every key under `state`."""
    schema = get_scenario_schema()
    schema["properties"] |= {"config": {}, "state": {}}
    return set(list_schema_paths(schema, schema["$defs"]))


def list_command_options(command=ROOT_COMMAND, path="schedd"):
    lines = {path}
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    lines.update(f"{path} {flag}" for option in options for flag in (*option.opts, *option.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            lines |= list_command_options(command.get_command(context, name), f"{path} {name}")
    return lines


def list_offline_responses(directory):
    """Yield a name and the JSON response of each command that needs no daemon."""
    recording, scenario = GOLDEN_DIRECTORY / "torque.gz", GOLDEN_DIRECTORY / "plain.toml"
    texts_by_name = {
        "log.swf": SWF_LOG + "unreadable\n",
        "maui.cfg": MAUI_CONFIG,
        "new.toml": 'policy = "fcfs"\nusers.bob.job_limits.cores = 1\nusers.carol.limits.jobs = 9\n',
        "failing.toml": '[[jobs]]\nhold = "u"\n[[expect]]\nstate = "running"\n',
    }
    for name, text in texts_by_name.items():
        (directory / name).write_text(text)
    for name, arguments in (
        ("replay", ["--from", recording]),
        ("replay", ["1", "--from", recording]),
        ("replay", ["1", "--from", recording, "--export", directory / "export.toml"]),
        ("replay", ["1", "--job", "4", "--from", recording]),
        ("preview", [directory / "new.toml", "--from", recording]),
        ("test", [scenario, directory / "failing.toml", directory / "missing.toml"]),
        ("config check", [directory / "maui.cfg"]),
        ("simulate", [directory / "log.swf", "--policy", "easy", "--policy", "fcfs"]),
    ):
        yield name, json.loads(run_schedd(*name.split(), *arguments, "--json", expected_status=None))


def list_metrics(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name.startswith("schedd_") else ():
            yield f"{sample.name} {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name} {label}" + ("" if label == "version" else f" = {value}")


def parse_source_nodes():
    return [node for path in PACKAGE_DIRECTORY.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


def list_documented_log_fields():
    text = (PACKAGE_DIRECTORY.parent / "docs/events.md").read_text().partition("## Metrics")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\|([^|]*)\|$", text, re.MULTILINE)
    return {event for event, _ in rows} | {
        f"{event}.{field}" for event, fields in rows for field in re.findall(r"`(\w+)`", fields)
    }


def list_emitted_log_fields(event):
    """Yield the fields of a captured `event`, without those that the test harness adds."""
    fields = {key: value for key, value in event.items() if key not in ("at", "log_level", "event")}
    if "tasks" in fields:
        fields["tasks"] = None  # Its keys are node names.
    yield from list_key_paths(fields, event["event"], LOG_ENUM_KEYS)


def list_log_call_fields(source_nodes):
    """Yield each documented event that a call in the source names, and that call's keyword arguments."""
    event_names = list_documented_log_fields()
    for call in (node for node in source_nodes if isinstance(node, ast.Call)):
        nodes = [node for argument in call.args[:2] for node in ast.walk(argument)]
        for event in event_names.intersection(node.value for node in nodes if isinstance(node, ast.Constant)):
            yield event
            yield from (f"{event}.{keyword.arg}" for keyword in call.keywords if keyword.arg)


def list_public_members(value, path):
    """Yield `path`; for a class, its enum members, fields and methods; for a function, its parameters."""
    yield path
    if inspect.isclass(value) and issubclass(value, Enum):
        yield from (f"{path}.{member.name}" for member in value)
    elif inspect.isclass(value):
        is_dataclass = dataclasses.is_dataclass(value)
        field_names = [field.name for field in dataclasses.fields(value)] if is_dataclass else []
        for name in {*vars(value), *field_names}:
            if not name.startswith(("_", "model_")):
                yield f"{path}.{name}"
    elif inspect.isfunction(value):
        yield from (f"{path}({name})" for name in inspect.signature(value).parameters)


def list_python_api():
    for module in (protocol, schedd.mock):
        for name in module.__all__:
            yield from list_public_members(getattr(module, name), f"{module.__name__}.{name}")
    for module in (protocol.requests, protocol.replies):
        for name, value in vars(module).items():
            if inspect.isclass(value) and value.__module__ == module.__name__ and not name.startswith("_"):
                yield from list_public_members(value, f"{module.__name__}.{name}")
    yield from (f"protocol.Blame.{member.name} = {member.value}" for member in protocol.Blame)


def collect_inventories(directory):
    """Return the lines of every inventory by its name. `directory` takes temporary files."""
    responses, metrics_text, log_events = run_with_fake_clock(collect_responses, directory)
    log_events += run_with_fake_clock(collect_failure_events, directory)
    responses += list_offline_responses(directory)
    source_nodes = parse_source_nodes()
    return {
        "json_keys": {line for name, response in responses for line in list_key_paths(response, f"{name}:")},
        "log_fields_emitted": {line for event in log_events for line in list_emitted_log_fields(event)},
        "log_fields_documented": list_documented_log_fields(),
        "log_fields_in_source": set(list_log_call_fields(source_nodes)),
        "enum_values_in_source": {node.value for node in source_nodes if isinstance(node, ast.Constant)},
        "metrics": set(list_metrics(metrics_text)),
        "toml_keys": list_toml_keys(),
        "scenario_keys": list_scenario_keys(),
        "command_options": list_command_options(),
        "python_api": set(list_python_api()),
    }
