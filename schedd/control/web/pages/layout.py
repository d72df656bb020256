"""The registry of pages, their common layout, and the formatting of times and links."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote, urlencode

from pydantic import Field

from schedd import __version__
from schedd.config.settings import Config
from schedd.control.errors import NotReadyError, RequestError
from schedd.control.registry import QUERIES, Endpoint, Handler, Json, Parameters, QueryContext, Role, register_endpoint
from schedd.control.router import RequestRouter
from schedd.control.web.markup import format_number, templates
from schedd.model.jobs import shorten_job_id
from schedd.model.units import UNLIMITED_WALLTIME, format_duration, format_timestamp

PAGES: dict[str, Endpoint] = {}
"""By URL path."""

SearchText = Annotated[str, Field(max_length=200)]
PageNumber = Annotated[int, Field(ge=1)]


class Page(NamedTuple):
    template: str
    values: Json


def register_page[Function: Handler](path: str) -> Callable[[Function], Function]:
    """Return a decorator that registers `handler(context, parameters) -> Page`, which must filter by role itself."""
    return register_endpoint(PAGES, path, Role.ANYONE)


def run_query(context: QueryContext, name: str, /, **raw_parameters: Any) -> Json:
    """Run the query `name` with the permissions of `context.caller`."""
    result: Json = QUERIES[name].handler(context, QUERIES[name].validate_request(context.caller, raw_parameters))
    return result


class Pagination(NamedTuple):
    page_number: int
    page_count: int
    rows: slice
    row_count: int

    @classmethod
    def from_total(cls, row_count: int, page_number: int, page_size: int) -> Pagination:
        """Select page `page_number`, or the last page if the list has become shorter since the link was made."""
        page_count = max(math.ceil(row_count / page_size), 1)
        page_number = min(page_number, page_count)
        rows = slice((page_number - 1) * page_size, min(page_number * page_size, row_count))
        return cls(page_number, page_count, rows, row_count)


class Health(NamedTuple):
    status: Literal["ok", "paused", "observing", "starting", "stale", "failing"]
    age_seconds: float | None
    error_message: str
    server_name: str

    @property
    def is_healthy(self) -> bool:
        return self.status in ("ok", "paused", "observing")


def get_health(router: RequestRouter) -> Health:
    header, error_message, result = router.get_header(), router.scheduler.error_message, router.scheduler.last_result
    health = Health("ok", header["age"], error_message, result.plan.snapshot.server.name if result else "")
    if error_message:
        return health._replace(status="failing")
    if result is None:
        return health._replace(status="starting")
    if header["stale"]:
        return health._replace(status="stale")
    if header["paused"]:
        return health._replace(status="paused")
    return health if header["sending"] else health._replace(status="observing")


class PageLayout(NamedTuple):
    path_depth: int
    """Links are relative, so that a proxy can serve the dashboard under any prefix."""
    health: Health
    config: Config

    def render_page(self, page: Page) -> str:
        common_values = {"layout": self, "health": self.health, "version": __version__}
        return templates.get_template(page.template).render(common_values | page.values)

    def render_error(self, error: RequestError) -> str:
        return self.render_page(Page("error.html", {"error": error, "is_starting": isinstance(error, NotReadyError)}))

    def build_url(self, path: str = "", parameters: Parameters | None = None, /, **changes: object) -> str:
        """Return the URL of `path` with `parameters` and `changes`. The page number comes only from `changes`."""
        values = parameters.model_dump(mode="json", exclude_defaults=True, exclude={"page"}) if parameters else {}
        query = urlencode({name: value for name, value in (values | changes).items() if value}, errors="replace")
        return ("../" * self.path_depth or "./") + quote(path, errors="replace") + (query and f"?{query}")

    def build_job_url(self, job_id: str) -> str:
        return self.build_url(f"jobs/{shorten_job_id(job_id)}")

    def format_time(self, timestamp: int | None) -> str:
        if timestamp is None or timestamp >= UNLIMITED_WALLTIME:
            return "open"
        return format_timestamp(timestamp, self.config.time_zone, "%a %b %d %H:%M")


def format_short_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units."""
    if seconds >= UNLIMITED_WALLTIME / 2:
        return "unlimited"
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (seconds, "s")]
    first_index = next((index for index, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count} {unit}" for count, unit in parts[first_index : first_index + 2] if count) or "0 s"


def abbreviate_node_name(name: str, max_length: int) -> str:
    """Shorten `name` by removing its domain and then its middle, since node names differ at the end."""
    if len(name) > max_length:
        name = name.partition(".")[0] or name
    return name if len(name) <= max_length else f"{name[: max_length // 2]}…{name[-((max_length - 1) // 2) :]}"


templates.filters.update(
    duration=format_short_duration,
    walltime=format_duration,
    abbreviate=abbreviate_node_name,
    short_id=shorten_job_id,
    url_quote=lambda text: quote(text, errors="replace"),
    gigabytes=lambda size: f"{format_number(size / (1 << 30))} GB",
)
