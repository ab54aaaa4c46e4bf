"""What all plots share. They never touch pyplot, so they need no screen."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, require_free

_SUFFIXES = (".png", ".pdf", ".svg")
_MARKERS = "os^Dv"
_COLOURS = 10


def panels(rows: int, columns: int) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(4.4 * columns + 2, 3.9 * rows + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).tolist()


def colour_and_marker(number: int) -> dict[str, Any]:
    """Both change, so that series stay apart in grey and beyond ten."""
    return {"color": f"C{number % _COLOURS}", "marker": _MARKERS[(number + number // _COLOURS) % len(_MARKERS)]}


def check_figure_path(path: Path, overwrite: bool, option: str = "--output") -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{option} must end in {', '.join(_SUFFIXES)}, and {path.name} does not.")
    require_free(path, overwrite, option)


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_path(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")
