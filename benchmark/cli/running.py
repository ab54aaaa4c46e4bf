"""`fsbench run`, `train`, `strip` and `predict`."""

from pathlib import Path
from typing import Any

import click

from fsbench.cli.shared import (
    echo_once,
    flags,
    format_option,
    launch_options,
    model_options,
    overwrite_option,
    parse,
    scoring_options,
    setting_options,
)

_one_method = click.option("--method", metavar="NAME", required=True, help="A name, or file.py:Class.")
_one_seed = click.option(
    "--seed", "seeds", type=click.IntRange(min=0), metavar="S", help="The training seed.  [default: 0]"
)


@click.command("run")
@scoring_options
@flags("no_control")
@launch_options
@format_option
def run_command(format_name: str, **options: Any) -> None:
    """Train where needed, evaluate, store the results and print their table."""
    from fsbench import runner
    from fsbench.report.formats import render
    from fsbench.results.cells import gather

    outcome = runner.run(parse(options))
    if outcome.results:
        echo_once(render(gather(outcome.results.values()), format_name))
    outcome.raise_failures()


@click.command("train")
@_one_method
@_one_seed
@model_options
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE", help="Copy the checkpoint here.")
@overwrite_option
def train_command(output: Path | None, overwrite: bool, **options: Any) -> None:
    """Train one model, on glyphs unless --train-on says otherwise, and print its checkpoint's path."""
    from fsbench import runner

    echo_once(runner.train(parse(options), output and output.expanduser(), overwrite))


@click.command("strip")
@_one_method
@_one_seed
@model_options
@flags("checkpoint", "fixed_from", "fixed_size")
@click.option(
    "--fixed-seed", "fixed_seeds", type=click.IntRange(min=0), metavar="S", help="Chooses the fixed set.  [default: 0]"
)
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE", required=True, help="The file to write.")
@overwrite_option
def strip_command(output: Path, overwrite: bool, **options: Any) -> None:
    """Store CNAPs or CNAP-CMF with one fixed set's FiLM values in place of its set encoder and generators.

    Score the file with `fsbench run --checkpoint FILE`.
    """
    from fsbench.stripping import strip

    strip(parse(options), output.expanduser(), overwrite)
    click.echo(output)


@click.command("predict")
@click.argument("examples", type=click.Path(exists=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--method", metavar="NAME", default="simpleshot", show_default=True, help="A name, or file.py:Class.")
@_one_seed
@setting_options
@flags("train_on", "checkpoint", "data", "skip_unreadable")
@format_option
def predict_command(examples: Path, images: Path, format_name: str, **options: Any) -> None:
    """Name the class of each image in IMAGES, from the labelled EXAMPLES.

    EXAMPLES is a folder of <class>/<image>, with two classes or more, of any sizes. IMAGES is a
    folder of images, or one image.
    """
    from fsbench.prediction import predict

    click.echo(predict(parse(options), examples, images).render(format_name))
