"""Pictures of a single task: its images, and its embeddings around CAMeLU's transformer (the paper's Figure 4)."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.images import Images
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.evaluate import shared_features
from fsbench.loaded import LoadedModel
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options import Options
from fsbench.papers.subjects import subjects, untrained_with_data
from fsbench.plan.episodes import EpisodeSet, asked_episodes
from fsbench.plan.model import Model
from fsbench.report.charts import image_sheet, panels
from fsbench.report.escaping import plot_text

_SIDE = 96
_MOST_SHOWN = 10  # of a class's support, and of its queries
_PERPLEXITY = 9


@runtime_checkable
class MakesPseudoTasks(Protocol):
    def pseudo_task(self, data: Images, shots: int, queries: int) -> TaskBatch:
        """One task in pixels, as training makes it, with `queries` in all and at most `shots` a class."""


@runtime_checkable
class HasTransformer(Protocol):
    def transformer_outputs(self, support: torch.Tensor, labels: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """-> each query's sequence after the transformer [E,Q,1+S,W], the query first."""


def plot_episode(options: Options, number: int) -> Figure:
    if len(options.dataset) > 1 or len(options.samplers) > 1:
        raise InputError("A sheet shows one episode, so it takes one dataset and one number of shots.")
    dataset = options.loader().open(options.dataset[0])
    (episodes,) = asked_episodes(dataset, options)
    episode, data = _nth(episodes, number), episodes.data
    names = [
        data.class_names[data.labels[episode.support[episode.support_labels == label][0]]]
        for label in range(episode.ways)
    ]
    parts = [
        (data.images.pixels(positions[0], _SIDE), labels[0])
        for positions, labels in ((episode.support, episode.support_labels), (episode.query, episode.query_labels))
    ]
    return _sheet(f"Episode {number} of {dataset.split(options.split)}", names, parts)


def plot_pseudo_task(options: Options, number: int) -> Figure:
    (model, data), *others = untrained_with_data(options)
    method, shape = (
        LoadedModel.build(model, model.seeds[0], select_device("cpu")).method,
        options.samplers[0].describe(),
    )
    if others or not isinstance(method, MakesPseudoTasks):
        raise InputError("A pseudo-task comes from one method that makes its own: camelu, camelu-maml or umtra.")
    settings = model.settings
    with model.running(), seeded(model.seeds[0], "sheet", number):
        task = method.pseudo_task(data, shape.get("shots", 1), model.ways * shape.get("queries", 1))
    parts = [
        ((images[0].clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).numpy(), labels[0].numpy())
        for images, labels in ((task.support, task.support_labels), (task.query, task.query_labels))
    ]
    title = f"A {model.spec.title} pseudo-task from {' + '.join(model.train_on)}"
    return _sheet(
        title + f", mix={settings.mix}" if hasattr(settings, "mix") else title,
        [f"pseudo-class {n}" for n in range(model.ways)],
        parts,
    )


def plot_tsne(options: Options, number: int) -> Figure:
    """A row for each method and dataset. It shows the support and the first query of one episode."""
    shown = [
        (f"{instance.model.spec.title} on {episode_set.split.dataset}", *_embeddings(instance, episode_set, number))
        for instance, episode_set in subjects(options, _needs_transformer)
    ]
    figure, grid = panels(len(shown), 2)
    for row, (heading, stages, labels) in zip(grid, shown, strict=True):
        for axes, stage, vectors in zip(row, ("extractor", "transformer"), stages, strict=True):
            _draw_tsne(axes, vectors, labels)
            axes.set_title(plot_text(f"{heading}, after the {stage}"), fontsize="medium")
    figure.supxlabel(
        "Dots: support. Crosses: class means. Triangle: the query, in its true class's colour.\n"
        "Numbers: the query's distance from each mean, before t-SNE.",
        fontsize="small",
    )
    return figure


def _nth(episodes: Episodes, number: int) -> EpisodeBatch:
    if number >= episodes.count:
        raise InputError(f"There are {episodes.count} episodes, numbered from 0, so there is no episode {number}.")
    return next(episode for place, episode in enumerate(episodes.batches(1)) if place == number)


def _sheet(title: str, names: list[str], parts: list[tuple[NDArray[np.uint8], NDArray[np.int64]]]) -> Figure:
    """`parts` are the support's and the queries' pixels [B,3,H,W] and labels [B]."""
    by_class = [
        [list(pixels[labels == label][:_MOST_SHOWN].transpose(0, 2, 3, 1)) for label in range(len(names))]
        for pixels, labels in parts
    ]
    width, queries = (max(map(len, rows)) for rows in by_class)
    tiles = [[*support, *[None] * (width + 1 - len(support)), *query] for support, query in zip(*by_class, strict=True)]
    figure = image_sheet(title, names, tiles)
    figure.axes[0].set_xticks([width / 2, width + 1 + queries / 2], ["support", "queries"])
    return figure


def _needs_transformer(model: Model, episode_set: EpisodeSet) -> str | None:
    has_one = issubclass(model.spec.load(), HasTransformer)
    return None if has_one else "it has no in-context transformer; use camelu or caml"


@torch.no_grad()
def _embeddings(
    instance: LoadedModel, episode_set: EpisodeSet, number: int
) -> tuple[list[NDArray[np.float32]], NDArray[np.int64]]:
    """Vectors [1+S,D] before and after the transformer, and their labels. The query comes first."""
    method: Any = instance.method
    episode = _nth(episode_set.episodes, number)
    positions = np.append(episode.query[0, 0], episode.support[0])
    features = shared_features(instance, episode_set.split.data.images, positions)
    labels = torch.tensor(episode.support_labels, device=instance.device)
    outputs = method.transformer_outputs(features[None, 1:], labels, features[None, :1])
    return [features.cpu().numpy(), outputs[0, 0].cpu().numpy()], np.append(
        episode.query_labels[0, 0], episode.support_labels[0]
    )


def _draw_tsne(axes: Axes, vectors: NDArray[np.float32], labels: NDArray[np.int64]) -> None:
    points = TSNE(perplexity=min(_PERPLEXITY, len(vectors) - 1), method="exact", random_state=0).fit_transform(vectors)
    for label in np.unique(labels):
        members, colour = np.flatnonzero(labels[1:] == label) + 1, f"C{label % 10}"
        centre = points[members].mean(axis=0)
        axes.scatter(points[members, 0], points[members, 1], s=22, color=colour, alpha=0.6)
        axes.scatter(centre[0], centre[1], marker="x", s=70, color=colour)
        distance = np.linalg.norm(vectors[members].mean(axis=0) - vectors[0])
        axes.annotate(f"{distance:.1f}", centre, (6, 6), textcoords="offset points")
    axes.scatter(points[0, 0], points[0, 1], marker="^", s=110, color=f"C{labels[0] % 10}", edgecolors="black")
    axes.set(xticks=[], yticks=[])
    axes.margins(0.12)
