import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import structural_similarity

from fsbench.papers.camelu_analyses import ssim
from fsbench.papers.curves import Logistic
from fsbench.report.charts import accuracy_chart, difference_chart
from fsbench.report.comparisons import Comparison
from fsbench.stats.cells import gather
from fsbench.stats.comparison import compare
from fsbench.storage.results import ResultStore
from helpers import REPOSITORY, cli, cli_rows
from layouts import photo
from made_up import HOSTILE, result

SCORES = {"middle": [5, 6], "top": [10, 10], HOSTILE: [0, 1]}
PAPER_CURVES = [  # a, d - a, c and b of Appendix A.8, and the boundaries that it gives
    ((0.04, 0.54, 9636, 0.43), (15, 29)),
    ((0.01, 0.48, 25530, 0.47), (16, 28)),
    ((0.06, 0.56, 1326, 0.25), (18, 42)),
    ((-0.07, 0.50, 648, 0.13), (29, 74)),
]


@pytest.fixture
def stored():
    results = [
        result(name, HOSTILE, scores, shots=shots, leakage="overlap")
        for name, scores in SCORES.items()
        for shots in (1, 5)
    ]
    for made in results:
        ResultStore(Path("results")).add(made)
    return gather(results)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_loads_nothing_keeps_text_as_text_and_explains_each_cell(stored):
    page = Page(cli("table", "--format", "html").stdout)
    assert "i" not in page.tags and HOSTILE in page.texts and page.texts.count("it saw them") == 6
    assert {link[:5] for link in page.links} == {"data:"} and "hardware" in page.texts
    page = Page(cli("compare", "top", "middle", "--format", "html").stdout)
    assert "i" not in page.tags and HOSTILE in page.texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_sorts_filters_and_opens_details_in_chromium(stored, tmp_path):
    ResultStore(Path("results")).add(result("top", "other", [5, 5]))
    clicks = """<script>
        const all = (selector) => [...document.querySelectorAll(selector)];
        const order = () => all("tbody td:first-child").map((cell) => cell.textContent[0]).join("");
        const seen = [1, 1, 0].map((column) => (all("thead button")[column].click(), order()));
        const choose = (id, value) => {
            document.getElementById(id).value = value;
            document.getElementById(id).dispatchEvent(new Event("change"));
            return all("td").filter((cell) => cell.checkVisibility()).length;
        };
        seen.push(choose("dataset", "other"), choose("dataset", ""), choose("method", "top"));
        all("td button").find((button) => button.checkVisibility()).click();
        onload = () => (document.title = [...seen, all(":popover-open").length, all("img")[0].naturalWidth > 0]);
    </script></body>"""
    Path("page.html").write_text(cli("table", "--format", "html").stdout.replace("</body>", clicks), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "page.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert re.search("<title>(.*)</title>", shown)[1] == "tm=,=mt,=mt,2,12,4,1,true"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles_and_fits_the_page(stored):
    signs = "10μm 10µm ≥ ≤ → ± × ° αβγδεζηθικλμνξοπρςστυφχψω ΑΓΔΘΛΞΠΣΦΨΩ x² H₂O e\u0301 ü ß 5% --a " + "long_name" * 9
    reference = ["--results", REPOSITORY / "results" / "reference", "--recursive"]
    commands = [["table", "--ranks", "--caption", signs, "--label", "tab:a", "--rename", f"top={signs}"]]
    commands += [["compare", "top", "middle", "--width", 3.25], ["table", *reference, "--notes", "all"]]
    papers = ("camelu-1", "camelu-9", "camelu-10", "camelu-11", "cmf-c8")
    commands += [["table", "--paper", name, *reference] for name in papers]
    printed = [cli(*command, "--format", "latex") for command in commands]
    tables = "\n\\clearpage\n".join(one.stdout for one in printed)
    Path("t.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs}}\textwidth=6.5in\columnsep=0pt"
        rf"\textheight=8.5in\begin{{document}}Text. {tables}\end{{document}}",
        encoding="utf-8",
    )
    compiled = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"], capture_output=True, errors="replace"
    )
    assert compiled.returncode == 0 and not re.search("Overfull|too large", compiled.stdout), compiled.stdout[-1500:]
    assert r"\newlabel{tab:a}{{1}" in Path("t.aux").read_text() and "resizebox" not in tables
    assert not any("Warning" in one.stderr for one in printed)


