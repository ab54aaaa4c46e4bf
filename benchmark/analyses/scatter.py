"""The CNAP-CMF paper's Figures 1 and 3: set embeddings and image features in their first two principal components."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.decomposition import PCA

from fsbench.analyses.subjects import describe_protocol, episode_features, needs_shared_features, subjects
from fsbench.core.log import progress
from fsbench.methods.builtin.cnaps.method import CNAPs
from fsbench.options.groups import Options
from fsbench.plan.model import Model
from fsbench.plan.trials import Trial
from fsbench.report.escaping import plot_text
from fsbench.report.figures import colour_and_marker, panels
from fsbench.scoring.instance import Instance

Points = NDArray[np.float64]


def plot_set_embeddings(options: Options) -> Figure:
    """A panel for each method, with a point for each task's support set."""
    embeddings: dict[str, dict[str, Points]] = {}
    for instance, trial in subjects(options, _needs_set_encoder):
        embeddings.setdefault(instance.model.spec.title, {})[trial.split.dataset] = set_embeddings(instance, trial)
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
    for instance, trial in subjects(options, needs_shared_features):
        features, labels = episode_features(instance, trial)
        split = trial.split
        groups = {split.data.class_names[label]: features[labels == label] for label in np.unique(labels)[:class_count]}
        shown[split.dataset, instance.model.spec.title] = describe_protocol(trial), groups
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


def _needs_set_encoder(model: Model, trial: Trial) -> str | None:
    if not issubclass(model.spec.load(), CNAPs) or model.built_in_set or model.settings.constant_embedding:
        return "it has no set encoder; use a whole cnaps or cnap-cmf model"
    return "this plot needs 2 episodes or more" if trial.episodes.count < 2 else None


@torch.no_grad()
def set_embeddings(instance: Instance, trial: Trial) -> Points:
    """[E,64]."""
    method: Any = instance.method
    episodes = trial.episodes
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
