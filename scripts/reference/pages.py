"""The figures in the README and in the manual. Each function gives the Markdown of one block."""

import re
import shlex
import statistics
from collections import Counter
from typing import Any

from claims import NOT_RUN, loss, with_fixed_sets
from click.testing import CliRunner
from stored import REFERENCE, cells_in, cells_of, evidence, figures_of, markdown, score, signed

from fsbench.cli.main import main
from fsbench.config import AZS_2, STANDARD
from fsbench.methods.backbones.loading import WITH_GELU
from fsbench.papers.catalogue import all_suites, find_suite
from fsbench.report.marks import IN_DOMAIN, leakage_mark, legend_of
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import paired_difference
from fsbench.stats.intervals import EPISODES, IMAGES
from fsbench.stats.selection import stored_cells

# The name, the folder of its test results, the method and its changed settings.
READINGS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("CNAPs", "meta-dataset", "cnaps", {}),
    ("CNAP-CMF, `gate=no-norm`", "meta-dataset", "cnap-cmf", {}),
    ("CNAP-CMF, `gate=after-norm`", "readings", "cnap-cmf", {"gate": "after-norm"}),
    ("CNAPs, `constant_embedding=true`", "readings", "cnaps", {"constant_embedding": True}),
]


def output(command: str) -> str:
    """What an `fsbench` command prints. Its paths are from the repository's root."""
    arguments = [word.replace("results/reference", str(REFERENCE)) for word in shlex.split(command)[1:]]
    result = CliRunner().invoke(main, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(f"{command}\n{result.stderr}")
    return result.stdout.replace(str(REFERENCE), "results/reference").rstrip()


def table(options: str) -> str:
    command = f"fsbench table {options}"
    lines = [line for line in output(f"{command} --format markdown").splitlines() if "Add --recursive" not in line]
    return "\n".join(["```sh", command, "```", "", *lines])


def terminal(command: str) -> str:
    return f"```text\n{output(command)}\n```"


def headline() -> str:
    rows = []
    for method, training in (
        ("camelu", "mini-imagenet"),
        ("caml", "mini-imagenet"),
        ("psco", "mini-imagenet"),
        ("simpleshot", ""),
    ):
        cells = {
            (cell.test.dataset, cell.test.shots): cell
            for cell in cells_of(".", method)
            if ",".join(cell.model.train_on) == training
        }
        scores = [f"{cells[dataset, shots].accuracy:.1f}" for dataset in ("cifar-fs", "cub") for shots in (1, 5)]
        rows.append([cells["cub", 1].model.title, training or "nothing", *scores])
    return markdown(["Method", "Trained on", "CIFAR-FS, 1 shot", "5 shots", "CUB, 1 shot", "5 shots"], rows)


def extractors() -> str:
    suite, cells = find_suite("camelu-6"), cells_in("extractors", dataset="cifar-fs", episodes=100)
    measured = {(cell.test.dataset, cell.test.shots) for cell in cells}
    columns = {number: one for number, one in enumerate(suite.columns) if (one.dataset, one.shots) in measured}
    scores = {
        (cell.model.backbone, cell.model.method, cell.test.dataset, cell.test.shots): score(cell) + leakage_mark(cell)
        for cell in cells
    }
    if len(scores) < len(cells):
        raise ValueError("extractors/ mixes several runs. Delete the outdated files.")
    rows = []
    for row in (row for row in suite.rows if row.backbone and len(row.train_on) == 1):
        rows.append([row.label, "CAMeLU, published", *(f"{row.published[number]:.2f}" for number in columns)])
        backbone = row.backbone.removesuffix(WITH_GELU)  # as a cell names it
        for method in ("camelu", "simpleshot", "camelu-ridge"):
            found = (scores.get((backbone, method, one.dataset, one.shots), NOT_RUN) for one in columns.values())
            rows.append(["", f"`{method}`", *found])
    return _with_legend(markdown(["Extractor", "Method", *(one.heading for one in columns.values())], rows))


def against_the_control() -> str:
    columns = [
        {
            cell.test.dataset: cell
            for cell in cells_of("meta-dataset", method, protocol=STANDARD, unscored_queries=0)
            if len(cell.model.train_on) != 1
        }
        for method in ("cnaps", "cnap-cmf", "simpleshot")
    ]
    rows = [
        [
            f"`{dataset}`{IN_DOMAIN if cell.in_domain else ''}{leakage_mark(cell)}",
            *(score(column[dataset]) for column in columns),
        ]
        for dataset, cell in columns[0].items()
    ]
    return _with_legend(markdown(["Standard protocol", "CNAPs", "CNAP-CMF", "SimpleShot, the control"], rows))


def coverage() -> str:
    rows, totals = [], Counter[str]()
    for suite in all_suites():
        figures = figures_of(suite.name)
        counts = {"cells": len(suite.places), "measured": len(figures.filled), "gaps": len(figures.gaps)}
        counts["not run"] = counts["cells"] - counts["measured"] - counts["gaps"]
        totals.update(counts)
        rows.append([f"`{suite.name}`", suite.title, *counts.values()])
    return markdown(["Table", "Subject", *map(str.capitalize, totals)], [*rows, ["All", "", *totals.values()]])


def gap_causes() -> str:
    causes = Counter(
        lacking
        for suite in all_suites()
        for cause in figures_of(suite.name).gaps.values()
        for lacking in re.findall(r"(\S+) is missing", cause) or ["A GPU"]
    )
    return markdown(
        ["Gaps", "What they lack; some lack several"], [[count, cause] for cause, count in causes.most_common()]
    )


def training_gains() -> dict[str, dict[int, tuple[float, float]]]:
    """By method and shots: how far each model on Omniglot leads its own untrained network, and the half-width."""
    gains: dict[str, dict[int, tuple[float, float]]] = {}
    trained = {(cell.model.method, cell.test.fingerprint): cell for cell in stored_cells(REFERENCE)}
    for cell in stored_cells(REFERENCE / "untrained"):
        found = paired_difference(trained[cell.model.method, cell.test.fingerprint], cell, IMAGES)
        assert cell.test.shots and found.ci95
        gains.setdefault(cell.model.title, {})[cell.test.shots] = found.mean, found.ci95
    return gains


def gains_on_omniglot() -> str:
    rows = [[title, signed(*gains[1]), signed(*gains[5])] for title, gains in training_gains().items()]
    return markdown(["Gain from training", "5w1s", "5w5s"], rows)


def validated(method: str, *variants: dict[str, Any], switch: str) -> str:
    """Mean accuracies on the validation classes, for each of these changes of the settings."""
    rows = []
    for changed in variants:
        cells = cells_of("validation", method, {switch: True} | changed)
        name = ", ".join(f"`{key}={value}`".lower() for key, value in changed.items()) or "The preset's"
        rows.append([name, *(_mean([cell for cell in cells if cell.test.shots == shots]) for shots in (1, 5))])
    return markdown(["Settings", "5w1s", "5w5s"], rows)


def readings() -> str:
    rows = []
    for name, folder, method, changed in READINGS:
        row = [name, *(_mean(cells_of("validation", method, changed, protocol=one)) for one in (STANDARD, AZS_2))]
        for dataset in ("omniglot-md", "mnist"):
            fixed = with_fixed_sets(folder, method, dataset, AZS_2, changed)
            if "constant_embedding" in changed:  # `loss` is for models that adapt
                (standard,) = cells_of(folder, method, changed, dataset=dataset, protocol=STANDARD)
                lost = signed(max(abs(paired_difference(standard, cell, EPISODES).mean) for cell in fixed))
            else:
                lost = signed(*vars(loss(folder, method, dataset, AZS_2, changed)).values())
            row += [_mean(fixed), lost]
        rows.append(row + [f"{_inside(method, changed)[key]:.3f}" for key in ("within", "across")])
    scores = ["Validation", "Under AZS-II", "Omniglot", "Its loss", "MNIST", "Its loss"]
    return markdown(["Model", *scores, "Spread within", "Spread across"], rows)


def classifiers_on_flowers() -> str:
    rows = [
        [name, f"{inside['own classifier']:.1f}", f"{inside['nearest mean']:.1f}"]
        for name, _, method, changed in READINGS
        if (inside := _inside(method, changed))
    ]
    return markdown(["VGG Flower, under AZS-II", "With its own classifier", "With the control's"], rows)


def _inside(method: str, changed: dict[str, Any]) -> dict[str, float]:
    name = "_".join([method, *(f"{key}={value}".lower() for key, value in changed.items())])
    return {key: float(value) for row in evidence(name) for key, value in row.items()}


def _mean(cells: list[Cell]) -> str:
    return f"{statistics.fmean(cell.accuracy for cell in cells):.1f}" if cells else NOT_RUN


def _with_legend(table: str) -> str:
    return f"{table}\n\n{' '.join(legend_of(table))}"
