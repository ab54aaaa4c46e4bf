"""`fsbench plot`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fsbench.cli.shared import overwrite_option, parse_analysis, scoring_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@click.group("plot")
def plot_command() -> None:
    """Draw a figure into a PNG, PDF or SVG file."""


def _saved(draw: Callable[..., "Figure"]) -> Callable[..., None]:
    @click.option("--output", type=click.Path(path_type=Path), metavar="FILE", required=True, help="The file to write.")
    @overwrite_option
    @wraps(draw)
    def command(output: Path, overwrite: bool, **options: Any) -> None:
        from fsbench.report.figures import check_figure_path, save_figure

        output = output.expanduser()
        check_figure_path(output, overwrite)
        save_figure(draw(**options), output)
        click.echo(output)

    return command


@plot_command.command("set-embeddings")
@scoring_options
@_saved
def set_embeddings(**options: Any) -> "Figure":
    """PCA of the set encoder's output for each task (the CNAP-CMF paper's Figure 1).

    Here the defaults are 100 episodes, of 5 shots.
    """
    from fsbench.analyses.scatter import plot_set_embeddings

    return plot_set_embeddings(parse_analysis(options, episodes=100))


@plot_command.command()
@scoring_options
@click.option("--classes", type=click.IntRange(min=2), default=5, show_default=True, help="Classes in a panel.")
@_saved
def features(classes: int, **options: Any) -> "Figure":
    """PCA of some classes' features (the CNAP-CMF paper's Figure 3).

    It shows the images of the episodes. Here the defaults are azs-2 and 5 shots.
    """
    from fsbench.analyses.scatter import plot_features

    return plot_features(parse_analysis(options, protocol="azs-2"), classes)
