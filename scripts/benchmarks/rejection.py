"""What `--reject 0.05` refuses, with 10 examples each of 5 classes, on the mean of ten draws of them.

Usage: python scripts/benchmarks/rejection.py DATA
The first row is on test classes. The others are the classes on which the measure of likeness was chosen.
"""

import sys
from collections.abc import Sequence

import numpy as np

import fsbench
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.loading import DatasetLoader

DRAWS, WAYS, SHOTS, SHARE = 10, 5, 10, 0.05
CHOSEN_ON = {"mini-imagenet": "val", "tiny-imagenet": "val", "cifar-fs": "val", "dtd": "val", "aircraft": "train"}
MOST_FOREIGN = 350


def refused(known: LabelledImages, foreign: Sequence[LabelledImages]) -> str:
    files = [known.images._read(position) for position in range(len(known))]
    far = [data.images._read(position) for data in foreign for position in range(len(data))]
    rows = []
    for draw in range(DRAWS):
        generator = np.random.default_rng(draw)
        classes = generator.choice(len(known.sizes), WAYS, replace=False)
        members = [generator.permutation(np.flatnonzero(known.labels == label)) for label in classes]
        model = fsbench.Classifier.fit([(files[at], known.labels[at]) for places in members for at in places[:SHOTS]])
        new = [files[at] for places in members for at in places[SHOTS:]]
        near = [files[at] for at in generator.permutation(np.flatnonzero(~np.isin(known.labels, classes)))]
        asked = new, near[:MOST_FOREIGN], [far[at] for at in generator.permutation(len(far))[:MOST_FOREIGN]]
        rows.append([100 * model.predict(images, SHARE)["class"].isna().mean() for images in asked])
    return "{:.1f}% of its classes, {:.1f}% of its other classes, {:.1f}% of foreign images".format(*np.mean(rows, 0))


if __name__ == "__main__":
    library = DatasetLoader(sys.argv[1])
    flowers, aircraft = (library.open(name).split("test").data for name in ("vgg-flower", "aircraft"))
    print(f"vgg-flower against aircraft: {refused(flowers, [aircraft])}")
    splits = {name: library.open(name).split(split).data for name, split in CHOSEN_ON.items()}
    for name, data in splits.items():
        print(f"{name} against the others: {refused(data, [other for other in splits.values() if other is not data])}")
