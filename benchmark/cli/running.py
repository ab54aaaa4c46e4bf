"""`fsbench run` and `fsbench train`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fsbench.cli.shared import data_option, format_option, results_option

_MODEL_OPTIONS = (
    click.option("--ways", metavar="N", help="Classes in an episode.  [default: 5]"),
    click.option(
        "--train-on", metavar="A,B", multiple=True, help="Training data.  [default: the first dataset's train classes]"
    ),
    click.option("--preset", metavar="NAME", help="smoke, quick, small or paper.  [default: quick]"),
    click.option(
        "--backbone",
        metavar="NAME|FILE",
        help="The frozen extractor: a timm name, facebook/dinov2-small, FILE or ARCHITECTURE:FILE.",
    ),
    click.option("--image-size", metavar="N", help="The side that images are squashed to."),
    click.option(
        "--set", metavar="KEY=VALUE", multiple=True, help="Change a setting; METHOD.KEY changes it for one method."
    ),
    data_option,
    click.option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.  [default: auto]"),
)


def _model_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """Defaults live in `Options.parse`, which Python callers share."""
    return {name: value for name, value in options.items() if value not in (None, ())}


@click.command("run")
@click.option("--method", metavar="A,B", multiple=True, required=True, help="Names, `all`, or file.py:Class.")
@click.option(
    "--dataset",
    metavar="A,B",
    multiple=True,
    help="Catalogue names, image folders or parquet files.  [default: glyphs,digits]",
)
@click.option("--split", metavar="NAME", help="train, val or test.  [default: test]")
@click.option("--shots", metavar="K,K", multiple=True, help="Support images a class.  [default: 1,5]")
@click.option("--queries", metavar="N", help="Queries a class.  [default: 5]")
@click.option("--episodes", metavar="N", help="Episodes a cell.  [default: 500]")
@click.option(
    "--seeds", metavar="S,S", multiple=True, help="Training runs, all scored on the same episodes.  [default: 0]"
)
@click.option("--episode-seed", metavar="S", help="Chooses the episodes.  [default: 0]")
@click.option("--sampler", metavar="NAME", help="How episodes are drawn: fixed.")
@click.option("--protocol", metavar="NAME", multiple=True, help="How methods adapt: standard.")
@_model_options
@click.option("--checkpoint", metavar="FILE", help="Score these weights and train nothing.")
@click.option("--no-control", is_flag=True, help="Do not add SimpleShot beside frozen-backbone methods.")
@results_option
@format_option
def run_command(format_name: str, **options: Any) -> None:
    """Train where needed, evaluate, store the results and print their table."""
    from fsbench import runner
    from fsbench.plan.options import Options
    from fsbench.report.formats import FORMATS
    from fsbench.results.cells import gather

    click.echo(FORMATS[format_name](gather(runner.run(Options.parse(**_given(options))))))


@click.command("train")
@click.option("--method", metavar="NAME", required=True, help="A name, or file.py:Class.")
@click.option("--seed", "seeds", type=click.IntRange(min=0), metavar="S", help="The training seed.  [default: 0]")
@_model_options
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE", help="Copy the checkpoint here.")
@click.option("--overwrite", is_flag=True, help="Let --output replace a file.")
def train_command(output: Path | None, overwrite: bool, **options: Any) -> None:
    """Train one model, on glyphs unless --train-on says otherwise, and print its checkpoint's path."""
    from fsbench import runner
    from fsbench.plan.options import Options

    click.echo(runner.train(Options.parse(**_given(options)), output and output.expanduser(), overwrite))
