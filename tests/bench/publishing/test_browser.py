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
    bench.write_leaderboard(folder / "results", folder / "pages")
    pages = (folder / "pages").rename(folder / "moved")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM), pages.as_uri()


@pytest.fixture
def page(site):
    browser, address = site
    page, requests, problems = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.goto(f"{address}/index.html")
    yield page
    assert problems == []
    assert all(url.startswith(("data:", address)) for url in requests)
    page.close()


@pytest.fixture
def board(page):
    page.get_by_role("link", name="Suite s, protocol p v1").click()
    return page


def names(table):
    return [text.split()[0] for text in table.locator("td.name:visible").all_inner_texts()]


def test_sorting(board):
    overall, cell = board.locator("table").all()[:2]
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


def test_filtering_keeps_the_floors(board):
    board.get_by_label("Methods").fill("MID, <b>")
    assert names(board.locator("table").first) == ["mid", "floor", ODD]
    board.get_by_label("Target").select_option("b")
    assert [title[:5] for title in board.locator("h3:visible").all_inner_texts()] == ["Overa", "a → b"]
    board.get_by_label("Methods").fill("part, old")
    assert [title[:5] for title in board.locator("h3:visible").all_inner_texts()] == ["Overa"]
    board.get_by_label("Methods").fill("old")
    assert board.get_by_text("No table fits").is_visible()


def test_the_front_page_sorts_filters_and_leads_to_a_row_s_command(page):
    page.get_by_role("button", name="Method").click()
    page.get_by_label("Methods").fill("zed,mid")
    assert names(page) == ["floor", "mid", "zed"]
    page.locator("tr", has_text="zed").get_by_role("link").click()
    assert page.locator("li:target:visible").inner_text() == "bench run --method zed --seed 0 --precision x"


@pytest.mark.parametrize("which", ["page", "board"])
def test_the_plots_load_and_on_a_phone_only_they_and_the_tables_scroll_sideways(request, which):
    page = request.getfixturevalue(which)
    page.wait_for_load_state()
    assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 500
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator(".wide:has(table)").first.evaluate("box => box.scrollLeft = 1000")
    assert 0 <= page.locator("td.name").first.bounding_box()["x"] < 30


def test_on_a_phone_the_answer_is_on_the_first_screen(page):
    page.set_viewport_size({"width": 360, "height": 640})
    boxes = [sentence.bounding_box() for sentence in page.locator(".answer").all()]
    assert (len(boxes), boxes[-1]["y"] + boxes[-1]["height"] < 640) == (3, True)
