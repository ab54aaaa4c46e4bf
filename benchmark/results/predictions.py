"""A method's answer to every query, as a result stores it."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsbench.results.packing import pack, pack_as, unpack

MOST_EPISODES = 1_000_000
MOST_IMAGES = 100_000_000  # in all the episodes of one result, repeats included

_CONFIDENCE_STEPS = (255, 127, 63, 31)

# Results on the same episodes have the same counts and true labels.
_unpack_shared = lru_cache(maxsize=256)(unpack)


@dataclass(frozen=True)
class Answers:
    """The queries in each episode [E], and every query's predicted label, true label and confidence [total]."""

    counts: NDArray[np.int64]
    predicted: NDArray[np.uint16]
    true: NDArray[np.uint16]
    confidence: NDArray[np.float32]

    @property
    def accuracy(self) -> float:
        """The mean of the episodes' accuracies, in percent."""
        return 100 * float(np.average(self.predicted == self.true, weights=np.repeat(1 / self.counts, self.counts)))


@dataclass(frozen=True)
class Predictions:
    """Packed arrays. Format 1 has `predicted` and `true`; format 2 has `mistakes` and `confidence`."""

    queries_per_episode: str
    predicted: str = ""
    true: str = ""  # in format 2, only where the episodes cannot be drawn again
    unscored: str = ""  # 1 for each query that does not count; empty if all do
    mistakes: str = ""  # 0 for a right answer, and otherwise 1 + the predicted label
    confidence: str = ""  # in steps above the lowest
    lowest_confidence: float = 0
    confidence_step: float = 0
    confidence_checksum: int = 0  # of its text, which few commands need to expand

    @classmethod
    def of(cls, answers: Answers, unscored: NDArray[np.bool_] | None, keep_true: bool, spare: int) -> Self:
        """Confidences get the finest step at which the arrays fit twice format 1's size, plus `spare` characters."""
        mistakes = pack(np.where(answers.predicted == answers.true, 0, answers.predicted.astype(np.uint32) + 1))
        true = pack(answers.true) if keep_true else ""
        room = 2 * (len(pack_as(answers.predicted)) + len(pack_as(answers.true))) + spare - len(mistakes) - len(true)
        lowest, highest = float(answers.confidence.min()), float(answers.confidence.max())
        for steps in _CONFIDENCE_STEPS:
            step = (highest - lowest) / steps
            confidence = pack(np.rint((answers.confidence - lowest) / (step or 1)))
            if len(confidence) <= room:
                break
        marks = "" if unscored is None else pack(unscored)
        return cls(
            pack(answers.counts), "", true, marks, mistakes, confidence, lowest, step, zlib.crc32(confidence.encode())
        )

    def counts(self, episodes: int) -> NDArray[np.int64]:
        """[E]: the queries in each episode."""
        counts = _unpack_shared(self.queries_per_episode, episodes, "episodes").astype(np.int64)
        if not counts.all():
            raise ValueError("an episode has no query")
        if counts.sum() > MOST_IMAGES:
            raise ValueError(f"it claims {counts.sum():,} queries, and the limit is {MOST_IMAGES:,}")
        return counts

    def hits(self, total: int) -> NDArray[np.bool_]:
        """[total]: whether each answer is right."""
        if self.mistakes:
            return unpack(self.mistakes, total, "queries") == 0
        return unpack(self.predicted, total, "queries") == self.true_labels(total)

    def wrong_labels(self, total: int) -> NDArray[np.int64]:
        """[total]: the predicted label, or -1 where it is right."""
        if self.mistakes:
            return unpack(self.mistakes, total, "queries").astype(np.int64) - 1
        return np.where(self.hits(total), -1, unpack(self.predicted, total, "queries").astype(np.int64))

    def true_labels(self, total: int) -> NDArray[np.unsignedinteger]:
        return _unpack_shared(self.true, total, "queries")

    def scored(self, total: int) -> NDArray[np.bool_]:
        """[total]: whether each query counts."""
        return _unpack_shared(self.unscored, total, "queries") == 0 if self.unscored else np.ones(total, dtype=bool)

    def confidences(self, total: int) -> NDArray[np.float64]:
        """[total]: the softmax of a query's scores, at its predicted label. NaN in format 1."""
        if not self.confidence:
            return np.full(total, np.nan)
        return (self.lowest_confidence + self.confidence_step * unpack(self.confidence, total, "queries")).clip(max=1)

    def check(self, total: int) -> None:
        """Raise ValueError for damage to the arrays that an accuracy does not need."""
        if zlib.crc32(self.confidence.encode()) != self.confidence_checksum:
            raise ValueError("the confidences do not match their checksum")
        if self.true:
            self.true_labels(total)


def episode_means(values: NDArray[np.bool_], counts: NDArray[np.int64], scored: NDArray[np.bool_] | None) -> NDArray:
    """values [total] -> their percentage in each episode [E], over the `scored` queries."""
    starts = np.cumsum(counts) - counts
    if scored is not None:
        values, counts = values & scored, np.add.reduceat(scored, starts, dtype=np.int32).astype(np.int64)
    if not counts.all():
        raise ValueError("an episode has no scored query")
    return 100.0 * np.add.reduceat(values, starts, dtype=np.int32) / counts
