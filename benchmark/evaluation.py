"""The one evaluation loop. Query labels stay here; a method never receives them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsbench.core.errors import InputError
from fsbench.core.progress import progress
from fsbench.datasets.sampler import EpisodeBatch, Episodes
from fsbench.methods.base import Method
from fsbench.methods.features import embed_images, embed_in_batches
from fsbench.methods.pixels import PixelSource
from fsbench.methods.seeding import seeded

_VALUES_PER_BATCH = 2**22

Inputs = Callable[[NDArray[np.int64]], Tensor]


@dataclass(frozen=True)
class Answers:
    """Each query's predicted and true class, [E,Q]."""

    predicted: NDArray[np.uint16]
    true: NDArray[np.uint16]

    @property
    def accuracy(self) -> float:
        return 100 * float((self.predicted == self.true).mean())


def evaluate(method: Method, episodes: Episodes, seed: int, features_key: str | None, label: str) -> Answers:
    """`features_key` names `method.embed` by content; with None, features are not stored."""
    adapts = method._overrides("adapt")
    with seeded(seed, "embed"):
        inputs = _inputs(method, episodes, features_key, embedded=not adapts)
    sampler = episodes.sampler
    values_per_episode = sampler.ways * (sampler.shots + sampler.queries) * inputs(episodes.used_images()[:1]).numel()
    batch_size = 1 if adapts else max(1, _VALUES_PER_BATCH // values_per_episode)

    predicted, true = [], []
    with progress(None, label, "episodes", total=episodes.count) as bar:
        for number, batch in enumerate(episodes.batches(batch_size)):
            with seeded(seed, "classify", number):
                scores = _score(method, batch, inputs, adapts)
            _check_scores(scores, batch, label)
            predicted.append(scores.argmax(dim=-1).cpu().numpy().astype(np.uint16))
            true.append(batch.query_labels.astype(np.uint16))
            bar.update(len(batch))
    return Answers(np.concatenate(predicted), np.concatenate(true))


def _inputs(method: Method, episodes: Episodes, features_key: str | None, embedded: bool) -> Inputs:
    """positions [...] -> features [...,D] where they are the same in every episode, and otherwise pixels."""
    images = episodes.data.images
    if not (embedded and (method.frozen_backbone or method._overrides("embed"))):
        return PixelSource(images, method.image_size, method.device)
    used = episodes.used_images()
    embed = partial(_embed, method, None)
    features = embed_images(embed, images, used, method.image_size, method.device, features_key).to(method.device)
    rows = np.zeros(len(images), dtype=np.int64)
    rows[used] = np.arange(len(used))
    return lambda positions: features[rows[positions]]


def _embed(method: Method, state: object, images: Tensor) -> Tensor:
    return torch.as_tensor(method.embed(images, state))


def _score(method: Method, batch: EpisodeBatch, inputs: Inputs, adapts: bool) -> Tensor:
    support, query = inputs(batch.support), inputs(batch.query)
    if adapts:
        embed = partial(_embed, method, method.adapt(support[0].clone()))
        support, query = (embed_in_batches(embed, images[0])[None] for images in (support, query))
    # A copy, so that the tensor shares no storage with anything that holds query labels.
    labels = torch.tensor(batch.support_labels, device=method.device)
    return torch.as_tensor(method.classify(support, labels, query)).detach()


def _check_scores(scores: Tensor, batch: EpisodeBatch, label: str) -> None:
    expected = [*batch.query.shape, batch.ways]
    if list(scores.shape) != expected:
        raise InputError(
            f"{label}: the method returned scores of shape {list(scores.shape)}, not {expected} "
            "(episodes, queries, ways). predict must give a row for each query and a column for each class."
        )
    # argmax would turn either into class 0, and so into a plausible accuracy.
    if scores.isnan().any() or scores.isinf().all(dim=-1).any():
        raise InputError(f"{label}: the method returned scores that are NaN or all infinite. No result was stored.")
