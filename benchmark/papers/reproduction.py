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
from fsbench.core.errors import InputError
from fsbench.core.files import require_writable
from fsbench.core.log import logger
from fsbench.core.names import by_fact
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.download import manual_steps
from fsbench.datasets.loading import DatasetLoader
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
from fsbench.plan.jobs import Job, plan_jobs
from fsbench.plan.planning import share_overrides
from fsbench.report.writing import RecordTable
from fsbench.runner import Outcome
from fsbench.stats.cells import gather
from fsbench.storage.checkpoints import read_header
from fsbench.storage.results import ResultStore

_ANY_IMAGES = "glyphs"  # for an analysis that tests on no particular dataset


@dataclass
class Run:
    """One model on one dataset. Its rows differ at most in their protocol, and so must score the same queries."""

    keywords: dict[str, Any]
    places: dict[Place, str] = field(default_factory=dict)  # with the source of its AZS-II set, if it has one


class Resolver:
    """`given` holds the user's options, as keywords of `Options.parse`."""

    def __init__(self, suite: Suite, given: Mapping[str, Any], stand_ins: bool) -> None:
        self.suite, self._stand_ins = suite, stand_ins
        paper = suite.source
        self._given: dict[str, Any] = {
            "sampler": paper.sampler,
            "episodes": paper.episodes,
            "no_control": True,
            **given,
        }
        of_backbone = ("backbone", "backbone_trained_on", "weights_key", "pixel_mean", "pixel_std")
        self._backbone = {key: self._given.pop(key) for key in of_backbone if key in given}
        options = Options.parse(**self._given)
        self.loader, self.preset = options.loader(), options.preset or DEFAULT_PRESET
        self.execution = options
        self._given.setdefault("seeds", range(paper.seeds if self.preset == "paper" and not suite.analysis else 1))
        methods = [registry.find(name) for name in dict.fromkeys(row.method for row in suite.rows)]
        self._overrides = share_overrides(options.set, methods)

    def runs(self, gaps: dict[Place, str]) -> list[Run]:
        """Places whose data is missing go into `gaps`, with the remedy."""
        runs: dict[str, Run] = {}
        for place in self.suite.places:
            row, column = self.suite.rows[place[0]], self.suite.columns[place[1]]
            try:
                keywords = self._model(row, row.training(column))
                keywords["dataset"] = self._dataset(column.dataset) if column.dataset else _ANY_IMAGES
                source = row.fixed_from and self._dataset(row.fixed_from)
            except InputError as error:
                gaps[place] = str(error)
                continue
            run = runs.setdefault(repr(keywords), Run(self._given | keywords))
            run.places[place] = source
            for key, value in (("shots", column.shots), ("protocol", row.protocol), ("fixed_from", source)):
                if value and value not in run.keywords.setdefault(key, []):
                    run.keywords[key].append(value)
        return list(runs.values())

    def _model(self, row: Row, training: Sequence[str]) -> dict[str, Any]:
        values = row.optional_settings(self.preset) | self._overrides[row.method] | row.settings(self.preset)
        keywords: dict[str, Any] = {"method": row.method, "set": values}
        if row.checkpoint:
            return keywords | {"preset": None, "seeds": None, **self._weights(row.checkpoint, "checkpoint")}
        keywords["train_on"] = self._training(training)
        keywords |= {"preprocess": row.preprocess} if row.preprocess else {}
        if row.weights:
            return keywords | self._weights(row.weights, "backbone")
        if row.backbone:
            return keywords | {"backbone": row.backbone}
        spec = registry.find(row.method).variant(values)
        traits = spec.traits(spec.settings(values))
        return keywords | (self._backbone if traits.needs_backbone or traits.adapts_backbone else {})

    def _training(self, names: Sequence[str]) -> list[str]:
        """With stand-ins, several datasets may shrink to the two or more that can be trained on."""
        usable, problems = [], []
        for name in names:
            try:
                usable.append(self._with_train_classes(self._dataset(name)))
            except InputError as error:
                problems.append(str(error))
        if problems and not (self._stand_ins and len(usable) > 1):
            raise InputError(" ".join(problems))
        return usable

    def _with_train_classes(self, name: str) -> str:
        if "train" not in self.loader.open(name).split_names:
            raise InputError(f"The copy of {name} lacks its train classes. Move it away; then {_remedy(name)}.")
        return name

    def _dataset(self, name: str) -> str:
        stand_in = STAND_INS.get(name)
        if self.loader.locate(CATALOGUE[name]):
            return name
        remedy = _remedy(name)
        if stand_in and self.loader.locate(CATALOGUE[stand_in]):
            if self._stand_ins:
                return stand_in
            remedy += f"; --stand-ins uses {stand_in}"
        raise InputError(f"{name} is missing. {remedy}.")

    def _weights(self, name: str, option: str) -> dict[str, Any]:
        folder = _weights_folder(self.loader)
        path = next(iter(sorted(folder.glob(f"{name}.*"))), None)
        if path is None:
            raise InputError(f"The data folder lacks weights/{name}.pth (or .safetensors). {WEIGHTS[name].how_to_get}.")
        return {option: path} | ({} if read_header(path) else {f"{option}_trained_on": WEIGHTS[name].trained_on})


