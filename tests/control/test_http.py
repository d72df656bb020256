import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from schedd.config.access import HttpSettings
from schedd.control.registry import QUERIES
from schedd.control.web import server
from schedd.control.web.app import is_allowed_host
from schedd.model.jobs import JobCredentials, JobState
from schedd.model.state import SchedulerState
from tests.support.fake_scheduler import HTML_INJECTION_NAME, FakeScheduler, make_busy_scheduler, serve_fake_scheduler
from tests.support.http_client import PAGE_PATHS, HttpTestClient, read_until_eof


async def test_api_serves_the_queries_of_the_commands(start_server):
    client = await start_server(make_busy_scheduler())
    assert [job["id"] for job in (await client.get("/api/showq?user=bob")).json["idle"]] == ["4"]
    assert (await client.get("/api/checkjob?job=4")).json["job"]["name"] == HTML_INJECTION_NAME
    assert {sample["busy"] for sample in (await client.get("/api/usage")).json["samples"]} == {12}
    assert (await client.get("/api")).json["usage"]["parameters"] == ["period"]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/api/checkjob?job=4", 403, "http.role"),
        ("/api/showstart?job=999", 404, "999"),
        ("/api/showq?colour=red", 400, "colour"),
        ("/api/canceljob?jobs=4", 404, "no query"),
        ("/jobs/999", 404, "999"),
        ("/jobs?page=x", 400, "page"),
        ("/jobs?q=" + "x" * 201, 400, "200 characters"),
        ("/nodes/n9", 404, "n9"),
        ("/static/../app.py", 404, "no such page"),
    ],
)
async def test_error_response_names_its_cause(start_server, path, status, cause):
    response = await (await start_server(make_busy_scheduler("anyone"))).get(path)
    assert response.status == status
    assert cause in response.text


async def test_only_get_and_head_are_allowed(start_server):
    client = await start_server(make_busy_scheduler())
    assert {(await client.get("/api/showq", method)).status for method in ("POST", "PUT", "DELETE")} == {405}
    response = await client.get("/", "HEAD")
    assert (response.status, response.text) == (200, "")


async def test_unknown_host_is_rejected_on_every_path(start_server):
    client = await start_server(make_busy_scheduler(hosts=["Head.example"]))
    for path in ("/", "/api/showq", "/metrics", "/healthz"):
        response = await client.get(path, host="elsewhere.example")
        assert response.status == 421
        assert "http.hosts" in response.json["error"]
        assert (await client.get(path, host="head.example:8080")).status == 200


@pytest.mark.parametrize(
    ("header", "is_allowed"),
    [
        *((header, True) for header in ("localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:9", "192.0.2.7:80")),
        *((header, False) for header in ("", "localhost.example", "127.0.0.1.example", "[::1", "192.0.2.8")),
    ],
)
def test_loopback_and_the_local_address_are_allowed_hosts(header, is_allowed):
    assert is_allowed_host(header, "192.0.2.7", HttpSettings()) == is_allowed


async def test_role_anyone_sees_and_searches_only_the_fields_of_showq(start_server):
    public_client, viewer_client = (
        await start_server(make_busy_scheduler("anyone")),
        await start_server(make_busy_scheduler("viewer")),
    )
    viewer_text = ""
    for path in PAGE_PATHS:
        response = await public_client.get(path)
        assert response.status == 200
        assert "secret" not in response.text and "onerror" not in response.text
        viewer_text += (await viewer_client.get(path)).text
    assert all(secret in viewer_text for secret in ("secret fault", "secret-grant", "secret-plan"))
    assert "No job matches" in (await public_client.get("/jobs?q=plan")).text
    assert 'href="./jobs/5"' in (await viewer_client.get("/jobs?q=plan")).text


async def test_queries_show_role_anyone_only_the_fields_of_showq(start_server):
    client = await start_server(make_busy_scheduler("anyone"))
    query_strings = {"checkjob": "?job=4", "showstart": "?job=4", "showres": "?nodes=1", "showbf": "?user=bob"}
    responses = {name: await client.get(f"/api/{name}{query_strings.get(name, '')}") for name in QUERIES}
    assert {response.status for response in responses.values()} == {200, 403}
    allowed = {name for name, response in responses.items() if response.status == 200}
    assert allowed == {"showq", "showstart", "showbf", "showres", "idle", "nodes", "usage"}
    assert [name for name, response in responses.items() if re.search("secret|onerror", response.text)] == []


async def test_health_check_and_pages_report_the_daemon_status(start_server):
    scheduler = FakeScheduler(node_count=0, http={"port": 0})
    client = await start_server(scheduler)

    async def assert_health(status, code, expected_text):
        health = await client.get("/healthz")
        assert (health.json["status"], health.status) == (status, code)
        assert expected_text in (await client.get("/")).text

    await assert_health("starting", 503, "Waiting for the server")
    scheduler.run_iteration()
    await assert_health("ok", 200, "No job is waiting")
    for path in ("/jobs", "/nodes", "/timeline"):
        assert 'class="empty"' in (await client.get(path)).text
    scheduler.state = SchedulerState(paused=True)
    await assert_health("paused", 200, "schedctl -r")
    scheduler.current_time += 600
    await assert_health("stale", 503, "No iteration has finished for 10 min")
    scheduler.error_message = "cannot reach head:15001"
    await assert_health("failing", 503, "cannot reach head:15001")


