"""Print, as CSV, how far a CNAPs model's set embeddings vary, and what its classifier costs it on VGG Flower.

Usage: inside_cnaps.py TRAINING_DATASETS TESTED_DATASETS METHOD [KEY=VALUE]
"""

import statistics
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsbench.evaluate import evaluate
from fsbench.loaded import LoadedModel
from fsbench.methods.toolkit.heads import nearest_unit_centroid
from fsbench.options import Options
from fsbench.papers.cmf_analyses import relative_spread, set_embeddings
from fsbench.papers.subjects import subjects
from fsbench.plan.episodes import EpisodeSet

_LIMITS = {"sampler": "meta-dataset", "max_ways": 10, "max_support": 50, "max_queries": 5}


def loaded(**options: Any) -> Iterator[tuple[LoadedModel, EpisodeSet]]:
    return subjects(Options.parse(preset="small", no_control=True, **_LIMITS, **options), lambda *_: None)


if __name__ == "__main__":
    training, tested, method, *changed = sys.argv[1:]
    model = {"method": method, "set": changed, "train_on": training}
    points = [set_embeddings(*subject) for subject in loaded(dataset=tested, episodes=20, **model)]
    within = statistics.fmean(map(relative_spread, points))
    across = relative_spread(np.stack([own.mean(axis=0) for own in points]))

    # With one fixed set, both classifiers read the same features.
    ((instance, episode_set),) = loaded(dataset="vgg-flower", episodes=200, protocol="azs-2", **model)
    own = evaluate(instance, episode_set.episodes, method, episode_set.fixed).accuracy
    vars(instance.method)["classify"] = nearest_unit_centroid
    nearest = evaluate(instance, episode_set.episodes, method, episode_set.fixed).accuracy
    print("within,across,own classifier,nearest mean")
    print(f"{within:.5f},{across:.5f},{own:.2f},{nearest:.2f}")
