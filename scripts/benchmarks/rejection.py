"""How many aircraft, and how many new flowers of its own classes, a classifier of flowers refuses.

Usage: python scripts/benchmarks/rejection.py DATA [BACKBONE]
Each of ten draws has 10 examples each of 5 of VGG Flower's test classes.
"""

import sys

import numpy as np

import fsbench
from fsbench.datasets.loading import Library

DRAWS, WAYS, SHOTS, SHARE = 10, 5, 10, 0.05

if __name__ == "__main__":
    library, backbone = Library(sys.argv[1]), (sys.argv[2:] or [None])[0]
    flowers, aircraft = (library.open(name).split("test").data for name in ("vgg-flower", "aircraft"))
    files = [flowers.images._read(position) for position in range(len(flowers))]
    foreign = [aircraft.images._read(position) for position in range(len(aircraft))]
    rows = []
    for draw in range(DRAWS):
        generator = np.random.default_rng(draw)
        classes = generator.choice(len(flowers.sizes), WAYS, replace=False)
        members = [generator.permutation(np.flatnonzero(flowers.labels == label)) for label in classes]
        examples = [(files[at], flowers.labels[at]) for places in members for at in places[:SHOTS]]
        model = fsbench.Classifier.fit(examples, backbone=backbone)
        new = [files[at] for places in members for at in places[SHOTS:]]
        rows.append([100 * model.predict(images, SHARE)["class"].isna().mean() for images in (foreign, new)])
    for name, shares in zip(("Aircraft", "New flowers"), np.transpose(rows), strict=True):
        print(f"{name} refused: {shares.mean():.1f}% (from {shares.min():.1f} to {shares.max():.1f})")
