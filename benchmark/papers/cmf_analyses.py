"""The CMF paper's Tables 3, 5 and 6, and its Figures 1 and 3."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from torch import nn

from fsbench.core.device import clock_on, describe_hardware
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.seeds import counter_hash, draw_distinct
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch, Stream
from fsbench.evaluate import evaluate
from fsbench.loaded import LoadedModel
from fsbench.methods.builtin.cnaps import CNAPs
from fsbench.options import Options
from fsbench.papers.stripping import stripped, why_not_strippable
from fsbench.papers.subjects import describe_protocol, episode_features, needs_shared_features, subjects
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model
from fsbench.report.charts import colour_and_marker, panels
from fsbench.report.escaping import plot_text
from fsbench.report.writing import RecordTable

_SPREAD_NOTES = [
    "Accuracy (%) on one task's queries, with its support images drawn again for each set. The range is the highest "
    "less the lowest.",
    "support: the new images replace the support everywhere. adaptation: they drive feature adaptation only, and the "
    "classifier keeps the first set.",
]
_SMALLEST_VARIANCE_SHARE = 1e-10
_DISTANCE_NOTES = [
    "Mahalanobis distances under the covariance of all the features, in their first principal components. inner is "
    "the mean from an image to its class's mean, and inter the mean between two classes' means.",
    "The paper does not name its covariance, so its figures are not comparable.",
]
_PARTS = ("set encoder", "generators", "backbone", "classifier")
Points = NDArray[np.float64]


def spread(options: Options, set_count: int) -> RecordTable:
    records = []
    for instance, episode_set in subjects(options, _why_no_spread):
        data = episode_set.split.data
        for number, task in enumerate(episode_set.episodes.batches(1), 1):
            versions = [task, *(redraw_support(data, task, number * set_count + draw) for draw in range(1, set_count))]
            for varied, accuracies in _accuracies(instance, episode_set, versions):
                record: dict[str, Any] = {"method": instance.model.spec.title, "dataset": episode_set.split.dataset}
                record |= {"task": number, "varied": varied}
                record |= {f"set {place}": accuracy for place, accuracy in enumerate(accuracies, 1)}
                records.append(record | {"range": max(accuracies) - min(accuracies)})
    return RecordTable(records, _SPREAD_NOTES)


def _why_no_spread(model: Model, episode_set: EpisodeSet) -> str | None:
    return "this analysis takes only the standard protocol" if episode_set.fixed else None


def _accuracies(
    instance: LoadedModel, episode_set: EpisodeSet, versions: list[EpisodeBatch]
) -> Iterator[tuple[str, list[float]]]:
    split, traits = episode_set.split, instance.model.traits

    def accuracy(episode: EpisodeBatch, fixed: FixedSet | None = None) -> float:
        scored = replace(instance, weights=None) if fixed else instance  # features for one set are not worth storing
        return evaluate(scored, Episodes.listed(split.data, [episode]), instance.model.spec.title, fixed).accuracy

    yield "support", [accuracy(version) for version in versions]
    if traits.adapts and not traits.why_no_fixed_set:
        contexts = [split.data.images.select(version.support[0]) for version in versions]
        yield (
            "adaptation",
            [accuracy(versions[0], FixedSet.of(images, split.dataset, split.name, 0)) for images in contexts],
        )


def redraw_support(data: LabelledImages, episode: EpisodeBatch, seed: int) -> EpisodeBatch:
    """One episode with its classes, shots and queries kept, and its support images drawn again."""
    support = episode.support.copy()
    for label in range(episode.ways):
        slots = episode.support_labels == label
        members = np.flatnonzero(data.labels == data.labels[episode.support[slots][0]])
        free = np.setdiff1d(members, episode.query)
        support[slots] = free[
            draw_distinct(counter_hash(seed, Stream.REDRAW, label, np.arange(slots.sum())), len(free))
        ]
    return replace(episode, support=support)


def distances(options: Options, components: int) -> RecordTable:
    records = []
    for instance, episode_set in subjects(options, needs_shared_features):
        features, labels = episode_features(instance, episode_set)
        whitened = whiten(features, components)
        inner, inter = inner_and_inter(whitened, labels)
        names = {
            "method": instance.model.spec.title,
            "dataset": episode_set.split.dataset,
            "protocol": describe_protocol(episode_set),
        }
        sizes = {"images": len(labels), "components": whitened.shape[1]}
        records.append(
            {**names, **sizes, "inner": inner, "inter": inter, "inter/inner": inter / inner if inner else None}
        )
    return RecordTable(records, _DISTANCE_NOTES)


def whiten(features: NDArray[np.float64], components: int) -> NDArray[np.float64]:
    """[P,D] -> [P,K], where Euclidean distances are Mahalanobis ones. Directions of mere rounding are dropped."""
    if not features.var(axis=0).any():
        raise InputError("Every image has the same features, so there are no distances to measure.")
    pca = PCA(min(components, *features.shape), svd_solver="full").fit(features)
    kept = pca.explained_variance_ratio_ > _SMALLEST_VARIANCE_SHARE
    return np.asarray(pca.transform(features)[:, kept] / np.sqrt(pca.explained_variance_[kept]))


def inner_and_inter(points: NDArray[np.float64], labels: NDArray[np.int64]) -> tuple[float, float]:
    classes, members = np.unique(labels, return_inverse=True)
    means = np.stack([points[labels == label].mean(axis=0) for label in classes])
    return float(np.linalg.norm(points - means[members], axis=1).mean()), float(pdist(means).mean())


def cost(options: Options, forms: Sequence[str] = ("whole", "stripped")) -> RecordTable:
    records = []
    for instance, episode_set in subjects(options, _why_no_cost):
        assert episode_set.fixed is not None
        whole: Any = instance.method
        for form in forms:
            measured = replace(instance, weights=None) if form == "whole" else stripped(instance, episode_set.fixed)
            names = {"method": instance.model.spec.title, "dataset": episode_set.split.dataset, "model": form}
            for part, (parameters, seconds) in _measure(measured, episode_set).items():
                saved = 100 * (1 - parameters / _count(whole.network)) if part == "all" else None
                records.append(
                    {**names, "part": part, "parameters": parameters, "seconds": seconds, "parameters saved (%)": saved}
                )
    notes = [
        f"Seconds for {episode_set.episodes.count} episodes on {describe_hardware(whole.device)}.",
        "The row named all includes decoding the images.",
        "whole adapts to each task's support. stripped holds 7,680 FiLM values, and embeds each distinct image once; "
        "no stored features are used.",
    ]
    return RecordTable(records, notes)


def _why_no_cost(model: Model, episode_set: EpisodeSet) -> str | None:
    lacks_set = None if episode_set.fixed else "stripping needs a fixed set; use --protocol azs-1 or azs-2"
    return why_not_strippable(model) or lacks_set


def _measure(instance: LoadedModel, episode_set: EpisodeSet) -> dict[str, tuple[int, float]]:
    method: Any = instance.method
    parts = {name: method.network.parts().get(name, []) for name in _PARTS}
    started = time.perf_counter()
    with _timed(parts, method.device) as seconds:
        evaluate(instance, episode_set.episodes, f"Timing {instance.model.spec.title}")
    total = time.perf_counter() - started
    measured = {name: (_count(nn.ModuleList(modules)), seconds[name]) for name, modules in parts.items()}
    return measured | {"all": (_count(method.network), total)}


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def _timed(parts: dict[str, list[nn.Module]], device: torch.device) -> Iterator[dict[str, float]]:
    seconds = dict.fromkeys(parts, 0.0)

    def clock(part: str, sign: int, *_: Any) -> None:
        seconds[part] += sign * clock_on(device)

    with ExitStack() as hooks:
        for part, modules in parts.items():
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(clock, part, -1)))
                hooks.enter_context(module.register_forward_hook(partial(clock, part, 1)))
        yield seconds


def plot_set_embeddings(options: Options) -> Figure:
    """A panel for each method, with a point for each task's support set."""
    embeddings: dict[str, dict[str, Points]] = {}
    for instance, episode_set in subjects(options, _needs_set_encoder):
        embeddings.setdefault(instance.model.spec.title, {})[episode_set.split.dataset] = set_embeddings(
            instance, episode_set
        )
    figure, (row,) = panels(1, len(embeddings))
    for axes, (title, groups) in zip(row, embeddings.items(), strict=True):
        _scatter(axes, groups)
        axes.set_title(plot_text(f"{title}: relative spread {relative_spread(np.vstack(list(groups.values()))):.3f}"))
    figure.legend(row[0].collections, map(plot_text, groups), loc="outside right center")
    figure.suptitle("Set embeddings z of each task's support. Each panel has its own scale.")
    return figure


