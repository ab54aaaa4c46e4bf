"""`fsbench run`, `tune`, `train`, `strip` and `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fsbench.cli.shared import (
    echo_once,
    flags,
    format_option,
    given,
    group_flags,
    model_options,
    notes_option,
    over_option,
    overwrite_option,
    parse,
    parse_study,
    setting_options,
    study_options,
)
from fsbench.options import DataOptions, flag
from fsbench.report.style import Style

if TYPE_CHECKING:
    from fsbench.runner import Outcome

_WITH_CLASSIFIER = ("method", "backbone", "device", "data", "skip_unreadable", "pixel_range", "preset", "image_size")
_one_method = click.option("--method", metavar="NAME", required=True, help="A name, or file.py:Class.")
_one_seed = click.option(
    "--seed", "seeds", type=click.IntRange(min=0), metavar="S", help="The training seed.  [default: 0]"
)


@click.command("run")
@study_options
@over_option
@format_option
@notes_option
def run_command(dry_run: bool, over: str | None, format_name: str, notes: str, **options: Any) -> None:
    """Train where needed, evaluate, store the results and print their table."""
    from fsbench import runner
    from fsbench.report.studies import workload

    study = parse_study(options)
    if dry_run:
        echo_once(workload(runner.plan(study)).render(format_name))
    else:
        _report(runner.run(study), over, format_name, notes)


@click.command("tune")
@study_options
@over_option
@format_option
@notes_option
def tune_command(dry_run: bool, over: str | None, format_name: str, notes: str, **options: Any) -> None:
    """Score a grid on validation classes, and only the winners on test classes.

    The candidates are the combinations of --grid and --backbone. Each method, dataset, ways and shots has its own
    winner. The ranking goes to stderr, and the winners' table to stdout.
    """
    from fsbench import tuning

    study = parse_study(options)
    if dry_run:
        echo_once(tuning.dry_run(study).render(format_name))
    else:
        _report(tuning.tune(study), over, format_name, notes)


def _report(outcome: "Outcome", over: str | None, format_name: str, notes: str) -> None:
    from fsbench.report.formats import render
    from fsbench.report.table import Layout
    from fsbench.stats.cells import gather

    if outcome.results:
        echo_once(render(gather(outcome.results.values()), format_name, Layout(over=over), Style(notes=notes)))
    outcome.raise_failures()


@click.command("train")
@_one_method
@_one_seed
@model_options
@flags("workers")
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
    from fsbench.papers.stripping import strip

    strip(parse(options), output.expanduser(), overwrite)
    click.echo(output)


@click.command("predict")
@click.argument("examples", required=False)
@click.argument("images", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--method", metavar="NAME", default="simpleshot", show_default=True, help="A name, or file.py:Class.")
@click.option(
    "--reject",
    type=float,
    metavar="SHARE",
    help="Refuse an image that is less like every class than this share of the examples.",
)
@click.option("--save", type=click.Path(path_type=Path), metavar="FILE", help="Keep the classifier in this file.")
@click.option("--overwrite", is_flag=True, help="Let --save replace a file.")
@click.option(
    "--classifier", type=click.Path(path_type=Path), metavar="FILE", help="Use a saved one, in place of EXAMPLES."
)
@_one_seed
@setting_options
@flags("train_on", "checkpoint")
@group_flags(DataOptions, "class_split class_split_seed")
@format_option
def predict_command(
    examples: str | None,
    images: Path | None,
    reject: float | None,
    save: Path | None,
    overwrite: bool,
    classifier: Path | None,
    format_name: str,
    **options: Any,
) -> None:
    """Name the class of each image in IMAGES, from the labelled EXAMPLES or from a saved --classifier.

    EXAMPLES is a folder of <class>/<image> or another dataset, with two classes or more, of any
    sizes. IMAGES is a folder of images, or one image. Without IMAGES, it prints the leave-one-out
    accuracy.
    """
    if classifier is None and examples is None:
        raise click.UsageError("Give EXAMPLES, or a saved classifier with --classifier.")
    if reject is not None and not (examples if classifier else images):
        raise click.UsageError(
            "--reject needs IMAGES. A saved classifier does not keep it, so give it when you predict."
        )
    fixed = [key for key in given(options | {"save": save}) if key not in _WITH_CLASSIFIER]
    if classifier and (images or fixed):
        raise click.UsageError(
            f"--classifier has its examples and its model, so it takes no {flag(fixed[0]) if fixed else 'EXAMPLES'}."
        )
    from fsbench.predict.classifier import predict_from_examples, predict_from_file

    if classifier:
        table = predict_from_file(parse(options, method=None), classifier, Path(examples) if examples else None, reject)
    else:
        table = predict_from_examples(
            parse(options), str(examples), images, reject, save and save.expanduser(), overwrite
        )
    click.echo(table.render(format_name))
