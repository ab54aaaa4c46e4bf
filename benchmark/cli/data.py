"""`fsbench data` and `fsbench episodes`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from fsbench.cli.shared import (
    episode_options,
    flag_for,
    flags,
    format_option,
    group_flags,
    model_options,
    overwrite_option,
    parse,
    parse_analysis,
)
from fsbench.core.errors import InputError
from fsbench.core.names import choose
from fsbench.options import DataOptions, EpisodeOptions
from fsbench.plan.episodes import one_set_of_episodes

_SHOWN = 10
_all_option = click.option(
    "--all", "show_all", is_flag=True, help=f"List every item, not the first {_SHOWN} of each kind."
)


@click.group("data")
def data_command() -> None:
    """Download datasets, look into them, and explain leakage."""


@data_command.command()
@click.argument("name", required=False)
@click.option("--for", "table", metavar="TABLE", help="Get the datasets and the weights of a paper's table.")
@flag_for("preset", otherwise="all", help="With --for: only what this preset needs.")
@click.option("--data", metavar="DIR", help="The folder to put it in.  [default: $FSBENCH_DATA]")
@click.option("--mirror", metavar="URL", help="Fetch the same file names from this address.")
@click.option("--skip-checksums", is_flag=True, help="Accept archives that are not the official ones.")
def get(
    name: str | None, table: str | None, preset: str | None, data: str | None, mirror: str | None, skip_checksums: bool
) -> None:
    """Download, check and unpack a catalogue dataset, or all that a paper's table needs.

    It shows the sizes first. An interrupted download resumes.
    """
    from fsbench.core.log import logger
    from fsbench.datasets.catalogue import CATALOGUE
    from fsbench.datasets.loading import DatasetLoader
    from fsbench.methods.api.settings import PRESETS
    from fsbench.papers.catalogue import find_suite
    from fsbench.papers.supplies import Supplies

    if bool(name) == bool(table) or (preset and not table):
        raise InputError("Write `fsbench data get DATASET`, or `fsbench data get --for TABLE [--preset NAME]`.")
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise InputError(f"--mirror takes an http or https address, not '{mirror}'.")
    supplies = Supplies(DatasetLoader(data))
    if table:
        needs = supplies.missing(find_suite(table), [choose("preset", preset, PRESETS)] if preset else PRESETS)
    else:
        entry = CATALOGUE[choose("dataset", str(name), CATALOGUE)]
        if entry.embedded:
            return logger.info(f"{entry.name} comes with fsbench. There is nothing to download.")
        if found := supplies.dataset(entry.name):
            logger.info(f"{entry.name} is there already. `fsbench data inspect` says whether it is whole.")
            return click.echo(found)
        needs = [supplies.dataset_need(entry.name)]
    for path in supplies.get(needs, mirror, verifies=not skip_checksums, are_all_required=not table):
        click.echo(path)
    return None


@data_command.command()
@click.argument("dataset")
@group_flags(DataOptions, "skip_unreadable")
@click.option(
    "--sheet", type=click.Path(path_type=Path), metavar="FILE", help="Draw a contact sheet (PNG, PDF or SVG)."
)
@overwrite_option
@_all_option
def inspect(sheet: Path | None, overwrite: bool, show_all: bool, **options: Any) -> None:
    """Count a dataset's classes and images, and list unreadable files and copies.

    DATASET is a catalogue name or a path. The exit status is 1 if anything is unreadable or missing.
    """
    from fsbench import inspection
    from fsbench.report.charts import check_figure_path, save_figure

    parsed = parse(options | {"skip_unreadable": True, "dataset": None}).changed(dataset=(options["dataset"],))
    if sheet:
        check_figure_path(sheet, overwrite, "--sheet")
    loader = parsed.loader()
    dataset = loader.open(options["dataset"])
    loader.require_options_used(class_split=False)
    grid, lists = inspection.inspect(dataset)
    click.echo(grid.render("text"))
    for heading, lines in lists.items():
        click.echo(f"\n{heading}: {len(lines) or 'none'}{_listed(lines, show_all)}")
    if sheet:
        save_figure(inspection.contact_sheet(dataset), sheet)
    if lists[inspection.UNREADABLE]:
        raise click.exceptions.Exit(1)


@data_command.command()
@click.option("--method", metavar="A,B", multiple=True, help="Judge these methods as `run` would.")
@flags("dataset", "split", "checkpoint", "backbone_trained_on", "checkpoint_trained_on")
@model_options
@_all_option
def leakage(show_all: bool, **options: Any) -> None:
    """Explain each leakage verdict with the classes and files behind it. Nothing is trained.

    Without --method, it judges --train-on, --backbone and --checkpoint together, or else the first
    dataset's own train classes.
    """
    from fsbench.inspection import explain
    from fsbench.report.escaping import one_line

    for found in explain(parse(options)):
        click.echo(one_line(f"{found.subject}{' on ' if found.subject else ''}{found.test}: {found.verdict.status}"))
        for finding in found.verdict.findings:
            click.echo(f"  {finding.status}: {one_line(finding.reason)}{_listed(finding.details, show_all)}")
        if not found.verdict.findings:
            click.echo(f"  {one_line(found.verdict.reason)}")
        pairs = found.near_copies
        click.echo(f"  Near copies within the tested classes: {len(pairs) or 'none'}{_listed(pairs, show_all)}\n")


def _listed(lines: Sequence[str], show_all: bool) -> str:
    from fsbench.report.escaping import one_line

    shown = list(lines if show_all else lines[:_SHOWN])
    more = [f"and {len(lines) - len(shown)} more; --all lists them"] if len(shown) < len(lines) else []
    return "".join(f"\n    {one_line(line)}" for line in shown + more)


@click.group("episodes")
def episodes_command() -> None:
    """Share episodes with other code."""


@episodes_command.command()
@episode_options
@flags("ways")
@group_flags(DataOptions)
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE", help="The CSV file.  [default: stdout]")
@overwrite_option
def export(output: Path | None, overwrite: bool, **options: Any) -> None:
    """Write the episodes that `run` would score, as CSV.

    It takes one dataset and one number of shots; here the defaults are glyphs and 5.
    """
    from fsbench.core.files import require_free, write_text
    from fsbench.core.log import logger
    from fsbench.datasets.scan import require_readable
    from fsbench.report.writing import write_records
    from fsbench.storage.episode_files import episode_records

    parsed = parse_analysis(options, dataset="glyphs")
    if output:
        output = output.expanduser()
        require_free(output, overwrite)
    episodes = one_set_of_episodes(parsed)
    require_readable(episodes.data.images)
    text = write_records(list(episode_records(episodes)), "csv")
    if output:
        write_text(output, text + "\n")
    else:
        click.echo(text)
    logger.info(f"Exported {episodes.count} episodes with the fingerprint {episodes.fingerprint}.")


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--name", metavar="NAME", required=True, help="What tables call the method.")
@flag_for("dataset", required=True, otherwise=None, metavar="NAME|PATH", help="The dataset that its images are in.")
@group_flags(EpisodeOptions, "dataset protocol fixed_from fixed_size fixed_seeds")
@click.option("--seed", "seeds", type=click.IntRange(min=0), metavar="S", help="Its training run.  [default: 0]")
@click.option("--transductive", is_flag=True, help="Declare that a query's answer depends on the other queries.")
@flags("backbone_trained_on", "checkpoint_trained_on", "results")
@group_flags(DataOptions)
@click.option("--overwrite", is_flag=True, help="Replace other answers of this name and seed.")
@format_option
def import_command(
    file: Path, name: str, transductive: bool, overwrite: bool, format_name: str, **options: Any
) -> None:
    """Store another program's predictions, to put them in tables and to compare them.

    FILE is an episode file, as from `fsbench episodes export`, with a `predicted` class for each query. Its sampler
    and shape are found from the file; give any other options that the export had.
    """
    from fsbench.importing import import_answers
    from fsbench.report.formats import render
    from fsbench.stats.cells import gather

    result = import_answers(file.expanduser(), name, parse(options), transductive=transductive, overwrite=overwrite)
    click.echo(render(gather([result]), format_name))
