"""The schema of scenario files. The same models validate the options of `MockServer` methods.

Every time is in seconds from the scenario's start, or text such as "90s", "-2h", "1d12h" or "01:30:00".
"""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from protocol import DIALECTS, Failure
from schedd.config.diagnostics import ConfigError
from schedd.config.files import read_text
from schedd.config.validation import find_closest_name, find_section_class, format_location
from schedd.mock.records import NodeBehaviour
from schedd.mock.values import MAX_CORES, AttributeValue, parse_amount, parse_duration, parse_indices

MAX_FILE_BYTES = 256 * 2**20
MAX_NODES = 100_000
MAX_JOBS = 1_000_000
MAX_SPEED = 1_000_000
MAX_SECONDS = 100 * 365 * 86400

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NAME_PATTERN, _STATE_PATTERN = r"^[\w.\[\]-]+$", "^[a-zA-Z,-]+$"
_FLAGS_PATTERN, _OPTIONAL_HOLDS_PATTERN, _HOLDS_PATTERN = "^[hnfq]*$", "^[uos]*$", "^[uos]+$"
_PATTERN_DESCRIPTIONS = {
    _NAME_PATTERN: "a name of letters, digits and _ . - [ ]",
    _STATE_PATTERN: "a state such as free, down or offline",
    _FLAGS_PATTERN: "letters out of h, n, f and q",
    **dict.fromkeys([_OPTIONAL_HOLDS_PATTERN, _HOLDS_PATTERN], "letters out of u, o and s"),
}


class ScenarioError(ConfigError):
    """An invalid scenario. The message names the file and the key."""


