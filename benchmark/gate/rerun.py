"""Running a baseline's cells again with today's code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsbench.core.cache import empty_cache
from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.datasets.fixed_set import NOISE
from fsbench.options.groups import Options
from fsbench.plan.jobs import Job
from fsbench.plan.planning import plan_run
from fsbench.results.cells import Cell, gather
from fsbench.results.failure import Failure
from fsbench.results.record import TrialInfo
from fsbench.results.store import read_result
from fsbench.results.tuning import Tuning
from fsbench.scoring.scorer import check_inputs, store_results


def rerun(baseline: Sequence[Cell], data: str | None, device: str, scratch: Path) -> list[Cell | Failure]:
    """For each cell, today's result, stored in `scratch`, or why there is none. The cache is not used."""
    select_device(device)
    with empty_cache():
        for cell in baseline:
            _require_inputs(cell, data)
        return [_rerun(cell, data, device, scratch) for cell in baseline]


def _require_inputs(cell: Cell, data: str | None) -> None:
    """Data that is not there is no regression, and is known before any training."""
    request = cell.runs[0].request
    if not request:
        raise InputError(
            f"{cell.model.method} on {cell.test.dataset} was run on Python objects, so it cannot be run again "
            "from here. Run it yourself, and pass the new folder with --results."
        )
    options = Options.parse(**request | {"data": data})
    for named in options.model.method:
        file = Path(named.rpartition(":")[0]).expanduser().resolve()
        if not file.is_relative_to(Path.cwd().resolve()):  # a baseline is data, and must not choose what code is run
            raise InputError(
                f"{cell.runs[0].file} names the method {named}, which is outside the working folder, so check will not "
                "run it. Run check from a folder that holds it, or run it yourself and pass --results."
            )
    library = options.library()
    for spec in (*options.episodes.dataset, *options.model.train_on, *options.episodes.fixed_from):
        if spec != NOISE:
            library.open(spec)


def _rerun(cell: Cell, data: str | None, device: str, scratch: Path) -> Cell | Failure:
    seeds = [run.seed for run in cell.runs]
    keywords = {"seeds": seeds, "data": data, "device": device, "no_control": True, "results": scratch}
    keywords["precision"] = cell.model.precision
    try:
        options = replace(Options.parse(**cell.runs[0].request | keywords), is_part=True)
        (model,), trials = plan_run(options, refuse_empty=False)
        trial = next((trial for trial in trials if _protocol(trial.describe()) == _protocol(cell.test)), None)
        if trial is None:
            raise InputError("Its fixed set is no longer drawn.")
        tuning = Tuning.of(cell.runs[0])  # the winner is checked, and is not chosen again
        jobs, chosen = [Job(model, seed, trial, options, tuning) for seed in seeds], select_device(device)
        check_inputs(jobs, chosen)
        failures = store_results(jobs, chosen)
    except Exception as error:  # a crash in one method is that cell's failure, and must not lose the report
        return Failure.report(error, f"{cell.model.method} on {cell.test.dataset} {cell.test.task}")
    return next(iter(failures.values()), None) or gather(read_result(job.path) for job in jobs)[0]


def _protocol(test: TrialInfo) -> tuple[str, str, int | None]:
    return test.protocol, test.fixed_from, test.fixed_seed