def test_latex_warns_of_letters_that_it_lacks(stored):
    assert "has no 鳥" in cli("table", "--format", "latex", "--rename", "top=鳥").stderr


def test_a_figure_has_its_size_sorted_panels_and_one_colour_for_a_model():
    results = [result("m", name, [5, 6], ("b",), leakage="overlap") for name in "cab"] + [result("a", "c", [1, 2])]
    for made in results:
        ResultStore(Path("results")).add(made)
    cli("plot", "shots", "--size", "3.5,2", "--output", "plot.png")
    assert Image.open("plot.png").size == (1050, 600)
    cells = gather(results)
    panels = accuracy_chart(cells).axes
    assert [axes.get_title() for axes in panels] == ["a, 5-way ‡", "b, 5-way ‡", "c, 5-way"]
    assert [text.get_text() for text in panels[2].get_legend().get_texts()] == ["‡"]
    alone = accuracy_chart(cells[:1], among=cells).axes
    assert len({axes.containers[0].lines[0].get_color() for axes in [*panels, *alone]}) == 1
    assert not any(axes.texts for axes in panels)


def test_the_charts_draw_the_stored_values(stored):
    (axes,) = accuracy_chart(stored).axes
    assert [series.lines[0].get_xydata().tolist() for series in axes.containers] == [
        [[1, mean], [5, mean]] for mean in (55, 100, 5)
    ]
    assert axes.containers[0].lines[2][0].get_segments()[0][:, 1] == pytest.approx([55 - 63.53, 55 + 63.53], abs=0.01)
    (axes,) = difference_chart(Comparison(*compare(stored[:2], stored[2:4]))).axes
    assert [series.lines[0].get_xdata()[0] for series in axes.containers] == [-45, -45]


@pytest.mark.parametrize(
    "command",
    [
        ["shots"],
        ["differences", "top", "middle"],
        ["episode", "--sampler", "meta-dataset", "--max-ways", 6, "--number", 3],
        ["episode", "--method", "camelu", "--preset", "smoke", "--set", "mix=patch"],
        ["episode", "--method", "umtra"],
        ["tsne", "--method", "camelu", "--preset", "smoke", "--dataset", "glyphs"],
        ["curves", "--method", "caml", "--preset", "smoke", "--episodes", 5, "--points", 8],
    ],
)
def test_each_plot_is_drawn(command, stored):
    drawn = cli("plot", *command, "--output", "plot.png")
    assert drawn.exit_code == 0, drawn.stderr
    assert np.asarray(Image.open("plot.png").convert("L")).std() > 10


@pytest.mark.parametrize(("coefficients", "published"), PAPER_CURVES)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_the_phases_of_the_papers_curves(coefficients, published, noise):
    (low, rise, factor, rate), epochs = coefficients, np.arange(1, 101)
    values = low + rise / (1 + factor * np.exp(-rate * epochs)) + np.random.default_rng(0).normal(0, noise, 100)
    assert Logistic.fit(epochs, values).boundaries == pytest.approx(published, abs=2.5)


def test_a_curve_that_does_not_rise_has_no_phases():
    epochs = np.arange(30)
    for values in (np.zeros(30), np.random.default_rng(0).normal(size=30), -np.tanh(epochs - 15)):
        assert Logistic.fit(epochs, values) is None


def test_a_rise_within_the_noise_has_no_phases():
    steps = np.arange(30)
    values = np.tanh((steps - 15) / 3)
    assert Logistic.fit(steps, values, noise=1.5) and not Logistic.fit(steps, values, noise=2.5)


def test_ssim_is_scikit_images():
    first, second = (np.asarray(photo(seed, 40)).transpose(2, 0, 1) / 255 for seed in (0, 1))
    mixed = 0.7 * first + 0.3 * second
    options = {"data_range": 1, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    assert ssim(first, mixed) == pytest.approx(structural_similarity(first, mixed, **options))


@pytest.mark.sweep
def test_time_and_memory_are_measured():
    (row,) = cli_rows("analyse", "resources", "--method", "psco", "--preset", "smoke", "--dataset", "glyphs")
    assert float(row["task construction (ms)"]) > 0 and float(row["training (ms/epoch)"]) > 0
    assert float(row["CPU training (MiB)"]) > 100 and float(row["inference (ms/task)"]) > 0
