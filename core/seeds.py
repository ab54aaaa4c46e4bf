"""Randomness that depends on counters alone, so that it is the same on every machine and version."""

import hashlib
import json

import numpy as np
from numpy.typing import ArrayLike, NDArray


def derive_seed(*parts: int | str) -> int:
    """An independent 63-bit seed for each combination of `parts`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "little") >> 1


def splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's next output for each state (Steele, Lea and Flood, 2014)."""
    mixed = state + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def counter_hash(*counters: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each combination of the counters, which broadcast against each other."""
    state = np.zeros(1, dtype=np.uint64)
    for counter in counters:
        state = splitmix64(state ^ np.asarray(counter, dtype=np.uint64))
    return state


def uniform(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Each value's top 53 bits as a number in [0, 1)."""
    return (bits >> np.uint64(11)) / 2.0**53


def draw_distinct(bits: NDArray[np.uint64], population: ArrayLike) -> NDArray[np.int64]:
    """bits [..., K], population [...] -> K distinct values below each population, in random order.

    These are the first K steps of a Fisher-Yates shuffle. Each pick is traced back through the
    earlier swaps, so the population is never laid out, and a longer draw extends a shorter one.
    Where K exceeds a population, only that many values are meaningful.
    """
    steps = np.arange(bits.shape[-1])
    remaining = (np.asarray(population)[..., None] - steps).clip(min=1)
    swaps = steps + (bits % remaining.astype(np.uint64)).astype(np.int64)
    picks = swaps.copy()
    for step in reversed(range(len(steps) - 1)):
        later = picks[..., step + 1 :]
        later[later == swaps[..., step, None]] = step
    return picks
