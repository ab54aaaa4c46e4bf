"""A job group: the jobs that one other process takes on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.core.files import reporting_full_disk
from fsbench.core.log import log_level, log_to_stderr, logger
from fsbench.core.memory import reuse_freed_memory
from fsbench.methods.api.registry import require_same_class
from fsbench.options.groups import Options
from fsbench.plan.jobs import Job, plan_jobs
from fsbench.results.failure import Failure, Failures
from fsbench.results.tuning import Tuning


@dataclass(frozen=True, eq=False)
class JobGroup:
    """It names its jobs by their results' files, which are named by content.

    The other process plans the run again. So data or code that changed while the group was queued gives other
    names and fails, instead of giving a wrong result under the old name.
    """

    label: str
    options: Options
    files: tuple[str, ...]
    checkpoint: Path | None
    only_trains: bool = False
    tunings: tuple[Tuning | None, ...] = ()  # of its jobs
    verbosity: int = field(default_factory=logger.getEffectiveLevel)

    def all_failed(self, failure: Failure) -> Failures:
        return dict.fromkeys(self.files, failure)

    def run(self, device: str) -> Failures:
        from fsbench.scoring.loading import load
        from fsbench.scoring.scorer import store_results

        reuse_freed_memory()
        with log_to_stderr(self.verbosity):
            try:
                with reporting_full_disk(f"a file for {self.label}"):
                    jobs = self._jobs()
                    if not self.only_trains:
                        return store_results(jobs, select_device(device))
                    job, workers = jobs[0], self.options.execution.workers
                    load(job.model, job.seed, select_device(device), workers, job.trial)
            except Exception as error:
                return self.all_failed(Failure.report(error, self.label))
        return {}

    def _jobs(self) -> list[Job]:
        for method in self.options.model.method:
            require_same_class(method)
        with log_level(logging.ERROR):  # the first planning has given its warnings
            plain = plan_jobs(replace(self.options, is_part=True), refuse_empty=False)
        marked = [replace(job, tuning=tuning) for tuning in self.tunings or [None] for job in plain]
        planned = {job.path.name: job for job in marked}
        if not planned.keys() >= set(self.files):
            raise InputError("Its data, weights or code changed after the run began. Run the command again.")
        return [planned[name] for name in self.files]


def group_jobs(jobs: Sequence[Job]) -> list[JobGroup]:
    """First a group for each model that has to be trained; then one for each model and dataset."""
    trainings: dict[Path, JobGroup] = {}
    scored: dict[object, list[Job]] = {}
    for job in jobs:
        if (path := job.checkpoint) and path not in trainings and not path.exists():
            label = f"training {job.model_label}"
            trainings[path] = JobGroup(label, job.options, (job.path.name,), path, True, (job.tuning,))
        lives_in_memory = job.model.training and not job.model.spec.stores
        scored.setdefault((id(job.model), job.seed, None if lives_in_memory else job.trial.dataset), []).append(job)
    return [*trainings.values(), *map(_scoring, scored.values())]


def _scoring(jobs: Sequence[Job]) -> JobGroup:
    datasets = ", ".join(dict.fromkeys(job.trial.dataset.name for job in jobs))
    checkpoint = next(filter(None, (job.checkpoint for job in jobs)), None)
    files = tuple(job.path.name for job in jobs)
    tunings = tuple({id(job.tuning): job.tuning for job in jobs}.values())
    return JobGroup(f"scoring {jobs[0].model_label} on {datasets}", jobs[0].options, files, checkpoint, False, tunings)
