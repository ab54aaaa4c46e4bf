"""Whose mean feature a method centres on, if it asks for the training classes'."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fsbench.core.cache import digest
from fsbench.core.lineage import Lineage
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.split import Split
from fsbench.results.record import OWN_TRAIN_CLASSES, SUPPORT


@dataclass(frozen=True)
class Centring:
    """Whose mean is subtracted: `--train-on`, else the tested dataset's train classes, else the support."""

    named: tuple[Dataset, ...]
    splits: tuple[Split, ...]  # of the `named`, or else of each tested dataset that has train classes

    @classmethod
    def on_their_own(cls, tested: Sequence[Dataset]) -> Self:
        return cls((), tuple(dataset.split("train") for dataset in tested if "train" in dataset.split_names))

    def splits_for(self, tested: Split | None) -> list[Split]:
        """None stands for images of no dataset."""
        return [split for split in self.splits if self.named or (tested and split.whole is tested.whole)]

    def describe(self, tested: Split | None) -> dict[str, str]:
        """As fields of `ModelInfo`."""
        splits = self.splits_for(tested)
        if not splits:
            return {"centred_on": SUPPORT}
        names = " + ".join(dataset.name for dataset in self.named)
        return {"centred_on": names or OWN_TRAIN_CLASSES, "centre_digest": digest([split.digest for split in splits])}

    def lineage(self, tested: Split | None) -> Lineage:
        return tuple(split.as_source("centring") for split in self.splits_for(tested))
