"""`fsbench episodes`."""

from pathlib import Path
from typing import Any

import click

from fsbench.cli.shared import data_options, episode_options, overwrite_option, parse_analysis, ways_option
from fsbench.core.errors import InputError


@click.group("episodes")
def episodes_command() -> None:
    """Share episodes with other code."""


@episodes_command.command()
@episode_options
@ways_option
@data_options
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE", help="The CSV file.  [default: stdout]")
@overwrite_option
def export(output: Path | None, overwrite: bool, **options: Any) -> None:
    """Write the episodes that `run` would score, as CSV.

    It takes one dataset and one number of shots; here the defaults are glyphs and 5.
    """
    from fsbench.core.files import require_free, write_text
    from fsbench.core.log import logger
    from fsbench.datasets.episode_file import episode_records
    from fsbench.plan.trials import episode_sets
    from fsbench.report.frames import as_csv

    parsed = parse_analysis(options, method=None, dataset="glyphs")
    if len(parsed.datasets) > 1 or len(parsed.samplers) > 1:
        raise InputError("An episode file holds one dataset and one number of shots. Export each by itself.")
    if output:
        output = output.expanduser()
        require_free(output, overwrite)
    (episodes,) = episode_sets(parsed.library().open(parsed.datasets[0]), parsed)
    text = as_csv(list(episode_records(episodes)))
    if output:
        write_text(output, text + "\n")
    else:
        click.echo(text)
    logger.info(f"Exported {episodes.count} episodes with the fingerprint {episodes.fingerprint}.")
