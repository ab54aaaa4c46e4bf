import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import structural_similarity

import fsbench
from fsbench.papers.camelu_analyses import ssim
from fsbench.papers.curves import Logistic
from fsbench.report.charts import accuracy_chart, difference_chart
from fsbench.report.comparisons import Comparison
from fsbench.report.table import Layout
from fsbench.stats.cells import gather
from fsbench.stats.comparison import compare
from fsbench.storage.results import ResultStore
from helpers import REPOSITORY, Pixels, cli, cli_rows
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


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles_and_fits_the_page(stored):
    signs = "10μm 10µm ≥ ≤ → ± × ° αβγδεζηθικλμνξοπρςστυφχψω ΑΓΔΘΛΞΠΣΦΨΩ x² H₂O e\u0301 ü ß 5% --a " + "long_name" * 9
    reference = ["--results", REPOSITORY / "results" / "reference", "--recursive"]
    commands = [["table", "--ranks", "--caption", signs, "--label", "tab:a", "--rename", f"top={signs}"]]
    commands += [["table", "--latex-caption", r"With $\lambda=0$, \emph{ours}.", "--mean", "--decimals", 1]]
    commands += [["table", "--results", reference[1] / "tasks", "--ablation", "--dataset", "cub"]]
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
    assert [axes.get_title() for axes in panels] == ["a, 5-way ‡", "b, 5-way °‡", "c, 5-way"]
    assert [text.get_text() for text in panels[2].get_legend().get_texts()] == ["‡"]
    alone = accuracy_chart(cells[:1], among=cells).axes
    assert len({axes.containers[0].lines[0].get_color() for axes in [*panels, *alone]}) == 1
    assert not any(axes.texts for axes in panels)


def test_the_charts_draw_the_stored_values(stored):
    (axes,) = accuracy_chart(stored, Layout(over="episodes")).axes
    assert [series.lines[0].get_xydata().tolist() for series in axes.containers] == [
        [[1, mean], [5, mean]] for mean in (55, 100, 5)
    ]
    assert axes.containers[0].lines[2][0].get_segments()[0][:, 1] == pytest.approx([55 - 63.53, 55 + 63.53], abs=0.01)
    (axes,) = difference_chart(Comparison(*compare(stored[:2], stored[2:4]))).axes
    assert [series.lines[0].get_xdata()[0] for series in axes.containers] == [-45, -45]


def test_episodes_from_files_are_drawn_at_their_shots():
    for shots in (1, 5):
        lines = cli("episodes", "export", "--dataset", "digits", "--shots", shots, "--episodes", 3).stdout.splitlines()
        Path("episodes.csv").write_text("\n".join(lines[:-1]))  # so that the classes' queries are unequal
        fsbench.run(Pixels, dataset="digits", episodes_from="episodes.csv")
    (axes,) = accuracy_chart(gather(ResultStore(Path("results")).read_all())).axes
    assert axes.containers[0].lines[0].get_xdata().tolist() == [1, 5]
    assert re.search(r"Method +5w1s +5w5s", cli("table").stdout)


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


@pytest.mark.slow
def test_time_and_memory_are_measured():
    (row,) = cli_rows("analyse", "resources", "--method", "psco", "--preset", "smoke", "--dataset", "glyphs")
    assert float(row["task construction (ms)"]) > 0 and float(row["training (ms/epoch)"]) > 0
    assert float(row["CPU training (MiB)"]) > 100 and float(row["inference (ms/task)"]) > 0
