"""`fsbench reproduce`: measuring what a suite lacks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from fsbench import runner
from fsbench.config import AZS_2, cell_key
from fsbench.core import distributed
from fsbench.core.cache import cache_root, digest
from fsbench.core.errors import InputError, no_effect
from fsbench.core.files import require_writable
from fsbench.core.log import logger
from fsbench.core.names import by_fact
from fsbench.methods.api import registry
from fsbench.options import DEFAULT_PRESET, Options
from fsbench.papers.catalogue import STAND_INS, WEIGHTS, Row, Suite
from fsbench.papers.figures import (
    Figures,
    Measurement,
    Place,
    enter,
    measurement_path,
    read_measurement,
    write_gaps,
    write_measurement,
)
from fsbench.papers.supplies import Supplies, how_to_get, hub_backbone
from fsbench.plan.jobs import Job, plan_jobs
from fsbench.plan.planning import share_overrides
from fsbench.runner import Outcome
from fsbench.stats.cells import gather
from fsbench.storage.checkpoints import read_header
from fsbench.storage.results import ResultStore

_ANY_IMAGES = "glyphs"  # for an analysis that tests on no particular dataset
_OF_BACKBONE = ("backbone", "backbone_trained_on", "weights_key", "pixel_mean", "pixel_std")


@dataclass
class Run:
    """One model on one dataset. Its rows differ at most in their protocol, and so must score the same queries."""

    model: dict[str, Any]  # these two are keywords of `Options.parse`
    test: dict[str, Any]
    lacks: list[str]  # why it cannot be run
    places: dict[Place, str] = field(default_factory=dict)  # with the source of its AZS-II set, if it has one
    jobs: dict[Place, list[Job]] = field(default_factory=dict)


class Resolver:
    """From a table's rows to options. `given` holds the user's, as keywords of `Options.parse`."""

    def __init__(self, suite: Suite, given: Mapping[str, Any], stand_ins: bool, authors_models: bool) -> None:
        self.suite, self.stand_ins, self.authors_models = suite, stand_ins, authors_models
        paper = suite.source
        self._given: dict[str, Any] = {
            "sampler": paper.sampler,
            "episodes": paper.episodes,
            "no_control": True,
            **given,
        }
        self._backbone = {key: self._given.pop(key) for key in _OF_BACKBONE if key in given}
        self.execution = options = Options.parse(**self._given)
        self.loader, self.preset = options.loader(), options.preset or DEFAULT_PRESET
        self.supplies = Supplies(self.loader)
        self._given.setdefault("seeds", range(paper.seeds if self.preset == "paper" and not suite.analysis else 1))
        self._given |= {"shots": 5} if suite.analysis and paper.sampler == "fixed" else {}
        methods = [registry.find(name) for name in dict.fromkeys(row.method for row in suite.rows)]
        self._overrides = share_overrides(options.set, methods)
        if "backbone" in given and self.preset == "paper" and not stand_ins:
            raise InputError("Under --preset paper, a row has the paper's backbone. To use another, add --stand-ins.")
        if authors_models and not any(map(suite.authors_model, suite.rows)):
            raise no_effect("--authors-checkpoints", f"on {suite.name}, none of whose trained models is published")

    def options(self, run: Run) -> Options:
        return Options.parse(**self._given | run.model | run.test)

    def runs(self) -> list[Run]:
        runs: dict[str, Run] = {}
        for place in self.suite.places:
            row, column, lacks = self.suite.rows[place[0]], self.suite.columns[place[1]], list[str]()
            model = self._model(row, row.training(column), lacks)
            dataset = self._dataset(column.dataset, lacks) if column.dataset else _ANY_IMAGES
            source = row.fixed_from and self._dataset(row.fixed_from, lacks)
            lacks = list(dict.fromkeys(lacks))
            run = runs.setdefault(repr((model, dataset, lacks)), Run(model, {"dataset": dataset}, lacks))
            run.places[place] = source
            for key, value in (("shots", column.shots), ("protocol", row.protocol), ("fixed_from", source)):
                if value and value not in run.test.setdefault(key, []):
                    run.test[key].append(value)
        return list(runs.values())

    def hub_backbone(self, run: Run) -> str:
        """The row's own, or the preset's, if it takes one of those."""
        row = self.suite.rows[next(iter(run.places))[0]]
        is_named = "checkpoint" in run.model or run.model.get("backbone", row.backbone) != row.backbone
        return "" if is_named else hub_backbone(row, self.preset, run.model["set"])

    def _model(self, row: Row, training: Sequence[str], lacks: list[str]) -> dict[str, Any]:
        own = self._overrides[row.method] | row.settings(self.preset)
        if whole := row.checkpoint or (self.authors_models and self.suite.authors_model(row)):
            keywords = {"preset": None, "seeds": None, **self._weights(whole, "checkpoint", lacks)}
            held = {} if row.checkpoint else {"backbone_trained_on": WEIGHTS[whole].trained_on}
            return {"method": row.method, "set": own, **keywords, **held}
        values = row.optional_settings(self.preset) | own
        keywords = {"method": row.method, "set": values, "train_on": self._training(training, lacks)}
        keywords |= {"preprocess": row.preprocess} if row.preprocess else {}
        if row.weights or row.backbone:
            return keywords | (
                self._weights(row.weights, "backbone", lacks) if row.weights else {"backbone": row.backbone}
            )
        if not hub_backbone(row, self.preset, values):
            return keywords
        weights = self.suite.weights_of(row)
        if self.preset != "paper" or not weights or "backbone" in self._backbone:
            return keywords | self._backbone
        if self.stand_ins and not self.supplies.weights(weights):
            return keywords | {"set": WEIGHTS[weights].stand_in_set | values}
        return (
            keywords | {"preprocess": WEIGHTS[weights].preprocess or None} | self._weights(weights, "backbone", lacks)
        )

    def _training(self, names: Sequence[str], lacks: list[str]) -> list[str]:
        """With stand-ins, several datasets may shrink to the two or more that can be trained on."""
        problems: dict[str, list[str]] = {}
        for name in names:
            own: list[str] = []
            found = self._dataset(name, own)
            try:
                if not own and "train" not in self.loader.open(found).split_names:
                    own.append(f"The copy of {found} lacks its train classes. Move it away; then {how_to_get(found)}.")
            except InputError as error:
                own.append(str(error))
            problems[found] = own
        usable = [name for name, own in problems.items() if not own]
        if self.stand_ins and len(usable) > 1:
            return usable
        lacks += chain.from_iterable(problems.values())
        return list(problems)

    def _dataset(self, name: str, lacks: list[str]) -> str:
        stand_in = STAND_INS.get(name, "")
        if self.supplies.dataset(name):
            return name
        is_at_hand = bool(stand_in and self.supplies.dataset(stand_in))
        if is_at_hand and self.stand_ins:
            return stand_in
        lacks.append(f"{name} is missing. {how_to_get(name)}{f'; --stand-ins uses {stand_in}' * is_at_hand}.")
        return name

    def _weights(self, name: str, option: str, lacks: list[str]) -> dict[str, Any]:
        path = self.supplies.weights(name)
        if path is None:
            lacks.append(f"weights/{name}.pth is missing. `fsbench data get --for {self.suite.name}` downloads it.")
            return {option: Path(f"{name}.pth")}
        return {option: path} | ({} if read_header(path) else {f"{option}_trained_on": WEIGHTS[name].trained_on})


class Reproduction:
    """Planning happens on construction, so every gap is known before any long work.

    Unless it `downloads`, a row whose backbone is still on the hub gets no jobs.
    """

    def __init__(self, resolver: Resolver, downloads: bool = True) -> None:
        require_writable(cache_root(), "FSBENCH_CACHE")
        self.resolver, self.suite, self.gaps = resolver, resolver.suite, dict[Place, str]()
        self._results = resolver.execution.results
        store = ResultStore(self._results)
        if downloads:
            resolver.execution.require_launcher()
            resolver.loader.require_data_folder()
        if self.suite.analysis and not resolver.execution.is_serial:
            raise InputError(
                f"{self.suite.name} is an analysis, which runs in one process. Leave out --jobs and --launcher."
            )
        self.runs = resolver.runs()
        for run in self.runs:
            options, backbone = resolver.options(run), resolver.hub_backbone(run)
            if not run.lacks and (downloads or not backbone or resolver.supplies.has_backbone(backbone)):
                try:
                    jobs = plan_jobs(options, resolver.loader, store, is_part=True)
                    run.jobs = {place: self._jobs_at(place, run, jobs) for place in run.places}
                except InputError as error:
                    run.lacks.append(str(error))
            self.gaps |= dict.fromkeys(run.places if run.lacks else (), " ".join(run.lacks))

    def is_stored(self, run: Run, place: Place) -> bool:
        if run.jobs and self.suite.analysis:
            return self._path(run.jobs).exists()
        return bool(run.jobs) and not any(job.is_pending for job in run.jobs[place])

    def run(self) -> tuple[Figures, Outcome]:
        figures = Figures(gaps=dict(self.gaps))
        for note in by_fact(
            ((self.suite.rows[row].label, reason) for (row, _), reason in self.gaps.items()), "A gap in {names}: {fact}"
        ):
            logger.warning(note)
        jobs_by_place: dict[Place, list[Job]] = {}
        ordered: list[Job] = []
        for options, jobs_at in ((self.resolver.options(run), run.jobs) for run in self.runs if run.jobs):
            require_writable(options.results, "--results")
            # By seed, so that each model is loaded once.
            jobs = sorted(chain.from_iterable(jobs_at.values()), key=lambda job: job.seed)
            try:
                if self.suite.analysis:
                    self._analyse(options, jobs_at, figures)
                else:
                    runner.check(jobs)
                    jobs_by_place |= jobs_at
                    ordered += jobs
            except InputError as error:
                logger.warning(str(error))
                figures.gaps |= dict.fromkeys(jobs_at, str(error))

        self._keep_gaps(figures)  # already now, since the long work may be interrupted
        outcome = runner.complete(ordered)
        for place, jobs in jobs_by_place.items():
            if failed := [outcome.failures[job] for job in jobs if job in outcome.failures]:
                figures.gaps[place] = failed[0].reason
            else:
                (figures.cells[place],) = gather(outcome.results[job] for job in jobs)
        self._keep_gaps(figures)
        return figures, outcome

    def _keep_gaps(self, figures: Figures) -> None:
        if distributed.is_main_process():
            with suppress(OSError, InputError):  # with no cell to run, the folder need not be writable
                write_gaps(self._results, self.suite, figures.gaps)

    def _jobs_at(self, place: Place, run: Run, jobs: list[Job]) -> list[Job]:
        row, column = self.suite.rows[place[0]], self.suite.columns[place[1]]
        tests = [job.episode_set.config for job in jobs]
        return [
            job
            for job, test in zip(jobs, tests, strict=True)
            if test.protocol == row.protocol
            and column.shots in (None, test.shots)
            and (test.protocol != AZS_2 or test.fixed_from == run.places[place])
        ]

    def _analyse(self, options: Options, jobs_at: dict[Place, list[Job]], figures: Figures) -> None:
        path = self._path(jobs_at)
        if not path.exists():
            from fsbench.papers.measurements import measure

            first = next(iter(jobs_at.values()))[0]
            model, episode_set = first.model, first.episode_set
            found, conditions = measure(self.suite, list(jobs_at), options.changed(seeds=model.seeds[:1]))
            values: dict[str, dict[str, float | None]] = {}
            for (row, column), value in found.items():
                values.setdefault(self.suite.rows[row].label, {})[self.suite.columns[column].heading] = value
            described, created = model.config(), datetime.now(UTC).isoformat(timespec="seconds")
            facts = [
                f"preset {described.preset}",
                described.backbone,
                f"{described.image_size} px",
                f"training data {' + '.join(described.train_on)}",
            ]
            facts += [f"{key}={described.settings[key]}" for key in model.changed]
            facts += [
                f"tested on {episode_set.split.dataset}"
                if any(column.dataset for column in self.suite.columns)
                else "",
                conditions,
            ]
            note = f"Measured for {described.title}: {', '.join(filter(None, facts))}."
            write_measurement(path, Measurement(self.suite.name, described.preset, created, note, values))
        enter(read_measurement(path), self.suite, figures)

    def _path(self, jobs_at: dict[Place, list[Job]]) -> Path:
        keys = [
            (cell_key(job.model.config(job.episode_set.split), job.episode_set.config), job.seed)
            for jobs in jobs_at.values()
            for job in jobs
        ]
        return measurement_path(self._results, self.suite, digest(keys))
