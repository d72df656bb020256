"""The ASGI application. It is read-only: it routes only queries and pages, and only for GET and HEAD."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from ipaddress import ip_address
from urllib.parse import urlsplit

import structlog
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from schedd.config.access import HttpSettings
from schedd.control.callers import Caller
from schedd.control.errors import InternalError, NotFoundError, RequestError
from schedd.control.metrics import CONTENT_TYPE, Metrics
from schedd.control.registry import QUERIES, QueryContext
from schedd.control.router import RequestRouter
from schedd.control.web.markup import templates
from schedd.control.web.pages import PAGES
from schedd.control.web.pages.layout import PageLayout, get_health

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_ASSET_MEDIA_TYPES = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_CHUNK_BYTES = 64 << 10

log = structlog.get_logger()


class _HostNotAllowedError(RequestError):
    status = 421


class _ChunkedResponse(Response):
    """Sends its body in chunks, so that a client that does not read holds no copy of a large cached result."""

    def __init__(self, parts: Sequence[bytes | memoryview], media_type: str, status: int = 200) -> None:
        super().__init__(None, status, HEADERS | {"content-length": str(sum(map(len, parts)))}, media_type)
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for part in self._parts:
            for offset in range(0, len(part), _CHUNK_BYTES):
                chunk = part[offset : offset + _CHUNK_BYTES]
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


def _create_json_response(content: object, status: int = 200) -> Response:
    return _ChunkedResponse([json.dumps(content).encode()], "application/json", status)


def _create_html_response(text: str, status: int = 200) -> Response:
    return _ChunkedResponse([text.encode(errors="replace")], "text/html", status)


def is_allowed_host(host_header: str, local_address: str, settings: HttpSettings) -> bool:
    """Return whether `host_header` names this server. The check prevents DNS rebinding."""
    with suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        if name in {"localhost", local_address, *map(str.lower, (settings.bind, *settings.hosts))}:
            return True
        return ip_address(name).is_loopback
    return False


def _get_client_key(request: Request) -> str:
    return f"http {request.client.host if request.client else ''}"


class WebApp:
    def __init__(self, router: RequestRouter, metrics: Metrics) -> None:
        self._router, self._scheduler, self._metrics = router, router.scheduler, metrics
        handlers: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "/api": self._serve_query_list,
            "/api/{name:path}": self._serve_query,
            "/metrics": self._serve_metrics,
            "/healthz": self._serve_health,
        }
        for name, media_type in _ASSET_MEDIA_TYPES.items():
            content = (files(__package__) / "static" / name).read_bytes()
            handlers[f"/static/{name}"] = partial(self._serve_asset, content, media_type)
        # Templates are loaded now, so that an upgrade under a running daemon cannot pair new ones with old code.
        for name in templates.list_templates():
            templates.get_template(name)
        handlers |= {path: partial(self._serve_page, path) for path in (*PAGES, "/{unknown:path}")}
        self._routes = Router([Route(path, handler) for path, handler in handlers.items()])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            await self._router.throttle_request(_get_client_key(request))
            host = request.headers.get("host", "")
            if not is_allowed_host(host, scope["server"][0], self._scheduler.config.http):
                raise _HostNotAllowedError(f"the Host {host[:80]!r} is not allowed; the setting http.hosts can add it")
            await self._routes(scope, receive, send)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("http_request_failed", path=scope["path"][:200])
                error = InternalError()
            await _create_json_response({"error": str(error)}, error.status)(scope, receive, send)

    async def _serve_asset(self, content: bytes, media_type: str, request: Request) -> Response:
        response = _ChunkedResponse([content], media_type)
        response.headers["cache-control"] = "max-age=3600"
        return response

    async def _serve_query_list(self, request: Request) -> Response:
        descriptions = {
            name: {
                "summary": query.summary,
                "role": query.role.name.lower(),
                "parameters": list(query.parameter_model.model_fields),
            }
            for name, query in sorted(QUERIES.items())
        }
        return _create_json_response(descriptions)

    async def _serve_query(self, request: Request) -> Response:
        name, caller = request.path_params["name"], Caller.from_http(self._scheduler.config)
        response = await self._router.handle_query(name, dict(request.query_params), caller, _get_client_key(request))
        return _ChunkedResponse(response.parts, "application/json")

    async def _serve_metrics(self, request: Request) -> Response:
        body = await self._router.run_throttled(_get_client_key(request), self._metrics.render_text)
        return _ChunkedResponse([body], CONTENT_TYPE)

    async def _serve_health(self, request: Request) -> Response:
        health = get_health(self._router)
        content = {"status": health.status, "age": health.age_seconds, "problem": health.error_message or None}
        return _create_json_response(content, 200 if health.is_healthy else 503)

    async def _serve_page(self, path: str, request: Request) -> Response:
        caller = Caller.from_http(self._scheduler.config)
        layout = PageLayout(request.scope["raw_path"].count(b"/") - 1, get_health(self._router), self._scheduler.config)
        try:
            if path not in PAGES:
                raise NotFoundError(f"there is no such page: {request.scope['path'][:80]}")
            parameters = PAGES[path].validate_request(caller, {**request.query_params, **request.path_params})

            def render_page(context: QueryContext) -> str:
                return layout.render_page(PAGES[path].handler(context, parameters))

            text = await self._router.run_with_context(caller, render_page, _get_client_key(request))
        except RequestError as error:
            return _create_html_response(layout.render_error(error), error.status)
        return _create_html_response(text)
