"""Running a baseline's cells again with today's code, and accepting the results as the new baseline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsbench.config import holds_objects
from fsbench.core.cache import empty_cache
from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.datasets.loading import DatasetLoader
from fsbench.options import Options
from fsbench.plan.finding import Finder
from fsbench.plan.jobs import Failure, JobRecord, reopen_jobs
from fsbench.regression.verdicts import CellCheck
from fsbench.score import check_inputs, store_results
from fsbench.stats.cells import Cell, gather
from fsbench.storage.results import Result, ResultStore
from fsbench.storage.side_files import copy_side_files


def rerun(baseline: Sequence[Cell], data: str | None, device: str, scratch: Path) -> list[Cell | Failure]:
    """For each cell, today's result, stored in `scratch`, or why there is none. The cache is not used."""
    select_device(device)
    with empty_cache():
        finder = Finder(DatasetLoader(data))
        records = [_records(cell, finder) for cell in baseline]  # absent data is no regression, and stops all work
        return [_rerun(own, data, device, scratch) for own in records]


def _records(cell: Cell, finder: Finder) -> list[JobRecord]:
    """What the user left to the preset is today's, since that is being checked too. A winner is not chosen again."""
    model, first = cell.model, cell.runs[0]
    if holds_objects(model, cell.test):
        raise InputError(
            f"{model.method} on {cell.test.dataset} was run on Python objects, so it cannot be run again "
            "from here. Run it yourself, and pass the new folder with --results."
        )
    file = Path(str(model.sources.method).rpartition(":")[0]).expanduser().resolve()
    if not file.is_relative_to(Path.cwd().resolve()):  # a baseline is data, and must not choose what code is run
        raise InputError(
            f"{first.file} names the method {model.sources.method}, which is outside the working folder, so "
            "check will not run it. Run check from a folder that holds it, or run it yourself and pass --results."
        )
    test, model = finder.episodes(first), finder.model(first)
    settings = {key: value for key, value in model.settings.items() if key in (*model.changed, *model.named)}
    image_size = model.image_size if model.frozen_backbone or "image_size" in model.named else 0
    return [
        JobRecord(replace(model, settings=settings, image_size=image_size), test, run.seed, run.tuning)
        for run in cell.runs
    ]


def _rerun(records: Sequence[JobRecord], data: str | None, device: str, scratch: Path) -> Cell | Failure:
    try:
        jobs, chosen = reopen_jobs(records, Options.parse(data=data, results=scratch)), select_device(device)
        check_inputs(jobs, chosen)
        failures = store_results(jobs, chosen)
    except Exception as error:  # a crash in one method is that cell's failure, and must not lose the report
        model, test = records[0].model, records[0].test
        return Failure.report(error, f"{model.method} on {test.dataset} {test.task}")
    return next(iter(failures.values()), None) or gather(filter(None, (job.stored() for job in jobs)))[0]


def update_baseline(store: ResultStore, outcomes: Sequence[CellCheck]) -> int:
    """Returns how many cells changed. A missing cell is kept, and a new file is written before its old one goes."""
    changed = [
        (outcome.baseline.runs, outcome.current.runs)
        for outcome in outcomes
        if outcome.current and not all(map(_is_same, outcome.baseline.runs, outcome.current.runs))
    ]
    outdated = [run for old, _ in changed for run in old]
    old_files = {one.file for one in store.read_all() if one.file and any(_is_same(one, run) for run in outdated)}
    new_files = set()
    for run in (run for _, new in changed for run in new):
        copy_side_files(run, store.folder)
        new_files.add(store.add(run))
    for path in old_files - new_files:
        path.unlink()
    return len(changed)


def _is_same(first: Result, second: Result) -> bool:
    """But for the provenance and the confidences, whose dates and rounding would rewrite every file."""
    facts = [(run.model, run.test, run.seed, run.leakage, run.leakage_reason) for run in (first, second)]
    return facts[0] == facts[1] and first.answers_as(second)
