"""`fsbench check` and `fsbench audit`."""

import math
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import click

from fsbench.cli.shared import flag_for, flags, format_option, method_option, model_options, parse, quiet_option
from fsbench.core.errors import InputError
from fsbench.core.names import choose

_DEFAULT_TOLERANCE = 0.5
_PATH = click.Path(path_type=Path)


@click.command("check")
@click.option("--baseline", type=_PATH, metavar="DIR|FILE", required=True, help="The results to hold today's against.")
@click.option("--method", metavar="A,B", multiple=True, help="Only its cells of these methods, as in `table`.")
@click.option("--dataset", metavar="A,B", multiple=True, help="Only those on these datasets.")
@click.option("--shots", metavar="K,K", multiple=True, help="Only those with these numbers of shots.")
@click.option("--results", type=_PATH, metavar="DIR", help="Read today's results from here, and run nothing.")
@click.option(
    "--tolerance", metavar="[METHOD=]POINTS", multiple=True, help="The drop that is let pass.  [default: 0.5]"
)
@click.option("--markdown", type=_PATH, metavar="FILE", help="Also write the table as Markdown.")
@click.option("--junit", type=_PATH, metavar="FILE", help="Also write JUnit XML.")
@click.option("--update", is_flag=True, help="Accept today's values into the baseline.")
@flags("data", "device")
@quiet_option
@format_option
def check_command(
    baseline: Path,
    results: Path | None,
    tolerance: Sequence[str],
    markdown: Path | None,
    junit: Path | None,
    update: bool,
    data: str | None,
    device: str,
    format_name: str,
    **facets: Sequence[str],
) -> None:
    """Run a baseline's cells again, from an empty cache, and fail on a regression.

    Make a baseline with `fsbench run --results DIR`. The exit status is 1 on a significant drop, a
    missing cell, a crash, changed episodes or worse leakage, and 2 if a dataset cannot be found.
    """
    from fsbench.core.device import check_device_name
    from fsbench.core.files import require_free, require_writable, write_text
    from fsbench.core.log import logger
    from fsbench.regression import reports
    from fsbench.regression.baseline import rerun, update_baseline
    from fsbench.regression.verdicts import judge_cells, match_cells
    from fsbench.stats.cells import gather
    from fsbench.stats.selection import matching, stored_cells
    from fsbench.storage.results import ResultStore, read_result

    baseline = baseline.expanduser()
    old = gather([read_result(baseline)]) if baseline.is_file() else stored_cells(baseline, "--baseline")
    baseline, old = baseline.parent if baseline.is_file() else baseline, matching(old, facets.pop("method"), facets)
    if not results and (imported := [cell for cell in old if cell.model.is_imported]):
        logger.warning(f"{len(imported)} imported cells are not checked, since fsbench cannot run their programs.")
        if not (old := [cell for cell in old if not cell.model.is_imported]):
            raise InputError(
                "No cell is left to check. Import the program's new answers elsewhere, and pass --results."
            )
    tolerances = _tolerances(tolerance, {cell.model.method for cell in old})
    for path, option in ((markdown, "--markdown"), (junit, "--junit")):
        if path:
            require_free(path, True, option)
    if update:
        require_writable(baseline, "--baseline")
    if results and results.expanduser().resolve() == baseline.resolve():
        raise InputError("--results is the baseline itself, so the check could not fail. Name another folder.")
    if data and not Path(data).expanduser().is_dir():
        raise InputError(f"The data folder {data} does not exist. Check --data.")

    if results:
        new = match_cells(old, stored_cells(results))
    else:
        scratch = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="fsbench-"))
        new = rerun(old, data, check_device_name(device), Path(scratch))
    outcomes = judge_cells(old, new, tolerances)
    grid = reports.outcome_table(outcomes)
    click.echo(grid.render(format_name))
    for warning in reports.weakness_warning(outcomes):
        logger.warning(warning)
    if markdown:
        write_text(markdown, grid.render("markdown") + "\n")
    if junit:
        write_text(junit, reports.as_junit(grid))
    if update:
        logger.info(f"Updated {update_baseline(ResultStore(baseline), outcomes)} cells in {baseline}.")
    if any(outcome.current is None if update else outcome.failures for outcome in outcomes):
        raise click.exceptions.Exit(1)


def _tolerances(typed: Sequence[str], methods: Collection[str]) -> dict[str, float]:
    tolerances = {"": _DEFAULT_TOLERANCE}
    for text in typed:
        method, _, points = text.rpartition("=")
        try:
            value = float(points)
        except ValueError:
            value = math.nan
        if not 0 <= value < 100:
            raise InputError(f"--tolerance takes points from 0 to below 100, such as 0.5 or camelu=2, not '{text}'.")
        tolerances[method and choose("method in the baseline", method, sorted(methods))] = value
    return tolerances


@click.command("audit")
@method_option
@flags("dataset", "split", "checkpoint")
@flag_for("shots", otherwise=2, metavar="K", multiple=False)
@model_options
@format_option
def audit_command(format_name: str, **options: Any) -> None:
    """Test a method's declared properties by experiment. The exit status is 1 if it has a fault.

    It shows the checks that `run` makes, stores nothing, and also trains twice to see that the seed decides
    the result. Here the defaults are glyphs and the smoke preset.
    """
    from fsbench.audit import audit
    from fsbench.checks.checker import FAULT

    preset = None if options["checkpoint"] else "smoke"
    grid = audit(parse(options, dataset="glyphs", preset=preset, shots=2, queries=3, no_control=True))
    click.echo(grid.render(format_name))
    if any(record["outcome"] == FAULT for record in grid.records):
        raise click.exceptions.Exit(1)
