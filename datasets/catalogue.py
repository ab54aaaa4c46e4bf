"""The datasets that have names."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fsbench.core.names import squeezed
from fsbench.datasets.labelled import ClassGroups

PACKAGE = Path(__file__).parent

# The papers use smaller networks and other augmentations for characters than for photos.
Kind = Literal["photos", "characters"]
IMAGE_KINDS: dict[str, Kind] = {"photos": "photos", "drawings": "characters"}  # by the words of --image-kind

WORDNET = "wordnet"
SPLITS, ALL_SPLITS = ("train", "val", "test"), "all"


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    vocabulary: str  # datasets that share one mean the same thing by a class name
    split_file: str | None = None
    kind: Kind = "photos"
    stored_as: tuple[str, ...] = ()  # other names that its file or folder may have
    embedded: bool = False
    cropped_as: str = ""  # another name of a copy that is cropped already
    unlike_papers: str = ""  # how it differs from the data of the papers' tables
    partition: str | None = None  # use only this part of the source's images
    rotations: bool = False  # each quarter turn of a class is a further class
    inverted: bool = False
    cropped: bool = False  # to the boxes in the official archive
    numbered: bool = False  # a class's leading number identifies it, whatever its name
    original_sides: tuple[int, int] | None = None  # the range of the official images' median longer side
    misspellings: tuple[tuple[str, str], ...] = ()  # that a well-known copy has, each with its class
    most_per_class: int | None = None  # of the rows in each class's array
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

    @cached_property
    def excluded_files(self) -> frozenset[str]:
        """Meta-Dataset drops the ImageNet files that CUB and Caltech also have."""
        return frozenset(self.official.get("excluded_files", ()) if self.official and self.grouped_by else ())

    def official_name(self, label: str) -> str | None:
        """The class that a label spells, as `F-16A_B` does `F-16A/B`, and `00012` does `12.Priority road`."""
        if label in self.split_of_class:
            return label
        number = re.match(r"\d+(?=$|\D)", label) if self.numbered else None
        return self._spellings.get(f"#{int(number[0])}" if number else squeezed(label))

    @cached_property
    def _spellings(self) -> dict[str, str | None]:
        """A spelling that fits two classes stands for neither."""
        spellings: dict[str, str | None] = {}
        for name in self.split_of_class:
            number, dot, rest = name.partition(".")
            forms = {squeezed(name), *((f"#{int(number)}", squeezed(rest)) if dot and number.isdecimal() else ())}
            spellings |= {form: None if form in spellings else name for form in forms}
        return spellings | dict(self.misspellings)

    def groups(self, split: str) -> ClassGroups | None:
        if self.grouped_by == "wordnet":
            listed = _split_document("imagenet_md_groups")
            parts = SPLITS if split == ALL_SPLITS else [split]
            return ClassGroups(tuple(frozenset(group) for part in parts for group in listed[part].values()), whole=True)
        if self.grouped_by is None:
            return None
        alphabets: dict[str, set[str]] = {}
        for name in self.split_of_class:
            alphabets.setdefault(name.rpartition("-")[0], set()).add(name)
        return ClassGroups(tuple(map(frozenset, alphabets.values())), whole=False)

    @property
    def variant(self) -> str:
        changes = {"rotations": self.rotations, "inverted": self.inverted, "test images": self.partition == "test"}
        return ", ".join(change for change, applies in changes.items() if applies)


def _split_document(name: str) -> dict[str, Any]:
    return dict(json.loads((PACKAGE / "splits" / f"{name}.json").read_text(encoding="utf-8")))


_CUB = Entry(
    "cub",
    "CUB-200-2011 birds, Meta-Dataset's split",
    "cub",
    "cub_md",
    stored_as=("cub", "cub-200-2011", "cubirds200"),
    original_sides=(450, 500),
)
_AIRCRAFT = Entry(
    "aircraft",
    "FGVC-Aircraft less its banner, Meta-Dataset's split",
    "aircraft",
    "aircraft_md",
    stored_as=("aircraft", "fgvc-aircraft-2013b", "fgvc-aircraft"),
    original_sides=(800, 1600),
)
_IMAGENET = Entry(
    "imagenet-1k",
    "ImageNet-1k, all for training",
    WORDNET,
    "imagenet_1k",
    stored_as=("imagenet-1k", "imagenet", "ilsvrc2012", "ilsvrc", "ilsvrc2012-img-train"),
    partition="train",
    original_sides=(450, 500),
)
_OMNIGLOT = Entry(
    "omniglot",
    "Omniglot, Vinyals's split, with rotations",
    "omniglot",
    "omniglot_vinyals",
    kind="characters",
    stored_as=("omniglot", "omniglot-py"),
    rotations=True,
    original_sides=(105, 105),
)
_MSCOCO = Entry(
    "mscoco",
    "COCO 2017's objects, Meta-Dataset's crops and split",
    "coco",
    "mscoco_md",
    stored_as=("mscoco", "coco", "coco2017"),
    cropped=True,
)
_CIFAR_100 = ("cifar100", "cifar-fs", "cifar-100-python")
_HUB_CIFAR_MISSPELLINGS = (("cra", "crab"),)

_ENTRIES = (
    Entry("glyphs", "Characters in 16 typefaces", "unicode", kind="characters", embedded=True),
    Entry("digits", "scikit-learn's handwritten digits", "digits", kind="characters", embedded=True),
    Entry(
        "mini-imagenet",
        "miniImageNet, Ravi and Larochelle's split",
        WORDNET,
        "mini_imagenet",
        stored_as=("mini-imagenet--ravi",),
        original_sides=(450, 500),
    ),
    Entry(
        "cifar-fs",
        "CIFAR-100, Bertinetto's split",
        "cifar100",
        "cifar_fs",
        stored_as=_CIFAR_100,
        misspellings=_HUB_CIFAR_MISSPELLINGS,
        original_sides=(32, 32),
    ),
    _CUB,
    replace(_CUB, name="cub-chen", summary="CUB, Chen et al.'s 100/50/50 split", split_file="cub_100_50_50"),
    replace(
        _CUB,
        name="cub-frn",
        summary="CUB, FRN's and CAML's 100/50/50 split",
        split_file="cub_100_50_50_frn",
        stored_as=(*_CUB.stored_as, "cub-fewshot-raw"),
    ),
    replace(
        _CUB,
        name="cub-frn-cropped",
        summary="The same, cropped to the bird",
        split_file="cub_100_50_50_frn",
        cropped=True,
        cropped_as="cub-fewshot-cropped",
        original_sides=None,
    ),
    _AIRCRAFT,
    replace(
        _AIRCRAFT,
        name="aircraft-md",
        summary="The same, cropped to the aircraft as in Meta-Dataset",
        cropped=True,
        original_sides=None,
    ),
    Entry("meta-inat", "Meta-iNat: iNaturalist 2017 species", "inaturalist", "meta_inat", original_sides=(84, 84)),
    _IMAGENET,
    replace(
        _IMAGENET,
        name="imagenet-964",
        summary="ImageNet-1k, with miniImageNet's val and test classes held out",
        split_file="imagenet_964",
    ),
    replace(
        _IMAGENET,
        name="imagenet-md",
        summary="ImageNet-1k, Meta-Dataset's split",
        split_file="imagenet_md",
        grouped_by="wordnet",
    ),
    Entry(
        "imagenet-pool",
        "A sample of ImageNet-1k, split as ImageNet-964",
        WORDNET,
        "imagenet_964",
        original_sides=(450, 500),
    ),
    Entry(
        "tiny-imagenet",
        "Tiny ImageNet, Meta-Dataset's ImageNet split",
        WORDNET,
        "imagenet_md",
        stored_as=("tiny-imagenet-200",),
        original_sides=(450, 500),
    ),
    _OMNIGLOT,
    replace(
        _OMNIGLOT,
        name="omniglot-md",
        summary="Omniglot, Meta-Dataset's split, white on black",
        split_file="omniglot_md",
        rotations=False,
        inverted=True,
        grouped_by="alphabet",
    ),
    Entry("omniglot-runs", "The images of Omniglot's one-shot runs, pooled", "omniglot-runs", kind="characters"),
    Entry(
        "dtd",
        "Describable Textures, Meta-Dataset's split",
        "dtd",
        "dtd_md",
        stored_as=("describable-textures",),
        original_sides=(300, 800),
    ),
    Entry(
        "quickdraw",
        "Quick, Draw!, Meta-Dataset's split",
        "quickdraw",
        "quickdraw_md",
        kind="characters",
        original_sides=(28, 28),
        unlike_papers="the first 5,000 drawings of each Quick Draw class",
        most_per_class=5000,  # all 50 million drawings would take hours to index and gigabytes to list
    ),
    Entry(
        "fungi",
        "FGVCx Fungi 2018, Meta-Dataset's split",
        "fungi",
        "fungi_md",
        stored_as=("fgvc-fungi",),
        numbered=True,
        original_sides=(500, 10_000),
    ),
    Entry(
        "vgg-flower",
        "Oxford 102 Flowers, Meta-Dataset's split",
        "vgg-flower",
        "vgg_flower_md",
        stored_as=("flowers-102", "vgg-flower102"),
        numbered=True,
        original_sides=(500, 1200),
    ),
    Entry(
        "traffic-sign",
        "GTSRB traffic signs",
        "traffic-sign",
        "traffic_sign_md",
        stored_as=("gtsrb",),
        numbered=True,
        original_sides=(33, 63),
    ),
    _MSCOCO,
    replace(
        _MSCOCO,
        name="mscoco-whole",
        summary="COCO 2017's whole images, all for training",
        unlike_papers="each MSCOCO image once, in the class of its largest box, and not once for each of its classes",
        split_file="mscoco_whole",
        cropped=False,
        original_sides=(500, 640),
    ),
    Entry(
        "mnist", "MNIST's test images", "digits", "mnist", kind="characters", partition="test", original_sides=(28, 28)
    ),
    Entry(
        "cifar10",
        "CIFAR-10's test images",
        "cifar10",
        "cifar10",
        stored_as=("cifar-10-batches-py",),
        partition="test",
        original_sides=(32, 32),
    ),
    Entry(
        "cifar100",
        "CIFAR-100's test images",
        "cifar100",
        "cifar100",
        stored_as=_CIFAR_100,
        misspellings=_HUB_CIFAR_MISSPELLINGS,
        partition="test",
        original_sides=(32, 32),
    ),
)
CATALOGUE = {entry.name: entry for entry in _ENTRIES}
