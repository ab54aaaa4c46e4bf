"""Timing two programs against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Race:
    """Each pair is fsbench's and then the peer's."""

    work: str
    seconds: list[tuple[float, float]]  # for each round
    accuracies: tuple[float, float]
    agrees: bool

    def record(self) -> dict[str, Any]:
        ratios = [theirs / ours for ours, theirs in self.seconds]
        ours, theirs = map(statistics.median, zip(*self.seconds, strict=True))
        return {
            "work": self.work,
            "fsbench (s)": ours,
            "peer (s)": theirs,
            "ratio": statistics.median(ratios),
            "least": min(ratios),
            "most": max(ratios),
            "accuracy": self.accuracies[0],
            "peer's": self.accuracies[1],
            "agree": self.agrees,
        }


def in_turns(
    ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int, scale: float = 1.0
) -> tuple[list[tuple[float, float]], Any, Any]:
    """Each round's seconds, and the last round's values. The peer's time on a sample is multiplied by `scale`."""
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        our_value = ours()
        between = time.perf_counter()
        their_value = theirs()
        seconds.append((between - started, scale * (time.perf_counter() - between)))
    return seconds, our_value, their_value
