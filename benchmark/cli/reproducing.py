"""`fsbench reproduce`."""

from dataclasses import replace
from typing import Any

import click

from fsbench.cli.shared import (
    echo_once,
    flag_for,
    flags,
    format_option,
    given,
    launch_options,
    notes_option,
    setting_options,
)
from fsbench.report.style import FOR_PROGRAMS, Style


@click.command("reproduce")
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="List the cells, and what is missing, and run nothing.")
@click.option("--stand-ins", is_flag=True, help="Let smaller datasets take the place of missing ones.")
@flag_for("seeds", otherwise="0, or the paper's under --preset paper")
@flag_for("episodes", otherwise="the paper's")
@flags("max_ways", "max_support", "max_queries", "backbone_trained_on", "data", "skip_unreadable")
@setting_options
@launch_options
@format_option
@notes_option
def reproduce_command(name: str, dry_run: bool, stand_ins: bool, format_name: str, notes: str, **options: Any) -> None:
    """Run the missing cells of a paper's table, and print it beside the published figures.

    `fsbench list tables` gives the names. Missing data leaves a marked gap, and stops nothing else.
    """
    from fsbench.suites.catalogue import find_suite
    from fsbench.suites.layout import paper_table
    from fsbench.suites.reproduction import Reproduction

    suite = find_suite(name)
    reproduction = Reproduction(suite, given(options), stand_ins)
    if not dry_run:
        figures, outcome = reproduction.run()
        echo_once(paper_table(suite, figures, format_name, style=Style(notes)))
        return outcome.raise_failures()
    listing = reproduction.listing()
    if format_name not in FOR_PROGRAMS:  # each reason once, under the list
        reasons = list(dict.fromkeys(record["reason"] for record in listing.records if record["reason"]))
        numbered = [
            record | {"reason": record["reason"] and f"[{reasons.index(record['reason']) + 1}]"}
            for record in listing.records
        ]
        legend = [f"[{number}] {reason}" for number, reason in enumerate(reasons, 1)]
        listing = replace(listing, records=numbered, notes=listing.notes + legend)
    return click.echo(listing.render(format_name))
