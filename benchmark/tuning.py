"""`fsbench tune`: each candidate is scored on validation classes, and only the winners on test classes."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from fsbench import runner
from fsbench.config import TUNED_BACKBONE, Rank, Tuning
from fsbench.core.distributed import is_main_process
from fsbench.core.errors import InputError
from fsbench.core.names import group_by
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.samplers.all_way import AllWaySampler, AllWayValidation
from fsbench.leakage import SEVERITY, judge
from fsbench.plan.jobs import Job, distinct, plan_combinations, varied_settings
from fsbench.plan.planning import VAL, validation_advice, validation_for
from fsbench.report.studies import ranking, workload
from fsbench.report.writing import RecordTable
from fsbench.storage.results import Result
from fsbench.study import Study


@dataclass(frozen=True)
class Candidate:
    """One model's jobs for one dataset and task: one for each seed and protocol."""

    test: list[Job]
    validation: list[Job]
    controls: list[Job]

    def choices(self, grid: dict[str, list[Any]]) -> dict[str, Any]:
        model = self.test[0].model
        return {
            key: model.backbone.name if key == TUNED_BACKBONE and model.backbone else model.values[key] for key in grid
        }


@dataclass(frozen=True)
class Search:
    """The candidates for one method, dataset, ways and shots. `grid` is empty if there is nothing to choose."""

    candidates: list[Candidate]
    grid: dict[str, list[Any]]
    validation: Dataset

    def decide(self, scored: dict[str, Result]) -> Tuning | None:
        """`scored` is by key. If a candidate failed there is no winner, since it might have been the best."""
        if any(job.key not in scored for one in self.candidates for job in one.validation):
            return None
        ranks = []
        for candidate in self.candidates:
            results = [scored[job.key] for job in candidate.validation]
            accuracy = fmean(result.episode_accuracies.mean() for result in results)
            leakage = max((result.leakage or "clean" for result in results), key=SEVERITY.index)
            ranks.append(Rank(candidate.choices(self.grid), round(accuracy, 9), leakage))  # so ties are exact
        first = self.candidates[0].test[0]
        # Under all-way, validation images are part of the protocol. The result counts their labels.
        seen = () if first.episode_set.config.is_all_way else (self.validation.split(VAL).as_source("tuning"),)
        verdict = judge(seen, first.episode_set.split)
        return Tuning(
            json.dumps(self.grid, ensure_ascii=False),
            self.validation.name,
            first.model.seeds,
            tuple(sorted(ranks, key=lambda rank: rank.order)),
            verdict.status,
            verdict.reason if verdict.findings else "",
        )

    def winner(self, tuning: Tuning) -> Candidate:
        return next(one for one in self.candidates if one.choices(self.grid) == tuning.ranking[0].choices)


@dataclass(frozen=True)
class Searches:
    """All the contests of one `tune`."""

    searches: list[Search]

    @classmethod
    def plan(cls, study: Study) -> Self:
        _require_tunable(study)
        study = runner.prepared(study)
        loader = study.options.loader()
        planned = cls(list(_searches(study, loader)))
        if not planned.validation_jobs:
            raise InputError("There is nothing to choose from: each method has one candidate. Use `fsbench run`.")
        return planned

    @property
    def validation_jobs(self) -> list[Job]:
        """Those of one model lie together."""
        candidates = [one for search in self.searches if search.grid for one in search.candidates]
        return _by_model(distinct(job for candidate in candidates for job in candidate.validation))


def dry_run(study: Study) -> RecordTable:
    planned = Searches.plan(study)
    plain = [job for search in planned.searches if not search.grid for job in search.candidates[0].test]
    winners = [search.candidates[0].test for search in planned.searches if search.grid]
    listing = workload([*planned.validation_jobs, *plain])
    count = sum(len({job.episode_set for job in jobs}) for jobs in winners)
    return replace(listing, notes=[*listing.notes, f"Then the winners fill {count} test cells, beside any control."])


@runner.afresh_if_stale
def tune(study: Study) -> runner.Outcome:
    """The outcome has the test results alone, and the failures of both stages."""
    planned = Searches.plan(study)
    tests = [job for search in planned.searches for one in search.candidates for job in one.test]
    runner.check(planned.validation_jobs)
    runner.check(tests)  # which reads the images, and scores none
    validated = runner.complete(planned.validation_jobs)
    scored = {job.key: result for job, result in validated.results.items()}

    final: list[Job] = []
    controls: list[Job] = []
    decided = []
    for search in planned.searches:
        tuning = search.decide(scored) if search.grid else None
        if tuning or not search.grid:
            winner = search.winner(tuning) if tuning else search.candidates[0]
            final += [replace(job, tuning=tuning) for job in winner.test]
            controls += winner.controls
            decided += [(winner.test[0], tuning)] if tuning else []
    if decided and is_main_process():
        print(ranking(decided), end="\n\n", file=sys.stderr, flush=True)
    tested = runner.complete(_by_model(distinct([*final, *controls])))
    remedy = " A method has no winner while one of its candidates fails. Fix that one, or take it out of the grid."
    return runner.Outcome(tested.results, validated.failures | tested.failures, remedy if validated.failures else "")


