"""CACTUs's pseudo-tasks: classes are k-means clusters, from one of many partitions of an embedding."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fsbench.core.errors import InputError
from fsbench.core.seeds import derive_seed
from fsbench.methods.toolkit.tasks.combining import OneOf
from fsbench.methods.toolkit.tasks.labelled import Fetch, LabelledTasks

_ATTEMPTS = 10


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
