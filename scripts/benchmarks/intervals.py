"""False verdicts between two equal methods, and the coverage of an accuracy's interval, over fresh test sets.

Usage: python scripts/benchmarks/intervals.py DATA_FOLDER [SETS]

The folder holds CIFAR-FS. There, each image is mirrored at random, and each method sees one half of it.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

from fresh_sets import UNEQUAL, gaussian, rates
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.stats.intervals import CLASSES, IMAGES

Draw = Callable[[np.random.Generator], np.ndarray]  # -> both halves' features [2,images,W]

SIDE = 8
ONE_SHOT, FIVE_SHOTS = {"sampler": FixedSampler(shots=1)}, {"sampler": FixedSampler(shots=5)}
VARIABLE = {"sampler": MetaDatasetSampler(), "episodes": 600}

REAL = [
    *((IMAGES, sizes, ONE_SHOT) for sizes in ([20] * 5, [16] * 20, [60] * 20)),
    (IMAGES, [60] * 20, FIVE_SHOTS),
    (IMAGES, UNEQUAL, ONE_SHOT),
    *((IMAGES, [14] * 7, FIVE_SHOTS | {"episodes": count}) for count in (20, 50)),
]
SIMULATED = [
    (IMAGES, [20] * 5, ONE_SHOT),
    (IMAGES, [14] * 7, FIVE_SHOTS | {"episodes": 20}),
    (IMAGES, [60] * 20, ONE_SHOT | {"episodes": 3000}),
    *(
        (scope, sizes, options)
        for scope in (IMAGES, CLASSES)
        for sizes, kinds in (
            ([16] * 20, (ONE_SHOT, FIVE_SHOTS)),
            ([60] * 20, (ONE_SHOT, FIVE_SHOTS, ONE_SHOT | {"seeds": 3}, VARIABLE)),
            ([600] * 20, (ONE_SHOT,)),
            (UNEQUAL, (ONE_SHOT, FIVE_SHOTS, VARIABLE)),
        )
        for options in kinds
    ),
]
# Classes, train and test images in each, shots and draws.
ALL_WAY = [
    (IMAGES, [train + test] * classes, {"sampler": AllWaySampler(shots), "episodes": draws, "train": train})
    for classes, train, test, shots, draws in (
        (20, 200, 50, 1, 10),
        (20, 200, 50, 16, 10),
        (20, 200, 50, 4, 3),
        (20, 20, 12, 1, 10),
        (20, 20, 12, 16, 10),
        (20, 20, 200, 16, 3),
        (5, 40, 200, 4, 10),
        (5, 40, 20, 4, 100),
    )
]


def mirrored_halves(data: LabelledImages, pixels: np.ndarray, sizes: list[int]) -> Draw:
    def draw(generator: np.random.Generator) -> np.ndarray:
        members = [
            start + generator.choice(count, size, replace=False)
            for start, count, size in zip(data.starts, data.sizes, sizes, strict=False)
        ]
        images = pixels[np.concatenate(members)]
        images = np.where(generator.random((len(images), 1, 1, 1)) < 0.5, images, images[..., ::-1])
        return np.stack([half.reshape(len(images), -1) for half in np.split(images, 2, axis=-1)])

    return draw


def report(source: str, draw: Draw, scope: str, sizes: list[int], options: dict[str, Any], sets: int) -> None:
    found, shots = rates(draw, sizes, scope, sets, **options), options["sampler"].describe().get("shots", "variable")
    size = sizes[0] if len(set(sizes)) == 1 else f"{min(sizes)} to {max(sizes)}"
    size = f"({options['train']} + {sizes[0] - options['train']})" if "train" in options else size
    facts = [source, scope, f"{len(sizes)} × {size}", shots, options.get("episodes", 500), options.get("seeds", 1)]
    print(*facts, *(f"{rate:.1f}" for rate in vars(found).values()), sep=" | ", flush=True)


if __name__ == "__main__":
    data, sets = DatasetLoader(sys.argv[1]).open("cifar-fs").split("test").data, int((sys.argv[2:] or [1000])[0])
    pixels = data.images.pixels(np.arange(len(data)), SIDE).astype(np.float32) / 255
    print("data | over | classes × images | shots | episodes | seeds | false verdicts | coverage | both over episodes")
    for scope, sizes, options in REAL + ALL_WAY:
        report("CIFAR-FS", mirrored_halves(data, pixels, sizes), scope, sizes, options, sets)
    for scope, sizes, options in SIMULATED + ALL_WAY:
        report("Gaussian", gaussian(sizes, scope), scope, sizes, options, sets)
