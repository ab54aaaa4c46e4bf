"""`fsbench episodes`."""

from pathlib import Path
from typing import Any

import click

from fsbench.cli.shared import episode_options, flags, group_flags, overwrite_option, parse_analysis
from fsbench.core.errors import InputError
from fsbench.options.groups import DataOptions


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
    from fsbench.datasets.episode_file import episode_records
    from fsbench.datasets.scan import require_readable
    from fsbench.plan.trials import episode_sets
    from fsbench.report.writing import write_records

    parsed = parse_analysis(options, dataset="glyphs")
    parsed.episodes.require_effect()
    if len(parsed.episodes.dataset) > 1 or len(parsed.episodes.samplers) > 1:
        raise InputError("An episode file holds one dataset and one number of shots. Export each by itself.")
    if output:
        output = output.expanduser()
        require_free(output, overwrite)
    library = parsed.library()
    (episodes,) = episode_sets(library.open(parsed.episodes.dataset[0]), parsed.episodes)
    library.require_options_used(class_split=False)
    require_readable(episodes.data.images)
    text = write_records(list(episode_records(episodes)), "csv")
    if output:
        write_text(output, text + "\n")
    else:
        click.echo(text)
    logger.info(f"Exported {episodes.count} episodes with the fingerprint {episodes.fingerprint}.")
