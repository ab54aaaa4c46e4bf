"""The one evaluation loop. Query labels stay here; a method never receives them."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.processes import pieces
from fsbench.core.seeds import derive_seed
from fsbench.datasets.class_names import words_of_classes
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images, resized_by
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.resizing import Resizing, random_view
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.datasets.split import Split
from fsbench.loaded import Given, LoadedModel
from fsbench.methods.toolkit.features import (
    embed_images,
    embed_in_batches,
    read_verified,
    to_unit_range,
    write_verifiable,
)
from fsbench.methods.toolkit.seeding import seeded
from fsbench.storage.predictions import Answers
from fsbench.storage.tensors import checksum

_VALUES_PER_BATCH = 2**22
_VALUES_A_TURN, _LEAST_QUERIES_A_TURN = 2**24, 512
_VALUES_A_TUNED_TURN = 2**28  # more, since each turn tunes the backbone again
_SNAPSHOT_SECONDS = 5
_MOST_VIEWS_HELD = 2**18
_SAMPLE_IMAGES = 4
Inputs = Callable[[NDArray[np.int64]], Tensor]  # positions -> their pixels or features
Score = Callable[[EpisodeBatch], Tensor]  # -> scores [E,Q,N]


def evaluate(instance: LoadedModel, episodes: Episodes, label: str, fixed: FixedSet | None = None) -> Answers:
    """A `fixed` set replaces each episode's support in `adapt`, and nowhere else."""
    with instance.model.running():
        return answer(episodes, *scoring_function(instance, episodes, fixed), instance.seed, label)


