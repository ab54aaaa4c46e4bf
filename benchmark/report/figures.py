"""What all plots share. They never touch pyplot, so they need no screen."""

import io
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, require_free
from fsbench.core.log import logger
from fsbench.report.escaping import plot_text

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


def as_svg(figure: Figure) -> bytes:
    drawn = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), rc_context({"svg.fonttype": "none"}):  # the browser has the fonts
        figure.savefig(drawn, format="svg", bbox_inches="tight", metadata={"Date": None})
    return drawn.getvalue()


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
