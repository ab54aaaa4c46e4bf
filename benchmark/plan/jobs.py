"""A job: one model, with one training seed, on one set of episodes. It gives one result file."""

import os
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsbench.config import EpisodeConfig, ModelConfig, Tuning
from fsbench.core.errors import FsbenchError, FullDiskError, InputError, first_line
from fsbench.core.log import logger
from fsbench.core.names import canonical
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.loading import DatasetLoader
from fsbench.methods.api import registry
from fsbench.options import Options
from fsbench.plan.applicability import require_applicable, why_not_applicable
from fsbench.plan.episodes import EpisodeOpener, EpisodeSet
from fsbench.plan.model import Model
from fsbench.plan.planning import one_method, plan_run, require_settings_used, ways_to_build
from fsbench.plan.resolving import open_model
from fsbench.plan.revisions import revised
from fsbench.storage.checkpoints import read_header
from fsbench.storage.results import Result, ResultStore, result_key
from fsbench.study import Study


@dataclass(frozen=True)
class JobRecord:
    """All that another process, or a later run, needs of a job."""

    model: ModelConfig
    test: EpisodeConfig
    seed: int
    tuning: Tuning | None


@dataclass(frozen=True, eq=False)
class Job:
    model: Model
    seed: int
    episode_set: EpisodeSet
    options: Options  # for where it runs, and for the data folder
    store: ResultStore
    tuning: Tuning | None = None  # if `tune` chose its settings

    @cached_property
    def record(self) -> JobRecord:
        model = self.model.config(self.episode_set.split)
        return JobRecord(
            self.tuning.mark(model) if self.tuning else model, self.episode_set.config, self.seed, self.tuning
        )

    @cached_property
    def key(self) -> str:
        return result_key(self.record.model, self.record.test, self.seed)

    def stored(self) -> Result | None:
        return self.store.find(self.record.model, self.record.test, self.seed)

    @property
    def is_pending(self) -> bool:
        return not self.store.path(self.record.model, self.record.test, self.seed).exists() and self.stored() is None

    @property
    def fixed(self) -> FixedSet | None:
        """The trial's fixed set, if the model adapts to one."""
        return self.episode_set.fixed if self.model.traits.adapts else None

    @property
    def why_not_applicable(self) -> str | None:
        return why_not_applicable(self.model, self.episode_set)

    @property
    def checkpoint(self) -> Path | None:
        """Where the cache keeps the model that has to be trained for it, if there is one to keep."""
        is_kept = self.model.training and self.model.spec.stores
        return self.model.cached_checkpoint(self.seed) if is_kept and not self.why_not_applicable else None

    @property
    def model_label(self) -> str:
        return f"{self.model.name} ({', '.join([*self.model.named_values, f'seed {self.seed}'])})"

    @property
    def label(self) -> str:
        test = self.episode_set.config
        return f"{self.model_label} on {test.dataset} {test.task}" + (
            f" {test.protocol}" if self.episode_set.fixed else ""
        )


def plan_jobs(
    options: Options, loader: DatasetLoader | None = None, store: ResultStore | None = None, **how: bool
) -> list[Job]:
    """`how` goes to `plan_run`. Jobs of one model lie together, so that it is loaded once."""
    models, episode_sets = plan_run(options, loader, **how)
    store = store or ResultStore(options.results)
    return [
        Job(model, seed, episode_set, options, store)
        for model in models
        for seed in model.seeds
        for episode_set in episode_sets
    ]


def reopen_jobs(records: Sequence[JobRecord], options: Options) -> list[Job]:
    """The jobs of records that share a model, on today's code and data. If those have changed, so have their keys."""
    asked, loader, store = records[0].model, DatasetLoader(options.data), ResultStore(options.results)
    registry.require_same_class(asked.sources.method)
    spec = revised(one_method([asked.sources.method]), store)
    header = read_header(Path(asked.sources.checkpoint)) if os.path.isfile(asked.sources.checkpoint or "") else None  # noqa: PTH113
    opener = EpisodeOpener(loader)
    episode_sets = [opener.open(record.test, header.fixed_set if header else None) for record in records]
    ways = ways_to_build(spec, episode_sets[0].episodes.sampler)
    seeds, tested = (
        tuple(dict.fromkeys(one.seed for one in records)),
        list(dict.fromkeys(one.dataset for one in episode_sets)),
    )
    model = open_model(spec, asked, ways, loader, tested, seeds)
    return [
        Job(model, one.seed, episode_set, options, store, one.tuning)
        for one, episode_set in zip(records, episode_sets, strict=True)
    ]


def plan_combinations(study: Study, loader: DatasetLoader, tunes: bool = False) -> list[list[Job]]:
    """The jobs of each point. Points share the jobs of a method that their choices do not touch."""
    planned: list[list[Job]] = []
    store = ResultStore(study.options.results)
    for combination in study.combinations():
        try:
            planned.append(plan_jobs(combination.options, loader, store, refuse_empty=False, tunes=tunes))
        except InputError as error:
            if planned:  # what the first point meets may have nothing to do with its choices
                raise InputError(f"With {combination.choices}: {error}") from error
            raise
    asked = [job for jobs in planned for job in jobs if not job.model.is_control]
    require_applicable([(job.model, job.episode_set) for job in asked])
    require_settings_used([job.model for job in asked])
    by_method = [[job.model for job in asked if job.model.name == name] for name in {job.model.name for job in asked}]
    varied = {canonical(key) for models in by_method for key in varied_settings(study, models)}
    for key, values in study.grid.items():
        if len(values) > 1 and canonical(key.rpartition(".")[2]) not in varied:
            raise InputError(f"--grid {key} changes nothing: its values are equal, or another --set or --grid wins.")
    return planned


def distinct(jobs: Iterable[Job]) -> list[Job]:
    firsts: dict[str, Job] = {}
    for job in jobs:
        firsts.setdefault(job.key, job)
    return list(firsts.values())


def varied_settings(study: Study, models: Sequence[Model]) -> dict[str, list[Any]]:
    """The values of each of the grid's settings that has several among one method's `models`."""
    keys = {canonical(key.rpartition(".")[2]) for key in study.grid}
    taken = {
        name: list({repr(model.values[name]): model.values[name] for model in models}.values())
        for name in models[0].values
        if canonical(name) in keys
    }
    return {name: values for name, values in taken.items() if len(values) > 1}


@dataclass(frozen=True)
class Failure:
    reason: str
    is_crash: bool = True  # and not bad input

    @classmethod
    def report(cls, error: Exception, label: str) -> Self:
        """Says it at once, since the run may go on for hours. A full disk would fail every job, so it stops the run."""
        if isinstance(error, FullDiskError):
            raise error
        is_crash = not isinstance(error, FsbenchError)
        if is_crash and not hasattr(error, "was_shown"):
            logger.error("".join(traceback.format_exception(error)).rstrip())
            vars(error)["was_shown"] = True
        # The frames hold the failed model's tensors, whose memory the next job needs.
        traceback.clear_frames(error.__traceback__)
        failure = cls(f"{type(error).__name__}: {first_line(error)}" if is_crash else str(error), is_crash)
        logger.error(f"Failed: {label}. {failure.reason}")
        return failure


Failures = dict[str, Failure]  # by the job's key
