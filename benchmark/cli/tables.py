"""`fsbench table`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fsbench.cli.shared import format_option, results_option
from fsbench.core.names import choose

if TYPE_CHECKING:
    from fsbench.results.cells import Cell


@click.command("table")
@results_option
@format_option
@click.option("--method", metavar="A,B", multiple=True, help="Only these methods, in this order.")
@click.option("--dataset", metavar="A,B", multiple=True, help="Only these datasets, in this order.")
def table_command(results: str, format_name: str, method: tuple[str, ...], dataset: tuple[str, ...]) -> None:
    """Print the stored results."""
    from fsbench.core.errors import InputError
    from fsbench.report.formats import FORMATS
    from fsbench.results.cells import gather
    from fsbench.results.store import ResultStore

    cells = gather(ResultStore(Path(results).expanduser()).read_all())
    cells = _select(cells, "method", method, lambda cell: cell.model.method)
    cells = _select(cells, "dataset", dataset, lambda cell: cell.test.dataset)
    if not cells:
        raise InputError("No stored result matches both --method and --dataset.")
    click.echo(FORMATS[format_name](cells))


def _select(cells: list["Cell"], kind: str, typed: Sequence[str], name_of: Callable[["Cell"], str]) -> list["Cell"]:
    if not typed:
        return cells
    stored = sorted(set(map(name_of, cells)))
    parts = [part for text in typed for part in ([text] if text in stored else text.split(","))]
    names = dict.fromkeys(part if part in stored else choose(f"stored {kind}", part, stored) for part in parts)
    return [cell for name in names for cell in cells if name_of(cell) == name]
