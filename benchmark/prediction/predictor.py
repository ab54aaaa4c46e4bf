"""A model with its embedded examples: what `fsbench predict` and `fsbench.Classifier` share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsbench.core.device import chosen_precision, default_precision, select_device
from fsbench.core.errors import InputError
from fsbench.core.log import logger, progress
from fsbench.datasets.class_names import in_words
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.methods.api.checksums import checksum
from fsbench.methods.toolkit.features import embed_images, embed_in_batches
from fsbench.methods.toolkit.loading import to_unit_range
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options.groups import Options
from fsbench.prediction.held_out import GROUPS, HeldOut, fit_temperature, hold_out, likeness
from fsbench.prediction.inputs import Examples, require_any_balance
from fsbench.prediction.recipes import model_of, recipe_of, require_saveable
from fsbench.prediction.storage import Description, read_classifier, write_classifier
from fsbench.scoring.briefing import brief
from fsbench.scoring.checker import MIXED_ROUNDING, ROUNDING, Checker, change
from fsbench.scoring.evaluation import check_scores, shared_features
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load

_COLUMNS = ("image", "class", "confidence", "runner_up", "runner_up_confidence")
_IMAGES_AT_ONCE = 500
_PATTERNS, _TRIAL_IMAGES = 4, 5
# Each example that is held out alone costs a whole episode.
_MOST_HELD_OUT_ALONE = {True: 500, False: 100}  # by whether the method classifies features


def columns(reject: float | None) -> list[str]:
    return [*_COLUMNS] if reject is None else [*_COLUMNS, "nearest"]


@dataclass(frozen=True, eq=False)
class Predictor:
    instance: Instance
    description: Description
    tensors: dict[str, Tensor]  # as its file has them

    @classmethod
    def fit(cls, examples: Examples, options: Options) -> Self:
        model, data = examples.model, examples.data
        instance = load(model, model.seeds[0], select_device(options.execution.device), options.execution.workers)
        brief(instance, None)
        fixed = FixedSet.of(data.images, "examples", "", 0)
        if model.spec.origin and data.sizes.max() > 1:
            Checker(instance, _trial_episodes(data, model.spec.min_shots), model.name, fixed).evaluate()
        support = shared_features(instance, data.images, np.arange(len(data)), fixed)
        labels = torch.tensor(data.labels, device=support.device)
        tensors = {"support": support, "labels": labels}
        if instance.adapts:
            tensors["adapted_to"] = torch.from_numpy(fixed.pixels(instance.method.image_size, model.resizing))
        if instance.training_mean is not None:
            tensors["training_mean"] = instance.training_mean
        elif model.centring:
            logger.warning(f"Without --train-on, {model.name} centres on the examples' mean, which is a departure.")
        if instance.file:
            tensors["weights"] = torch.from_numpy(np.fromfile(instance.file, dtype=np.uint8))

        temperature, held_out = _calibrated(instance, data.class_names, support, labels)
        if temperature is None:
            logger.warning("No class has two examples, so the confidences are not calibrated. They serve only to rank.")
        recipe = recipe_of(model, options.model)
        description = Description(recipe, data.class_names, temperature, held_out, examples.pixel_range)
        predictor = cls(instance, description, tensors)
        if model.spec.origin and instance.embeds_its_own_way:
            tensors["pattern_features"] = predictor.pattern_features()
        return predictor

    @classmethod
    def read(cls, path: Path, method: Any, backbone: Any, device: str) -> Self:
        description, tensors = read_classifier(path)
        weights = tensors["weights"].numpy().tobytes() if "weights" in tensors else None
        try:
            model = model_of(description.recipe, len(description.classes), weights, method, backbone)
        except InputError as error:
            raise InputError(f"Cannot load the classifier {path}: {str(error).removesuffix('.')}.") from error
        model = replace(model, asked_precision=chosen_precision() or default_precision(device))
        instance = load(model, description.recipe.seed, select_device(device))
        brief(instance, None)
        if "training_mean" in tensors:
            instance.training_mean = tensors["training_mean"]
        predictor = cls(instance, description, tensors)
        is_edited = model.spec.version != description.recipe.method_version
        if predictor.embeds_otherwise() if "pattern_features" in tensors else is_edited and instance.embeds_its_own_way:
            raise InputError(
                f"Cannot load the classifier {path}: {model.name} has changed since it embedded the examples, so new "
                "images would get other features. Make the classifier again from the examples."
            )
        if is_edited or model.spec.origin:  # its scores may be others by now
            support, labels = (tensors[key].to(instance.device) for key in ("support", "labels"))
            temperature, held_out = _calibrated(instance, description.classes, support, labels)
            return replace(predictor, description=replace(description, temperature=temperature, held_out=held_out))
        return predictor

    def pattern_features(self) -> Tensor:
        """[P,D], of fixed images of random blocks. They show a change in `embed`, and hold nothing of the examples."""
        instance = self.instance
        blocks = torch.from_numpy(np.random.RandomState(0).rand(_PATTERNS, 3, 7, 7)).float()
        images = functional.interpolate(blocks, instance.method.image_size).to(instance.device)
        with seeded(instance.seed, "embed"):
            return embed_in_batches(partial(instance.embed, self._state), images).reshape(_PATTERNS, -1).cpu()

    def embeds_otherwise(self) -> bool:
        stored, found = self.tensors["pattern_features"], self.pattern_features()
        rounding = MIXED_ROUNDING if self.instance.model.backbone else 5 * ROUNDING  # it may be from another device
        return stored.shape != found.shape or change(stored, found, centre=False) > rounding

    def write(self, path: Path) -> None:
        require_saveable(self.instance.model)
        try:
            write_classifier(path, self.description, self.tensors)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error

    @property
    def pixel_range(self) -> PixelRange | None:
        return PixelRange(*self.description.pixel_range) if self.description.pixel_range else None

    @property
    def facts(self) -> dict[str, Any]:
        model, held_out = self.instance.model, self.description.held_out
        return {
            "method": model.name,
            "backbone": model.backbone.name if model.backbone else "",
            "classes": len(self.description.classes),
            "examples": len(self.tensors["labels"]),
            "held_out": len(held_out.is_right),
            "leave_one_out_accuracy": held_out.accuracy,
        }

    def __str__(self) -> str:
        facts, held_out = self.facts, self.description.held_out
        backbone = f" on {facts['backbone']}" if facts["backbone"] else ""
        summary = f"{facts['method']}{backbone}, from {facts['examples']} examples of {facts['classes']} classes"
        if held_out.accuracy is None:
            return summary
        groups = "" if held_out.one_at_a_time else f", held out in up to {GROUPS} groups"
        counts = f"{sum(held_out.is_right)} of {len(held_out.is_right)}{groups}"
        return f"{summary}; leave-one-out accuracy {held_out.accuracy:.2f}% ({counts})"

    def answers(self, images: Images, names: list[str], reject: float | None) -> list[dict[str, Any]]:
        instance, description = self.instance, self.description
        support, labels = (self.tensors[key].to(instance.device) for key in ("support", "labels"))
        require_any_balance(instance.model)
        if instance.model.traits.transductive:
            logger.warning(
                f"{instance.model.name} is transductive: an image's class depends on the other images, "
                f"up to {_IMAGES_AT_ONCE} at a time."
            )
        threshold = description.held_out.threshold(reject) if reject else -np.inf
        records = {}
        # Each batch is spread over all the images, since a sorted folder would give a transductive method one class.
        batches = math.ceil(len(images) / _IMAGES_AT_ONCE)
        for start in progress(range(batches), "Predicting", "batches"):
            places = range(start, len(images), batches)
            query = self._embed(images.select(places))
            scores = _classify(instance, description.classes, support, labels, query)
            alike = likeness(support, labels, query) if instance.has_features else scores.amax(dim=1)
            top = (scores / (description.temperature or 1)).softmax(dim=1).topk(2)
            rows = zip(places, top.indices.tolist(), top.values.tolist(), alike.tolist(), strict=True)
            for place, pair, shares, value in rows:
                best, second = (description.classes[label] for label in pair)
                answer = [None] * 4 if value < threshold else [best, shares[0], second, shares[1]]
                records[place] = dict(zip(columns(reject), [names[place], *answer, best], strict=False))
        return [records[place] for place in range(len(images))]

    @cached_property
    def _state(self) -> Any:
        pixels = self.tensors.get("adapted_to")
        with seeded(self.instance.seed, "adapt"):
            return None if pixels is None else self.instance.adapt(to_unit_range(pixels, self.instance.device))

    def _embed(self, images: Images) -> Tensor:
        """Not cached, since a program may ask for one image at a time for ever."""
        instance = self.instance
        embed, size, device = partial(instance.embed, self._state), instance.method.image_size, instance.device
        with seeded(instance.seed, "embed"):
            return embed_images(embed, instance.view(images), np.arange(len(images)), size, device, None).to(device)


def _trial_episodes(data: LabelledImages, min_shots: int) -> Episodes:
    """Two episodes of the examples, for the checker. A class gives up to half its examples as queries."""
    generator, episodes = np.random.default_rng(0), []
    queries = np.minimum(data.sizes // 2, np.clip(data.sizes - min_shots, 1, _TRIAL_IMAGES))
    for _ in range(2):
        members = [start + generator.permutation(size) for start, size in zip(data.starts, data.sizes, strict=True)]
        parts = [
            np.split(own[: count + max(min_shots, _TRIAL_IMAGES)], [count])
            for own, count in zip(members, queries, strict=True)
        ]
        query, support = (generator.permutation(np.concatenate(part))[None] for part in zip(*parts, strict=True))
        episodes.append(EpisodeBatch(len(members), support, data.labels[support], query, data.labels[query]))
    return Episodes.listed(data, episodes)


def _calibrated(
    instance: Instance, classes: tuple[str, ...], support: Tensor, labels: Tensor
) -> tuple[float | None, HeldOut]:
    classify, has_features = partial(_classify, instance, classes), instance.has_features
    # A transductive method needs other queries beside each.
    alone = len(labels) <= _MOST_HELD_OUT_ALONE[has_features] and not instance.model.traits.transductive
    held_out = hold_out(classify, support, labels, one_at_a_time=alone, has_features=has_features)
    return fit_temperature(classify, support, labels), held_out


def _classify(instance: Instance, classes: tuple[str, ...], support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    # The queries come sorted by class.
    order = np.random.default_rng(checksum({"query": query[:1].cpu()})).permutation(len(query))
    with seeded(instance.seed, "classify"):
        scores = instance.classify(support[None].clone(), labels[None].clone(), query[order][None], [in_words(classes)])
    check_scores(scores, [1, len(query), int(labels.max()) + 1], instance.model.name)
    return scores[0][order.argsort()].float()
