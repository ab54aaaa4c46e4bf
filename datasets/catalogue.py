"""The datasets that have names, with their official class splits."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fsbench.datasets.labelled import ClassGroups
from fsbench.datasets.readers.listing import SPLITS

PACKAGE = Path(__file__).parent

# The papers use smaller networks and other augmentations for characters than for photos.
Kind = Literal["photos", "characters"]

WORDNET = "wordnet"


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    vocabulary: str  # datasets that share one mean the same thing by a class name
    split_file: str | None = None
    kind: Kind = "photos"
    stored_as: tuple[str, ...] = ()  # other names that its file or folder may have
    embedded: bool = False
    partition: str | None = None  # use only this part of the source's images
    rotations: bool = False  # each quarter turn of a class is a further class
    inverted: bool = False
    grouped_by: Literal["alphabet", "wordnet"] | None = None  # for Meta-Dataset's sampler

    @cached_property
    def official(self) -> dict[str, Any] | None:
        """{"classes": names by split, "images": counts by split}, where a split is published."""
        if self.split_file is None:
            return None
        return _split_document(self.split_file)

    @cached_property
    def split_of_class(self) -> dict[str, str]:
        classes = self.official["classes"] if self.official else {}
        return {name: split for split in SPLITS for name in classes.get(split, ())}

    def groups(self, split: str) -> ClassGroups | None:
        if self.grouped_by == "wordnet":
            return ClassGroups(tuple(map(frozenset, _split_document("imagenet_md_groups")[split].values())), whole=True)
        if self.grouped_by is None:
            return None
        alphabets: dict[str, set[str]] = {}
        for name in self.split_of_class:
            alphabets.setdefault(name.rpartition("-")[0], set()).add(name)
        return ClassGroups(tuple(map(frozenset, alphabets.values())), whole=False)

    @property
    def variant(self) -> str:
        changes = {"rotations": self.rotations, "inverted": self.inverted, "test images": self.partition}
        return ", ".join(change for change, applies in changes.items() if applies)


def _split_document(name: str) -> dict[str, Any]:
    return dict(json.loads((PACKAGE / "splits" / f"{name}.json").read_text(encoding="utf-8")))


_ENTRIES = (
    Entry("glyphs", "Characters in 16 typefaces", "unicode", kind="characters", embedded=True),
    Entry("digits", "scikit-learn's handwritten digits", "digits", kind="characters", embedded=True),
    Entry("mini-imagenet", "miniImageNet, Ravi and Larochelle's split", WORDNET, "mini_imagenet"),
    Entry("cifar-fs", "CIFAR-100, Bertinetto's split", "cifar100", "cifar_fs", stored_as=("cifar100",)),
    Entry("cub", "CUB-200-2011 birds, Meta-Dataset's split", "cub", "cub_md"),
    Entry("aircraft", "FGVC-Aircraft, Meta-Dataset's split", "aircraft", "aircraft_md"),
    Entry("imagenet-pool", "A sample of ImageNet-1k, split as ImageNet-964", WORDNET, "imagenet_964"),
    Entry(
        "imagenet-md",
        "ImageNet-1k, Meta-Dataset's split",
        WORDNET,
        "imagenet_md",
        stored_as=("imagenet",),
        grouped_by="wordnet",
    ),
    Entry("tiny-imagenet", "Tiny ImageNet, Meta-Dataset's ImageNet split", WORDNET, "imagenet_md"),
    Entry(
        "omniglot",
        "Omniglot, Vinyals's split, with rotations",
        "omniglot",
        "omniglot_vinyals",
        kind="characters",
        rotations=True,
    ),
    Entry(
        "omniglot-md",
        "Omniglot, Meta-Dataset's split, white on black",
        "omniglot",
        "omniglot_md",
        kind="characters",
        stored_as=("omniglot",),
        inverted=True,
        grouped_by="alphabet",
    ),
    Entry("omniglot-runs", "The images of Omniglot's one-shot runs, pooled", "omniglot-runs", kind="characters"),
    Entry("dtd", "Describable Textures, Meta-Dataset's split", "dtd", "dtd_md"),
    Entry("quickdraw", "Quick, Draw!, Meta-Dataset's split", "quickdraw", "quickdraw_md", kind="characters"),
    Entry("vgg-flower", "Oxford 102 Flowers, Meta-Dataset's split", "vgg-flower", "vgg_flower_md"),
    Entry("traffic-sign", "GTSRB traffic signs", "traffic-sign", "traffic_sign_md"),
    Entry("mnist", "MNIST's test images", "digits", "mnist", kind="characters", partition="test"),
    Entry("cifar10", "CIFAR-10's test images", "cifar10", "cifar10", partition="test"),
    Entry("cifar100", "CIFAR-100's test images", "cifar100", "cifar100", stored_as=("cifar-fs",), partition="test"),
)
CATALOGUE = {entry.name: entry for entry in _ENTRIES}
