"""`fsbench table` and `fsbench compare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from fsbench.cli.shared import flags, format_option, notes_option, over_option, together
from fsbench.report.style import FOR_PROGRAMS, FULL_WIDTH, Style

if TYPE_CHECKING:
    from fsbench.report.comparisons import Comparison
    from fsbench.stats.cells import Cell

folder_options = together(
    click.option(
        "--results",
        metavar="DIR",
        multiple=True,
        default=["results"],
        help="A folder of result files; may be repeated.  [default: results]",
    ),
    click.option("--recursive", is_flag=True, help="Read its subfolders too."),
)
_dataset_option = click.option("--dataset", metavar="A,B", multiple=True, help="Only these datasets, in this order.")
_split_option = click.option("--split", metavar="A,B", multiple=True, help="Only these splits, such as val.")
selection_options = together(
    folder_options,
    click.option(
        "--method",
        metavar="A,B",
        multiple=True,
        help="Only these methods, in this order. Each may have conditions, as in camelu:preset=small,mix=none.",
    ),
    _dataset_option,
    _split_option,
)
_shots_option = click.option("--shots", metavar="K,K", multiple=True, help="Only these numbers of shots.")
cell_options = together(
    selection_options,
    click.option("--protocol", metavar="A,B", multiple=True, help="Only these protocols."),
    _shots_option,
)
_rename_option = click.option(
    "--rename", metavar="OLD=NEW", multiple=True, help="Another name for a row, a method or a dataset; may be repeated."
)
row_options = together(
    _rename_option,
    click.option("--std", is_flag=True, help="Give the standard deviation over seeds, in place of the interval."),
    notes_option,
)
_float_options = together(
    click.option("--decimals", type=int, metavar="N", help="Digits after the point.  [default: 2]"),
    click.option("--caption", metavar="TEXT", help="The table's caption, as plain text."),
    click.option("--latex-caption", metavar="TEXT", help="Its caption as LaTeX, which is written as it is."),
    click.option("--label", metavar="NAME", help="Its LaTeX label, such as tab:main."),
    click.option(
        "--width",
        type=click.FloatRange(2, 40),
        metavar="INCHES",
        help=f"The width that a LaTeX table may take.  [default: {FULL_WIDTH}]",
    ),
)


comparison_options = together(
    click.argument("a"),
    click.argument("b"),
    folder_options,
    _dataset_option,
    _split_option,
    _shots_option,
    over_option,
    _rename_option,
    notes_option,
)


@click.command("table")
@cell_options
@over_option
@click.option("--ranks", is_flag=True, help="Add each row's average rank.")
@click.option("--mean", is_flag=True, help="Add each row's mean over the datasets, for each task.")
@click.option("--ablation", is_flag=True, help="Give each setting that differs between rows a column.")
@click.option("--paper", metavar="NAME", help="Lay them out as this table of a paper, beside its published figures.")
@format_option
@row_options
@_float_options
def table_command(
    format_name: str,
    ranks: bool,
    paper: str | None,
    over: str | None,
    results: Sequence[str],
    recursive: bool,
    **options: Any,
) -> None:
    """Print the stored results."""
    from fsbench.views import stored_table

    click.echo(stored_table(format_name, ranks, paper, over, results, recursive, take_style(options), **options))


@click.command("upgrade")
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@click.option("--recursive", is_flag=True, help="Their subfolders too.")
@flags("data")
@format_option
def upgrade_command(folders: Sequence[str], recursive: bool, data: str | None, format_name: str) -> None:
    """Write stored results again in today's format, with their episodes' images and side files.

    Nothing is trained or scored, and no accuracy changes. Run it where the results were made, with the same --data.
    The exit status is 1 if some still lack their images.
    """
    from fsbench.rewriting import rewrite
    from fsbench.stats.selection import Folders

    outcomes, is_complete = rewrite(Folders.of(folders, recursive), data)
    click.echo(outcomes.render(format_name))
    if not is_complete:
        raise click.exceptions.Exit(1)


@click.command("compare")
@comparison_options
@format_option
@_float_options
def compare_command(format_name: str, **options: Any) -> None:
    """The paired difference between A and B on identical episodes, with a verdict.

    Each is a method in --results, with any conditions (camelu, or camelu:preset=small,mix=none), a
    results folder or a result file.
    """
    click.echo(comparison(**options).render(format_name))


def take_style(options: dict[str, Any]) -> Style:
    """Removes its options."""
    return Style(**{key: options.pop(key) for key in vars(Style()) if key in options})


def selected_cells(
    results: Sequence[str], recursive: bool, format_name: str = "", **facets: Sequence[str]
) -> list["Cell"]:
    """For output that has no place for the selection's advice. CSV and JSON keep what is superseded."""
    from fsbench.report.writing import advise
    from fsbench.stats.selection import Folders, select

    chosen = select(Folders.of(results, recursive), **facets)
    advise(chosen.elsewhere if format_name in FOR_PROGRAMS else chosen.advice)
    return chosen.records if format_name in FOR_PROGRAMS else chosen.current_records


def comparison(**options: Any) -> "Comparison":
    from fsbench.views import stored_comparison

    return stored_comparison(style=take_style(options), **options)
