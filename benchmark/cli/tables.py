"""`fsbench table`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fsbench.cli.shared import format_option, results_option, together
from fsbench.core.names import choose

if TYPE_CHECKING:
    from fsbench.results.cells import Cell


selection_options = together(
    click.option("--method", metavar="A,B", multiple=True, help="Only these methods, in this order."),
    click.option("--dataset", metavar="A,B", multiple=True, help="Only these datasets, in this order."),
)


@click.command("table")
@results_option
@format_option
@selection_options
@click.option("--protocol", metavar="A,B", multiple=True, help="Only these protocols.")
def table_command(format_name: str, **selection: Any) -> None:
    """Print the stored results."""
    from fsbench.report.formats import FORMATS

    click.echo(FORMATS[format_name](stored_cells(**selection)))


def stored_cells(
    results: str, method: Sequence[str], dataset: Sequence[str], protocol: Sequence[str] = ()
) -> list["Cell"]:
    from fsbench.results.cells import gather
    from fsbench.results.record import PROTOCOLS
    from fsbench.results.store import ResultStore

    stored = gather(ResultStore(Path(results).expanduser()).read_all())
    stored.sort(
        key=lambda cell: (
            cell.model.method,
            cell.test.dataset,
            PROTOCOLS.index(cell.test.protocol),
            cell.test.fixed_from,
            cell.test.fixed_seed or 0,
        )
    )
    cells = _select(stored, "protocol", protocol, lambda cell: cell.test.protocol)
    cells = _select(cells, "method", method, lambda cell: cell.model.method)
    return _select(cells, "dataset", dataset, lambda cell: cell.test.dataset)


def _select(cells: list["Cell"], kind: str, typed: Sequence[str], name_of: Callable[["Cell"], str]) -> list["Cell"]:
    if not typed:
        return cells
    stored = sorted(set(map(name_of, cells)))
    parts = [part for text in typed for part in ([text] if text in stored else text.split(","))]
    names = dict.fromkeys(part if part in stored else choose(f"stored {kind}", part, stored) for part in parts)
    return [cell for name in names for cell in cells if name_of(cell) == name]
