"""The one evaluation loop. Query labels stay here; a method never receives them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.methods.base import Method
from fsbench.methods.runtime.features import embed_images, embed_in_batches
from fsbench.methods.runtime.loading import to_unit_range
from fsbench.methods.runtime.pixels import PixelSource
from fsbench.methods.runtime.seeding import seeded

_VALUES_PER_BATCH = 2**22

Inputs = Callable[[NDArray[np.int64]], Tensor]


@dataclass(frozen=True)
class Answers:
    """The queries in each episode [E], and every query's predicted and true class [total]."""

    counts: NDArray[np.int64]
    predicted: NDArray[np.uint16]
    true: NDArray[np.uint16]

    @property
    def accuracy(self) -> float:
        """The mean of the episodes' accuracies, in percent."""
        return 100 * float(np.average(self.predicted == self.true, weights=np.repeat(1 / self.counts, self.counts)))


def evaluate(
    method: Method, episodes: Episodes, seed: int, features_key: str | None, label: str, fixed: FixedSet | None = None
) -> Answers:
    """`features_key` names `method.embed` by content; with None, features are not stored.

    A `fixed` set replaces each episode's support in `adapt`, and nowhere else.
    """
    adapts_each = adapts(method) and fixed is None
    used = episodes.used_images()
    if adapts_each or not (method.frozen_backbone or method._overrides("embed")):
        inputs: Inputs = PixelSource(episodes.data.images, method.image_size, method.device)
    else:
        inputs = _look_up(shared_features(method, episodes.data.images, used, seed, features_key, fixed), used)
    values_per_episode = episodes.sampler.shape.most_images * inputs(used[:1]).numel()
    batch_size = 1 if adapts_each else max(1, _VALUES_PER_BATCH // values_per_episode)

    counts, predicted, true = [], [], []
    with progress(None, label, "episodes", total=episodes.count) as bar:
        for number, batch in enumerate(episodes.batches(batch_size)):
            with seeded(seed, "classify", number):
                if adapts_each:
                    scores = score_from_pixels(method, batch, inputs)
                else:
                    scores = _classify(method, batch, inputs(batch.support), inputs(batch.query))
            check_scores(scores, [*batch.query.shape, batch.ways], label)
            counts += [batch.query.shape[1]] * len(batch)
            predicted.append(scores.argmax(dim=-1).cpu().numpy().astype(np.uint16).ravel())
            true.append(batch.query_labels.astype(np.uint16).ravel())
            bar.update(len(batch))
    return Answers(np.array(counts), np.concatenate(predicted), np.concatenate(true))


def score_from_pixels(method: Method, batch: EpisodeBatch, pixels: Inputs) -> Tensor:
    """Scores [E,Q,N] with nothing shared between episodes, or cached."""

    def features(place: int) -> tuple[Tensor, ...]:
        support, query = pixels(batch.support[place]), pixels(batch.query[place])
        embed = partial(_embed, method, method.adapt(support.clone()) if adapts(method) else None)
        return tuple(embed_in_batches(embed, images) for images in (support, query))

    support, query = map(torch.stack, zip(*map(features, range(len(batch))), strict=True))
    return _classify(method, batch, support, query)


def adapts(method: Method) -> bool:
    return method._adapts(method.settings) and not method._stripped


def adapt_to(method: Method, fixed: FixedSet, seed: int) -> object:
    with seeded(seed, "adapt"):
        return method.adapt(to_unit_range(fixed.pixels(method.image_size), method.device))


def shared_features(
    method: Method, images: Images, positions: NDArray[np.int64], seed: int, key: str | None, fixed: FixedSet | None
) -> Tensor:
    """Features [P,...] that hold for every episode, through the feature cache."""
    state = None
    if fixed and adapts(method):
        state, key = adapt_to(method, fixed, seed), key and digest(key, fixed.info.digest, seed)
    with seeded(seed, "embed"):
        embed = partial(_embed, method, state)
        return embed_images(embed, images, positions, method.image_size, method.device, key).to(method.device)


def _look_up(features: Tensor, positions: NDArray[np.int64]) -> Inputs:
    rows = np.zeros(positions.max() + 1, dtype=np.int64)
    rows[positions] = np.arange(len(positions))

    def look_up(wanted: NDArray[np.int64]) -> Tensor:
        found = features.index_select(0, torch.as_tensor(rows[wanted.ravel()], device=features.device))
        return found.unflatten(0, wanted.shape)

    return look_up


def _embed(method: Method, state: object, images: Tensor) -> Tensor:
    return torch.as_tensor(method.embed(images, state))


def _classify(method: Method, batch: EpisodeBatch, support: Tensor, query: Tensor) -> Tensor:
    # A copy, so that the tensor shares no storage with anything that holds query labels.
    labels = torch.tensor(batch.support_labels, device=method.device)
    return torch.as_tensor(method.classify(support, labels, query)).detach()


def check_scores(scores: Tensor, expected: list[int], label: str) -> None:
    if list(scores.shape) != expected:
        raise InputError(
            f"{label}: the method returned scores of shape {list(scores.shape)}, not {expected} "
            "(episodes, queries, ways). predict must give a row for each query and a column for each class."
        )
    # argmax would turn either into class 0, and so into a plausible accuracy.
    if scores.isnan().any() or scores.isinf().all(dim=-1).any():
        raise InputError(f"{label}: the method returned scores that are NaN or all infinite. No result was stored.")
