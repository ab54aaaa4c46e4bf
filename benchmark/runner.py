"""Carrying out a run. Only what has no stored result is computed, and only then does torch load."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path

from fsbench.core import distributed
from fsbench.core.cache import cache_root
from fsbench.core.device import select_device
from fsbench.core.errors import FailedJobsError, InputError, StaleResultError
from fsbench.core.files import atomic_path, require_free, require_writable
from fsbench.core.names import by_fact
from fsbench.methods.api.class_state import keeping_versions
from fsbench.options import SLURM, Options
from fsbench.plan.jobs import Failure, Job, distinct, plan_combinations
from fsbench.plan.planning import plan_training, resolve_methods
from fsbench.plan.revisions import revised
from fsbench.rewriting import with_images
from fsbench.stats.superseded import mark_as_newest
from fsbench.storage.results import Result, ResultStore
from fsbench.storage.side_files import write_side_files
from fsbench.study import Study


@dataclass(frozen=True)
class Outcome:
    results: dict[Job, Result]
    failures: dict[Job, Failure]
    remedy: str = ""

    def raise_failures(self) -> None:
        if self.failures:
            reasons = by_fact(((job.label, why.reason) for job, why in self.failures.items()), "  {names}: {fact}", 4)
            heading = (
                f"{len(self.failures)} of {len(self.failures) + len(self.results)} results could not be computed. "
                f"The same command tries only those again.{self.remedy}"
            )
            raise FailedJobsError("\n".join([heading, *reasons]), any(why.is_crash for why in self.failures.values()))


def afresh_if_stale(work: Callable[[Study], Outcome]) -> Callable[[Study], Outcome]:
    """`check` retires a revision whose replay fails, so that the next plan has a new one."""

    @wraps(work)
    def until_fresh(study: Study) -> Outcome:
        while True:
            with keeping_versions(), suppress(StaleResultError):
                return work(study)

    return until_fresh


@afresh_if_stale
def run(study: Study) -> Outcome:
    """The results that `study` asks for, stored ones and new ones."""
    jobs = plan(study)
    check(jobs)
    return complete(jobs)


def plan(study: Study) -> list[Job]:
    study = prepared(study)
    jobs = distinct(job for combination in plan_combinations(study, study.options.loader()) for job in combination)
    return sorted(jobs, key=lambda job: job.model.is_control)


def prepared(study: Study) -> Study:
    """With its methods found once for all its points."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    store = ResultStore(study.options.results)
    specs = [revised(spec, store) for spec in resolve_methods(study.options.method)]
    study = study.narrowed_to([spec.name for spec in specs])
    return replace(study, options=study.options.changed(method=tuple(specs)))


def check(jobs: Sequence[Job]) -> None:
    """Raise for any bad input that can be found before the long work."""
    _replay([job for job in jobs if job.model.spec.watcher and not job.is_pending])
    missing = [job for job in jobs if job.stored() is None]
    if missing:
        options = missing[0].options
        require_writable(options.results, "--results")
        options.require_launcher()
        from fsbench.score import check_inputs

        if options.launcher != SLURM:  # a login node need not have the jobs' device
            select_device(options.device)
        check_inputs(missing, select_device(options.device if options.is_serial else "cpu"))


def _replay(jobs: Sequence[Job]) -> None:
    if not jobs:
        return
    from fsbench.score import Scorer

    execution = jobs[0].options
    scorer = Scorer(select_device("cpu" if execution.launcher == SLURM else execution.device))
    stale: list[str] = []
    for job in jobs:
        watcher, stored = job.model.spec.watcher, job.stored()
        if watcher and stored and job.model.name not in stale and not scorer.still_gives(job, stored):
            watcher.inputs.retire()
            stale.append(job.model.name)
    if stale:
        raise StaleResultError(f"The stored scores of {', '.join(stale)} are stale. Run the command again.")


def complete(jobs: Sequence[Job]) -> Outcome:
    """The jobs may be of several runs that have one device and one way of launching."""
    if jobs and distributed.under_torchrun():
        from fsbench.training import train_distributed

        train_distributed(
            [(job.model, job.seed) for job in jobs],
            [bool(job.checkpoint) and job.is_pending for job in jobs],
            select_device(jobs[0].options.device),
            jobs[0].options.workers,
        )
    missing, failures = [job for job in jobs if job.is_pending], {}
    if missing and missing[0].options.is_serial:
        from fsbench.score import store_results

        failures = store_results(missing, select_device(missing[0].options.device))
    elif missing:
        from fsbench.launch.dispatch import dispatch

        failures = dispatch(missing)
    results = {job: result for job in jobs if (result := job.stored())}
    for job, result in results.items():
        with suppress(OSError):  # stored results can be read from a folder that cannot be written
            write_side_files(job.store.folder, result, job.episode_set.episodes)
    if jobs and distributed.is_main_process():
        mark_as_newest(list(results.values()), jobs[0].store.folder)
    lost = Failure("Its file is gone from the results folder, or that folder is not shared with the job.")
    results = {job: with_images(result, job.episode_set) for job, result in results.items()}
    return Outcome(results, {job: failures.get(job.key, lost) for job in jobs if job not in results})


def train(options: Options, output: Path | None, overwrite: bool) -> Path:
    """Train one model, unless the cache has it, and return its checkpoint's path."""
    require_writable(cache_root(), "FSBENCH_CACHE")
    model = plan_training(options)
    if output:
        require_free(output, overwrite)
    from fsbench.training import load, train_distributed

    seed, device = model.seeds[0], select_device(options.device)
    if distributed.under_torchrun():
        train_distributed([(model, seed)], [True], device, options.workers)
    stored = load(model, seed, device, options.workers).file
    if stored is None:
        raise InputError(f"{model.name}'s state_dict returned nothing to store.")
    if output and distributed.is_main_process():
        with atomic_path(output) as partial:
            shutil.copyfile(stored, partial)
    return output or stored
