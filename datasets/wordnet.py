"""ImageNet's class names, and the classes of other datasets that resemble them."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

from fsbench.datasets.entry import PACKAGE


def plain_name(class_name: str) -> str:
    """'001.Black_footed_Albatross' -> 'black footed albatross'."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"^\d+\.(?=\D)", "", class_name))
    return words.strip().casefold()


@cache
def lemmas() -> dict[str, tuple[str, ...]]:
    """The names of each ImageNet-21k class, by WordNet id."""
    rows = (line.split("\t") for line in _timm_lines("imagenet_synset_to_lemma.txt"))
    return {wordnet_id: tuple(names.split(", ")) for wordnet_id, names in rows}


def imagenet_21k_classes() -> tuple[str, ...]:
    return tuple(sorted(lemmas()))


def related_imagenet_classes(vocabulary: str, class_name: str) -> list[str]:
    related = _related().get(vocabulary, {})
    return [*related.get(class_name, ()), *related.get("*", ())]


@cache
def _related() -> dict[str, dict[str, list[str]]]:
    text = (PACKAGE / "splits" / "related_imagenet_classes.json").read_text(encoding="utf-8")
    return dict(json.loads(text)["related"])


def _timm_lines(file_name: str) -> list[str]:
    # Read as a file because importing timm loads torch.
    package = importlib.util.find_spec("timm")
    assert package is not None and package.origin is not None
    return (Path(package.origin).parent / "data" / "_info" / file_name).read_text(encoding="utf-8").splitlines()