def _remedy(name: str) -> str:
    return f"`fsbench data get {name}` {'prints the steps' if manual_steps(name) else 'downloads it'}"


def _weights_folder(loader: DatasetLoader) -> Path:
    return (loader.data_folder or Path("DATA")) / "weights"


class Reproduction:
    """Planning happens on construction, so every gap is known before any long work."""

    def __init__(self, suite: Suite, given: Mapping[str, Any], stand_ins: bool) -> None:
        require_writable(cache_root(), "FSBENCH_CACHE")
        self.suite, self.gaps = suite, dict[Place, str]()
        self._planned: list[tuple[Run, Options, dict[Place, list[Job]]]] = []
        resolver = Resolver(suite, given, stand_ins)
        self._results = resolver.execution.results
        store = ResultStore(self._results)
        resolver.execution.require_launcher()
        if suite.analysis and not resolver.execution.is_serial:
            raise InputError(
                f"{suite.name} is an analysis, which runs in one process. Leave out --jobs and --launcher."
            )
        for run in resolver.runs(self.gaps):
            one_shot_count: dict[str, Any] = {"shots": 5} if suite.analysis and suite.source.sampler == "fixed" else {}
            options = Options.parse(**run.keywords | one_shot_count)
            try:
                jobs = plan_jobs(options, resolver.loader, store, is_part=True)
            except InputError as error:
                self.gaps |= dict.fromkeys(run.places, str(error))
            else:
                self._planned.append((run, options, {place: self._jobs_at(place, run, jobs) for place in run.places}))

    def listing(self) -> RecordTable:
        states = dict.fromkeys(self.gaps, "gap")
        for _, options, jobs_at in self._planned:
            for place, jobs in jobs_at.items():
                is_stored = (
                    self._path(options, jobs_at).exists()
                    if self.suite.analysis
                    else not any(job.is_pending for job in jobs)
                )
                states[place] = "stored" if is_stored else "to run"
        records = []
        for row, column in self.suite.places:
            names = {
                "group": self.suite.rows[row].group,
                "row": self.suite.rows[row].label,
                "column": self.suite.columns[column].heading,
            }
            records.append(names | {"state": states[row, column], "reason": self.gaps.get((row, column), "")})
        counts = [f"{list(states.values()).count(state)} {state}" for state in ("to run", "stored", "gap")]
        return RecordTable(records, [f"{self.suite.name} has {len(records)} cells: {', '.join(counts)}."])

    def run(self) -> tuple[Figures, Outcome]:
        figures = Figures(gaps=dict(self.gaps))
        for note in by_fact(
            ((self.suite.rows[row].label, reason) for (row, _), reason in self.gaps.items()), "A gap in {names}: {fact}"
        ):
            logger.warning(note)
        jobs_by_place: dict[Place, list[Job]] = {}
        ordered: list[Job] = []
        for _, options, jobs_at in self._planned:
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
        path = self._path(options, jobs_at)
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

    def _path(self, options: Options, jobs_at: dict[Place, list[Job]]) -> Path:
        keys = [
            (cell_key(job.model.config(job.episode_set.split), job.episode_set.config), job.seed)
            for jobs in jobs_at.values()
            for job in jobs
        ]
        return measurement_path(options.results, self.suite, digest(keys))
