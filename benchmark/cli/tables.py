"""`fsbench table` and `fsbench compare`."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fsbench.cli.shared import Decorator, flags, format_option, together
from fsbench.core.errors import InputError

if TYPE_CHECKING:
    from fsbench.report.grid import Grid
    from fsbench.results.cells import Cell

_dataset_option = click.option("--dataset", metavar="A,B", multiple=True, help="Only these datasets, in this order.")
selection_options = together(
    click.option("--method", metavar="A,B", multiple=True, help="Only these methods, in this order."), _dataset_option
)
protocol_filter = click.option("--protocol", metavar="A,B", multiple=True, help="Only these protocols.")
shots_filter = click.option("--shots", metavar="K,K", multiple=True, help="Only these numbers of shots.")


def over_option(default: str) -> Decorator:
    return click.option(
        "--over",
        type=click.Choice(["episodes", "images", "classes"], case_sensitive=False),
        help=f"Judge for these same images, for new images of these classes, or for new classes.  [default: {default}]",
    )


comparison_options = together(
    click.argument("a"), click.argument("b"), flags("results"), _dataset_option, over_option("images")
)


@click.command("table")
@flags("results")
@format_option
@selection_options
@protocol_filter
@over_option("images for the marks, episodes for ±")
@click.option("--ranks", is_flag=True, help="Add each row's average rank.")
@click.option("--paper", metavar="NAME", help="Lay them out as this table of a paper, beside its published figures.")
def table_command(
    format_name: str, ranks: bool, paper: str | None, over: str | None, results: str, **selection: Any
) -> None:
    """Print the stored results."""
    if paper is None:
        from fsbench.report.formats import render

        return click.echo(render(selected_cells(results, **selection), format_name, ranks, over))
    if ranks or any(selection.values()):
        raise InputError(
            "--paper sets the rows and columns, so it goes with no --method, --dataset, --protocol or --ranks."
        )
    from fsbench.suites.catalogue import find_suite
    from fsbench.suites.layout import paper_table
    from fsbench.suites.matching import stored_figures

    suite = find_suite(paper)
    return click.echo(paper_table(suite, stored_figures(suite, Path(results).expanduser()), format_name, over))


@click.command("compare")
@comparison_options
@format_option
def compare_command(format_name: str, **options: Any) -> None:
    """The paired difference between A and B on identical episodes, with a verdict.

    Each is a method in --results, with any conditions (camelu, or camelu:preset=small,mix=none), a
    results folder or a result file.
    """
    click.echo(comparison(**options).render(format_name))


def selected_cells(results: str, **selection: Sequence[str]) -> list["Cell"]:
    from fsbench.results.selection import narrow, stored_cells

    return narrow(stored_cells(Path(results)), **selection)


def comparison(a: str, b: str, results: str, dataset: Sequence[str], over: str | None) -> "Grid":
    from fsbench.report.comparisons import comparison_grid
    from fsbench.results.comparison import compare
    from fsbench.results.selection import narrow, side, stored_cells

    stored = cache(partial(stored_cells, Path(results)))
    firsts, seconds = (narrow(side(spec, stored), dataset=dataset) for spec in (a, b))
    return comparison_grid(*compare(firsts, seconds, over), over)
