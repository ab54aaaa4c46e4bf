"""The HTML page, in Chromium."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

from fsbench.storage.results import ResultStore
from helpers import REPOSITORY, TINY_BACKBONE, cli, cli_rows
from made_up import HOSTILE, result

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
REFERENCE = ["--results", REPOSITORY / "results" / "reference"]
ROWS = "#scores tr[data-line]:visible"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """Opens what a command prints. The page may raise no error, and load nothing."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.set_default_timeout(20_000)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))

    def opened(*arguments):
        Path("page.html").write_text(cli(*arguments, "--format", "html").stdout, encoding="utf-8")
        page = context.new_page()
        page.goto(Path("page.html").absolute().as_uri())
        return page

    yield opened
    context.close()
    assert faults == []


@pytest.fixture
def page(open_page):
    scores = {"lone": {"cars": 2}, "middle": {"birds": 5, "dogs": 9}, "top": {"birds": 9, "dogs": 5}}
    scores |= {"simpleshot": {"birds": 3, "dogs": 3}}
    for method, own in scores.items():
        for dataset, score in own.items():
            leakage = "leaked" if dataset == "cars" else "clean"
            ResultStore(Path("results")).add(result(method, dataset, [score, score + 1] * 20, leakage=leakage))
    return open_page("table")


def names(page):
    return page.locator(f"{ROWS} td:first-child").all_inner_texts()


def choose(page, *methods):
    page.click("#menu summary")
    for method in methods:
        page.get_by_label(method, exact=True).check()
    page.click("h1")


def test_it_opens_on_its_fullest_rows_and_labels_the_control(page):
    assert names(page) == ["middle", "simpleshot control", "top", "lone"]


def test_the_address_holds_the_view(page):
    page.select_option("select", "birds")
    page.click("th:has-text('birds') button")
    seen = names(page)
    assert seen == ["top", "middle", "simpleshot control"] and page.locator("#scores th:visible").count() == 2
    page.reload()
    elsewhere = page.context.new_page()
    elsewhere.goto(page.url)
    assert names(page) == names(elsewhere) == seen and elsewhere.input_value("select") == "birds"
    page.go_back(), page.go_back()
    assert len(names(page)) == 4 and page.input_value("select") == ""


def test_notes_legend_and_chart_follow_the_filters_and_an_empty_selection_says_so(page):
    def said():
        return page.text_content("#own-notes") + page.inner_text("#legend") + page.inner_text("#chart")

    assert "Leaked on cars, for lone" in said() and page.locator("figure").count() == 3
    page.select_option("select", "dogs")
    assert not re.search("cars|lone|†|birds", said()) and page.locator("#chart circle").count() == 3
    choose(page, "lone")
    assert page.is_visible("text=No result matches") and not page.is_visible("#scores")


def test_two_methods_get_the_verdict_of_compare(page):
    choose(page, "top", "middle")
    shown = [row.split("\t") for row in page.locator("#verdict tbody tr").all_inner_texts()]
    assert names(page) == ["middle", "top"] and shown == [
        [
            f"{one['dataset']} 5w1s",
            f"{float(one['difference']):+.2f} ± {float(one['ci_corrected']):.2f}",
            "<0.0001",
            one["verdict"],
        ]
        for one in cli_rows("compare", "middle", "top")
    ]


def test_a_dash_and_a_mark_say_what_they_mean(page):
    page.locator(f"{ROWS} abbr", has_text="-").first.click()
    assert "Not run" in page.inner_text("dialog")
    page.keyboard.press("Escape")
    assert "saw tested classes" in page.get_attribute("abbr.mark", "title")


