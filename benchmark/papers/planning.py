"""`fsbench reproduce --dry-run`: what is missing, what there is to train, and what would differ from the paper."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fsbench.core.names import by_fact
from fsbench.options import SLURM
from fsbench.papers.differences import Conditions, differences
from fsbench.papers.figures import Place
from fsbench.papers.layout import unlike_in_brief
from fsbench.papers.reproduction import Reproduction, Resolver, Run
from fsbench.papers.supplies import download_size, table_of
from fsbench.plan.jobs import Job
from fsbench.report.style import FOR_PROGRAMS
from fsbench.report.writing import RecordTable

_STATES = _TO_RUN, _STORED, _GAP = "to run", "stored", "gap"


@dataclass(frozen=True)
class _Training:
    row: int  # the first that needs it
    job: Job | None  # once its data and weights are there


def plan_of(reproduction: Reproduction, format_name: str) -> str:
    """For programs, a record for each cell."""
    suite, resolver = reproduction.suite, reproduction.resolver
    runs = {place: run for run in reproduction.runs for place in run.places}
    states = {
        place: _GAP if run.lacks else _STORED if reproduction.is_stored(run, place) else _TO_RUN
        for place, run in runs.items()
    }
    unlike = {
        place: list(
            differences(suite, suite.rows[place[0]], suite.columns[place[1]], _conditions(resolver, run, place))
        )
        for place, run in sorted(runs.items())
    }
    if format_name in FOR_PROGRAMS:
        cells = [
            {"group": suite.rows[row].group, "row": suite.rows[row].label, "column": suite.columns[column].heading}
            | {"state": states[row, column], "reason": reproduction.gaps.get((row, column), "")}
            | {"differences": "; ".join(unlike[row, column])}
            for row, column in suite.places
        ]
        return RecordTable(cells, []).render(format_name)

    trainings = _trainings(reproduction, states)
    seconds, timing_notes = _seconds(resolver, trainings)
    records, by_row = [], {}
    for number, row in enumerate(suite.rows):
        own = Counter(state for place, state in states.items() if place[0] == number)
        count = sum(training.row == number for training in trainings)
        time = _duration(seconds[number]) if number in seconds else "?" * bool(count)
        records.append({"row": row.name, **{state: own[state] for state in _STATES}, "trainings": count, "time": time})
        by_row[row.name] = dict.fromkeys(chain(*(found for place, found in unlike.items() if place[0] == number)))
    counts = ", ".join(f"{Counter(states.values())[state]} {state}" for state in _STATES)
    needs = resolver.supplies.missing(suite, [resolver.preset], resolver.authors_models)
    other_gaps = (
        (suite.rows[place[0]].name, reason)
        for place, run in runs.items()
        for reason in run.lacks
        if "--stand-ins" in reason or " is missing. " not in reason
    )
    notes = [
        f"{suite.name} has {len(states)} cells: {counts}. Those not stored take {len(trainings)} trainings.",
        *timing_notes,
        *by_fact(other_gaps, "A gap in {names}: {fact}"),
        *(unlike_in_brief(by_row, "row", limit=None) or ["No row's data or settings would differ from the paper's."]),
        "`fsbench list methods NAME` gives each method's own departures from its paper.",
    ]
    parts = [RecordTable(records, notes)]
    if needs:
        missing, preset = table_of(needs), "paper" if resolver.authors_models else resolver.preset
        command = resolver.supplies.command("--for", suite.name, "--preset", preset)
        first = [f"`{command}` downloads about {download_size(needs)}."] * any(not need.steps for need in needs)
        parts.insert(0, RecordTable(missing.records, [*first, *missing.notes]))
    return "\n\n".join(part.render(format_name) for part in parts)


def _conditions(resolver: Resolver, run: Run, place: Place) -> Conditions:
    if jobs := run.jobs.get(place):
        record, model = jobs[0].record, jobs[0].model
        unofficial = model.training.unofficial if model.training else ()
        return Conditions.of_records(record.model, record.test, len(model.seeds), unofficial)
    options = resolver.options(run)
    limits = [getattr(options.samplers[0], key, 0) for key in ("max_ways", "max_support", "max_queries")]
    return Conditions(
        "paper" if options.checkpoint else resolver.preset,
        options.set,
        frozenset(options.set),
        resolver.hub_backbone(run) or Path(options.backbone or "").name,
        options.checkpoint.name if options.checkpoint else "",
        options.train_on,
        run.test["dataset"],
        run.places[place],
        tuple(filter(None, limits)),
        options.episode_count,
        len(options.seeds),
    )


def _trainings(reproduction: Reproduction, states: dict[Place, str]) -> list[_Training]:
    """Those that the cells which are not stored need, and that the cache lacks. Rows and columns share them."""
    found: dict[tuple[str, int], _Training] = {}
    for run in sorted(reproduction.runs, key=lambda run: not run.jobs):
        for place in (place for place in run.places if states[place] != _STORED and "checkpoint" not in run.model):
            jobs = {job.seed: job for job in run.jobs.get(place, ())}
            for seed in reproduction.resolver.options(run).seeds:
                if seed not in jobs or jobs[seed].is_pending:
                    found.setdefault((repr(run.model), seed), _Training(place[0], jobs.get(seed)))
    return [one for one in found.values() if not one.job or (one.job.checkpoint and not one.job.checkpoint.exists())]


def _seconds(resolver: Resolver, trainings: Sequence[_Training]) -> tuple[dict[int, float], list[str]]:
    """By row, of the trainings whose data is there. One of each row's is timed."""
    ready = [(training.row, training.job) for training in trainings if training.job]
    untimed = [f"{len(trainings) - len(ready)} of them can be timed once their data and weights are there."]
    if not ready:
        return {}, untimed * bool(trainings)
    if resolver.execution.launcher == SLURM:
        return {}, ["To time them, run this on one of the cluster's nodes, without --launcher."]
    from fsbench.timing import time_trainings

    firsts = dict(reversed(ready))
    hardware, timings = time_trainings(list(firsts.values()))
    by_row, seconds = dict(zip(firsts, timings, strict=True)), dict[int, float]()
    for row, job in ready:
        if not isinstance(timing := by_row[row], str):
            seconds[row] = seconds.get(row, 0) + timing.seconds_for(job.model)
    failed = ((resolver.suite.rows[row].name, cause) for row, cause in by_row.items() if isinstance(cause, str))
    total = (
        f"Those that were timed take about {_duration(sum(seconds.values()))} in all, one after another, on "
        f"{hardware}. That is from a few steps of each, and leaves out validation and scoring."
    )
    return seconds, [
        *[total] * bool(seconds),
        *untimed * (len(ready) < len(trainings)),
        *by_fact(failed, "Not timed, for {names}: {fact}"),
    ]


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
