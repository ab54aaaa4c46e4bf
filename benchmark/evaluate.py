"""The one evaluation loop. Query labels stay here; a method never receives them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.class_names import words_of_classes
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.datasets.split import Split
from fsbench.loaded import LoadedModel
from fsbench.methods.toolkit.features import embed_images, embed_in_batches, to_unit_range
from fsbench.methods.toolkit.seeding import seeded
from fsbench.storage.predictions import Answers
from fsbench.storage.tensors import checksum

_VALUES_PER_BATCH = 2**22
_SAMPLE_IMAGES = 4
Inputs = Callable[[NDArray[np.int64]], Tensor]  # positions -> their pixels or features
Score = Callable[[EpisodeBatch], Tensor]  # -> scores [E,Q,N]


def evaluate(instance: LoadedModel, episodes: Episodes, label: str, fixed: FixedSet | None = None) -> Answers:
    """A `fixed` set replaces each episode's support in `adapt`, and nowhere else."""
    with instance.model.running():
        return answer(episodes, *scoring_function(instance, episodes, fixed), instance.seed, label)


def scoring_function(instance: LoadedModel, episodes: Episodes, fixed: FixedSet | None) -> tuple[Score, int]:
    """Also the number of episodes that it should get at a time."""
    images, used = episodes.data.images, episodes.used_images
    if instance.adapts and fixed is None:
        return partial(score_from_pixels, instance, instance.pixel_source(images), data=episodes.data), 1
    if instance.has_features:
        inputs = _look_up(shared_features(instance, images, used, fixed), used)
    else:
        inputs = instance.pixel_source(images)

    def score(batch: EpisodeBatch) -> Tensor:
        return _classify(instance, batch, inputs(batch.support), inputs(batch.query), episodes.data)

    return score, max(1, _VALUES_PER_BATCH // (episodes.sampler.shape.most_images * inputs(used[:1]).numel()))


def answer(episodes: Episodes, score: Score, batch_size: int, seed: int, label: str) -> Answers:
    counts, predicted, true, confidence = [], [], [], []
    with progress(None, label, "episodes", total=episodes.count) as bar:
        for number, batch in enumerate(episodes.batches(batch_size)):
            order = episodes.query_order(batch)
            with seeded(seed, "classify", number):
                scores = score(batch.with_queries(order))
            check_scores(scores, [*batch.query.shape, batch.ways], label)
            if order is not None:
                scores = scores.cpu().take_along_dim(torch.from_numpy(order.argsort())[..., None], dim=1)
            counts += [batch.query.shape[1]] * len(batch)
            predicted.append(scores.argmax(dim=-1).cpu().numpy().astype(np.uint16).ravel())
            true.append(batch.query_labels.astype(np.uint16).ravel())
            confidence.append(_confidence(scores).cpu().numpy().ravel())
            bar.update(len(batch))
    return Answers(np.array(counts), np.concatenate(predicted), np.concatenate(true), np.concatenate(confidence))


def first_scores(instance: LoadedModel, episodes: Episodes, count: int, fixed: FixedSet | None = None) -> Tensor:
    """The scores of the first episodes' queries [total,N], on the CPU. Where the ways vary, 0 fills a row."""
    episodes, rows = replace(episodes, count=min(count, episodes.count)), list[Tensor]()
    with instance.model.running():
        score, _ = scoring_function(instance, episodes, fixed)
        for batch in episodes.batches(1):
            with seeded(instance.seed, "check"):
                scores = score(batch.with_queries(episodes.query_order(batch)))
            check_scores(scores, [*batch.query.shape, batch.ways], instance.model.name)
            rows += scores[0].cpu()
    return pad_sequence(rows, batch_first=True)


def _confidence(scores: Tensor) -> Tensor:
    """The softmax at the best score. Infinite scores become the largest finite ones, which softmax can take."""
    by_class = scores.detach().float().nan_to_num().mT.contiguous()  # a short last dimension is slow to reduce
    return by_class.softmax(dim=1).amax(dim=1)


def score_from_pixels(
    instance: LoadedModel, pixels: Inputs, batch: EpisodeBatch, data: LabelledImages | None = None
) -> Tensor:
    """Scores [E,Q,N] with nothing shared between episodes, or cached. Without `data`, class names are made up."""

    def features(place: int) -> tuple[Tensor, ...]:
        support, query = pixels(batch.support[place]), pixels(batch.query[place])
        embed = partial(instance.embed, instance.adapt(support))
        return tuple(embed_in_batches(embed, images) for images in (support, query))

    support, query = map(torch.stack, zip(*map(features, range(len(batch))), strict=True))
    return _classify(instance, batch, support, query, data)


def adapt_to(instance: LoadedModel, fixed: FixedSet) -> object:
    with seeded(instance.seed, "adapt"):
        return instance.adapt(
            to_unit_range(fixed.pixels(instance.method.image_size, instance.model.resizing), instance.device)
        )


def shared_features(
    instance: LoadedModel, images: Images, positions: NDArray[np.int64], fixed: FixedSet | None = None
) -> Tensor:
    """Features [P,...] that hold for every episode, through the feature cache."""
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
    with instance.model.running(), seeded(instance.seed, "embed"):
        return embed_images(embed, instance.view(images), positions, size, device, key, by_storage=plain).to(device)


def _look_up(features: Tensor, positions: NDArray[np.int64]) -> Inputs:
    rows = np.zeros(positions.max() + 1, dtype=np.int64)
    rows[positions] = np.arange(len(positions))

    def look_up(wanted: NDArray[np.int64]) -> Tensor:
        found = features.index_select(0, torch.as_tensor(rows[wanted.ravel()], device=features.device))
        return found.unflatten(0, wanted.shape)

    return look_up


def _classify(
    instance: LoadedModel, batch: EpisodeBatch, support: Tensor, query: Tensor, data: LabelledImages | None
) -> Tensor:
    names = _class_names(batch, data) if instance.model.traits.reads_class_names else ()
    # A copy, so that the tensor shares no storage with anything that holds query labels.
    return instance.classify(support, torch.tensor(batch.support_labels, device=instance.device), query, names)


def _class_names(batch: EpisodeBatch, data: LabelledImages | None) -> list[list[str]]:
    """[E,N], by label."""
    if data is None:
        return [[f"class {label}" for label in range(batch.ways)]] * len(batch)
    classes, words = np.zeros((len(batch), batch.ways), dtype=np.int64), words_of_classes(data)
    np.put_along_axis(classes, batch.support_labels, data.labels[batch.support], axis=1)
    return [[words[number] for number in row] for row in classes.tolist()]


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
    if model.centring:
        instance.training_mean = _mean_feature(instance, model.centring.splits_for(tested))


def _mean_feature(instance: LoadedModel, splits: list[Split]) -> Tensor | None:
    parts = [split.data.images for split in splits]
    sums = [shared_features(instance, images, np.arange(len(images))).sum(dim=0) for images in parts]
    return torch.stack(sums).sum(dim=0) / sum(map(len, parts)) if parts else None