async def test_metrics_count_iterations_and_describe_the_last_result(start_server):
    scheduler = make_busy_scheduler("anyone")
    client = await start_server(scheduler)

    async def scrape_metrics():
        families = text_string_to_metric_families((await client.get("/metrics")).text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    scheduler.run_iteration(30)
    before = await scrape_metrics()
    scheduler.remove_job(scheduler.snapshot.jobs["1.head"])
    scheduler.submit_job(state=JobState.HELD, holds="u", credentials=JobCredentials("newcomer"))
    scheduler.run_iteration(30)
    scheduler.current_time += 7
    after = await scrape_metrics()
    assert after.keys() == before.keys()
    expected = {
        ("schedd_iteration_seconds_count",): 2,
        ("schedd_iteration_seconds_sum",): 0.06,
        ("schedd_phase_seconds_total", "plan"): 0.04,
        ("schedd_job_starts_total", "true"): len(scheduler.last_result.plan.starts),
        ("schedd_refusals_total", "node"): 0,
        ("schedd_view_age_seconds",): 7,
        ("schedd_jobs_waiting", "held"): 2,
        ("schedd_jobs_waiting", "impossible"): 1,
        ("schedd_cores",): 16,
        ("schedd_nodes", "down"): 1,
        ("schedd_working",): 1,
    }
    assert {key: after[key] for key in expected} == expected
    assert before["schedd_cores_busy",] == 12


async def test_docs_list_every_metric(start_server):
    text = (await (await start_server(make_busy_scheduler())).get("/metrics")).text
    docs = (Path(__file__).parents[2] / "docs" / "events.md").read_text(encoding="utf-8")
    assert set(re.findall(r"# TYPE (schedd_\w+)", text)) == set(re.findall(r"`(schedd_\w+)`", docs))


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x00\xff\r\n\r\n",
        b"GET /\xff?q=\xff HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: \xff\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: localhost\r\nFiller: " + b"x" * 40_000,
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 40_000,
        b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n" + b"x" * 40_000,
    ],
    ids=["noise", "path", "no host", "host", "huge header", "bad HTTP/2", "websocket", "huge body"],
)
async def test_malformed_or_oversized_request_affects_only_its_client(start_server, request_bytes):
    client = await start_server(make_busy_scheduler())
    with capture_logs() as log:
        async with await client.connect() as stream:
            await stream.send_all(request_bytes)
            with suppress(trio.BrokenResourceError):
                assert await stream.receive_some(12) != b"HTTP/1.1 200"
    assert {line["log_level"] for line in log} <= {"debug"}
    assert (await client.get("/healthz")).status == 200


async def test_slow_clients_are_evicted_and_time_out(start_server, mock_clock, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTION_COUNT", 4)
    client = await start_server(make_busy_scheduler())
    streams = [await client.connect() for _ in range(4)]
    for stream in streams:
        await stream.send_all(b"GET / HT")
    assert (await client.get("/healthz")).status == 200
    assert await read_until_eof(streams[0]) == b""
    mock_clock.jump(server.REQUEST_TIMEOUT_SECONDS)
    assert [await read_until_eof(stream) for stream in streams[1:]] == [b""] * 3


async def request_large_response(start_server):
    scheduler = FakeScheduler(http={"port": 0, "role": "viewer"})
    scheduler.submit_job(name="x" * (24 << 20))
    scheduler.run_iteration()
    client = await start_server(scheduler)
    stream = await client.connect()
    await stream.send_all(b"GET /api/showq HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert await stream.receive_some(12) == b"HTTP/1.1 200"
    assert (await client.get("/healthz")).status == 200
    return stream


async def test_client_that_does_not_read_is_disconnected(start_server, mock_clock):
    stream = await request_large_response(start_server)
    mock_clock.jump(server.CONNECTION_TIMEOUT_SECONDS)
    assert len(await read_until_eof(stream)) < 24 << 20


async def test_client_that_does_not_read_does_not_block_shutdown(mock_clock):
    async with trio.open_nursery() as nursery:

        async def start_server(scheduler):
            return HttpTestClient(await nursery.start(serve_fake_scheduler, scheduler))

        stream = await request_large_response(start_server)
        nursery.cancel_scope.cancel()
    assert len(await read_until_eof(stream)) < 24 << 20


async def test_http_is_disabled_by_default_and_defaults_to_loopback_and_role_anyone(nursery):
    assert FakeScheduler().config.http.port is None
    scheduler = FakeScheduler(http={"port": 0})
    scheduler.run_iteration()
    url = await nursery.start(serve_fake_scheduler, scheduler)
    assert urlsplit(url).hostname == "127.0.0.1"
    assert (await HttpTestClient(url).get("/api/showconfig")).status == 403


async def test_bind_error_names_the_port():
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        port = other_server.getsockname()[1]
        with pytest.raises(OSError, match=f"cannot serve HTTP on 127.0.0.1 port {port}: Address already in use"):
            await serve_fake_scheduler(FakeScheduler(http={"port": port}), trio.TASK_STATUS_IGNORED)


def test_charts_do_not_import_the_web_server():
    program = "import sys, schedd.control.web.charts; print({'trio', 'starlette'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