def plot_features(options: Options, class_count: int) -> Figure:
    """A row for each dataset and a column for each method, showing the first classes in the sampler's order."""
    shown: dict[tuple[str, str], tuple[str, dict[str, Points]]] = {}
    for instance, episode_set in subjects(options, needs_shared_features):
        features, labels = episode_features(instance, episode_set)
        split = episode_set.split
        groups = {split.data.class_names[label]: features[labels == label] for label in np.unique(labels)[:class_count]}
        shown[split.dataset, instance.model.spec.title] = describe_protocol(episode_set), groups
    datasets, titles = (list(dict.fromkeys(names)) for names in zip(*shown, strict=True))
    figure, grid = panels(len(datasets), len(titles))
    for dataset, row in zip(datasets, grid, strict=True):
        for title, axes in zip(titles, row, strict=True):
            protocol, groups = shown[dataset, title]
            _scatter(axes, groups)
            axes.set_title("\n".join(map(plot_text, (f"{title} on {dataset}", protocol))))
        row[-1].legend(row[-1].collections, map(plot_text, groups), loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def relative_spread(points: Points) -> float:
    """The root mean square distance from the mean, over the mean's length. No change of scale moves it."""
    return float(np.sqrt(points.var(axis=0).sum()) / np.linalg.norm(points.mean(axis=0)))


def _needs_set_encoder(model: Model, episode_set: EpisodeSet) -> str | None:
    if not issubclass(model.spec.load(), CNAPs) or model.built_in_set or model.settings.constant_embedding:
        return "it has no set encoder; use a whole cnaps or cnap-cmf model"
    return "this plot needs 2 episodes or more" if episode_set.episodes.count < 2 else None


@torch.no_grad()
def set_embeddings(instance: LoadedModel, episode_set: EpisodeSet) -> Points:
    """[E,64]."""
    method: Any = instance.method
    episodes = episode_set.episodes
    pixels = instance.pixel_source(episodes.data.images)
    tasks = progress(episodes.batches(1), "Encoding sets", "episodes", total=episodes.count)
    return torch.stack([method.network.set_encoder(pixels(task.support[0])) for task in tasks]).cpu().double().numpy()


def _scatter(axes: Axes, groups: dict[str, Points]) -> None:
    pca = PCA(2, svd_solver="full").fit(np.vstack(list(groups.values())))
    for number, points in enumerate(groups.values()):
        across, up = pca.transform(points).T
        axes.scatter(across, up, s=14, alpha=0.7, linewidths=0, **colour_and_marker(number))
    first, second = pca.explained_variance_ratio_
    axes.set(xlabel=f"Component 1 ({first:.0%} of the variance)", ylabel=f"Component 2 ({second:.0%})")