def scoring_function(instance: LoadedModel, episodes: Episodes, fixed: FixedSet | None) -> tuple[Score, int]:
    """Also the number of episodes that it should get at a time."""
    data, traits, shape = episodes.data, instance.model.traits, episodes.sampler.shape
    if instance.adapts and fixed is None:
        return partial(score_from_pixels, instance, instance.pixel_source(data.images), data=data), 1
    used = episodes.images_as("query", *["support"] * traits.reads_support, *["validation"] * traits.reads_validation)
    if instance.has_features:
        inputs = _look_up(shared_features(instance, data.images, used, fixed), used)
    else:
        inputs = instance.pixel_source(data.images)
    views, sample = _views(instance, episodes, fixed) if traits.views else None, inputs(used[:1])[0]
    # Pixels are far larger than features, so an inductive method gets a large episode's in turns.
    in_turns, tunes = not (instance.has_features or traits.transductive), instance.method.tunes_backbone
    most = _VALUES_A_TUNED_TURN if tunes else _VALUES_A_TURN

    def score(batch: EpisodeBatch) -> Tensor:
        support = (
            inputs(batch.support) if traits.reads_support else sample.new_zeros(*batch.support.shape, *sample.shape)
        )
        step = max(_LEAST_QUERIES_A_TURN, most // sample.numel()) if in_turns else batch.query.shape[1]
        turns = (inputs(batch.query[:, first : first + step]) for first in range(0, batch.query.shape[1], step))
        scores = [_classify(instance, batch, support, query, data, inputs, views) for query in turns]
        return torch.cat(scores, dim=1) if len(scores) > 1 else scores[0]

    # Each image takes its features on the way in, and a score for each class on the way out.
    values = shape.most_images * max(sample.numel(), shape.most_ways)
    return score, 1 if tunes else max(1, _VALUES_PER_BATCH // values)


def _views(instance: LoadedModel, episodes: Episodes, fixed: FixedSet | None) -> Inputs:
    """positions [...] -> features [...,V,...]. Those of all the episodes are held at once only if they are few."""
    traits, images, used = instance.model.traits, episodes.data.images, episodes.images_as("support")
    crops = [
        random_view(traits.least_view_area, derive_seed("view", instance.seed, view)) for view in range(traits.views)
    ]

    def embedded(positions: NDArray[np.int64]) -> Tensor:
        each = progress(crops, "Embedding the support", "views")
        return torch.stack([shared_features(instance, images, positions, fixed, crop) for crop in each], dim=1)

    return _look_up(embedded(used), used) if len(used) * len(crops) <= _MOST_VIEWS_HELD else embedded


def answer(
    episodes: Episodes, score: Score, batch_size: int, seed: int, label: str, snapshot: Path | None = None
) -> Answers:
    """A long cell keeps its answers so far in `snapshot`. It goes on from those if it still gives the first ones."""
    kept = read_verified(snapshot, "answers") if snapshot else None  # [2,queries]: the label and the confidence
    counts, true, found, done, saved = [], [], list[Tensor](), 0, time.monotonic()
    with progress(None, label, "episodes", total=episodes.count) as bar:
        for number, batch in enumerate(episodes.batches(batch_size)):
            part = None if kept is None else kept[:, done : done + batch.query.size]
            if part is None or number == 0 or part.shape[1] < batch.query.size:
                with seeded(seed, "classify", number):
                    fresh = _answers(episodes, batch, score, label)
                if number == 0 and not (part is not None and part.shape == fresh.shape and part.allclose(fresh)):
                    kept = None
                part = fresh
            found.append(part)
            counts += [batch.query.shape[1]] * len(batch)
            true.append(batch.query_labels.astype(np.uint16).ravel())
            done += batch.query.size
            if snapshot and time.monotonic() - saved > _SNAPSHOT_SECONDS and (kept is None or done > kept.shape[1]):
                write_verifiable(snapshot, {"answers": torch.cat(found, dim=1)})
                saved = time.monotonic()
            bar.update(len(batch))
    predicted, confidence = torch.cat(found, dim=1).numpy()
    return Answers(np.array(counts), predicted.astype(np.uint16), np.concatenate(true), confidence)


def _answers(episodes: Episodes, batch: EpisodeBatch, score: Score, label: str) -> Tensor:
    """[2,queries], in the sampler's order."""
    order = episodes.query_order(batch)
    scores = score(batch.with_queries(order))
    check_scores(scores, [*batch.query.shape, batch.ways], label)
    found = torch.stack([scores.argmax(dim=-1).float(), _confidence(scores)]).cpu()
    return (found if order is None else found.take_along_dim(torch.from_numpy(order.argsort())[None], dim=2)).flatten(1)


def first_scores(instance: LoadedModel, episodes: Episodes, count: int, fixed: FixedSet | None = None) -> Tensor:
    """The scores of the first episodes' queries [total,N], on the CPU. Where the ways vary, 0 fills a row."""
    samples, rows = episodes.samples(count), list[Tensor]()
    with instance.model.running():
        score, _ = scoring_function(instance, Episodes.listed(episodes.data, samples), fixed)
        for batch in samples:
            with seeded(instance.seed, "check"):
                scores = score(batch)
            check_scores(scores, [*batch.query.shape, batch.ways], instance.model.name)
            rows += scores[0].cpu()
    return pad_sequence(rows, batch_first=True)


def _confidence(scores: Tensor) -> Tensor:
    """The softmax at the best score. Infinite scores become the largest finite ones, which softmax can take."""
    return torch.cat([part.float().nan_to_num().softmax(dim=1).amax(dim=1) for part in by_class(scores)], dim=1)


def by_class(scores: Tensor) -> Iterator[Tensor]:
    """[E,Q,N] -> [E,N,some of Q] in floats, since a short last dimension is slow to reduce, and all may be large."""
    step = max(1, _VALUES_PER_BATCH // (8 * len(scores) * scores.shape[2]))
    return ((1.0 * part.detach()).mT.contiguous() for part in scores.split(step, dim=1))


def score_from_pixels(
    instance: LoadedModel, pixels: Inputs, batch: EpisodeBatch, data: LabelledImages | None = None
) -> Tensor:
    """Scores [E,Q,N] with nothing shared between episodes, or cached. Without `data`, class names are made up."""

    def score(episode: EpisodeBatch) -> Tensor:
        support = pixels(episode.support[0])
        embed = partial(embed_in_batches, partial(instance.embed, instance.adapt(support)))

        def inputs(positions: NDArray[np.int64]) -> Tensor:
            return torch.cat([embed(pixels(piece)) for piece in pieces(positions, _LEAST_QUERIES_A_TURN)])

        return _classify(instance, episode, embed(support)[None], inputs(episode.query[0])[None], data, inputs)

    return torch.cat([score(batch.select([place])) for place in range(len(batch))])


def adapt_to(instance: LoadedModel, fixed: FixedSet) -> object:
    with seeded(instance.seed, "adapt"):
        return instance.adapt(
            to_unit_range(fixed.pixels(instance.method.image_size, instance.model.resizing), instance.device)
        )


def shared_features(
    instance: LoadedModel,
    images: Images,
    positions: NDArray[np.int64],
    fixed: FixedSet | None = None,
    crop: Resizing | None = None,
) -> Tensor:
    """Features [P,...] that hold for every episode, through the feature cache. A `crop` replaces the resizing."""
    state, key, device = None, instance.features_key, instance.device
    if fixed and instance.adapts:
        state = adapt_to(instance, fixed)
        key = key and digest(key, fixed.info.digest, instance.seed)
    embed, size = partial(instance.embed, state), instance.method.image_size
    plain = instance.embeds_with_plain_backbone
    if key and instance.model.spec.origin and not plain:  # whatever has changed its embed shows in a few features
        with seeded(instance.seed, "embed"):
            sample = embed_in_batches(embed, instance.pixels(images, images.ids.argsort()[:_SAMPLE_IMAGES]))
        key = digest(key, checksum({"features": sample.cpu()}))
    images, key = (resized_by(images, crop), key and digest(key, crop.key)) if crop else (instance.view(images), key)
    with instance.model.running(), seeded(instance.seed, "embed"):
        return embed_images(embed, images, positions, size, device, key, by_storage=plain).to(device)


def _look_up(features: Tensor, positions: NDArray[np.int64]) -> Inputs:
    rows = np.zeros(positions.max() + 1, dtype=np.int64)
    rows[positions] = np.arange(len(positions))

    def look_up(wanted: NDArray[np.int64]) -> Tensor:
        found = features.index_select(0, torch.as_tensor(rows[wanted.ravel()], device=features.device))
        return found.unflatten(0, wanted.shape)

    return look_up


def _classify(
    instance: LoadedModel,
    batch: EpisodeBatch,
    support: Tensor,
    query: Tensor,
    data: LabelledImages | None,
    inputs: Inputs,
    views: Inputs | None = None,
) -> Tensor:
    traits = instance.model.traits

    def given(place: int) -> Given:
        if data is None:
            return Given(tuple(f"class {label}" for label in range(batch.ways)))
        classes, labels = batch.select([place]).classes(data.labels)[0], np.zeros(len(data.sizes), dtype=np.int64)
        labels[classes], validation = np.arange(batch.ways), None
        if traits.reads_validation and batch.validation is not None and batch.validation_size:
            positions = batch.validation[place]
            validation = inputs(positions), torch.tensor(labels[data.labels[positions]], device=instance.device)
        words = words_of_classes(data)
        return Given(tuple(words[number] for number in classes), validation, views and views(batch.support[place]))

    # A copy, so that the tensor shares no storage with anything that holds query labels.
    labels = torch.tensor(batch.support_labels, device=instance.device)
    return instance.classify(support, labels, query, map(given, range(len(batch))))


def check_scores(scores: Tensor, expected: list[int], label: str) -> None:
    if list(scores.shape) != expected:
        raise InputError(
            f"{label}: the method returned scores of shape {list(scores.shape)}, not {expected} "
            "(episodes, queries, ways). predict must give a row for each query and a column for each class."
        )
    # argmax would turn either into class 0, and so into a plausible accuracy.
    if scores.isnan().any() or scores.isinf().all(dim=-1).any():
        raise InputError(f"{label}: the method returned scores that are NaN or all infinite. No result was stored.")


def configure(instance: LoadedModel, tested: Split | None) -> None:
    """Tell a method what its traits ask for, before a dataset is scored. None stands for images of no dataset."""
    model = instance.model
    if model.traits.reads_domain:
        instance.method.cross_domain = tested is None or not model.is_in_domain(tested)
    if model.traits.reads_class_names:
        instance.method.benchmark = tested.benchmark if tested else ""
    if model.centring:
        instance.training_mean = _mean_feature(instance, model.centring.splits_for(tested))


def _mean_feature(instance: LoadedModel, splits: list[Split]) -> Tensor | None:
    parts = [split.data.images for split in splits]
    sums = [shared_features(instance, images, np.arange(len(images))).sum(dim=0) for images in parts]
    return torch.stack(sums).sum(dim=0) / sum(map(len, parts)) if parts else None
