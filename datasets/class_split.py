"""A seeded division of a user's classes into train, val and test."""

from collections.abc import Iterable
from dataclasses import dataclass

from fsbench.core.errors import InputError
from fsbench.core.seeds import derive_seed
from fsbench.datasets.readers.listing import SPLITS


@dataclass(frozen=True)
class ClassSplit:
    shares: tuple[float, ...]  # of train, val and test, in any unit
    seed: int

    def __str__(self) -> str:
        return f"classes split {'/'.join(f'{share:g}' for share in self.shares)} with seed {self.seed}"

    def assign(self, class_names: Iterable[str], dataset: str) -> dict[str, str]:
        """By name, so that adding images moves no class."""
        names = sorted(set(class_names), key=lambda name: derive_seed("class split", self.seed, name))
        exact = [len(names) * share / sum(self.shares) for share in self.shares]
        counts = [int(count) for count in exact]
        by_remainder = sorted(range(len(exact)), key=lambda place: counts[place] - exact[place])
        for place in by_remainder[: len(names) - sum(counts)]:
            counts[place] += 1
        for split, share, count in zip(SPLITS, self.shares, counts, strict=True):
            if share and not count:
                raise InputError(f"--class-split leaves no {split} class among the {len(names)} of {dataset}.")
        splits = [split for split, count in zip(SPLITS, counts, strict=True) for _ in range(count)]
        return dict(zip(names, splits, strict=True))
