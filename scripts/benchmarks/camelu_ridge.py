"""CAMeLU-Ridge under `quick`, trained on imagenet-pool.

Usage: python scripts/benchmarks/camelu_ridge.py DATA [WORK ...]
WORK is parts, which uses validation classes, or test, wide or dinov2.
"""

import sys
import tempfile
from typing import Any

import pandas as pd

import fsbench

RIVALS = "camelu-ridge,ridge,simpleshot"
VALIDATED_ON = {"dataset": "cifar-fs,tiny-imagenet,dtd,quickdraw,omniglot", "split": "val"}
# Each undoes one part of the untrained start.
WITHOUT = [
    {},
    {"feature_power": 1},
    {"shrinkage": 1e6},
    {"centring": 0},
    {"kernel_gain": 0.01},
    {"penalty": 0.5},
    {"feature_power": 0.5, "shrinkage": 4, "centring": 1, "penalty": 0.5},
]


def show(methods: str, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        table = fsbench.run(methods, train_on="imagenet-pool", data=sys.argv[1], results=folder, quiet=True, **options)
    scores = table.pivot_table("accuracy", ["method", "shots"], "dataset", sort=False)
    print(options.get("set", ""), pd.concat([scores, scores.mean(axis=1).rename("mean")], axis=1).round(2), sep="\n")


def parts() -> None:
    show(RIVALS, **VALIDATED_ON)
    for changes in (*({"steps": 0} | part for part in WITHOUT), {"learning_rate": 0.01}, {"bank_images": 2000}):
        show("camelu-ridge", set=changes, no_control=True, **VALIDATED_ON)


WORKS = {
    "parts": parts,
    "test": lambda: show(RIVALS, dataset="cifar-fs,cub,vgg-flower,traffic-sign"),
    "wide": lambda: show(RIVALS, dataset="cifar-fs,cub,traffic-sign", ways=20),
    "dinov2": lambda: show(
        RIVALS,
        dataset="cub,vgg-flower,traffic-sign",
        backbone="facebook/dinov2-small",
        preprocess="squash",
        precision="bfloat16",
    ),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= WORKS.keys():
        sys.exit(__doc__)
    for work in sys.argv[2:] or WORKS:
        WORKS[work]()
