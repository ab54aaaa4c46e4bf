"""Where stored scores were lost: by class, between classes, and by image."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.datasets.dataset import PYTHON_OBJECT
from fsbench.datasets.images import Images
from fsbench.datasets.loading import DatasetLoader
from fsbench.report.escaping import plot_text
from fsbench.report.labels import cell_labels, episode_details, with_details
from fsbench.report.marks import leakage_mark, legend_of
from fsbench.report.notes import leakage_notes
from fsbench.report.writing import RecordTable
from fsbench.stats.cells import Cell
from fsbench.stats.frames import Queries, commonest

_MOST_PANELS = 4
_MOST_NUMBERED_CLASSES = 20
_LONGEST_NAME = 24
_SIDE, _TILES_IN_A_ROW = 128, 6


def class_accuracies(cells: Sequence[Cell]) -> RecordTable:
    cells = _scored(cells)
    labels = cell_labels(cells)
    records = [
        {"method": label + leakage_mark(cell), "dataset": cell.test.dataset, "task": task} | record
        for cell, label, task in zip(cells, labels, _tasks(cells), strict=True)
        for record in Queries.of(cell, "`analyse classes`").by_class()
    ]
    note = (
        "accuracy is the percentage of a class's queries that were answered right, over all the episodes and seeds. "
        "Queries repeat images, so a class with few images has an uncertain figure however many queries it has."
    )
    return RecordTable(records, [note, *leakage_notes(list(zip(labels, cells, strict=True)))])


def plot_confusion(cells: Sequence[Cell], most_classes: int) -> Figure:
    cells = _scored(cells)
    names = zip(cell_labels(cells), cells, _tasks(cells), strict=True)
    titles = [f"{label}{leakage_mark(cell)} on {cell.test.dataset}, {task}" for label, cell, task in names]
    if len(cells) > _MOST_PANELS:
        raise InputError(
            f"{len(cells)} cells match, and the plot holds {_MOST_PANELS}: {some(titles)}. Choose with --method, "
            "--dataset, --shots or --protocol."
        )
    answers = [Queries.of(cell, "`plot confusion`") for cell in cells]
    side = 3.6 + 0.22 * min(most_classes, max(len(np.unique(queries.true)) for queries in answers))
    columns, rows = min(len(cells), 2), math.ceil(len(cells) / 2)
    figure = Figure(figsize=(side * columns + 1, side * rows), layout="constrained")
    for place, (queries, title) in enumerate(zip(answers, titles, strict=True), 1):
        drawn = _draw_confusion(figure.add_subplot(rows, columns, place), queries, title, most_classes)
    figure.supxlabel(" ".join(legend_of([*map(leakage_mark, cells)])), size="small", wrap=True)
    figure.colorbar(drawn, ax=figure.axes, label="% of the true class's queries", shrink=0.6)
    return figure


def _draw_confusion(axes: Axes, queries: Queries, title: str, most_classes: int) -> AxesImage:
    names, wrong = queries.names.classes, queries.true != queries.predicted
    asked = np.bincount(queries.true, minlength=len(names))
    pairs = Counter(zip(queries.true.tolist(), queries.predicted.tolist(), strict=True))
    # Both classes of the worst confusions, and then the others.
    worst = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pairs[pair] / asked[pair[0]])
    ranked = list(dict.fromkeys([*(number for pair in worst for number in pair), *np.unique(queries.true[~wrong])]))
    shown = sorted(ranked[:most_classes], key=names.__getitem__)
    shares = np.array([[100 * pairs[true, said] / max(asked[true], 1) for said in shown] for true in shown])

    drawn = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100))  # the root keeps rare confusions visible
    if len(shown) <= _MOST_NUMBERED_CLASSES:
        for row, column in np.argwhere(shares > 0.5):
            colour = "white" if shares[row, column] > 35 else "black"
            axes.text(column, row, f"{shares[row, column]:.0f}", ha="center", va="center", size=7, color=colour)
    labels = [_short(names[number]) for number in shown]
    axes.set_xticks(range(len(shown)), labels, rotation=90, size=8)
    axes.set_yticks(range(len(shown)), [f"{_short(names[number])} ({asked[number]})" for number in shown], size=8)
    part = f"\nThe {len(shown)} most confused of {len(ranked)} queried classes" if len(shown) < len(ranked) else ""
    axes.set_title(plot_text(title) + part, size="medium", wrap=True)
    axes.set(xlabel="Predicted class", ylabel="True class (its queries)")
    return drawn


def plot_missed(cells: Sequence[Cell], data: str | None, count: int) -> Figure:
    """The cells' answers are pooled."""
    cells = _scored(cells)
    splits = {cell.test.dataset_digest: f"{cell.test.dataset}'s {cell.test.split} split" for cell in cells}
    if len(splits) > 1:
        raise InputError(
            f"A sheet shows the images of one split, and these results are on {some(list(splits.values()))}. Choose "
            "with --dataset, or keep them in separate results folders."
        )
    answers = [Queries.of(cell, "`plot missed`") for cell in cells]
    names = answers[0].names
    images, true, predicted = (
        np.concatenate([vars(one)[key] for one in answers]) for key in ("images", "true", "predicted")
    )
    wrong = true != predicted
    asked, missed = (np.bincount(found, minlength=len(names.images)) for found in (images, images[wrong]))
    if not missed.any():
        raise InputError("No query was missed, so there is nothing to show.")
    # Laplace's rule of succession, so that 1 of 1 does not come before 19 of 20.
    order = np.argsort(-(missed + 1) / (asked + 2), kind="stable")
    shown = order[missed[order] > 0][:count]
    classes, said = commonest(images, true), commonest(images[wrong], predicted[wrong])
    tiles = _pixels(cells[0], [names.ids[image] for image in shown], data)

    columns, rows = min(len(shown), _TILES_IN_A_ROW), math.ceil(len(shown) / _TILES_IN_A_ROW)
    figure = Figure(figsize=(max(1.9 * columns, 6), 2.5 * rows + 0.7))
    top = 1 - 1.1 / figure.get_figheight()
    figure.subplots_adjust(0.01, 0.4 / figure.get_figheight(), 0.99, top, wspace=0.15, hspace=0.6)
    for place, (image, tile) in enumerate(zip(shown, tiles, strict=True), 1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[])
        axes.imshow(tile.transpose(1, 2, 0))
        axes.set_title(f"{_short(names.classes[classes[image]])}\n→ {_short(names.classes[said[image]])}", size=8)
        axes.set_xlabel(f"missed {missed[image]} of {asked[image]}\n{_short(names.images[image], 30)}", size=7)
    by = some([plot_text(label) for label in dict.fromkeys(cell_labels(cells))])
    tasks = ", ".join(dict.fromkeys(cell.test.task for cell in cells))
    heading = f"The images of {plot_text(*splits.values())} that are missed most often"
    figure.suptitle(
        f"{heading}\nby {by}; {tasks}. True class → commonest wrong answer", size="medium", wrap=True, y=0.99, va="top"
    )
    return figure


