"""`fsbench tune`: each candidate is scored on validation classes, and only the winners on test classes."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from fsbench import runner
from fsbench.core.distributed import is_main_process
from fsbench.core.errors import InputError
from fsbench.core.grouping import group_by
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import Library
from fsbench.leakage import SEVERITY, judge
from fsbench.options.study import Study
from fsbench.plan.jobs import Job
from fsbench.plan.studies import distinct, plan_points, varied_settings
from fsbench.plan.validation import VAL, validation_for
from fsbench.report.record_table import RecordTable
from fsbench.report.studies import ranking, workload
from fsbench.results.record import Result, cell_key
from fsbench.results.tuning import BACKBONE, Rank, Tuning


@dataclass(frozen=True)
class Candidate:
    """One model's jobs for one dataset and task: one for each seed and protocol."""

    test: list[Job]
    validation: list[Job]
    controls: list[Job]

    def choices(self, grid: dict[str, list[Any]]) -> dict[str, Any]:
        model = self.test[0].model
        return {key: model.backbone.name if key == BACKBONE and model.backbone else model.values[key] for key in grid}


@dataclass(frozen=True)
class Contest:
    """The candidates for one method, dataset, ways and shots. `grid` is empty if there is nothing to choose."""

    candidates: list[Candidate]
    grid: dict[str, list[Any]]
    validation: Dataset

    def decide(self, scored: dict[str, Result]) -> Tuning | None:
        """`scored` is by file name. If a candidate failed there is no winner, since it might have been the best."""
        if any(job.path.name not in scored for one in self.candidates for job in one.validation):
            return None
        ranks = []
        for candidate in self.candidates:
            results = [scored[job.path.name] for job in candidate.validation]
            keys = tuple(dict.fromkeys(cell_key(result.model, result.test) for result in results))
            accuracy = fmean(result.episode_accuracies.mean() for result in results)
            leakage = max((result.leakage or "clean" for result in results), key=SEVERITY.index)
            ranks.append(Rank(candidate.choices(self.grid), round(accuracy, 9), keys, leakage))  # so ties are exact
        first = self.candidates[0].test[0]
        verdict = judge((self.validation.split(VAL).as_source("tuning"),), first.trial.split)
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
class Tournament:
    """All the contests of one `tune`."""

    contests: list[Contest]

    @classmethod
    def plan(cls, study: Study) -> Self:
        _require_tunable(study)
        study = runner.prepared(replace(study, options=replace(study.options, tunes=True)))
        library = study.options.library()
        tournament = cls(list(_contests(study, library)))
        if not tournament.validation_jobs:
            raise InputError("There is nothing to choose from: each method has one candidate. Use `fsbench run`.")
        return tournament

    @property
    def validation_jobs(self) -> list[Job]:
        """Those of one model lie together."""
        contested = [one for contest in self.contests if contest.grid for one in contest.candidates]
        return _by_model(distinct(job for candidate in contested for job in candidate.validation))


def dry_run(study: Study) -> RecordTable:
    tournament = Tournament.plan(study)
    plain = [job for contest in tournament.contests if not contest.grid for job in contest.candidates[0].test]
    winners = [contest.candidates[0].test for contest in tournament.contests if contest.grid]
    listing = workload([*tournament.validation_jobs, *plain])
    count = sum(len({job.trial for job in jobs}) for jobs in winners)
    return replace(listing, notes=[*listing.notes, f"Then the winners fill {count} test cells, beside any control."])


@runner.afresh_if_stale
def tune(study: Study) -> runner.Outcome:
    """The outcome has the test results alone, and the failures of both stages."""
    tournament = Tournament.plan(study)
    tests = [job for contest in tournament.contests for one in contest.candidates for job in one.test]
    runner.check(tournament.validation_jobs)
    runner.check(tests)  # which reads the images, and scores none
    validated = runner.complete(tournament.validation_jobs)
    scored = {job.path.name: result for job, result in validated.results.items()}

    final: list[Job] = []
    controls: list[Job] = []
    decided = []
    for contest in tournament.contests:
        tuning = contest.decide(scored) if contest.grid else None
        if tuning or not contest.grid:
            winner = contest.winner(tuning) if tuning else contest.candidates[0]
            final += [replace(job, tuning=tuning) for job in winner.test]
            controls += winner.controls
            decided += [(winner.test[0], tuning)] if tuning else []
    if decided and is_main_process():
        print(ranking(decided), end="\n\n", file=sys.stderr, flush=True)
    tested = runner.complete(_by_model(distinct([*final, *controls])))
    remedy = " A method has no winner while one of its candidates fails. Fix that one, or take it out of the grid."
    return runner.Outcome(tested.results, validated.failures | tested.failures, remedy if validated.failures else "")