def parse_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    sign, text = (-1, value[1:]) if value.startswith("-") else (1, value)
    if re.fullmatch(r"(\d{1,12}[smhd])+", text):
        return sign * sum(int(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(r"(\d+)(.)", text))
    return sign * parse_duration(text)


def _validate_size(text: str) -> str:
    parse_amount(text)
    return text


def _build_choice_validator(*choices: str) -> AfterValidator:
    def check_choice(name: str) -> str:
        if name not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return name

    return AfterValidator(check_choice)


OffsetSeconds = Annotated[float, BeforeValidator(parse_seconds), Field(ge=-MAX_SECONDS, le=MAX_SECONDS)]
DurationSeconds = Annotated[float, BeforeValidator(parse_seconds), Field(ge=0, le=MAX_SECONDS)]
Size = Annotated[str, AfterValidator(_validate_size)]
Name = Annotated[str, Field(pattern=_NAME_PATTERN, max_length=255)]
NodeStateText = Annotated[str, Field(pattern=_STATE_PATTERN)]
AttributeValues = dict[str, AttributeValue]


class ScenarioModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class MockNodeSpec(ScenarioModel):
    """One node called `name`, or `count` nodes with the prefix `name` and the next unused numbers."""

    name: Name = "n"
    count: int | None = Field(None, ge=0, le=MAX_NODES)
    cores: int = Field(4, ge=0, le=MAX_CORES)
    memory: Size | None = None
    gpus: int = Field(0, ge=0, le=1024)
    properties: list[Name] = []
    host: Name | None = None
    resources: AttributeValues = {}
    state: NodeStateText = "free"
    behaviour: NodeBehaviour = "ok"
    attributes: AttributeValues = {}


class ResourceSpec(ScenarioModel):
    type: Literal["long", "size", "string", "string_array", "boolean", "float"] = "long"
    flags: str = Field("", pattern=_FLAGS_PATTERN)


class JobSpec(ScenarioModel):
    """qsub's options, and the job's simulated behaviour. A negative `at` is a submission in the past."""

    name: str = "STDIN"
    id: int | None = Field(None, ge=0)
    count: int = Field(1, ge=1, le=MAX_JOBS)
    at: OffsetSeconds = 0
    user: str = "alice"
    group: str = "users"
    queue: str = ""
    account: str | None = None
    priority: int | None = None
    nodes: str | int | None = None
    procs: int | None = None
    ncpus: int | None = None
    mem: Size | None = None
    pmem: Size | None = None
    select: str | None = None
    place: str | None = None
    walltime: DurationSeconds | None = None
    resources: AttributeValues = {}
    hold: str = Field("", pattern=_OPTIONAL_HOLDS_PATTERN)
    depend: str | None = None
    array: str | None = None
    not_before: OffsetSeconds | None = None
    rerunnable: bool = True
    attributes: AttributeValues = {}
    runtime: DurationSeconds | None = None
    exit_status: int = 0
    overruns: bool = False
    refused: bool = False
    epilogue: DurationSeconds = 0
    hosts: str | None = None
    started: OffsetSeconds | None = None
    suspended: bool = False

    @property
    def subjob_count(self) -> int:
        return len(parse_indices(self.array.partition("%")[0])) if self.array else 1

    @model_validator(mode="after")
    def _check_running_job(self) -> Self:
        if (self.started is not None or self.suspended) and self.hosts is None:
            raise ValueError("a job that has started needs hosts")
        if self.started is not None and self.started > max(0, self.at):
            raise ValueError(f"started = {self.started:g} is in the future; start the job with a qrun event")
        return self


class ReservationSpec(ScenarioModel):
    """pbs_rsub's options. If `hosts` (an exec_vnode) is set, the reservation is already confirmed."""

    at: DurationSeconds = 0
    name: str = "NULL"
    user: str = "alice"
    start: OffsetSeconds
    duration: DurationSeconds
    select: str = "1:ncpus=1"
    place: str = "free"
    rrule: str | None = None
    timezone: str = "UTC"
    hosts: str | None = None


class FaultSpec(ScenarioModel):
    effect: Literal["error", "fail_start", "cut", "garble", "delay", "drop", "silence", "wrong_kind", "wrong_listing"]
    request: Literal[
        "any", "status", "status_server", "status_queue", "status_node", "status_job", "run", "modify",
        "hold", "release", "delete", "rerun", "signal", "preempt", "resource_query",
        "authenticate", "register", "confirm",
    ] = "any"  # fmt: skip
    job: str | None = None
    node: str | None = None
    at: DurationSeconds = 0
    duration: DurationSeconds | None = None
    times: int | None = Field(None, ge=1)
    probability: float = Field(1, ge=0, le=1)
    failure: Annotated[str, _build_choice_validator(*(failure.name.lower() for failure in Failure))] = "system"
    text: str = ""
    seconds: DurationSeconds = 10
    carried_out: bool = True


_JOB_ACTIONS = ("qdel", "qhold", "qrls", "qalter", "qrun", "qrerun", "suspend", "resume", "checkpoint", "finish")


class EventSpec(ScenarioModel):
    """An admin action or a failure at the time `at`."""

    at: DurationSeconds
    action: Annotated[str, _build_choice_validator(*_JOB_ACTIONS, "set_node", "set_queue", "set_server", "restart")]
    job: str | None = None
    node: str | None = None
    queue: str | None = None
    hosts: str = ""
    hold: str = Field("u", pattern=_HOLDS_PATTERN)
    exit_status: int = 0
    state: NodeStateText | None = None
    behaviour: NodeBehaviour | None = None
    attributes: AttributeValues = {}
    downtime: DurationSeconds = 0

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        required_key = "job" if self.action in _JOB_ACTIONS else self.action.removeprefix("set_")
        if getattr(self, required_key, "") is None:
            raise ValueError(f"{self.action} needs a {required_key}")
        return self


class StreamSpec(ScenarioModel):
    """An unbounded stream of random jobs that request `load` times the cluster's capacity."""

    seed: int = 0
    load: float = Field(1.1, gt=0, le=100)
    mean_runtime: Annotated[DurationSeconds, Field(ge=1)] = 600
    backlog: int = Field(200, ge=1, le=MAX_JOBS)


class Scenario(ScenarioModel):
    dialect: Annotated[str, _build_choice_validator(*DIALECTS)] | None = None
    start: AwareDatetime | None = None
    server: AttributeValues = {}
    resources: dict[Name, ResourceSpec] = {}
    queues: dict[Name, AttributeValues] = {}
    nodes: list[MockNodeSpec] = []
    jobs: list[JobSpec] = []
    reservations: list[ReservationSpec] = []
    events: list[EventSpec] = []
    faults: list[FaultSpec] = []
    stream: StreamSpec | None = None
    # The mock ignores these keys; `PolicyTest` defines them.
    config: Any = None
    state: Any = None
    expect: list[Any] = []

    @model_validator(mode="after")
    def _check_size_limits(self) -> Self:
        if sum(nodes.count or 1 for nodes in self.nodes) > MAX_NODES:
            raise ValueError(f"a scenario has at most {MAX_NODES} nodes")
        if sum(jobs.count * jobs.subjob_count for jobs in self.jobs) > MAX_JOBS:
            raise ValueError(f"a scenario has at most {MAX_JOBS} jobs")
        return self


def load_scenario[ScenarioType: Scenario](path: Path, model: type[ScenarioType] = Scenario) -> ScenarioType:  # type: ignore[assignment]
    try:
        return model.model_validate(tomllib.loads(read_text(path, MAX_FILE_BYTES)))
    except ConfigError as error:
        raise ScenarioError(str(error)) from None
    except ValidationError as error:
        messages = [f"{path}: {_describe_error(model, details)}" for details in error.errors()[:10]]
        raise ScenarioError("\n".join(messages)) from None
    except (ValueError, RecursionError) as error:
        raise ScenarioError(f"{path}: not valid TOML: {error}") from None


def _describe_error(model: type[BaseModel], error: ErrorDetails) -> str:
    location = error["loc"]
    cause = error.get("ctx", {}).get("error")
    message = getattr(cause, "detail", None) or str(cause or error["msg"])
    if description := _PATTERN_DESCRIPTIONS.get(error.get("ctx", {}).get("pattern", "")):
        message = f"{error['input']!r} must be {description}"
    elif error["type"] == "extra_forbidden":
        for part in location[:-1]:
            if part in model.model_fields:
                model = find_section_class(model.model_fields[str(part)].annotation) or model
        message = f"no such key; the nearest is {find_closest_name(str(location[-1]), model.model_fields, cutoff=0)}"
    return f"{format_location(location)}: {message}" if location else message
