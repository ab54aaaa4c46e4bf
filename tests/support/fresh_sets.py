"""Fresh test sets on which two methods are equal by symmetry, to count false verdicts and covering intervals.

Each method is a nearest-mean classifier on its own half of an image's features.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.stats.intervals import ALPHA, IMAGES, difference, half_width, interval
from fsbench.stats.jackknife import variances
from fsbench.storage.predictions import episode_means, pack
from fsbench.storage.sampling import Draws, Sampling

UNEQUAL = [12, 14, 16, 20, 25, 30, 40, 60, 100, 200] * 2  # the sizes of 20 classes

_WIDTH = 16
_SEPARATION = 0.7  # of the classes' means, against noise of 1


@dataclass(frozen=True)
class Rates:
    """In percent. The `naive` ones are over episodes."""

    false_verdicts: float
    coverage: float
    naive_false_verdicts: float
    naive_coverage: float


def gaussian(sizes, scope):
    """-> a function from a generator to both halves' features [2,images,W]. Over images, the classes stay."""
    kept = np.random.default_rng(0).normal(0, _SEPARATION, (1, len(sizes), _WIDTH))

    def draw(generator):
        means = kept if scope == IMAGES else generator.normal(0, _SEPARATION, (2, len(sizes), _WIDTH))
        return means.repeat(sizes, axis=1) + generator.standard_normal((2, sum(sizes), _WIDTH))

    return draw


def rates(draw, sizes, scope, sets, sampler=None, episodes=500, episode_seeds=50, seeds=1, train=0):
    """Coverage is of the first method's mean accuracy over all the sets.

    With `seeds`, each run drops some features. A verdict is on new runs every time, and an accuracy on the same ones.
    Under all-way, `train` of each class's images are its train images.
    """
    generator, sampler, found = np.random.default_rng(1), sampler or FixedSampler(), []
    for number in range(sets):
        batches, draws = _episodes(tuple(sizes), sampler, episodes, number * episode_seeds // sets, train)
        counts, scored, halves = np.bincount(draws.query_episodes), np.ones(len(draws.query), bool), draw(generator)
        hits = [_runs(half, batches, seeds, generator) for half in halves]
        kept = hits[0] if seeds == 1 else _runs(halves[0], batches, seeds, np.random.default_rng(0))
        naive = difference(*(np.stack([episode_means(run, counts, None) for run in runs]) for runs in hits))
        paired = naive.over(scope, variances(draws, 100 * (hits[0].mean(axis=0) - hits[1].mean(axis=0)), scored))
        accuracy = np.mean([episode_means(run, counts, None) for run in kept])
        own = variances(draws, 100 * kept.mean(axis=0), scored)
        found.append(
            (accuracy, paired.p_value, interval(own, scope), naive.p_value, half_width(own.episodes, episodes - 1))
        )
    accuracies, p_values, widths, naive_p_values, naive_widths = np.array(found).T
    errors = abs(accuracies - accuracies.mean())
    outcomes = p_values < ALPHA, errors <= widths, naive_p_values < ALPHA, errors <= naive_widths
    return Rates(*(100 * outcome.mean() for outcome in outcomes))


@lru_cache(maxsize=1)
def _episodes(sizes, sampler, count, seed, train):
    classes = Sampling(
        len(sizes), pack(sizes), "", pool_sizes=pack([(size - train, train, 0) for size in sizes] if train else [])
    )
    batches = list(type(sampler)(**vars(sampler) | {"seed": seed}).batches(classes, count, count))
    return batches, replace(Draws.of(classes.sizes, batches), support_share=sampler.support_share(classes))


def _runs(features, batches, seeds, generator):
    """-> hits [seeds,total]."""
    seen = [slice(None) if seeds == 1 else generator.permutation(features.shape[1])[2:] for _ in range(seeds)]
    return np.stack([_hits(features[:, columns].astype(np.float32), batches) for columns in seen])


def _hits(features, batches):
    found = []
    for batch in batches:
        members = (batch.support_labels[:, None] == np.arange(batch.ways)[:, None]).astype(np.float32)  # [E,N,S]
        means = members @ features[batch.support] / members.sum(axis=2, keepdims=True)
        scores = 2 * features[batch.query] @ means.transpose(0, 2, 1) - (means**2).sum(axis=2)[:, None]
        found.append((scores.argmax(axis=2) == batch.query_labels).ravel())
    return np.concatenate(found)