def _pixels(cell: Cell, ids: list[str], data: str | None) -> NDArray[np.uint8]:
    """Images are found by their content, so the files may have been renamed."""
    source = cell.test.sources.dataset
    if source.location == PYTHON_OBJECT:
        raise InputError(
            f"{cell.model.method} on {cell.test.dataset} was run on Python objects, so its dataset cannot be opened "
            'from here. fsbench.load_results(level="query") names the images.'
        )
    images: Images = DatasetLoader(data).open(source).split(cell.test.split).data.images
    positions = {f"{image_id:016x}": position for position, image_id in enumerate(images.ids.tolist())}
    if not positions.keys() >= set(ids):
        raise InputError(
            f"{cell.test.dataset} no longer holds the images that were scored. Check --data, or run again."
        )
    return images.pixels([positions[image_id] for image_id in ids], _SIDE)


def _scored(cells: Sequence[Cell]) -> list[Cell]:
    scored = [cell for cell in cells if cell.applicable]
    if not scored:
        raise InputError("None of these cells has a score.")
    return scored


def _tasks(cells: Sequence[Cell]) -> list[str]:
    """Each cell's task, with what tells it from other episodes of that dataset and shape."""
    details = episode_details((cell.test for cell in cells), lambda test: (test.dataset, test.task))
    return [with_details(cell.test.task, details[cell.test]) for cell in cells]


def _short(name: str, longest: int = _LONGEST_NAME) -> str:
    """Paths and Omniglot's classes differ at their ends."""
    return plot_text(name if len(name) <= longest else f"…{name[1 - longest :]}")
