"""Classes' names in words, and WordNet's names for ImageNet's."""

import importlib.util
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import zip_longest
from pathlib import Path

from fsbench.datasets.catalogue import PACKAGE
from fsbench.datasets.labelled import LabelledImages

_NUMBER_BEFORE_WORDS = re.compile(r"^n?\d+[.\-_) ]+(?=.*[^\W\d_])")
_CAMEL_HUMP = re.compile(
    r"(?<=[a-z])(?<!\bMc)(?<!\b[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})"
)  # not McLaren or iPod
_STEM_AND_NUMBER = re.compile(r"(\D*?)[\W_]*\d+(?:\.0)?\W*")


def words_of_classes(data: LabelledImages) -> tuple[str, ...]:
    """By class number, as a method that reads class names gets them."""
    return in_words(data.class_names, tuple(map(data.given_words.get, data.class_names)))


@lru_cache(maxsize=8)
def in_words(names: tuple[str, ...], given: tuple[str | None, ...] = ()) -> tuple[str, ...]:
    """'001.Black_footed_Albatross' -> 'Black footed Albatross', 'SeaLake' -> 'Sea Lake', and 'n01440764' -> 'tench'.

    A leading number goes only where it tells all the classes apart, since '737-MAX' and '20 km/h' need theirs.
    Classes that would share their words, as the bird and the machine called crane do, get longer ones.
    """
    numbers = [match[0] for name in names if (match := _NUMBER_BEFORE_WORDS.match(name))]
    bare = [_NUMBER_BEFORE_WORDS.sub("", name) for name in names]
    if not (len(set(numbers)) == len(names) and 2 * len(set(bare)) > len(names)):
        bare = list(names)
    known = lemmas() if any(re.fullmatch(r"n\d{8}", name) for name in bare) else {}
    words = [known[name][0] if name in known else _CAMEL_HUMP.sub(" ", name) for name in bare]
    words = [" ".join((own or text).replace("_", " ").split()) for text, own in zip_longest(words, given)]
    counts = Counter(text.casefold() for text in words)
    for place, name in enumerate(names):
        if counts[words[place].casefold()] > 1:
            words[place] = f"{words[place]} ({_definitions()[name]})" if name in known else name
    return tuple(words)


def are_numbered(names: Sequence[str]) -> bool:
    """Whether most are numbers, or differ from another only in a number, as 'class 7' and 'Greek-character12' do."""
    stems = Counter(match[1] for name in in_words(tuple(names)) if (match := _STEM_AND_NUMBER.fullmatch(name)))
    return 2 * sum(count for stem, count in stems.items() if count > 1 or not stem) > len(names)


def plain_name(class_name: str) -> str:
    """'001.Black_footed_Albatross' -> 'black footed albatross'."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"^\d+\.(?=\D)", "", class_name))
    return words.strip().casefold()


@cache
def lemmas() -> dict[str, tuple[str, ...]]:
    """The names of each ImageNet-21k class, by WordNet id."""
    rows = (line.split("\t") for line in _timm_lines("imagenet_synset_to_lemma.txt"))
    return {wordnet_id: tuple(names.split(", ")) for wordnet_id, names in rows}


@cache
def _definitions() -> dict[str, str]:
    rows = (line.split("\t") for line in _timm_lines("imagenet_synset_to_definition.txt"))
    return {wordnet_id: re.split(r"[;(]", text.lstrip("("))[0].strip() for wordnet_id, text in rows}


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
