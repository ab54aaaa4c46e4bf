"""CoOp's eleven datasets, known by their classes' names, and the prompts with which papers score CLIP on them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

PLAIN_PROMPT = "a photo of a {}."
USUAL = "usual"  # as a method's `prompt`, it stands for the dataset's
_FOR_IMAGENET = (  # the seven that CLIP's authors selected from their eighty
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)


class Benchmark(NamedTuple):
    telling_classes: str  # no other dataset has all of these
    prompts: tuple[str, ...] = (PLAIN_PROMPT,)
    vocabulary: str = ""  # of the catalogue's datasets that have some of its classes


BENCHMARKS = {
    "imagenet": Benchmark("tench, stinkhorn, earthstar, bolete", _FOR_IMAGENET),
    "caltech": Benchmark("cougar body, crocodile head, inline skate, yin yang"),
    "pets": Benchmark("abyssinian, egyptian mau, japanese chin, wheaten terrier", ("a photo of a {}, a type of pet.",)),
    "cars": Benchmark("2012 Acura RL Sedan, 2009 Spyker C8 Coupe, 1993 Geo Metro Convertible"),
    "flowers": Benchmark(
        "pink primrose, bolero deep blue, siam tulip, toad lily", ("a photo of a {}, a type of flower.",), "vgg-flower"
    ),
    "food": Benchmark("apple pie, beignets, bibimbap, takoyaki", ("a photo of {}, a type of food.",)),
    "aircraft": Benchmark(
        "707-320, A340-600, DHC-8-300, Yak-42", ("a photo of a {}, a type of aircraft.",), "aircraft"
    ),
    "sun": Benchmark("abbey, airplane cabin, badlands, youth hostel"),
    "dtd": Benchmark("banded, cobwebbed, potholed, zigzagged", ("{} texture.",), "dtd"),
    "eurosat": Benchmark("annual crop, herbaceous vegetation, permanent crop", ("a centered satellite photo of {}.",)),
    "ucf": Benchmark("apply eye makeup, baby crawling, playing dhol, yo yo", ("a photo of a person doing {}.",)),
}


def benchmark_of(words: Sequence[str], vocabulary: str = "") -> str:
    """Its key in `BENCHMARKS`, or empty. Copies differ in where they put a car's year, and in a final "land"."""

    def plain(name: str) -> frozenset[str]:
        return frozenset(re.split(r"[\W_]+", name.casefold())) - {"land"}

    names = set(map(plain, words))
    for key, known in BENCHMARKS.items():
        is_in_catalogue = vocabulary and vocabulary == known.vocabulary
        if is_in_catalogue or names.issuperset(map(plain, known.telling_classes.split(", "))):
            return key
    return ""


def usual_prompts(benchmark: str) -> tuple[str, ...]:
    return BENCHMARKS[benchmark].prompts if benchmark in BENCHMARKS else (PLAIN_PROMPT,)
