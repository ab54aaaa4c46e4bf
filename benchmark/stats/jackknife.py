"""How much a mean over episodes would vary with new images, or with new classes. docs/fairness.md derives it.

For most samplers this is an infinitesimal jackknife: the sum of each image's, or each class's, squared influence on
the mean, less the part of that sum that is only the sampler's noise.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fsbench.storage.sampling import Draws

Floats = NDArray[np.float64]
# Images or classes that appear this often on average would all have appeared, had they been eligible.
_SATURATING_APPEARANCES = 10


@dataclass(frozen=True)
class Variances:
    """Of the mean. `images` and `classes` are what those scopes add to `episodes`."""

    episodes: float
    images: float
    classes: float | None  # None if every episode holds the same classes
    class_count: int
    episode_count: int
    queries: tuple[float, int] = (0.0, 1)  # where all episodes share them, what those add, and its degrees of freedom


def variances(draws: Draws, values: Floats, scored: NDArray[np.bool_]) -> Variances:
    """`values` [total] are the queries' hits, or the differences of two methods' hits. It needs two episodes."""
    count, episodes = len(draws.ways), draws.query_episodes
    weights = scored / (count * np.bincount(episodes, scored))[episodes]  # of each query in the mean
    means: Floats = np.bincount(episodes, count * weights * values).astype(np.float64)  # [E]
    over_episodes = float(means.var(ddof=1)) / count
    if draws.support_share is not None:
        return _crossed(draws, values, scored, over_episodes)
    if np.ptp(draws.ways) or np.ptp(draws.slot_shots):
        means = _less_shapes(draws, means)
    # Few episodes or large support sets make the whole estimate noisy. The queries' share is precise, and is the least.
    images = max(_over_images(draws, values, weights, None), _over_images(draws, values, weights, means))
    class_count, classes = _over_classes(draws, means)
    return Variances(over_episodes, images, None if classes is None else max(classes, images), class_count, count)


def _crossed(draws: Draws, values: Floats, scored: NDArray[np.bool_], over_episodes: float) -> Variances:
    """Every draw of the support meets every test image, so this is a two-way analysis of variance in each class."""
    count, share = len(draws.ways), draws.support_share or 0
    images = draws.query[scored].reshape(count, -1)
    table = np.take_along_axis(values[scored].reshape(count, -1), images.argsort(axis=1), axis=1)  # [E,n]
    _, firsts, classes, sizes = np.unique(
        draws.classes_of(np.sort(images[0])), return_index=True, return_inverse=True, return_counts=True
    )
    # A class's one image cannot be told from the class, so it is compared with all the images.
    centres = np.where(sizes > 1, np.add.reduceat(table, firsts, axis=1) / sizes, table.mean(axis=1, keepdims=True))
    deviations, weights = table - centres[:, classes], (sizes / (sizes - 1).clip(min=1))[classes] / len(classes) ** 2
    residual = float(weights @ deviations.var(axis=0, ddof=1))  # of one draw's mean
    of_queries = float(weights @ deviations.mean(axis=0) ** 2) - residual / count  # `over_episodes` has the rest
    # Draws from one pool share a part of their luck, which is the larger the more of the pool each one holds.
    of_pool = max(0.0, count * over_episodes - residual) * share / (1 - share) if share < 1 else 0.0
    degrees = max(1, len(classes) - int((sizes > 1).sum()))
    return Variances(over_episodes, of_pool, None, len(sizes), count, (max(0.0, of_queries), degrees))


def _less_shapes(draws: Draws, means: Floats) -> Floats:
    """The episodes' means [E], less what their ways and shots explain, which is no image's or class's doing."""
    shots = [
        np.bincount(draws.slot_episodes, part) / draws.ways for part in (np.log(draws.slot_shots), 1 / draws.slot_shots)
    ]
    shapes = np.column_stack([np.ones(len(means)), np.log(draws.ways), *shots])
    slopes, _, rank, _ = np.linalg.lstsq(shapes, means, rcond=None)
    if len(means) <= 2 * rank:
        return means
    return (means - shapes @ slopes) * np.sqrt((len(means) - 1) / (len(means) - rank))


def _over_images(draws: Draws, values: Floats, weights: Floats, means: Floats | None) -> float:
    """Without the episodes' `means`, only what the images do as queries."""
    slot_classes, shots, size = draws.slot_classes, draws.slot_shots, len(draws.sizes)

    def centred(found: Floats, weights: NDArray[np.number], classes: NDArray[np.int32]) -> Floats:
        totals = np.bincount(classes, weights)
        return found - (np.bincount(classes, weights * found) / np.where(totals, totals, 1))[classes]

    # Each appearance of an image gives a term. The support images of a slot share theirs.
    support = np.zeros(len(shots))
    if means is not None:
        support = centred(means[draws.slot_episodes], shots, slot_classes) / len(means)
    query = centred(values, weights, draws.query_classes) * weights
    used, support_places, query_places = draws.used
    by_image = np.bincount(support_places, support[draws.support_slots], len(used))
    by_image += np.bincount(query_places, query, len(used))
    by_slot = shots * support + np.bincount(draws.query_slots, query, len(shots))

    used_classes, pools, mean_shots = _pools(draws)
    squares = np.bincount(used_classes, by_image**2, size) - np.bincount(draws.query_classes, query**2, size)
    excess = squares + np.bincount(slot_classes, by_slot**2 / pools[slot_classes] - shots * support**2, size)
    spare = pools if means is None else pools - mean_shots
    return max(0.0, float(excess @ (pools / (pools - 1).clip(min=1) * (pools / spare.clip(min=1)) ** 2)))


@lru_cache(maxsize=1)  # a table tests a whole column on the same draws
def _pools(draws: Draws) -> tuple[NDArray[np.int64], Floats, Floats]:
    """The class of each used image; and for each class [C], the images that it drew from and its mean shots."""
    size, used_classes = len(draws.sizes), draws.classes_of(draws.used[0])
    support = np.bincount(draws.slot_classes, draws.slot_shots, size).astype(np.float64)
    appearances = support + np.bincount(draws.query_classes, minlength=size)
    pools = _pool(np.bincount(used_classes, minlength=size), appearances, draws.sizes)
    return used_classes, pools, support / np.bincount(draws.slot_classes, minlength=size).clip(min=1)


def _over_classes(draws: Draws, means: Floats) -> tuple[int, float | None]:
    slots = np.bincount(draws.slot_classes)
    used = int(np.count_nonzero(slots))
    if used == draws.ways.min():
        return used, None
    pool = int(_pool(np.array(used), slots.sum(), np.array(len(draws.sizes))))
    terms = (means - means.mean()) / len(means)  # of each class in an episode
    by_class = np.bincount(draws.slot_classes, terms[draws.slot_episodes])
    excess = by_class @ by_class - by_class.sum() ** 2 / pool - (draws.ways * (1 - draws.ways / pool)) @ terms**2
    return pool, max(0.0, float(excess * (pool - 1) / pool * (pool / (pool - draws.ways.mean())) ** 2))


def _pool(used: NDArray[np.number], appearances: NDArray[np.number], available: NDArray[np.int64]) -> Floats:
    """How many were drawn from. An episode file may keep to a part of its split."""
    return np.where(appearances >= _SATURATING_APPEARANCES * used, used, available).astype(np.float64)
