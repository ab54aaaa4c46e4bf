"""What a study would compute, and how `tune` ranked its candidates."""

from collections.abc import Sequence

from fsbench.config import Tuning
from fsbench.core.names import group_by
from fsbench.plan.jobs import Job
from fsbench.report.labels import setting_text
from fsbench.report.marks import LEAKAGE_MARKS, legend_of
from fsbench.report.sheet import Field, Heading, Line, Sheet, field_of
from fsbench.report.text import as_text
from fsbench.report.writing import RecordTable


def workload(jobs: Sequence[Job]) -> RecordTable:
    names = dict.fromkeys(job.model.name for job in jobs)
    records = [{"method": name, **_counts([job for job in jobs if job.model.name == name])} for name in names]
    total = _counts(jobs)
    summary = (
        f"In all, {total['cells']:,} cells ({total['stored']:,} stored) and {total['trainings']:,} trainings "
        f"({total['cached']:,} cached or not needed). Nothing was run."
    )
    return RecordTable(records, [summary])


def _counts(jobs: Sequence[Job]) -> dict[str, int]:
    """A cell holds all its seeds, and each seed is a training of its own."""
    cells: dict[object, bool] = {}
    trainings: dict[object, bool] = {}
    for job in jobs:
        cell, is_stored = job.key.rpartition("_seed")[0], not job.is_pending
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


def ranking(decided: Sequence[tuple[Job, Tuning]]) -> str:
    """Each job is one of a winner's. Datasets that share their validation classes share a ranking."""
    searches = group_by(
        decided, lambda pair: (pair[0].model.name, pair[0].episode_set.config.task, pair[1].dataset, pair[1].digest)
    )
    lines = []
    for alike in searches.values():
        (job, tuning), datasets = alike[0], ", ".join(job.episode_set.dataset.name for job, _ in alike)
        group = f"{job.model.name}, {job.episode_set.config.task}, on {tuning.dataset}:val"
        group += "" if datasets == tuning.dataset else f", for {datasets}"
        for place, rank in enumerate(tuning.ranking, 1):
            candidate = ", ".join(setting_text(*choice) for choice in rank.choices.items())
            accuracy = Field(f"{rank.accuracy:.2f}", LEAKAGE_MARKS[rank.leakage], is_number=True)
            lines.append(Line([field_of("", place), field_of("", candidate), accuracy], group))
    sheet = Sheet(list(map(Heading, ["Rank", "Candidate", "Validation accuracy"])), lines)
    statuses = {rank.leakage for _, tuning in decided for rank in tuning.ranking}
    rule = "Each accuracy is the mean over the seeds. Of equals, the first listed wins."
    rule += " A leaked candidate ranks behind all others." if "leaked" in statuses else ""
    return as_text(sheet, [rule, *filter(None, [" ".join(legend_of([LEAKAGE_MARKS[one] for one in statuses]))])])