def _require_tunable(study: Study) -> None:
    if all(len(values) == 1 for values in (study.backbones, *study.grid.values())):
        raise InputError("tune needs something to choose from: --grid KEY=A,B, or --backbone A,B.")
    if study.options.split != "test" and study.options.sampler != AllWaySampler.name:
        raise InputError("tune chooses on the val classes and scores the test classes. Leave out --split.")
    if study.options.episodes_from:
        raise InputError("tune draws validation episodes like the test episodes, so it takes no --episodes-from.")


def _searches(study: Study, loader: DatasetLoader) -> Iterator[Search]:
    sources = {
        dataset: validation_for(dataset, study.options, loader) for dataset in map(loader.open, study.options.dataset)
    }
    if study.options.split == VAL and (name := next((one.name for one in sources if "test" in one.split_names), "")):
        raise InputError(f"tune chooses on the val images of {name}, and scores its test images. Leave out --split.")
    for dataset in (one for one in sources if one.class_split and one.split_names[-1] == "test"):
        if len(dataset.split("test").data.sizes) < study.options.ways_to_build:
            advice = validation_advice(dataset, study.options)
            raise InputError(f"--class-split leaves {dataset.name} fewer test classes than the ways. {advice}")
    test_points = plan_combinations(study, loader, tunes=True)
    try:
        sampler = AllWayValidation.name if study.options.sampler == AllWaySampler.name else study.options.sampler
        on_val = replace(study, options=study.options.changed(split=VAL, sampler=sampler, no_control=True))
        validation_points = plan_combinations(on_val, loader, tunes=True)
    except InputError as error:
        if sampler == AllWayValidation.name:
            raise
        advice = validation_advice(next(iter(sources)), study.options)
        raise InputError(f"On the validation classes: {error} {advice}") from error

    entered: dict[tuple[str, Dataset, str], dict[str, Candidate]] = {}
    for tests, validations in zip(test_points, validation_points, strict=True):
        on_test, on_validation = _by_search(tests), _by_search(validations)
        for (method, dataset, task), jobs in on_test.items():
            if not jobs[0].model.is_control:
                controls = [job for job in tests if _is_control_of(job, jobs)]
                candidate = Candidate(jobs, on_validation[method, sources[dataset], task], controls)
                entered.setdefault((method, dataset, task), {}).setdefault(jobs[0].key, candidate)
    for (_, dataset, _), candidates in entered.items():
        yield _search(study, list(candidates.values()), sources[dataset])


def _search(study: Study, entered: list[Candidate], validation: Dataset) -> Search:
    """A candidate that is not applicable cannot win, and a lone one needs no validation."""
    candidates = [one for one in entered if _applicable(one.test)] or entered[:1]
    if len(candidates) == 1:
        return Search(candidates, {}, validation)
    if job := next((one.validation[0] for one in candidates if not _applicable(one.validation)), None):
        raise InputError(f"{job.model.name} cannot be tuned on {job.episode_set.split}: {job.why_not_applicable}.")
    models = [one.test[0].model for one in candidates]
    backbones = {model.backbone.features_key: model.backbone.name for model in models if model.backbone}
    if len(set(backbones.values())) < len(backbones):
        raise InputError("Two of the backbones have one name, so a result could not say which won. Rename a file.")
    grid = ({TUNED_BACKBONE: list(backbones.values())} if len(backbones) > 1 else {}) | varied_settings(study, models)
    return Search([replace(one, validation=_applicable(one.validation)) for one in candidates], grid, validation)


def _applicable(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not job.why_not_applicable]


def _by_search(jobs: Sequence[Job]) -> dict[tuple[str, Dataset, str], list[Job]]:
    return group_by(jobs, lambda job: (job.model.name, job.episode_set.dataset, job.episode_set.config.tuned_task))


def _is_control_of(job: Job, jobs: Sequence[Job]) -> bool:
    own, theirs = job.model.backbone, jobs[0].model.backbone
    is_alike = bool(own and theirs and own.features_key == theirs.features_key)
    return job.model.is_control and is_alike and any(job.episode_set is other.episode_set for other in jobs)


def _by_model(jobs: Sequence[Job]) -> list[Job]:
    """The jobs in an order in which each model and seed is loaded once."""
    return [job for alike in group_by(jobs, lambda job: (id(job.model), job.seed)).values() for job in alike]
