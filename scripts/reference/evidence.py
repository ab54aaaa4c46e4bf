"""Measurements that are no results. Each gives the rows of a CSV file."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from fsbench.evaluate import evaluate
from fsbench.loaded import LoadedModel
from fsbench.methods.toolkit.heads import nearest_unit_centroid
from fsbench.options import Options
from fsbench.papers.cmf_analyses import relative_spread, set_embeddings
from fsbench.papers.curves import follow
from fsbench.papers.subjects import subjects
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.planning import plan_run


def curves(seeds: Sequence[int], points: int, **options: Any) -> Iterator[str]:
    """The validation accuracy of CAMeLU and CAML while their attention is learned from a random start."""
    yield "method,dataset,seed,step,accuracy,ci95"
    options |= {"dataset": "mini-imagenet,cifar-fs,dtd", "split": "val", "shots": 1, "train_on": "mini-imagenet"}
    for method, seed in product(("camelu", "caml"), seeds):
        parsed = Options.parse(method=method, seeds=seed, set={"learn_attention": True}, no_control=True, **options)
        (planned,), episode_sets = plan_run(parsed)
        for step, scores in follow(planned, episode_sets, "cpu", points):
            for episode_set, (accuracy, interval) in zip(episode_sets, scores, strict=True):
                yield f"{method},{episode_set.split.dataset},{seed},{step},{accuracy:.2f},{interval:.2f}"


def inside_cnaps(tested: str, episodes: int, **options: Any) -> Iterator[str]:
    """How far a CNAPs model's set embeddings vary, and what its classifier costs it on VGG Flower."""

    def loaded(**own: Any) -> Iterator[tuple[LoadedModel, EpisodeSet]]:
        return subjects(Options.parse(no_control=True, sampler="meta-dataset", **options, **own), lambda *_: None)

    points = [set_embeddings(*subject) for subject in loaded(dataset=tested, episodes=min(episodes, 20))]
    within = statistics.fmean(map(relative_spread, points))
    across = relative_spread(np.stack([own.mean(axis=0) for own in points]))

    # With one fixed set, both classifiers read the same features.
    ((instance, episode_set),) = loaded(dataset="vgg-flower", episodes=episodes, protocol="azs-2")
    own = evaluate(instance, episode_set.episodes, "Its own", episode_set.fixed).accuracy
    vars(instance.method)["classify"] = nearest_unit_centroid
    nearest = evaluate(instance, episode_set.episodes, "The nearest mean", episode_set.fixed).accuracy
    yield "within,across,own classifier,nearest mean"
    yield f"{within:.5f},{across:.5f},{own:.2f},{nearest:.2f}"
