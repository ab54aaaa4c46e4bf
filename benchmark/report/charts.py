"""Plots of stored results."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsbench.core.errors import InputError
from fsbench.report.escaping import plot_text
from fsbench.report.figures import COLOURS, colour_and_marker, panels
from fsbench.report.grid import Grid
from fsbench.report.labels import cell_labels, distinguish, test_facts
from fsbench.report.notes import LEAKAGE_MARKS, NO_CLASS_INTERVAL, scope_words
from fsbench.results.cells import Cell
from fsbench.results.record import TrialInfo
from fsbench.results.scopes import require_intervals
from fsbench.results.statistics import CLASSES, EPISODES

_LINES = ("-", "--", ":", "-.")  # one for each round of the colours
_PANELS_IN_A_ROW = 3
_LEGEND_LINE_INCHES = 0.17


def accuracy_chart(cells: Sequence[Cell], scope: str) -> Figure:
    """A panel for each dataset and kind of episode: accuracy by shots, or a point for each row where shots vary."""
    cells = [cell for cell in cells if cell.applicable]
    if not cells:
        raise InputError("None of these cells has a score to plot.")
    require_intervals(cells, scope)
    labels = cell_labels(cells)
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    grouped: dict[tuple[object, ...], dict[str, list[Cell]]] = {}
    for label, cell in zip(labels, cells, strict=True):
        test = cell.test
        facts = {key: value for key, value in test_facts(test)[0].items() if key != "unscored" or not test.ways}
        key = test.dataset, test.ways, test.dataset_digest, *facts.values()
        grouped.setdefault(key, {}).setdefault(label, []).append(cell)

    columns = min(len(grouped), _PANELS_IN_A_ROW)
    figure, grid = panels(math.ceil(len(grouped) / columns), columns)
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE_INCHES * len(numbers) / columns)
    spare = [axes for row in grid for axes in row]
    tests = [next(iter(series.values()))[0].test for series in grouped.values()]
    handles = {}
    for test, series in zip(tests, grouped.values(), strict=True):
        axes = spare.pop(0)
        alike = [other for other in tests if _heading(other) == _heading(test)]
        details = distinguish([test_facts(other) for other in alike])[alike.index(test)]
        axes.set_title(plot_text(", ".join([*_heading(test), *details])))
        for place, (label, points) in enumerate(series.items()):
            points.sort(key=lambda cell: cell.test.shots or 0)
            handles[label] = _series(axes, points, place, numbers[label], scope)
        shots = sorted({cell.test.shots for points in series.values() for cell in points if cell.test.shots})
        axes.set(xticks=shots, xlabel="Shots" if shots else "", ylabel="Accuracy (%)")
        axes.margins(x=0.12)
    for axes in spare:
        axes.remove()
    figure.legend(
        handles.values(), map(plot_text, handles), loc="outside lower center", ncols=columns, fontsize="small"
    )
    lines = [f"Bars: 95% intervals over {scope_words(scope)}.  † leaked, ‡ overlap, ? unknown"]
    if scope == CLASSES and any(cell.interval(scope) is None for cell in cells):
        lines.append(NO_CLASS_INTERVAL)
    figure.suptitle("\n".join(lines), fontsize="medium", wrap=True)
    return figure


def difference_chart(comparison: Grid) -> Figure:
    """A row for each record of `fsbench compare`."""
    records = comparison.records
    figure = Figure(figsize=(9, 1.8 + 0.42 * len(records)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="0.4", linewidth=1)
    for place, record in enumerate(records):
        fill = "C0" if record["verdict"].endswith("better") else "white"
        width = record["ci95" if record["over"] == EPISODES else f"ci95_{record['over']}"]
        axes.errorbar(record["difference"], place, xerr=width, fmt="o", color="C0", mfc=fill, capsize=3)
    scopes = sorted({record["over"] for record in records})
    rows = [
        (
            f"{record['dataset']} {record['task']}"
            + (f", over {record['over']}" if len(scopes) > 1 else "")
            + (", not testable" if record["p"] is None else ""),
            f"{record['A']} − {record['B']}",
        )
        for record in records
    ]
    axes.set_yticks(range(len(records)), ["\n".join(map(plot_text, row)) for row in rows], fontsize="small")
    axes.set(ylim=(len(records) - 0.5, -0.5), xlabel="Paired difference in accuracy (points), with its 95% interval")
    lines = [f"Over {' or '.join(map(scope_words, scopes))}", "Filled: significant after Holm's correction"]
    if any(record["scope"] != "methods" for record in records):
        lines.append("With one seed, this is for these checkpoints only")
    axes.set_title("\n".join(lines), fontsize="medium")
    return figure


def _heading(test: TrialInfo) -> list[str]:
    shape = f"{test.ways}-way" if test.ways else test.task
    return [test.dataset, shape, *([test.sampler] if test.has_unequal_queries else [])]


def _series(axes: Axes, cells: list[Cell], place: int, number: int, scope: str) -> Any:
    style: dict[str, Any] = colour_and_marker(number)
    style |= {"linestyle": _LINES[number // COLOURS % len(_LINES)]}
    across = [cell.test.shots or place for cell in cells]
    for position, cell in zip(across, cells, strict=True):
        mark = LEAKAGE_MARKS[cell.runs[0].leakage]
        axes.annotate(mark, (position, cell.accuracy), (5, 2), textcoords="offset points", color=style["color"])
    accuracies, intervals = [cell.accuracy for cell in cells], [cell.interval(scope) or 0 for cell in cells]
    return axes.errorbar(across, accuracies, intervals, capsize=2, markersize=4, linewidth=1.2, **style)
