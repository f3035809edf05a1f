import shutil

import pytest
from playwright.sync_api import sync_playwright

import bench
from made_up import record, saved

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome")
ODD = "<b>|=1+1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    cost = {"parameters": 1, "tiles": 1, "steps": 1, "flops": 1}
    board = [
        record(name, score, target=target, cost=cost | {"seconds": seconds})
        for name, score, seconds in [
            ("mid", 0.8, 7200),
            ("zed", 1.0, 90),
            (ODD, 0.09, 500),
            ("floor", 0.6, 0),
        ]
        for target in "ab"
    ]
    saved([*board, record("part", 0.7), record("old", 0.7, suite="t")], folder / "results")
    alone = folder / "alone.html"
    bench.write_leaderboard(folder / "results", folder / "pages").with_name("index.html").rename(alone)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM), alone.as_uri()


@pytest.fixture
def page(site):
    browser, address = site
    page, requests, problems = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.goto(address)
    yield page
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
    page.close()


def names(table):
    return [text.split()[0] for text in table.locator("td.name:visible").all_inner_texts()]


def test_sorting(page):
    overall, cell = page.locator("table").all()[:2]
    assert names(overall) == ["zed", "mid", "floor", ODD, "part"]
    for table, heading, order in [
        (overall, "Method", [ODD, "floor", "mid", "part", "zed"]),
        (overall, "Mean", ["zed", "mid", "floor", ODD, "part"]),
        (overall, "Mean", [ODD, "floor", "mid", "zed", "part"]),
        (overall, "Rank", ["zed", "mid", "floor", ODD, "part"]),
        (cell, "Time", ["mid", ODD, "zed", "part", "floor"]),
    ]:
        table.get_by_role("button", name=heading).click()
        assert names(table) == order


def test_filtering_keeps_the_floors(page):
    page.get_by_label("Methods").fill("MID, <b>")
    assert names(page.locator("table").first) == ["mid", "floor", ODD]
    assert page.locator("section:visible").count() == 1
    page.get_by_label("Target").select_option("b")
    assert [title[:5] for title in page.locator("h3:visible").all_inner_texts()] == ["Overa", "a → b"]
    page.get_by_label("Board").select_option("t_p_v1")
    assert page.get_by_text("No table fits").is_visible()
    page.get_by_label("Methods").fill("")
    page.get_by_label("Target").select_option("")
    assert names(page) == ["old"]


def test_a_row_leads_to_its_command_and_the_plots_are_inside(page):
    page.locator("tr", has_text="zed").first.get_by_role("link").click()
    assert page.locator("li:target:visible").inner_text() == "bench run --method zed --seed 0 --precision x"
    assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 500


def test_on_a_phone_only_tables_and_plots_scroll_sideways(page):
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator(".wide").first.evaluate("box => box.scrollLeft = 1000")
    assert 0 <= page.locator("td.name").first.bounding_box()["x"] < 30
