"""The text of the dashboard's pages, tested without a browser."""

import re
from datetime import UTC, datetime
from html import unescape

import pytest

from schedd.model.jobs import JobCredentials
from schedd.model.nodes import Node
from schedd.model.requests import make_amounts
from schedd.model.units import UNLIMITED_WALLTIME
from tests.support.fake_scheduler import HTML_INJECTION_NAME, FakeScheduler, make_busy_scheduler
from tests.support.http_client import PAGE_PATHS


def extract_text(response):
    return " ".join(unescape(re.sub(r"</?(a|bdi)\b[^>]*>|(<[^>]*>)", _replace_tag, response.text)).split())


def _replace_tag(tag):
    return " " if tag[2] else ""


@pytest.mark.parametrize("job", ["1", "4", "5", "6", "100"])
async def test_job_page_contains_the_checkjob_explanation(start_server, job):
    client = await start_server(make_busy_scheduler())
    explanation = (await client.get(f"/api/checkjob?job={job}")).json["explanation"]
    text = extract_text(await client.get(f"/jobs/{job}"))
    lines = [line for section in explanation["sections"] if section["title"] != "History" for line in section["lines"]]
    assert [line for line in [explanation["headline"], *lines] if line not in text] == []
    assert ("Time waited, by reason" in text) == (job != "1")


async def test_job_page_lists_start_delays(start_server):
    scheduler = make_busy_scheduler()
    for job in ("1.head", "2.head", "3.head"):
        scheduler.update_job(scheduler.snapshot.jobs[job], walltime=7200)
    scheduler.run_iteration(30)
    client = await start_server(scheduler)
    history = (await client.get("/api/checkjob?job=4")).json["explanation"]["sections"][-1]
    assert "its start moved" in history["lines"][-1]
    assert history["lines"][-1] in extract_text(await client.get("/jobs/4"))


async def test_public_job_page_shows_the_showstart_estimate(start_server):
    client = await start_server(make_busy_scheduler("anyone"))
    estimate = (await client.get("/api/showstart?job=100")).json
    text = extract_text(await client.get("/jobs/100"))
    assert f"Expected start {datetime.fromtimestamp(estimate['start'], UTC):%a %b %d %H:%M}" in text
    assert f"{estimate['basis']} It has {estimate['ahead']} jobs ahead of it." in text
    assert "No start can be estimated for job 5: held." in extract_text(await client.get("/jobs/5"))


async def test_pages_render_a_walltime_that_ends_after_the_maximum_date(start_server):
    scheduler = make_busy_scheduler()
    for job in ("1.head", "2.head", "3.head"):
        scheduler.update_job(scheduler.snapshot.jobs[job], walltime=99_999_999 * 3600)
    scheduler.run_iteration(30)
    client = await start_server(scheduler)
    paths = [*PAGE_PATHS, "/api/checkjob?job=1", "/api/checkjob?job=4"]
    assert [path for path in paths if (await client.get(path)).status != 200] == []


async def test_job_without_a_walltime_has_no_end_time(start_server):
    scheduler = FakeScheduler(http={"port": 0, "role": "viewer"})
    scheduler.submit_job(4, walltime=UNLIMITED_WALLTIME)
    scheduler.run_iterations(60)
    scheduler.submit_job(4, walltime=UNLIMITED_WALLTIME)
    scheduler.run_iteration(30)
    client = await start_server(scheduler)
    for path in ("/jobs/1", "/jobs/2"):
        text = extract_text(await client.get(path))
        assert "Walltime unlimited" in text
        assert "Walltime ends" not in text and "Nodes reserved from" not in text
    assert (await client.get("/timeline")).status == 200


async def test_gpus_are_counted_and_searchable(start_server):
    scheduler = FakeScheduler(node_count=3, http={"port": 0})
    scheduler.update_node("n2", capacity=make_amounts(cores=4, gpus=2))
    scheduler.run_iteration()
    client = await start_server(scheduler)
    assert "GPUs in use 0% 0 of 2" in extract_text(await client.get("/"))
    assert "1 node Search n2 0/4 · 0/2 GPU" in extract_text(await client.get("/nodes?q=gpus"))


async def test_node_page_lists_only_the_reservations_of_that_node(start_server):
    viewer_client = await start_server(make_busy_scheduler())
    assert "secret-repair" in (await viewer_client.get("/nodes/n4")).text
    assert "secret-repair" not in (await viewer_client.get("/nodes/n1")).text


@pytest.mark.parametrize(("cores", "rows"), [(4, 64), (128, 16), (1024, 8)])
async def test_timeline_page_size_decreases_with_the_core_count(start_server, cores, rows):
    scheduler = FakeScheduler(node_count=70, cores=cores, http={"port": 0})
    scheduler.run_iteration()
    assert (await (await start_server(scheduler)).get("/timeline")).text.count('class="row"') == rows


async def test_pages_render_names_that_are_not_utf8(start_server):
    scheduler, name = make_busy_scheduler(), "caf\udce9"
    scheduler.update_job(scheduler.snapshot.jobs["1.head"], credentials=JobCredentials(name, name, name), name=name)
    scheduler.snapshot = scheduler.snapshot.apply_updates(
        nodes=[*scheduler.snapshot.nodes, Node(name, make_amounts(cores=1))]
    )
    scheduler.run_iteration(30)
    scheduler.error_message = name
    client = await start_server(scheduler)
    assert {(await client.get(path)).status for path in [*PAGE_PATHS, "/api/showq", "/metrics"]} == {200}
    assert (await client.get("/healthz")).json["status"] == "failing"


async def test_user_text_is_escaped_on_every_page(start_server):
    scheduler = make_busy_scheduler()
    scheduler.update_node("n4", note=HTML_INJECTION_NAME, features=frozenset({HTML_INJECTION_NAME}))
    scheduler.update_job(
        scheduler.snapshot.jobs["1.head"],
        credentials=JobCredentials(*[HTML_INJECTION_NAME] * 3),
        name=HTML_INJECTION_NAME,
    )
    scheduler.run_iteration(30)
    client = await start_server(scheduler)
    for path in [*PAGE_PATHS, "/jobs?q=%22%3E%3Cscript%3E&user=%3Cscript%3E", "/jobs/%3Cscript%3E"]:
        response = await client.get(path)
        assert response.headers["content-type"].startswith("text/html")
        assert "<script" not in response.text and "<img src=x" not in response.text
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
