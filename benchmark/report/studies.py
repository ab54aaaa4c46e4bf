"""What a study would compute, and how `tune` ranked its candidates."""

from collections.abc import Sequence
from typing import Any

from fsbench.plan.jobs import Job
from fsbench.report.grid import Grid
from fsbench.report.labels import setting_text
from fsbench.results.tuning import Tuning


def workload(jobs: Sequence[Job]) -> Grid:
    names = dict.fromkeys(job.model.name for job in jobs)
    records = [{"method": name, **_counts([job for job in jobs if job.model.name == name])} for name in names]
    total = _counts(jobs)
    summary = (
        f"In all, {total['cells']:,} cells ({total['stored']:,} stored) and {total['trainings']:,} trainings "
        f"({total['cached']:,} cached or not needed). Nothing was run."
    )
    return Grid(records, [summary])


def _counts(jobs: Sequence[Job]) -> dict[str, int]:
    """A cell holds all its seeds, and each seed is a training of its own."""
    cells: dict[object, bool] = {}
    trainings: dict[object, bool] = {}
    for job in jobs:
        cell, is_stored = job.path.name.rpartition("_seed")[0], not job.is_due
        cells[cell] = cells.get(cell, True) and is_stored
        if job.model.training and not job.why_not_applicable:
            key = job.checkpoint or (id(job.model), job.seed)
            is_cached = bool(job.checkpoint and job.checkpoint.exists())
            trainings[key] = trainings.get(key, True) and (is_cached or is_stored)
    return {
        "cells": len(cells),
        "stored": sum(cells.values()),
        "trainings": len(trainings),
        "cached": sum(trainings.values()),
    }


def ranking_grid(decided: Sequence[tuple[Job, Tuning]]) -> Grid:
    """Each job is one of a winner's."""
    records: list[dict[str, Any]] = [
        {
            "method": job.model.name,
            "for": f"{job.trial.dataset.name} {job.trial.describe().task}",
            "rank": place,
            "candidate": ", ".join(setting_text(key, value) for key, value in rank.choices.items()),
            "val accuracy": rank.accuracy,
        }
        for job, tuning in decided
        for place, rank in enumerate(tuning.ranking, 1)
    ]
    sources = dict.fromkeys(f"{tuning.dataset}:val for {job.trial.dataset.name}" for job, tuning in decided)
    note = f"Ranked on {', '.join(sources)}, by the mean over seeds. Of equals, the first listed wins."
    return Grid(records, [note], keys=3)
