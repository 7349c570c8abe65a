"""Every page in Chromium. With SNAPREG_TEST_SCREENSHOTS set, pictures go to that directory."""

import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from tests.support import needs
from tests.support.calls import done
from tests.web.dashboard import scenes
from tests.web.dashboard.scenes import HOSTILE, SHOWN

playwright = needs.package("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    chromium = needs.program("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, server):
    """Fails if the page asked another origin for anything, or broke its security policy."""
    origin = f"http://{server.http_address}/"
    requests, errors = [], []
    with browser.new_context(base_url=origin, viewport={"width": 1200, "height": 600}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        yield page
    assert origin + "static/style.css" in requests
    assert [url for url in requests if not url.startswith(origin)] == []
    assert errors == []


def look(page, name):
    """Checks that the page fits a narrow window too."""
    wide = page.viewport_size
    if directory := os.environ.get("SNAPREG_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 375)
    page.set_viewport_size(wide)


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def test_empty_pages_say_what_to_do_and_the_overview_refreshes(page, registry):
    main = page.locator("main")
    page.goto("runs")
    expect(main).to_contain_text("No runs yet")
    look(page, "empty-runs")
    follow(page, "Snapshots")
    expect(main).to_contain_text("snapreg import")
    look(page, "empty-snapshots")
    follow(page, "Overview")
    expect(main).to_contain_text("No snapshots yet")
    look(page, "empty-overview")

    bare = registry.register(done("h"))
    expect(main).to_contain_text("No job is writing now")
    follow(page, bare.id[:8])
    expect(main).to_contain_text("Give a dataset a name=")
    look(page, "empty-snapshot")
    page.locator("#entry").get_by_role("link", name="job").click()
    expect(main).to_contain_text("registry.report_memory")
    look(page, "empty-run")


def test_a_walk_through_a_busy_registry(page, server, calls):
    with ThreadPoolExecutor(3) as pool:
        try:
            scenes.busy(scenes.Team(server, calls), pool)
            walk(page)
        finally:
            server.stop()


def walk(page):
    page.goto("")
    expect(page.locator("#writers progress").first).to_have_js_property("value", 191_244)
    look(page, "dashboard")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 27)")

    follow(page, "Snapshots")
    expect(page.locator("tbody tr")).to_have_count(7)
    look(page, "snapshots")
    page.get_by_label("Search").fill("imagenet-train")
    page.get_by_label("State").select_option("finalized")
    page.get_by_role("button").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_label("State")).to_have_value("finalized")

    follow(page, "imagenet-train")
    expect(page.locator("#miss")).to_contain_text("The input files changed.")
    look(page, "snapshot")

    follow(page, "Runs")
    page.get_by_label("Run id").fill("sweep7/trial1")
    look(page, "runs")
    page.get_by_role("button").click()
    expect(page.locator("h1")).to_have_text("sweep7/trial1")
    line = page.locator("#memory polyline")
    assert line.evaluate("line => line.points.length") == 400
    assert line.bounding_box()["width"] > 900
    look(page, "run")


def test_hostile_text_stays_text(page, calls):
    snapshot = scenes.hostile(calls)
    for path, places in {
        "": ["#writers", "#volumes", "#recent"],
        "snapshots?" + urlencode({"q": HOSTILE}): ["tbody"],
        "runs": ["tbody"],
        "run?" + urlencode({"id": HOSTILE}): ["h1", "#written", "#read", "#executions", "#handles"],
        f"snapshot?id={snapshot.id}": [
            *("h1", "#reason", "#miss b", "#record", "#entry", "#features", "#readers", "#pins"),
            "#files",
        ],
    }.items():
        page.goto(path)
        for place in places:
            expect(page.locator(place)).to_contain_text(SHOWN)
        expect(page.locator("script, main img")).to_have_count(0)
        assert not {"\x1b", "\u202e"} & set(page.request.get(path).text())
        assert page.title().endswith("snapreg")
        look(page, "hostile-" + (path.partition("?")[0] or "overview"))

    # Links carry the text itself, not the way it is shown.
    page.locator("#readers a").click()
    expect(page.locator("h1")).to_have_text(SHOWN)
    missing = page.request.get("run?" + urlencode({"id": HOSTILE + "!"}))
    assert (missing.status, "<script" in missing.text()) == (404, False)
