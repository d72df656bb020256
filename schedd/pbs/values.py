"""Parsers for the attribute values that TORQUE and OpenPBS format identically."""

from collections.abc import Mapping
from functools import lru_cache

from schedd.model.jobs import JobCredentials, JobState, ResourcesUsed
from schedd.model.nodes import NodeState
from schedd.model.requests import CORES, Amounts, Chunk, ResourceRequest
from schedd.model.units import MAX_AMOUNT, UNLIMITED_WALLTIME, parse_duration, parse_size

MAX_COUNT = 1 << 24
"""The maximum number of tasks, and of a countable resource in one task, so that their product fits in 64 bits."""

ONE_CORE = ResourceRequest((Chunk(1, ((CORES, 1),)),))

_JOB_STATES = {
    "Q": JobState.QUEUED,
    "H": JobState.HELD,
    "W": JobState.WAITING,
    "T": JobState.WAITING,
    "R": JobState.RUNNING,
    "S": JobState.SUSPENDED,
    "E": JobState.EXITING,
    "C": JobState.DONE,
    "B": JobState.QUEUED,
    "U": JobState.SUSPENDED,
    "F": JobState.DONE,
    "X": JobState.DONE,
    "M": JobState.DONE,
}
# The job is being sent to its node, is staging in files or a checkpoint, or waits for its nodes to accept it or boot.
_STARTING_SUBSTATES = frozenset({"2", "3", "15", "17", "40", "41", "71"})
_NODE_STATE_PRECEDENCE = (NodeState.DOWN, NodeState.OFFLINE, NodeState.BUSY, NodeState.UP)


def parse_job_state(letter: str, substate: str) -> JobState | None:
    if letter == "R" and substate in _STARTING_SUBSTATES:
        return JobState.STARTING
    return _JOB_STATES.get(letter)


def parse_node_state(text: str, state_by_name: Mapping[str, NodeState]) -> NodeState:
    """Return the least available of the comma-separated states in `text`. Raise ValueError for an unknown one."""
    names = [name.strip().lower() for name in text.split(",")]
    if not all(name in state_by_name for name in names):
        raise ValueError(f"its state {text!r} is unknown")
    return min((state_by_name[name] for name in names), key=_NODE_STATE_PRECEDENCE.index)


def is_true(text: str | None, default: bool = False) -> bool:
    return default if not text else text[0] in "TtYy1"


def parse_integer(text: str | None) -> int:
    """Parse a timestamp, priority or counter leniently: invalid `text` gives 0. Not for resource amounts."""
    try:
        value = int(text or 0)
    except ValueError:
        return 0
    return value if abs(value) <= UNLIMITED_WALLTIME else UNLIMITED_WALLTIME if value > 0 else -UNLIMITED_WALLTIME


def parse_count(name: str, text: str, minimum: int = 0) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and minimum <= int(text) <= MAX_COUNT):
        raise ValueError(f"{name} is {text!r}, not a whole number from {minimum} to {MAX_COUNT}")
    return int(text)


@lru_cache(maxsize=256)
def parse_walltime(text: str | None) -> int:
    # In PBS, a walltime of zero means no limit.
    return (parse_duration(text) or UNLIMITED_WALLTIME) if text else UNLIMITED_WALLTIME


def replace_surrogates(text: str) -> str:
    """Replace the surrogates that stand for invalid UTF-8 in `text`, which logs and databases cannot store."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")


@lru_cache(maxsize=4096)
def intern_text(text: str) -> str:
    """Return `text` without surrogates, as one object for all the jobs that have this name or comment."""
    return replace_surrogates(text)


@lru_cache(maxsize=16384)
def parse_credentials(texts: tuple[str, ...], qos: str) -> JobCredentials:
    user, submitter, group, account, queue, project = texts
    user = (user or submitter).partition("@")[0]
    return JobCredentials(*map(replace_surrogates, (user, group, account, queue, qos, project)))


def parse_holds(letters: str) -> str:
    """Return the hold `letters` without `n` (none) and without those for an array's slot limit."""
    return "".join(letter for letter in letters if letter in "uosp")


def parse_dependency(text: str) -> str:
    """Return the clauses of `text` that the job itself waits for, without the `@server` that some releases add."""
    clauses = (clause.split(":") for clause in text.replace("\\:", "@").split(","))
    own_clauses = (clause for clause in clauses if not clause[0].startswith("before"))
    return replace_surrogates(",".join(":".join(item.partition("@")[0] for item in clause) for clause in own_clauses))


def parse_resources_used(attributes: Mapping[str, str], word_bytes: int) -> ResourcesUsed | None:
    """Return the usage in `attributes`, or None if it is absent or malformed."""
    if "resources_used.walltime" not in attributes and "resources_used.cput" not in attributes:
        return None
    try:
        return ResourcesUsed(
            parse_duration(attributes.get("resources_used.walltime", "0")),
            parse_duration(attributes.get("resources_used.cput", "0")),
            parse_size(attributes.get("resources_used.mem", "0"), word_bytes),
            parse_size(attributes.get("resources_used.vmem", "0"), word_bytes),
        )
    except ValueError:
        return None


def sort_amounts(amount_by_name: Mapping[str, int]) -> Amounts:
    """Return the positive entries of `amount_by_name`, sorted by name."""
    return tuple(sorted([item for item in amount_by_name.items() if item[1] > 0]))


def check_request_bounds(request: ResourceRequest) -> ResourceRequest:
    """Return `request`. Raise ValueError if its task count or a resource total is too large."""
    if request.task_count > MAX_COUNT:
        raise ValueError(f"the task count {request.task_count} exceeds the maximum of {MAX_COUNT}")
    for name in {name for chunk in request.chunks for name, _ in chunk.amounts}:
        check_total_amount(name, request.get_total(name))
    return request


def check_total_amount(name: str, total: int) -> None:
    if total > MAX_AMOUNT:
        raise ValueError(f"the total {name} of {total} exceeds the maximum of {MAX_AMOUNT}")
