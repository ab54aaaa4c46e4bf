"""Tasks that a sampler draws from groups of images: true classes, or CACTUs's k-means clusters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor

from fsbench.core.errors import InputError
from fsbench.core.seeds import derive_seed
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.parallel import own_share
from fsbench.methods.toolkit.settings import VariableTaskShape
from fsbench.methods.toolkit.tasks.combining import OneOf

Fetch = Callable[[NDArray[np.int64]], Tensor]
_ATTEMPTS = 10


@dataclass(frozen=True)
class LabelledTasks:
    """Groups of `sizes` [C] lie one after another; `fetch` turns positions into images or features."""

    sizes: NDArray[np.int64]
    fetch: Fetch

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        sampler = FixedSampler(ways, shots, math.ceil(queries / ways), seed=int(torch.randint(2**62, ())))
        episodes = sampler.draw(self.sizes, 0, count)
        return TaskBatch(
            self.fetch(episodes.support),
            torch.from_numpy(episodes.support_labels),
            self.fetch(episodes.query[:, :queries]),
            torch.from_numpy(episodes.query_labels[:, :queries]),
        )


@dataclass(frozen=True)
class VariableTasks:
    data: LabelledImages
    sampler: MetaDatasetSampler
    fetch: Fetch

    @classmethod
    def of(cls, data: LabelledImages, shape: VariableTaskShape, fetch: Fetch) -> Self:
        return cls(data, MetaDatasetSampler(*shape.train_limits), fetch)

    def draw(self) -> TaskBatch:
        """One task."""
        return self.make(*self.choose())

    def draw_share(self, count: int) -> list[TaskBatch]:
        """Of `count` tasks, those that fall to this process."""
        choices = [self.choose() for _ in range(count)]
        return [self.make(*choices[number]) for number in own_share(count)]

    def choose(self) -> tuple[int, int]:
        """All that is random in a task: its dataset's number, and a seed."""
        return int(torch.randint(len(self.data.parts), ())), int(torch.randint(2**62, ()))

    def make(self, dataset: int, seed: int) -> TaskBatch:
        parts = self.data.parts
        start = sum(map(len, parts[:dataset]))
        episode = replace(self.sampler, seed=seed).draw(parts[dataset], 0)
        return TaskBatch(
            self.fetch(start + episode.support),
            torch.from_numpy(episode.support_labels),
            self.fetch(start + episode.query),
            torch.from_numpy(episode.query_labels),
        )


def k_means(vectors: NDArray[np.floating], clusters: int, seed: int, minibatch: bool = False) -> NDArray[np.int64]:
    """Each vector's cluster, from a k-means++ start."""
    from sklearn.cluster import KMeans, MiniBatchKMeans  # slow to import, and scoring does not need it

    options = {"n_clusters": clusters, "n_init": 1, "random_state": seed % 2**32}
    model = MiniBatchKMeans(batch_size=2048, max_iter=3, **options) if minibatch else KMeans(**options)
    # With more threads the sums depend on their timing, and so would the trained weights.
    with threadpool_limits(2, user_api="openmp"):
        return np.asarray(model.fit_predict(vectors), dtype=np.int64)


def partition(
    embeddings: NDArray[np.floating],
    number: int,
    *,
    clusters: int,
    min_size: int,
    min_usable: int,
    seed: int,
    minibatch: bool,
) -> NDArray[np.int64]:
    """Partition 0 clusters the embeddings as they are; the others weight each dimension at random.

    Where mini-batches leave too many clusters small, full k-means takes over.
    """
    scale = np.random.default_rng(derive_seed(seed, "scale", number)).random(embeddings.shape[1], dtype=np.float32)
    scaled = embeddings * scale if number else embeddings
    for in_batches, attempt in product([True, False] if minibatch else [False], range(_ATTEMPTS)):
        labels = k_means(scaled, clusters, derive_seed(seed, "k-means", number, attempt), in_batches)
        if (np.bincount(labels) >= min_size).sum() >= min_usable:
            return labels
    raise InputError(
        f"In {_ATTEMPTS} tries, k-means never gave {min_usable} of {clusters} clusters the {min_size} images that a "
        "task needs. Lower `clusters`, or the queries in a training task, with --set."
    )


def clustered_tasks(partitions: Sequence[NDArray[np.int64]], min_size: int, fetch: Fetch) -> OneOf:
    """`partitions` gives each image's cluster. Clusters below `min_size` are dropped."""

    def tasks(labels: NDArray[np.int64]) -> LabelledTasks:
        sizes = np.bincount(labels)
        order = np.argsort(labels, kind="stable")
        members = order[sizes[labels[order]] >= min_size]
        return LabelledTasks(sizes[sizes >= min_size], lambda places: fetch(members[places]))

    return OneOf([tasks(labels) for labels in partitions])
