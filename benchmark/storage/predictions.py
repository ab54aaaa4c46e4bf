"""A method's answer to every query, as a result stores it.

An array of whole numbers is text: base64 of zlib of little-endian integers. zlib's checksum exposes damage.
"""

import base64
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

MOST_IMAGES = 100_000_000  # in all the episodes of one result, repeats included
_CONFIDENCE_STEPS = 255
_WIDTHS = {"u1": 1, "u2": 2, "u4": 4}


def pack(values: ArrayLike) -> str:
    """In the narrowest type that holds them, which is named before a colon."""
    array = np.asarray(values)
    kind = np.min_scalar_type(int(array.max(initial=0))).str[1:]
    return f"{kind}:{base64.b64encode(zlib.compress(array.astype(f'<{kind}').tobytes())).decode()}"


def unpack(text: str, count: int, counted: str) -> NDArray[np.unsignedinteger]:
    """Exactly `count` values, one for each of the `counted`. No more is ever expanded. The array is read-only."""
    kind, _, encoded = text.rpartition(":")
    if kind not in _WIDTHS:
        raise ValueError("an array has an unknown type")
    size, stream = count * _WIDTHS[kind], zlib.decompressobj()
    try:
        expanded = stream.decompress(base64.b64decode(encoded), size + 1)
    except zlib.error as error:
        raise ValueError(f"an array cannot be expanded ({error})") from error
    if len(expanded) != size or not stream.eof:
        raise ValueError(f"an array does not match the number of {counted}")
    return np.frombuffer(expanded, dtype=f"<{kind}")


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
    """Packed arrays."""

    queries_per_episode: str
    mistakes: str  # 0 for a right answer, and otherwise 1 + the predicted label
    true: str = ""  # only where the episodes cannot be drawn again
    unscored: str = ""  # 1 for each query that does not count; empty if all do
    confidence: str = ""  # in steps above the lowest
    lowest_confidence: float = 0
    confidence_step: float = 0
    confidence_checksum: int = 0  # of its text, which few commands need to expand

    @classmethod
    def of(cls, answers: Answers, unscored: NDArray[np.bool_] | None, keep_true: bool) -> Self:
        lowest = float(answers.confidence.min())
        step = (float(answers.confidence.max()) - lowest) / _CONFIDENCE_STEPS
        confidence = pack(np.rint((answers.confidence - lowest) / (step or 1)))
        return cls(
            pack(answers.counts),
            pack_mistakes(answers.predicted, answers.true),
            pack(answers.true) if keep_true else "",
            "" if unscored is None else pack(unscored),
            confidence,
            lowest,
            step,
            zlib.crc32(confidence.encode()),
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
        return unpack(self.mistakes, total, "queries") == 0

    def wrong_labels(self, total: int) -> NDArray[np.int64]:
        """[total]: the predicted label, or -1 where it is right."""
        return unpack(self.mistakes, total, "queries").astype(np.int64) - 1

    def true_labels(self, total: int) -> NDArray[np.unsignedinteger]:
        return _unpack_shared(self.true, total, "queries")

    def scored(self, total: int) -> NDArray[np.bool_]:
        """[total]: whether each query counts."""
        return _unpack_shared(self.unscored, total, "queries") == 0 if self.unscored else np.ones(total, dtype=bool)

    def confidences(self, total: int) -> NDArray[np.float64]:
        """[total]: the softmax of a query's scores, at its predicted label. NaN if it was not stored."""
        if not self.confidence:
            return np.full(total, np.nan)
        return (self.lowest_confidence + self.confidence_step * unpack(self.confidence, total, "queries")).clip(max=1)

    def check(self, total: int) -> None:
        """Raise ValueError for damage to the arrays that an accuracy does not need."""
        if zlib.crc32(self.confidence.encode()) != self.confidence_checksum:
            raise ValueError("the confidences do not match their checksum")
        if self.true:
            self.true_labels(total)


def pack_mistakes(predicted: NDArray[np.unsignedinteger], true: NDArray[np.unsignedinteger]) -> str:
    return pack(np.where(predicted == true, 0, predicted.astype(np.uint32) + 1))


def episode_means(values: NDArray[np.bool_], counts: NDArray[np.int64], scored: NDArray[np.bool_] | None) -> NDArray:
    """values [total] -> their percentage in each episode [E], over the `scored` queries."""
    starts = np.cumsum(counts) - counts
    if scored is not None:
        values, counts = values & scored, np.add.reduceat(scored, starts, dtype=np.int32).astype(np.int64)
    if not counts.all():
        raise ValueError("an episode has no scored query")
    return 100.0 * np.add.reduceat(values, starts, dtype=np.int32) / counts
