"""Plots of stored results, and saving any figure."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionPatch
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

from fsbench.config import EpisodeConfig
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, require_free
from fsbench.core.log import logger
from fsbench.report.comparisons import Comparison
from fsbench.report.escaping import plot_text
from fsbench.report.labels import DisplayNames, episode_details, model_key, test_facts
from fsbench.report.marks import leakage_mark, legend_of, marks_of
from fsbench.report.notes import NO_CLASS_INTERVAL, scope_words
from fsbench.report.style import NONE, Style
from fsbench.report.table import Layout
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import require_intervals
from fsbench.stats.intervals import CLASSES, IMAGES
from fsbench.stats.means import Mean, averaged_columns, mean_of

Size = tuple[float, float]  # width and height, in inches
BACKGROUND = 200
_PRINTED_POINTS = 8.5  # so that small type, at 5/6 of it, has 7
_PRINTED_DPI = 300
_SUFFIXES = (".png", ".pdf", ".svg")
_MARKERS = "os^Dv"
COLOURS = 10
_NO_GLYPH = (
    "The font lacks some of the names' characters, which are drawn as boxes. Name one that has them in a file "
    "`matplotlibrc` in this folder, as in `font.family: DejaVu Sans, Noto Sans CJK JP`."
)
_LINES = ("-", "--", ":", "-.")  # one for each round of the colours
_PANELS_IN_A_ROW = 3
_PANEL_INCHES = 4.0, 3.3
_NARROWEST_PANEL, _LOWEST_PANEL = 1.5, 1.3  # inches, with its title and labels
_DODGE, _WIDEST_DODGE = 3.5, 0.09  # points between series, and the share of a panel that they all may take
_MOST_SHIFT = 0.3  # of one shot, over all the series
_EM = 0.56  # a letter's mean width, in font sizes
Panel = dict[str, list[Cell]]  # by label
Curves = dict[str, list[Mean]]
_ZERO_SHOT = "zero-shot"


def panels(rows: int, columns: int) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(4.4 * columns + 1.5, 3.9 * rows + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).tolist()


def image_sheet(title: str, labels: Sequence[str], tiles: Sequence[Sequence[NDArray[np.uint8] | None]]) -> Figure:
    """A labelled row of square images [H,H,3] for each label. None leaves a space."""
    side = next(len(tile) for row in tiles for tile in row if tile is not None)
    columns, margin = max(map(len, tiles)), max(1, side // 40)
    sheet = np.full((len(tiles), side + 2 * margin, columns, side + 2 * margin, 3), BACKGROUND, dtype=np.uint8)
    for row, images in enumerate(tiles):
        for column, tile in enumerate(images):
            if tile is not None:
                sheet[row, margin:-margin, column, margin:-margin] = tile
    figure = Figure(figsize=(0.72 * columns + 2.8, 0.72 * len(tiles) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.imshow(sheet.reshape(len(tiles) * (side + 2 * margin), -1, 3), extent=(0, columns, len(tiles), 0))
    axes.set_yticks(np.arange(len(tiles)) + 0.5, [plot_text(label) for label in labels])
    axes.set(xticks=[], title=plot_text(title))
    return figure


def colour_and_marker(number: int) -> dict[str, Any]:
    """Both change, so that series stay apart in grey and beyond ten."""
    return {"color": f"C{number % COLOURS}", "marker": _MARKERS[(number + number // COLOURS) % len(_MARKERS)]}


def check_figure_path(path: Path, overwrite: bool, option: str = "--output") -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{option} must end in {', '.join(_SUFFIXES)}, and {path.name} does not.")
    require_free(path, overwrite, option)


def drawing(size: Size | None) -> AbstractContextManager[None]:
    """A figure of a given size is for print, so its type is a paper's. Publishers refuse PDF's Type 3 fonts."""
    printed: dict[Any, Any] = {"font.size": _PRINTED_POINTS, "axes.titlesize": "medium", "figure.titlesize": "medium"}
    return rc_context({**(printed if size else {}), "pdf.fonttype": 42})


def save_figure(figure: Figure, path: Path, size: Size | None = None) -> None:
    if size:
        figure.set_size_inches(size)
    with atomic_path(path) as partial, warnings.catch_warnings(record=True, action="always") as caught:
        sized: dict[str, Any] = {"dpi": _PRINTED_DPI} if size else {"dpi": 130, "bbox_inches": "tight"}
        figure.savefig(partial, format=path.suffix[1:].lower(), **sized)
    # matplotlib warns of each character that its font lacks.
    for message in dict.fromkeys(_in_our_words(str(one.message)) for one in caught):
        logger.warning(message)


def _in_our_words(warning: str) -> str:
    if "constrained_layout" in warning:
        return "The figure's parts do not fit. Give a larger --size, or plot fewer rows or datasets."
    return _NO_GLYPH if "missing from" in warning else warning


def accuracy_chart(
    cells: Sequence[Cell],
    layout: Layout = Layout(),
    style: Style = Style(),
    size: Size | None = None,
    among: Sequence[Cell] = (),
) -> Figure:
    """A panel for each dataset and kind of episode: accuracy by shots, or a point for each row where shots vary.

    If there are colours for all the models `among` the stored cells, each has the same one in every figure.
    """
    if not any(cell.applicable for cell in cells):
        raise InputError("None of these cells has a score to plot.")
    require_intervals(cells, layout.over)
    names, scope = DisplayNames.of(cells, style), layout.over or IMAGES
    scored = [(label, cell) for label, cell in zip(names.labels, cells, strict=True) if cell.applicable]
    models = sorted({model_key(cell) for cell in (*among, *cells)})
    models = models if len(models) <= COLOURS else list(dict.fromkeys(model_key(cell) for _, cell in scored))
    numbers = {label: models.index(model_key(cell)) for label, cell in scored}
    by_dataset = _panels(scored, layout.datasets)
    panels = [{label: [Mean((cell,)) for cell in own] for label, own in panel.items()} for panel in by_dataset]
    titles = _titles(by_dataset, names)
    if means := _means(by_dataset):
        panels, titles = [means, *panels], [f"Mean of {len(next(iter(means.values()))[0].cells)} datasets", *titles]

    columns = min(len(panels), max(1, int(size[0] / _NARROWEST_PANEL)) if size else _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    columns = math.ceil(len(panels) / rows)
    width = size[0] if size else max(_PANEL_INCHES[0] * columns, 5.5)
    figure = Figure(figsize=size or (width, _PANEL_INCHES[1] * rows), layout="constrained")
    handles, used = dict[str, Any](), set[str]()
    for place, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        axes = figure.add_subplot(rows, columns, place + 1)
        handles |= _draw(axes, panel, numbers, scope, style.std, 72 * width / columns)
        marks = {label: marks_of([cell for one in own for cell in one.cells]) for label, own in panel.items()}
        used.update(*marks.values())
        axes.set_title(_wrapped(title + _mark_panel(axes, marks, handles), width / columns - 0.5), size="medium")
        axes.set_ylabel("" if place % columns else "Accuracy (%)")
    notes = [] if style.notes == NONE else _chart_notes([cell for _, cell in scored], scope, style.std)
    notes += [*legend_of(used), *names.notes]
    lines = _annotate(figure, {label: handles[label] for label in numbers}, notes)
    text_inches = lines * 1.5 * rcParams["font.size"] / 72
    if not size:
        figure.set_figheight(figure.get_figheight() + text_inches)
    elif (size[1] - text_inches) / rows < _LOWEST_PANEL:
        needed = text_inches + rows * _LOWEST_PANEL
        logger.warning(
            f"The panels are cramped. Give --size a height of {needed + 0.05:.1f} or more, or plot fewer datasets."
        )
    return figure


def difference_chart(comparison: Comparison, size: Size | None = None) -> Figure:
    """A row for each record of `fsbench compare`."""
    records = comparison.records
    figure = Figure(figsize=size or (9, 1.8 + 0.42 * len(records)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="0.4", linewidth=1)
    for place, record in enumerate(records):
        fill = "C0" if record["verdict"].endswith("better") else "white"
        axes.errorbar(
            record["difference"], place, xerr=record["ci_corrected"], fmt="o", color="C0", mfc=fill, capsize=3
        )
    sides = [f"{first} − {second}" for first, second in comparison.labels]
    is_one_pair = len(set(sides)) == 1
    rows = [
        [
            f"{comparison.names.datasets[record['dataset']]} {record['task']} {marks}".rstrip()
            + (", not testable" if record["p"] is None else ""),
            *([] if is_one_pair else [pair]),
        ]
        for record, pair, marks in zip(records, sides, comparison.marks, strict=True)
    ]
    inches = figure.get_figwidth()
    axes.set_yticks(
        range(len(rows)), ["\n".join(_wrapped(part, inches / 2) for part in row) for row in rows], size="small"
    )
    axes.set(ylim=(len(records) - 0.5, -0.5), xlabel="Difference (points)")
    lines = [f"Paired, with 95% intervals over {scope_words(records[0]['over'])}, and Holm's correction."]
    lines.append("Filled: significant.")
    if any(record["scope"] != "methods" for record in records):
        lines.append("With one seed, this is for these checkpoints only.")
    lines = [] if comparison.style.notes == NONE else lines
    lines += [*legend_of([*map(leakage_mark, comparison.cells)]), *comparison.names.notes]
    titles = filter(None, [sides[0] if is_one_pair else "", " ".join(lines)])
    figure.suptitle("\n".join(_wrapped(title, inches) for title in titles), size="medium")
    return figure


def _panels(scored: Sequence[tuple[str, Cell]], datasets: Sequence[str]) -> list[Panel]:
    """In the order of `datasets`, or else by name, and then by ways."""
    order = [*datasets, *sorted({cell.test.dataset for _, cell in scored})]
    panels: dict[tuple[Any, ...], Panel] = {}
    for label, cell in scored:
        test = cell.shaped_test
        facts = [text for key, text in test_facts(test).chosen.items() if key != "unscored" or not test.ways]
        key = (
            order.index(test.dataset),
            test.split,
            test.has_unequal_queries,
            test.ways or 0,
            *facts,
            test.dataset_digest,
            "" if test.shots else test.fingerprint,  # no axis would tell such episodes apart
        )
        panels.setdefault(key, {}).setdefault(label, []).append(cell)
    return [panels[key] for key in sorted(panels)]


def _means(panels: Sequence[Panel]) -> Curves:
    columns = [
        (panel, cell)
        for panel in panels
        for cell in {one.test.shots: one for own in panel.values() for one in own}.values()
    ]
    curves: Curves = {}
    for places in averaged_columns([cell for _, cell in columns]).values():
        shots = columns[places[0]][1].test.shots
        for label in columns[places[0]][0]:
            cells = [{one.test.shots: one for one in columns[place][0].get(label, ())}.get(shots) for place in places]
            if mean := mean_of(cells):
                curves.setdefault(label, []).append(mean)
    return curves


def _titles(panels: Sequence[Panel], names: DisplayNames) -> list[str]:
    def heading(test: EpisodeConfig) -> tuple[str, ...]:
        shape = f"{test.ways}-way" if test.ways else test.task
        return names.split_of(test), shape, *([test.sampler] if test.has_unequal_queries else [])

    tests = [next(iter(panel.values()))[0].shaped_test for panel in panels]
    details = episode_details(tests, heading)
    return [", ".join([*heading(test), *details[test]]) for test in tests]


def _draw(axes: Axes, curves: Curves, numbers: dict[str, int], scope: str, std: bool, points: float) -> dict[str, Any]:
    """`points` is the panel's width. Series are moved a little apart, so that no bar hides another."""
    # Under all-way, zero-shot is the same at any shots. It is one point, at which the heads that build on it start.
    origins = {label: own[0] for label, own in curves.items() if _is_zero_shot(own[0].cells[0])}
    by_shots = {label: {one.cells[0].shaped_test.shots: one for one in own} for label, own in curves.items()}
    by_shots |= {label: {0: origin} for label, origin in origins.items()}
    shots = sorted({count for own in by_shots.values() for count in own if count is not None})
    step, handles = min(_DODGE, _WIDEST_DODGE * points * 2 / len(curves) / max(1, len(shots) / 2)), {}
    step = min(step, _MOST_SHIFT * points / max([1, *shots]) / len(curves))
    for place, (label, own) in enumerate(by_shots.items()):
        look = colour_and_marker(numbers[label])
        look["linestyle"] = "" if label in origins else _LINES[numbers[label] // COLOURS % len(_LINES)]
        across, means = zip(
            *sorted((place if count is None else count, one) for count, one in own.items()), strict=True
        )
        bars = [(one.std if std else one.interval(scope)) or 0 for one in means]
        up = [one.accuracy for one in means]
        handles[label] = drawn = axes.errorbar(across, up, bars, capsize=1.5, markersize=4, linewidth=1.1, **look)
        shift = (place - (len(curves) - 1) / 2) * step / 72 if shots and label not in origins else 0
        moved = axes.transData + ScaledTranslation(shift, 0, axes.figure.dpi_scale_trans)
        for artist in drawn.get_children():
            artist.set_transform(moved)
        for origin in origins.values():
            if label not in origins and _text_side(origin.cells[0]) == _text_side(means[0].cells[0]):
                ends = {"coordsA": axes.transData, "coordsB": moved, "color": look["color"], "linestyle": ":"}
                axes.add_artist(ConnectionPatch((0, origin.accuracy), (across[0], up[0]), **ends))
    axes.set(xticks=shots, xlabel="Shots" if shots else "")
    axes.margins(x=0.05 if origins else 0.16)
    axes.set_ylim(*np.clip(axes.get_ylim(), -2, 102))
    return handles


def _is_zero_shot(cell: Cell) -> bool:
    return cell.test.is_all_way and cell.model.method == _ZERO_SHOT


def _text_side(cell: Cell) -> tuple[str, Any]:
    return cell.model.backbone_digest, cell.model.settings.get("prompt")


def _mark_panel(axes: Axes, marks: dict[str, str], handles: dict[str, Any]) -> str:
    """Returns the marks for the title, if all series share them. Otherwise a key in the panel gives each one's."""
    if len(set(marks.values())) == 1:
        return f" {marks.popitem()[1]}".rstrip()
    marked = {label: mark for label, mark in marks.items() if mark}
    spacing = {"handlelength": 0.7, "handletextpad": 0.2, "columnspacing": 0.5, "borderpad": 0.3, "labelspacing": 0.2}
    symbols = [Line2D([], [], linestyle="", **_look_of(handles[label])) for label in marked]
    axes.legend(symbols, marked.values(), ncols=min(len(marked), 4), fontsize="small", loc="best", **spacing)
    return ""


def _look_of(handle: Any) -> dict[str, Any]:
    line = handle.lines[0]
    return {"color": line.get_color(), "marker": line.get_marker(), "markersize": line.get_markersize()}


def _chart_notes(cells: Sequence[Cell], scope: str, std: bool) -> list[str]:
    bars = "standard deviations over seeds" if std else f"95% intervals over {scope_words(scope)}"
    has_none = not std and scope == CLASSES and any(cell.interval(scope) is None for cell in cells)
    return [f"Bars: {bars}.", *([NO_CLASS_INTERVAL] if has_none else [])]


def _annotate(figure: Figure, handles: dict[str, Any], notes: Sequence[str]) -> int:
    """Adds the legend below and the notes above, and returns the lines that they take."""
    inches = figure.get_figwidth()
    labels = [_wrapped(label, inches - 0.5) for label in handles]
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), int(72 * inches / ((longest * _EM + 4) * rcParams["font.size"]))))
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1)
    text = _wrapped(" ".join(notes), inches)
    if text:
        figure.suptitle(text, size="medium")
    return math.ceil(len(labels) / columns) + len(text.splitlines())


def _wrapped(text: str, inches: float) -> str:
    letters = max(12, int(72 * inches / (_EM * rcParams["font.size"])))
    return "\n".join(map(plot_text, textwrap.wrap(text, letters, break_on_hyphens=False)))
