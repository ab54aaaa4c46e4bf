"""What is known of a dataset that has a name: its official class split, and how its images are used."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fsbench.core.names import squeezed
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
    cropped: bool = False  # to the boxes in the official archive
    numbered: bool = False  # a class's leading number identifies it, whatever its name
    original_sides: tuple[int, int] | None = None  # the range of the official images' median longer side
    misspellings: tuple[tuple[str, str], ...] = ()  # that a well-known copy has, each with its class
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
            return ClassGroups(tuple(map(frozenset, _split_document("imagenet_md_groups")[split].values())), whole=True)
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
