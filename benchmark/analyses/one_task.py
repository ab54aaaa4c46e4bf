"""Pictures of a single task: its images, and its embeddings around CAMeLU's transformer (the paper's Figure 4)."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from fsbench.analyses.subjects import Subject, subjects, untrained_with_data
from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.evaluation import shared_features
from fsbench.methods.families.in_context import InContextMethod
from fsbench.methods.runtime.seeding import seeded
from fsbench.options.groups import Options
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial, episode_sets
from fsbench.report.escaping import plot_text
from fsbench.report.figures import image_sheet, panels

_SIDE = 96
_MOST_SHOWN = 10  # of a class's support, and of its queries
_PERPLEXITY = 9


def plot_episode(options: Options, number: int) -> Figure:
    if len(options.episodes.dataset) > 1 or len(options.episodes.samplers) > 1:
        raise InputError("A sheet shows one episode, so it takes one dataset and one number of shots.")
    dataset = options.data.library().open(options.episodes.dataset[0])
    (episodes,) = episode_sets(dataset, options.episodes)
    episode, data = _nth(episodes, number), episodes.data
    names = [
        data.class_names[data.labels[episode.support[episode.support_labels == label][0]]]
        for label in range(episode.ways)
    ]
    parts = [
        (data.images.pixels(positions[0], _SIDE), labels[0])
        for positions, labels in ((episode.support, episode.support_labels), (episode.query, episode.query_labels))
    ]
    return _sheet(f"Episode {number} of {dataset.split(options.episodes.split)}", names, parts)


def plot_pseudo_task(options: Options, number: int) -> Figure:
    (recipe, data), *others = untrained_with_data(options)
    configuration, sampler = recipe.configuration, options.episodes.samplers[0]
    if others or not configuration.method.cls._overrides("_pseudo_tasks"):
        raise InputError("A pseudo-task comes from one method that makes its own: camelu, camelu-maml or umtra.")
    settings: Any = configuration.settings
    shots, queries = getattr(sampler, "shots", 1), getattr(sampler, "queries", 1)
    method = configuration.build(select_device("cpu"), recipe.seeds[0])
    with seeded(recipe.seeds[0], "sheet", number):
        task = method._pseudo_tasks(data).draw(
            1,
            options.episodes.model_ways,
            min(shots, method._most_pseudo_shots or shots),
            options.episodes.model_ways * queries,
        )
    parts = [
        ((images[0].clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).numpy(), labels[0].numpy())
        for images, labels in ((task.support, task.support_labels), (task.query, task.query_labels))
    ]
    title = f"A {configuration.method.title} pseudo-task from {' + '.join(recipe.describe().train_on)}"
    return _sheet(
        title + f", mix={settings.mix}" if hasattr(settings, "mix") else title,
        [f"pseudo-class {n}" for n in range(options.episodes.model_ways)],
        parts,
    )


def plot_tsne(options: Options, number: int) -> Figure:
    """A row for each method and dataset. It shows the support and the first query of one episode."""
    shown = [
        (f"{subject.title} on {subject.trial.split.dataset}", *_embeddings(subject, number))
        for subject in subjects(options, _needs_transformer)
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


def _needs_transformer(recipe: Recipe, trial: Trial) -> str | None:
    return (
        None
        if issubclass(recipe.configuration.method.cls, InContextMethod)
        else "it has no in-context transformer; use camelu or caml"
    )


@torch.no_grad()
def _embeddings(subject: Subject, number: int) -> tuple[list[NDArray[np.float32]], NDArray[np.int64]]:
    """Vectors [1+S,D] before and after the transformer, and their labels. The query comes first."""
    method: Any = subject.model.method
    episode = _nth(subject.trial.episodes, number)
    positions = np.append(episode.query[0, 0], episode.support[0])
    features = shared_features(
        method, subject.trial.split.data.images, positions, subject.seed, subject.model.features_key, None
    )
    labels = torch.tensor(episode.support_labels, device=method.device)
    outputs = method.network.encoder.every_output(
        *method.network.tokens(features[None, 1:], labels, features[None, :1])
    )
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
