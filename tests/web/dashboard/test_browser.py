"""Every page in Chromium. With SNAPREG_TEST_SCREENSHOTS set, pictures go to that directory."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from urllib.parse import urlencode

import pytest

from snapreg import SnapShot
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
def errors():
    """Of the browser's console. A test removes those that it expects."""
    return []


@pytest.fixture
def page(browser, server, errors):
    """Fails if the page asked another origin for anything, or broke its security policy."""
    origin = f"http://{server.http_address}/"
    requests = []
    with browser.new_context(base_url=origin, viewport={"width": 1200, "height": 600}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        yield page
    assert origin + "static/style.css" in requests
    assert [url for url in requests if not url.startswith(origin)] == []
    assert errors == []


@contextmanager
def phone(page):
    """Narrow and dark."""
    wide = page.viewport_size
    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 27)")
    expect(page.locator("html")).to_have_js_property("scrollWidth", 375)
    yield
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(wide)


def in_sight(locator):
    """Without scrolling sideways."""
    box = locator.bounding_box()
    return (
        bool(box) and 0 <= box["x"] < box["x"] + box["width"] <= locator.page.viewport_size["width"]
    )


def look(page, name):
    """Checks that the page fits a narrow window too."""
    if directory := os.environ.get("SNAPREG_TEST_SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)
    with phone(page):
        if directory:
            page.screenshot(path=f"{directory}/{name}-phone.png", full_page=True)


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
    look(page, "busy")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    with phone(page):
        for text in ("asr/train", "gpu-03", "lapsed", "last progress 5 minutes ago"):
            assert in_sight(page.locator("#writers tbody").get_by_text(text).first), text
        assert in_sight(page.locator("#waiters").get_by_text("asr/eval"))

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
    with phone(page):
        assert in_sight(page.locator("#handles").get_by_text("live", exact=True))


def test_hostile_text_stays_text(page, calls):
    snapshot = scenes.hostile(calls)
    for path, places in {
        "": ["#writers", "#waiters", "#failures", "#volumes", "#recent"],
        "snapshots?" + urlencode({"q": HOSTILE}): ["tbody"],
        "runs": ["tbody"],
        "run?" + urlencode({"id": HOSTILE}): [
            "h1",
            "#written",
            "#read",
            "#executions",
            "#handles",
            "#memory",
        ],
        f"snapshot?id={snapshot.id}": [
            *("h1", "#reason", "#miss b", "#record", "#entry", "#features", "#readers", "#pins"),
            *("#files", "#lineage"),
        ],
    }.items():
        page.goto(path)
        for place in places:
            expect(page.locator(place)).to_contain_text(SHOWN)
        expect(page.locator("body script, main img")).to_have_count(0)
        assert not {"\x1b", "\u202e"} & set(page.request.get(path).text())
        assert page.title().endswith("snapreg")
        look(page, "hostile-" + (path.partition("?")[0] or "overview"))

    # Links carry the text itself, not the way it is shown.
    page.locator("#readers a").click()
    expect(page.locator("h1")).to_have_text(SHOWN)
    missing = page.request.get("run?" + urlencode({"id": HOSTILE + "!"}))
    assert (missing.status, "<script" in missing.text()) == (404, False)


def test_parts_failures_and_lineage_are_drawn(page, server, calls):
    vocabulary = scenes.pipeline(scenes.Team(server, calls))
    page.goto("")
    look(page, "parts")
    with phone(page):
        cells = page.locator("#writers .picture i")
        assert all(in_sight(cells.nth(n)) for n in (0, 23))
        looks = cells.evaluate_all("all => all.map(cell => getComputedStyle(cell).backgroundColor)")
        assert len({looks[0], looks[11], looks[23]}) == len(set(looks)) == 3
        assert (
            page.locator("#failures code").inner_text().strip()
            == "ValueError: bad image\n  in 0413.png"
        )

    page.goto(f"snapshot?id={vocabulary.id}")
    look(page, "lineage")
    names = ["crawl", "corpus", "vocabulary", "tokens", "packed"]
    nodes = [page.locator("#lineage .node", has_text=name) for name in names]
    boxes = [node.bounding_box() for node in nodes]
    assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))
    with phone(page):
        assert all(map(in_sight, nodes))
    page.goto("run?id=lm/train")
    look(page, "run-lineage")
    page.goto("snapshots")
    look(page, "parts-list")


@pytest.mark.parametrize("start", [0, 12_345_678])
def test_memory_has_a_line_for_each_process_and_labels_that_fit(page, calls, start):
    def report(process, step, size):
        for first in range(0, 3000, 1000):
            samples = [
                SnapShot(action_count=start + n * step, size=size(n))
                for n in range(first, first + 1000)
            ]
            calls.ReportMemory(run_id="job", process=process, samples=samples)

    step = 1 if start else 7_000
    report("gpu-01, pid 7", step, lambda n: (8 if n % 2 else 1) * 10**9)
    report("gpu-02, pid 9", step, lambda n: 10 * 10**9)
    page.goto("run?id=job")
    look(page, f"memory-{start}")
    with phone(page):
        heights = page.locator("#memory polyline").evaluate_all(
            "all => all.map(line => [...new Set([...line.points].map(point => point.y))].sort())"
        )
        assert heights == [[20, 90], [0]]
        expect(page.locator(".legend span")).to_have_text(["gpu-01, pid 7", "gpu-02, pid 9"])
        labels = page.locator("#memory text[text-anchor=middle]:not(:empty)").all()
        boxes = [label.bounding_box() for label in labels]
        assert len(boxes) >= 2 and all(map(in_sight, labels))
        assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))


def test_a_name_is_shown_and_searched_as_it_was_typed(page, registry):
    for name in [
        "\u062f\u0627\u062f\u0647\u200c\u0647\u0627",
        "\U0001f469\u200d\U0001f52c lab",
        HOSTILE,
    ]:
        registry.register(done(name), name=name)
        page.goto("snapshots")
        page.get_by_label("Search").fill(name)
        page.get_by_role("button").click()
        expect(page).to_have_url(re.compile("q="))
        assert page.get_by_label("Search").input_value() == name
        assert page.locator("tbody a").first.text_content() == name.replace(HOSTILE, SHOWN)


def test_a_refresh_keeps_the_focus_and_says_when_the_server_is_gone(page, errors, server, registry):
    registry.register(done("a"), name="first")
    page.clock.install()
    page.goto("")
    first = page.get_by_role("link", name="first")
    first.focus()
    registry.register(done("b"), name="second")
    page.clock.fast_forward(5000)
    expect(page.locator("#recent")).to_contain_text("second")
    expect(first).to_be_focused()

    server.stop()
    page.clock.fast_forward(5000)
    expect(page.locator("#stale")).to_be_visible()
    server.start()
    page.clock.fast_forward(5000)
    expect(page.locator("#stale")).to_be_hidden()
    errors[:] = [error for error in errors if "ERR_CONNECTION" not in error]


def test_a_wrong_address_gives_a_page_that_leads_back(page, errors):
    assert page.goto("no/such/page").status == 404
    expect(page.locator("main")).to_contain_text("There is no page at /no/such/page")
    look(page, "not-found")
    follow(page, "list the runs")
    expect(page.locator("h1")).to_have_text("Runs")
    assert "404" in errors.pop()
