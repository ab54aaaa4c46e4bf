"""Class names as words, for the methods that read them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from fsbench.datasets.wordnet import lemmas

_NUMBER_BEFORE_WORDS = re.compile(r"^n?\d+[.\-_) ]+(?=.*[^\W\d_])")
_STEM_AND_NUMBER = re.compile(r"(\D*?)[\W_]*\d+(?:\.0)?\W*")


@lru_cache(maxsize=8)
def in_words(names: tuple[str, ...]) -> tuple[str, ...]:
    """'001.Black_footed_Albatross' -> 'Black footed Albatross', and 'n01440764' -> 'tench'.

    A leading number goes only where it tells all the classes apart, since '737-MAX' and '20 km/h' need theirs.
    """
    numbers = [match[0] for name in names if (match := _NUMBER_BEFORE_WORDS.match(name))]
    bare = [_NUMBER_BEFORE_WORDS.sub("", name) for name in names]
    if len(set(numbers)) == len(names) and 2 * len(set(bare)) > len(names):
        names = tuple(bare)
    known = lemmas() if any(re.fullmatch(r"n\d{8}", name) for name in names) else {}
    return tuple(" ".join(known.get(name, (name,))[0].replace("_", " ").split()) for name in names)


def are_numbered(names: Sequence[str]) -> bool:
    """Whether most are numbers, or differ from another only in a number, as 'class 7' and 'Greek-character12' do."""
    stems = Counter(match[1] for name in in_words(tuple(names)) if (match := _STEM_AND_NUMBER.fullmatch(name)))
    return 2 * sum(count for stem, count in stems.items() if count > 1 or not stem) > len(names)
