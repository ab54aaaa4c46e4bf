"""The CNAP-CMF paper's Table 3: how far one task's accuracy moves with its support set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fsbench.analyses.subjects import subjects
from fsbench.core.seeds import counter_hash, draw_distinct
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch, Stream
from fsbench.options.groups import Options
from fsbench.plan.model import Model
from fsbench.plan.trials import Trial
from fsbench.report.record_table import RecordTable
from fsbench.scoring.evaluation import evaluate
from fsbench.scoring.instance import Instance

_NOTES = [
    "Accuracy (%) on one task's queries, with its support images drawn again for each set. The range is the highest "
    "less the lowest.",
    "support: the new images replace the support everywhere. adaptation: they drive feature adaptation only, and the "
    "classifier keeps the first set.",
]


def spread(options: Options, set_count: int) -> RecordTable:
    records = []
    for instance, trial in subjects(options, _why_not):
        data = trial.split.data
        for number, task in enumerate(trial.episodes.batches(1), 1):
            versions = [task, *(redraw_support(data, task, number * set_count + draw) for draw in range(1, set_count))]
            for varied, accuracies in _accuracies(instance, trial, versions):
                record: dict[str, Any] = {"method": instance.model.spec.title, "dataset": trial.split.dataset}
                record |= {"task": number, "varied": varied}
                record |= {f"set {place}": accuracy for place, accuracy in enumerate(accuracies, 1)}
                records.append(record | {"range": max(accuracies) - min(accuracies)})
    return RecordTable(records, _NOTES)


def _why_not(model: Model, trial: Trial) -> str | None:
    return "this analysis takes only the standard protocol" if trial.fixed else None


def _accuracies(instance: Instance, trial: Trial, versions: list[EpisodeBatch]) -> Iterator[tuple[str, list[float]]]:
    split, traits = trial.split, instance.model.traits

    def accuracy(episode: EpisodeBatch, fixed: FixedSet | None = None) -> float:
        scored = replace(instance, weights=None) if fixed else instance  # features for one set are not worth storing
        return evaluate(scored, Episodes.listed(split.data, [episode]), instance.model.spec.title, fixed).accuracy

    yield "support", [accuracy(version) for version in versions]
    if traits.adapts and not traits.why_no_fixed_set:
        contexts = [split.data.images.select(version.support[0]) for version in versions]
        yield (
            "adaptation",
            [accuracy(versions[0], FixedSet.of(images, split.dataset, split.name, 0)) for images in contexts],
        )


def redraw_support(data: LabelledImages, episode: EpisodeBatch, seed: int) -> EpisodeBatch:
    """One episode with its classes, shots and queries kept, and its support images drawn again."""
    support = episode.support.copy()
    for label in range(episode.ways):
        slots = episode.support_labels == label
        members = np.flatnonzero(data.labels == data.labels[episode.support[slots][0]])
        free = np.setdiff1d(members, episode.query)
        support[slots] = free[
            draw_distinct(counter_hash(seed, Stream.REDRAW, label, np.arange(slots.sum())), len(free))
        ]
    return replace(episode, support=support)