@pytest.mark.parametrize(
    "options",
    [
        "--method ridge --set penalty=2 --dataset digits --episode-seed 3 --queries 2",
        f"--method simpleshot --backbone {TINY_BACKBONE} --dataset 'my shapes' --class-split 0,0,1 --exclude '1*'",
        "--method protonet --set steps=1 --seeds 1,2 --dataset glyphs --split val --sampler dirichlet",
    ],
    ids=["head", "own data", "trained"],
)
def test_a_score_has_its_conditions_in_words_and_a_command_that_gives_it(options, open_page, folder):
    folder.rename("my shapes")
    (row,) = cli_rows("run", *shlex.split(options), "--preset", "smoke", "--shots", 1, "--episodes", 3, "--no-control")
    page = open_page("table")
    page.click("#scores td button")
    assert "3 episodes" in page.inner_text("dialog") and page.locator("dialog li").count() < 8
    page.click("#copy")
    page.wait_for_selector("text=Copied")
    program, *arguments = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert program == "fsbench" and cli_rows(*arguments, "--no-control") == [row]
    assert len(list(Path("results").glob("*.json"))) == len(list(Path("again").glob("*.json")))


def test_an_open_panel_keeps_the_focus_and_its_backdrop_only_closes_it(page):
    page.locator("#scores td button").first.click()
    for key in ["Tab"] * 3 + ["Shift+Tab"] * 4:
        page.keyboard.press(key)
        assert page.evaluate("document.activeElement.closest('dialog') !== null")
    box = page.locator("th button").first.bounding_box()
    page.mouse.click(box["x"] + 2, box["y"] + 2)
    assert not page.is_visible("dialog") and page.locator("th[aria-sort]").count() == 0


def test_a_printed_leaderboard_has_every_score_and_the_legend(open_page):
    page = open_page("table", *REFERENCE)
    page.pdf(path="page.pdf", format="A4")
    printed = " ".join(sheet.extract_text() for sheet in PdfReader("page.pdf").pages)
    scores = [f"{row['accuracy']:.2f} ± " for row in json.loads(cli("table", *REFERENCE, "--format", "json").stdout)]
    assert len(scores) > 100 and [score for score in scores if score not in printed] == []
    assert all(words in " ".join(printed.split()) for words in ("Underlined: not", "‡ Overlap"))


def test_a_papers_lines_stay_paired_and_look_different_on_a_phone(open_page):
    page = open_page("table", "--paper", "camelu-2", *REFERENCE)
    page.set_viewport_size({"width": 360, "height": 640})
    page.locator("th button").nth(4).click()
    assert names(page) == ["CAMeLU", "CAMeLU", "PsCo", "PsCo", "BECLR", "BECLR"]
    assert page.locator(f"{ROWS} td:nth-child(2)").all_inner_texts() == ["measured", "published"] * 3
    looks = page.locator(f"{ROWS} td:first-child").evaluate_all(
        "cells => cells.map(one => getComputedStyle(one).backgroundColor)"
    )
    assert looks[0] != looks[1] and page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator("abbr", has_text="gap").first.click()
    assert "meta-inat is missing" in page.inner_text("dialog")


def test_the_smallest_p_sorts_first(open_page):
    for dataset, scores in {"a": [5, 6] * 20, "b": [9, 10] * 20, "c": [6, 5, 5, 7] * 10}.items():
        ResultStore(Path("results")).add(result("x", dataset, scores))
        ResultStore(Path("results")).add(result("y", dataset, [5, 6] * 20))
    page = open_page("compare", "x", "y")
    page.get_by_role("button", name="p", exact=True).click()
    shown = page.locator(f"{ROWS} td:nth-child(6)").all_inner_texts()
    assert shown[0] == "<0.0001" and shown[-1] == "1.0000"


def test_there_is_a_dark_theme_but_not_on_paper(page):
    def background(**media):
        page.emulate_media(**media)
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert background(color_scheme="dark") < 40 and background(media="print") == 255


def test_names_stay_text(open_page):
    name = HOSTILE + "</script><img src=x>"
    for method in (name, "other"):
        ResultStore(Path("results")).add(result(method, name, [5, 6]))
    page = open_page("table")
    choose(page, name, "other")
    page.locator("#scores td button").first.click()
    assert name in names(page) and name in page.inner_text("#subject") and page.locator("i, img").count() == 0
