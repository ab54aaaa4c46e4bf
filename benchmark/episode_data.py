"""`fsbench.episodes`: the episodes that `run` scores, as a torch Dataset for a loop of your own."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fsbench.core.errors import InputError
from fsbench.core.files import write_text
from fsbench.core.log import quietly
from fsbench.datasets.class_names import words_of_classes
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.images import inputs_of
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.datasets.scan import require_readable
from fsbench.methods.api.method import Method
from fsbench.methods.toolkit.features import to_unit_range
from fsbench.options import DataOptions, EpisodeOptions, Options
from fsbench.plan.episodes import one_set_of_episodes
from fsbench.report.writing import write_records
from fsbench.storage.episode_files import episode_records

_OF_PROTOCOLS = {"protocol", "fixed_from", "fixed_size", "fixed_seeds"}
_KEYWORDS = {*DataOptions.model_fields, *EpisodeOptions.model_fields, "image_size", "quiet"} - _OF_PROTOCOLS


class Episode(NamedTuple):
    """Images are squashed to [...,3,size,size], in 0..1. Labels run from 0, and index both kinds of names."""

    support: Tensor
    support_labels: Tensor
    query: Tensor
    query_labels: Tensor
    classes: tuple[str, ...]  # as the dataset has them
    class_names: tuple[str, ...]  # in words
    validation: Tensor  # only all-way draws have any
    validation_labels: Tensor


class EpisodeDataset(Dataset[Episode]):
    def __init__(self, episodes: Episodes, image_size: int) -> None:
        self._episodes, self._batches, self.image_size = episodes, list(episodes.batches(1)), image_size

    @property
    def fingerprint(self) -> str:
        return self._episodes.fingerprint

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, self._batches)

    def __getitem__(self, place: Any) -> Any:
        batches = self._batches[place]
        return list(map(self._episode, batches)) if isinstance(batches, list) else self._episode(batches)

    def _episode(self, batch: EpisodeBatch) -> Episode:
        data = self._episodes.data
        classes, words = batch.classes(data.labels)[0], words_of_classes(data)
        labels = np.zeros(len(data.sizes), dtype=np.int64)
        labels[classes] = np.arange(batch.ways)

        def labelled(positions: Any) -> tuple[Tensor, Tensor]:
            pixels = to_unit_range(inputs_of(data.images, positions, self.image_size), torch.device("cpu"))
            return pixels, torch.from_numpy(labels[data.labels[positions]])

        names = tuple(data.class_names[own] for own in classes), tuple(words[own] for own in classes)
        validation = batch.support[0, :0] if batch.validation is None else batch.validation[0]
        return Episode(*labelled(batch.support[0]), *labelled(batch.query[0]), *names, *labelled(validation))

    def save(self, path: str | os.PathLike[str], predicted: Iterable[Any] | None = None) -> None:
        """Write their episode file. For `fsbench import`, give each episode's `predicted` labels [Q]."""
        records = list(episode_records(self._episodes))
        if predicted is not None:
            names = iter(self._named(list(predicted)))
            records = [row | {"predicted": next(names) if row["role"] == "query" else ""} for row in records]
        write_text(Path(path).expanduser(), write_records(records, "csv") + "\n")

    def _named(self, predicted: Sequence[Any]) -> list[str]:
        if len(predicted) != len(self):
            raise InputError(f"There are {len(self)} episodes, and predictions for {len(predicted)}.")
        data, names = self._episodes.data, list[str]()
        for number, (batch, given) in enumerate(zip(self._batches, predicted, strict=True)):
            labels = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
            is_whole = labels.dtype.kind in "iuf" and np.isin(labels, range(batch.ways)).all()
            if labels.shape != batch.query[0].shape or not is_whole:
                raise InputError(
                    f"Episode {number} needs {batch.query.size} whole numbers from 0 to {batch.ways - 1}, such as the "
                    f"argmax of its scores. It has {labels.dtype} of shape {list(labels.shape)}: {labels.ravel()[:5]}."
                )
            names += [data.class_names[own] for own in batch.classes(data.labels)[0, labels.astype(np.int64)]]
        return names


def episodes(dataset: Any = "glyphs", **options: Any) -> EpisodeDataset:
    """It takes `fsbench.run`'s options for data and episodes, with one dataset and one number of shots."""
    if unknown := options.keys() - _KEYWORDS:
        raise TypeError(f"fsbench.episodes has no option '{min(unknown)}'.")
    parsed = Options.parse(dataset=dataset, **options)
    if parsed.sampler == FixedSampler.name and not (parsed.shots or parsed.episodes_from):
        parsed = parsed.changed(shots=(5,))  # as in an export
    with quietly(parsed.quiet):
        drawn = one_set_of_episodes(parsed)
        require_readable(drawn.data.images)
    return EpisodeDataset(drawn, parsed.image_size or Method.image_size)
