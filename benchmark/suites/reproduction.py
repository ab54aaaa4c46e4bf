"""`fsbench reproduce`: measuring what a suite lacks."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from fsbench import runner
from fsbench.core import distributed
from fsbench.core.cache import cache_root, digest
from fsbench.core.errors import InputError
from fsbench.core.files import require_writable
from fsbench.core.log import logger
from fsbench.core.names import by_fact
from fsbench.options.groups import Options
from fsbench.plan.jobs import Job, plan_jobs
from fsbench.report.record_table import RecordTable
from fsbench.results.cells import gather
from fsbench.results.record import AZS_2, cell_key
from fsbench.runner import Outcome
from fsbench.suites.catalogue import Suite
from fsbench.suites.figures import (
    Figures,
    Measurement,
    Place,
    enter,
    measurement_path,
    read_measurement,
    write_measurement,
)
from fsbench.suites.gaps import write_gaps
from fsbench.suites.runs import Resolver, Run


class Reproduction:
    """Planning happens on construction, so every gap is known before any long work."""

    def __init__(self, suite: Suite, given: Mapping[str, Any], stand_ins: bool) -> None:
        require_writable(cache_root(), "FSBENCH_CACHE")
        self.suite, self.gaps = suite, dict[Place, str]()
        self._planned: list[tuple[Run, Options, dict[Place, list[Job]]]] = []
        resolver = Resolver(suite, given, stand_ins)
        self._results = resolver.execution.results
        resolver.execution.require_launcher()
        if suite.analysis and not resolver.execution.is_serial:
            raise InputError(
                f"{suite.name} is an analysis, which runs in one process. Leave out --jobs and --launcher."
            )
        for run in resolver.runs(self.gaps):
            one_shot_count: dict[str, Any] = {"shots": 5} if suite.analysis and suite.source.sampler == "fixed" else {}
            options = replace(Options.parse(**run.keywords | one_shot_count), is_part=True)
            try:
                jobs = plan_jobs(options, resolver.library)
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
                    else not any(job.is_due for job in jobs)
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
            require_writable(options.execution.results, "--results")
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
        tests = [job.trial.describe() for job in jobs]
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
            from fsbench.suites.measurements import measure

            first = next(iter(jobs_at.values()))[0]
            model, trial = first.model, first.trial
            found, conditions = measure(self.suite, list(jobs_at), options.changed(seeds=model.seeds[:1]))
            values: dict[str, dict[str, float | None]] = {}
            for (row, column), value in found.items():
                values.setdefault(self.suite.rows[row].label, {})[self.suite.columns[column].heading] = value
            described, created = model.describe(), datetime.now(UTC).isoformat(timespec="seconds")
            facts = [
                f"preset {described.preset}",
                described.backbone,
                f"{described.image_size} px",
                f"training data {' + '.join(described.train_on)}",
            ]
            facts += [f"{key}={described.settings[key]}" for key in model.replaced]
            facts += [
                f"tested on {trial.split.dataset}" if any(column.dataset for column in self.suite.columns) else "",
                conditions,
            ]
            note = f"Measured for {described.title}: {', '.join(filter(None, facts))}."
            write_measurement(path, Measurement(self.suite.name, described.preset, created, note, values))
        enter(read_measurement(path), self.suite, figures)

    def _path(self, options: Options, jobs_at: dict[Place, list[Job]]) -> Path:
        keys = [
            (cell_key(job.model.describe(job.trial.split), job.trial.describe()), job.seed)
            for jobs in jobs_at.values()
            for job in jobs
        ]
        return measurement_path(options.execution.results, self.suite, digest(keys))
