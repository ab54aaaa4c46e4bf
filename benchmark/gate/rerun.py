"""Running a baseline's cells again with today's code."""

from collections.abc import Sequence

from fsbench.core.cache import empty_cache
from fsbench.core.device import select_device
from fsbench.core.errors import FsbenchError, InputError, first_line
from fsbench.options.groups import Options
from fsbench.plan.jobs import Job
from fsbench.plan.planning import plan_run
from fsbench.results.cells import Cell, gather
from fsbench.results.record import TrialInfo
from fsbench.scoring.scorer import Scorer, check_inputs


def rerun(baseline: Sequence[Cell], data: str | None, device: str) -> list[Cell | str]:
    """For each cell, today's result or the reason that there is none. No earlier checkpoint or feature is used."""
    requests = [cell.runs[0].provenance.get("request") for cell in baseline]
    for cell, request in zip(baseline, requests, strict=True):
        if not isinstance(request, dict):
            raise InputError(
                f"{cell.model.method} on {cell.test.dataset} was run on Python objects, so it cannot be run again "
                "from here. Run it yourself, and pass the new folder with --results."
            )
    with empty_cache():
        return [_rerun(cell, data, device) for cell in baseline]


def _rerun(cell: Cell, data: str | None, device: str) -> Cell | str:
    seeds = [run.seed for run in cell.runs]
    keywords = cell.runs[0].provenance["request"] | {"seeds": seeds, "data": data, "device": device, "no_control": True}
    try:
        options = Options.parse(**keywords)
        (model,), trials = plan_run(options, refuse_empty=False)
        trial = next((trial for trial in trials if _protocol(trial.describe()) == _protocol(cell.test)), None)
        if trial is None:
            return "its fixed set is no longer drawn"
        jobs, chosen = [Job(model, seed, trial, options) for seed in seeds], select_device(options.execution.device)
        check_inputs(jobs, chosen)
        return gather(map(Scorer(chosen).result_of, jobs))[0]
    except FsbenchError as error:
        return str(error)
    except Exception as error:  # a crash in one method is that cell's failure, and must not lose the report
        return f"{type(error).__name__}: {first_line(error)}"


def _protocol(test: TrialInfo) -> tuple[str, str, int | None]:
    return test.protocol, test.fixed_from, test.fixed_seed
