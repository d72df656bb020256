"""The dashboard in the system's Chromium."""

import shutil
import threading
from concurrent.futures import Future

import pytest
import trio

from tests.support.fake_scheduler import HTML_INJECTION_NAME, make_busy_scheduler, serve_fake_scheduler

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
# The timeout is long so that a loaded machine does not fail the tests. Only a failing test reaches it.
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def base_url():
    scheduler, started = make_busy_scheduler(), Future()

    async def run_server():
        async with trio.open_nursery() as nursery:
            url = await nursery.start(serve_fake_scheduler, scheduler)
            started.set_result((url, trio.lowlevel.current_trio_token(), nursery.cancel_scope))

    thread = threading.Thread(target=trio.run, args=[run_server], daemon=True)
    thread.start()
    url, token, scope = started.result(timeout=30)
    yield url
    token.run_sync_soon(scope.cancel)
    thread.join()


@pytest.fixture(scope="module")
def tab(base_url):
    """One tab for all tests, since each needs a process. It records console messages, dialogs and external requests."""
    violations = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGUMENTS).new_page()
        page.on("console", lambda message: violations.append(message.text))
        page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(base_url) or violations.append(request.url))
        yield page, violations


@pytest.fixture
def page(tab, base_url):
    page, violations = tab
    violations.clear()
    page.set_viewport_size({"width": 1100, "height": 700})
    page.emulate_media(color_scheme="light")
    page.goto(base_url)
    yield page
    assert violations == []


def locate_job_ids(page):
    return page.locator("tbody td:first-child")


def test_overview_links_from_a_reason_to_a_job_and_its_explanation(page):
    expect(page.get_by_role("link", name="Cores in use")).to_contain_text("75%12 of 16")
    assert page.locator("path.area.busy").bounding_box()["height"] == pytest.approx(150)
    page.get_by_role("link", name="Fits no nodes").click()
    expect(locate_job_ids(page)).to_have_text(["6"])
    page.get_by_role("link", name="6", exact=True).click()
    expect(page.locator("h1")).to_contain_text("Job 6")
    expect(page.locator(".headline")).to_contain_text("will never start")


def test_job_list_supports_search_and_pagination(page):
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_role("searchbox").fill("CAROL express")
    page.keyboard.press("Enter")
    expect(page.locator(".pager")).to_contain_text("of 120")
    page.get_by_role("link", name="Last").click()
    expect(locate_job_ids(page)).to_have_text([str(number) for number in range(107, 127)])
    page.get_by_role("link", name="Running 0").click()
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_html_in_a_job_name_is_escaped(page):
    page.get_by_role("link", name="Timeline").click()
    page.locator(".timeline rect.pending").first.click()
    expect(page.get_by_role("heading", name="What would start it")).to_be_visible()
    expect(page.locator("h1 bdi")).to_have_text(HTML_INJECTION_NAME)
    page.get_by_role("link", name="bob").click()
    expect(page.get_by_role("cell", name=HTML_INJECTION_NAME)).to_be_visible()
    expect(page.locator("main img, script")).to_have_count(0)
    expect(page).to_have_title("Jobs · schedd")


def test_node_map_links_to_a_down_node(page):
    page.get_by_role("link", name="1 down").click()
    page.locator(".map a").click()
    expect(page.locator("h1")).to_have_text("n4 Down")
    expect(page.get_by_text("secret fault")).to_be_visible()


def test_pages_fit_a_360_pixel_viewport_in_dark_mode(page, base_url):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for path in ("", "jobs", "jobs/4", "nodes", "nodes/n1", "timeline"):
        page.goto(base_url + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 28)")
