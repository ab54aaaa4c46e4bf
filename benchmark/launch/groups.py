"""A job group: the jobs that one other process takes on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.core.files import reporting_full_disk
from fsbench.core.log import log_level, log_to_stderr, logger
from fsbench.core.processes import reuse_freed_memory
from fsbench.options import Options
from fsbench.plan.jobs import Failure, Failures, Job, JobRecord, reopen_jobs


@dataclass(frozen=True, eq=False)
class JobGroup:
    """The other process opens its records. It fails if data or code have changed while the group was queued."""

    label: str
    options: Options
    records: dict[str, JobRecord]  # by their jobs' keys
    checkpoint: Path | None
    only_trains: bool = False
    verbosity: int = field(default_factory=logger.getEffectiveLevel)

    def all_failed(self, failure: Failure) -> Failures:
        return dict.fromkeys(self.records, failure)

    def run(self, device: str) -> Failures:
        from fsbench.score import store_results
        from fsbench.training import load

        reuse_freed_memory()
        with log_to_stderr(self.verbosity):
            try:
                with reporting_full_disk(f"a file for {self.label}"):
                    jobs = self._jobs()
                    if not self.only_trains:
                        return store_results(jobs, select_device(device))
                    job, workers = jobs[0], self.options.workers
                    load(job.model, job.seed, select_device(device), workers, job.episode_set)
            except Exception as error:
                return self.all_failed(Failure.report(error, self.label))
        return {}

    def _jobs(self) -> list[Job]:
        with log_level(logging.ERROR):  # planning has given its warnings
            jobs = reopen_jobs(list(self.records.values()), self.options)
        if [job.key for job in jobs] != list(self.records):
            raise InputError("Its data, weights or code changed after the run began. Run the command again.")
        return jobs


def group_jobs(jobs: Sequence[Job]) -> list[JobGroup]:
    """First a group for each model that has to be trained; then one for each model and dataset."""
    trainings: dict[Path, JobGroup] = {}
    scored: dict[object, list[Job]] = {}
    for job in jobs:
        if (path := job.checkpoint) and path not in trainings and not path.exists():
            label = f"training {job.model_label}"
            trainings[path] = JobGroup(label, _execution(job), {job.key: job.record}, path, True)
        lives_in_memory = job.model.training and not job.model.spec.stores
        scored.setdefault((id(job.model), job.seed, None if lives_in_memory else job.episode_set.dataset), []).append(
            job
        )
    return [*trainings.values(), *map(_scoring, scored.values())]


def _scoring(jobs: Sequence[Job]) -> JobGroup:
    datasets = ", ".join(dict.fromkeys(job.episode_set.dataset.name for job in jobs))
    checkpoint = next(filter(None, (job.checkpoint for job in jobs)), None)
    label = f"scoring {jobs[0].model_label} on {datasets}"
    return JobGroup(label, _execution(jobs[0]), {job.key: job.record for job in jobs}, checkpoint)


def _execution(job: Job) -> Options:
    return Options(data=job.options.data, results=job.options.results, workers=job.options.workers)