def _require_tunable(study: Study) -> None:
    episodes = study.options.episodes
    if all(len(values) == 1 for values in (study.backbones, *study.grid.values())):
        raise InputError("tune needs something to choose from: --grid KEY=A,B, or --backbone A,B.")
    if episodes.split != "test":
        raise InputError("tune chooses on the val classes and scores the test classes. Leave out --split.")
    if episodes.episodes_from:
        raise InputError("tune draws validation episodes like the test episodes, so it takes no --episodes-from.")


def _contests(study: Study, library: Library) -> Iterator[Contest]:
    sources = {
        dataset: validation_for(dataset, study.options, library)
        for dataset in map(library.open, study.options.episodes.dataset)
    }
    test_points = plan_points(study, library)
    try:
        on_val = replace(study, options=study.options.changed(split=VAL, no_control=True))
        validation_points = plan_points(on_val, library)
    except InputError as error:
        raise InputError(f"On the validation classes: {error} For a folder, --class-split sets their share.") from error

    entered: dict[tuple[str, Dataset, str], dict[str, Candidate]] = {}
    for tests, validations in zip(test_points, validation_points, strict=True):
        on_test, on_validation = _by_contest(tests), _by_contest(validations)
        for (method, dataset, task), jobs in on_test.items():
            if not jobs[0].model.is_control:
                controls = [job for job in tests if _is_control_of(job, jobs)]
                candidate = Candidate(jobs, on_validation[method, sources[dataset], task], controls)
                entered.setdefault((method, dataset, task), {}).setdefault(jobs[0].path.name, candidate)
    for (_, dataset, _), candidates in entered.items():
        yield _contest(study, list(candidates.values()), sources[dataset])


def _contest(study: Study, entered: list[Candidate], validation: Dataset) -> Contest:
    """A candidate that is not applicable cannot win, and a lone one needs no validation."""
    candidates = [one for one in entered if _applicable(one.test)] or entered[:1]
    if len(candidates) == 1:
        return Contest(candidates, {}, validation)
    if job := next((one.validation[0] for one in candidates if not _applicable(one.validation)), None):
        raise InputError(f"{job.model.name} cannot be tuned on {job.trial.split}: {job.why_not_applicable}.")
    models = [one.test[0].model for one in candidates]
    backbones = {model.backbone.features_key: model.backbone.name for model in models if model.backbone}
    if len(set(backbones.values())) < len(backbones):
        raise InputError("Two of the backbones have one name, so a result could not say which won. Rename a file.")
    grid = ({BACKBONE: list(backbones.values())} if len(backbones) > 1 else {}) | varied_settings(study, models)
    return Contest([replace(one, validation=_applicable(one.validation)) for one in candidates], grid, validation)


def _applicable(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not job.why_not_applicable]


def _by_contest(jobs: Sequence[Job]) -> dict[tuple[str, Dataset, str], list[Job]]:
    return group_by(jobs, lambda job: (job.model.name, job.trial.dataset, job.trial.describe().task))


def _is_control_of(job: Job, jobs: Sequence[Job]) -> bool:
    own, theirs = job.model.backbone, jobs[0].model.backbone
    is_alike = bool(own and theirs and own.features_key == theirs.features_key)
    return job.model.is_control and is_alike and any(job.trial is other.trial for other in jobs)


def _by_model(jobs: Sequence[Job]) -> list[Job]:
    """The jobs in an order in which each model and seed is loaded once."""
    return [job for alike in group_by(jobs, lambda job: (id(job.model), job.seed)).values() for job in alike]
