"""The registry of queries, and the context that their handlers receive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from schedd.config.settings import Config
from schedd.control.callers import Caller, Role
from schedd.control.errors import ForbiddenError, NotReadyError, RequestError
from schedd.control.query_cache import QueryCache
from schedd.control.recent_activity import RecentActivity
from schedd.formatting.limits import ConfigSyntax
from schedd.model.plan import Plan
from schedd.model.state import SchedulerState
lazy from schedd.control.history import History

__all__ = ["QUERIES", "Caller", "Json", "Name", "Parameters", "QueryContext", "RequestError", "Role", "register_query"]

type Json = dict[str, Any]
type Handler = Callable[[Any, Any], Any]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class Parameters(BaseModel):
    """The base of all request parameters. Their field names are part of the public API."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True, slots=True)
class QueryContext:
    caller: Caller
    config: Config
    history: History | None
    recent_activity: RecentActivity
    latest_cache: QueryCache | None
    """None until an iteration has completed."""
    error_message: str = ""
    """The error of the last iteration, if `latest_cache` is None."""
    config_syntax: ConfigSyntax | None = None
    """The syntax of the site's configuration file. If it is None, explanations do not name settings."""

    @property
    def cache(self) -> QueryCache:
        if self.latest_cache is None:
            cause = f": {self.error_message}" if self.error_message else ""
            raise NotReadyError(f"schedd is running but has not yet received a complete status from the server{cause}")
        return self.latest_cache

    @property
    def plan(self) -> Plan:
        return self.cache.plan

    @property
    def state(self) -> SchedulerState:
        return self.cache.state

    @property
    def now(self) -> int:
        return self.plan.now


class Endpoint(NamedTuple):
    """A query, an admin command or a dashboard page."""

    name: str
    role: Role
    parameter_model: type[Parameters]
    handler: Handler
    is_caller_specific: bool
    """The result differs even between viewers, so it is cached per caller."""

    @property
    def summary(self) -> str:
        return (self.handler.__doc__ or "").partition("\n")[0]

    def validate_request(self, caller: Caller, raw_parameters: Mapping[str, Any]) -> Parameters:
        """Check the role of `caller` and return the parsed `raw_parameters`, or raise RequestError."""
        if caller.role < self.role:
            raise ForbiddenError(caller.format_denial(f"run {self.name}", self.role))
        try:
            return self.parameter_model.model_validate(raw_parameters)
        except ValidationError as error:
            first_error = error.errors()[0]
            key_path = ".".join(map(str, first_error["loc"]))[:80]
            message = first_error["msg"].removeprefix("Value error, ")
            raise RequestError(f"{key_path}: {message}" if key_path else message) from None


QUERIES: dict[str, Endpoint] = {}


def register_endpoint[Function: Handler](
    registry: dict[str, Endpoint], name: str, role: Role, is_caller_specific: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that adds a handler to `registry`. The type of its `parameters` validates requests."""

    def add_handler(handler: Function) -> Function:
        registry[name] = Endpoint(name, role, get_type_hints(handler)["parameters"], handler, is_caller_specific)
        return handler

    return add_handler


def register_query[Function: Handler](
    name: str, role: Role, *, is_caller_specific: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that registers `handler(context, parameters) -> Json`, which runs off the event loop."""
    return register_endpoint(QUERIES, name, role, is_caller_specific)
