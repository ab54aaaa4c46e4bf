"""`fsbench plot`."""

import re
from collections.abc import Callable
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fsbench.cli.shared import (
    episode_options,
    flags,
    model_options,
    over_option,
    overwrite_option,
    parse_analysis,
    scoring_options,
)
from fsbench.cli.tables import (
    cell_options,
    comparison,
    comparison_options,
    row_options,
    selected_cells,
    take_style,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fsbench.report.charts import Size

_LEAST_INCHES, _MOST_INCHES = 1, 30


@click.group("plot")
def plot_command() -> None:
    """Draw a figure into a PNG, PDF or SVG file."""


def _size(context: click.Context, option: click.Parameter, typed: str | None) -> tuple[float, float] | None:
    if typed is None:
        return None
    try:
        width, height = map(float, re.split("[,x×]", typed.lower()))
    except ValueError:
        width = height = 0
    if not (_LEAST_INCHES <= width <= _MOST_INCHES and _LEAST_INCHES <= height <= _MOST_INCHES):
        raise click.BadParameter(
            f"give a width and a height of {_LEAST_INCHES} to {_MOST_INCHES} inches, as in 6.5,2.5."
        )
    return width, height


def _saved(draw: Callable[..., "Figure"]) -> Callable[..., None]:
    """`draw` gets the size too if it has that parameter, for a layout that depends on it."""

    @click.option("--size", metavar="W,H", callback=_size, help="Its width and height in inches, with type for print.")
    @click.option("--output", type=click.Path(path_type=Path), metavar="FILE", required=True, help="The file to write.")
    @overwrite_option
    @wraps(draw)
    def command(output: Path, overwrite: bool, size: tuple[float, float] | None, **options: Any) -> None:
        from fsbench.report.charts import check_figure_path, drawing, save_figure

        output = output.expanduser()
        check_figure_path(output, overwrite)
        with drawing(size):
            save_figure(
                draw(**options | ({"size": size} if "size" in signature(draw).parameters else {})), output, size
            )
        click.echo(output)

    return command


_number_option = click.option(
    "--number", type=click.IntRange(min=0), default=0, show_default=True, help="Which episode or task."
)


@plot_command.command()
@cell_options
@over_option
@row_options
@_saved
def shots(over: str | None, size: "Size | None", results: list[str], recursive: bool, **options: Any) -> "Figure":
    """Stored accuracies by shots, with their intervals."""
    from fsbench.report.charts import accuracy_chart
    from fsbench.report.table import Layout
    from fsbench.report.writing import advise
    from fsbench.stats.selection import Folders, select
    from fsbench.stats.superseded import current

    style, folders = take_style(options), Folders.of(results, recursive)
    chosen = select(folders, **options)
    advise(chosen.advice)
    stored, _ = current(folders.cells, folders.cells)
    return accuracy_chart(chosen.cells, Layout(over=over, datasets=chosen.datasets), style, size, stored)


@plot_command.command()
@comparison_options
@_saved
def differences(size: "Size | None", **options: Any) -> "Figure":
    """The paired differences of `fsbench compare A B`."""
    from fsbench.report.charts import difference_chart
    from fsbench.report.writing import advise

    compared = comparison(**options)
    advise(compared.advice)
    return difference_chart(compared, size)


@plot_command.command()
@cell_options
@click.option(
    "--classes", type=click.IntRange(2, 200), default=20, show_default=True, help="Show at most this many classes."
)
@_saved
def confusion(classes: int, **selection: Any) -> "Figure":
    """Which classes are taken for which, in up to four stored cells."""
    from fsbench.report.mistakes import plot_confusion

    return plot_confusion(selected_cells(**selection), classes)


@plot_command.command()
@flags("data")
@cell_options
@click.option("--images", type=click.IntRange(1, 240), default=24, show_default=True, help="How many to show.")
@_saved
def missed(data: str | None, images: int, **selection: Any) -> "Figure":
    """The images of one dataset that the stored results miss most often."""
    from fsbench.report.mistakes import plot_missed

    return plot_missed(selected_cells(**selection), data, images)


@plot_command.command()
@click.option("--method", metavar="NAME", help="Show one of this method's training pseudo-tasks instead.")
@episode_options
@model_options
@_number_option
@_saved
def episode(number: int, **options: Any) -> "Figure":
    """The images of one episode or pseudo-task. Here the defaults are glyphs and 5 shots."""
    from fsbench.papers.one_task import plot_episode, plot_pseudo_task

    parsed = parse_analysis(options, dataset="glyphs")
    return (plot_pseudo_task if parsed.method else plot_episode)(parsed, number)


@plot_command.command()
@scoring_options
@_number_option
@_saved
def tsne(number: int, **options: Any) -> "Figure":
    """One episode before and after the transformer (the CAMeLU paper's Figure 4). Here the default is 5 shots."""
    from fsbench.papers.one_task import plot_tsne

    return plot_tsne(parse_analysis(options), number)


@plot_command.command()
@scoring_options
@click.option("--points", type=click.IntRange(min=2), default=30, show_default=True, help="Points on each curve.")
@_saved
def curves(points: int, **options: Any) -> "Figure":
    """Validation accuracy in training, with its logistic fit and phases (the CAMeLU paper's Figures 2 and 7).

    The model is trained once more for this. Here the defaults are glyphs' val split, 5 shots and 100 episodes.
    """
    from fsbench.papers.curves import plot_curves

    return plot_curves(parse_analysis(options, dataset="glyphs", split="val", episodes=100), points)


@plot_command.command("set-embeddings")
@scoring_options
@_saved
def set_embeddings(**options: Any) -> "Figure":
    """PCA of the set encoder's output for each task (the CNAP-CMF paper's Figure 1).

    Here the defaults are 100 episodes, of 5 shots.
    """
    from fsbench.papers.cmf_analyses import plot_set_embeddings

    return plot_set_embeddings(parse_analysis(options, episodes=100))


@plot_command.command()
@scoring_options
@click.option("--classes", type=click.IntRange(min=2), default=5, show_default=True, help="Classes in a panel.")
@_saved
def features(classes: int, **options: Any) -> "Figure":
    """PCA of some classes' features (the CNAP-CMF paper's Figure 3).

    It shows the images of the episodes. Here the defaults are azs-2 and 5 shots.
    """
    from fsbench.papers.cmf_analyses import plot_features

    return plot_features(parse_analysis(options, protocol="azs-2"), classes)
