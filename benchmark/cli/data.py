"""`fsbench data` and `fsbench episodes`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from fsbench.cli.shared import (
    episode_options,
    flags,
    group_flags,
    model_options,
    overwrite_option,
    parse,
    parse_analysis,
)
from fsbench.core.errors import InputError
from fsbench.core.names import choose
from fsbench.options import DataOptions
from fsbench.plan.episodes import asked_episodes

_SHOWN = 10
_all_option = click.option(
    "--all", "show_all", is_flag=True, help=f"List every item, not the first {_SHOWN} of each kind."
)


@click.group("data")
def data_command() -> None:
    """Download datasets, look into them, and explain leakage."""


@data_command.command()
@click.argument("name")
@click.option("--data", metavar="DIR", help="The folder to put it in.  [default: $FSBENCH_DATA]")
@click.option("--mirror", metavar="URL", help="Fetch the same file names from this address.")
def get(name: str, data: str | None, mirror: str | None) -> None:
    """Download, check and unpack a catalogue dataset. An interrupted download resumes."""
    from fsbench.core.files import require_writable
    from fsbench.core.log import logger
    from fsbench.datasets import download
    from fsbench.datasets.catalogue import CATALOGUE
    from fsbench.datasets.download import fetch_dataset
    from fsbench.datasets.loading import DatasetLoader

    entry, loader = CATALOGUE[choose("dataset", name, CATALOGUE)], DatasetLoader(data)
    if entry.embedded:
        return logger.info(f"{entry.name} comes with fsbench. There is nothing to download.")
    folder = loader.data_folder
    if folder and folder.exists() and (found := loader.locate(entry)):
        logger.info(f"{entry.name} is there already. `fsbench data inspect {entry.name}` says whether it is whole.")
        return click.echo(found)
    target = (folder or Path("DATA")) / download.source_of(entry.name)
    if steps := download.manual_steps(entry.name):
        listed = "\n".join(f"  {number}. {step.format(folder=target)}" for number, step in enumerate(steps, 1))
        raise InputError(f"fsbench does not download {entry.name}. To get it:\n{listed}")
    if folder is None:
        raise InputError("Name a folder for the data with --data DIR, or set FSBENCH_DATA.")
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise InputError(f"--mirror takes an http or https address, not '{mirror}'.")
    require_writable(folder, "--data")
    wanted = download.downloads(entry.name)
    if mirror:
        wanted = [replace(item, url=f"{mirror.rstrip('/')}/{quote(item.file_name)}", mirrors=()) for item in wanted]
    fetch_dataset(wanted, target)
    return click.echo(target)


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
    parsed.require_sampler_effect()
    if len(parsed.dataset) > 1 or len(parsed.samplers) > 1:
        raise InputError("An episode file holds one dataset and one number of shots. Export each by itself.")
    if output:
        output = output.expanduser()
        require_free(output, overwrite)
    loader = parsed.loader()
    (episodes,) = asked_episodes(loader.open(parsed.dataset[0]), parsed)
    loader.require_options_used(class_split=False)
    require_readable(episodes.data.images)
    text = write_records(list(episode_records(episodes)), "csv")
    if output:
        write_text(output, text + "\n")
    else:
        click.echo(text)
    logger.info(f"Exported {episodes.count} episodes with the fingerprint {episodes.fingerprint}.")
