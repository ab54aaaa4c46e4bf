"""A model with its embedded examples: what `fsbench predict` and `fsbench.Classifier` share."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsbench.checks.checker import MIXED_ROUNDING, ROUNDING, Checker, change
from fsbench.config import ModelConfig, ModelSources
from fsbench.core.cache import cache_path
from fsbench.core.device import chosen_precision, default_precision, select_device
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path
from fsbench.core.log import logger, progress, warning_once
from fsbench.datasets.class_names import in_words, words_of_classes
from fsbench.datasets.dataset import PYTHON_OBJECT
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.evaluate import check_scores, configure, shared_features
from fsbench.loaded import Given, LoadedModel
from fsbench.methods.api import registry
from fsbench.methods.backbones.loading import WITH_GELU
from fsbench.methods.toolkit.features import embed_images, embed_in_batches, to_unit_range
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options import Options
from fsbench.plan.model import Model
from fsbench.plan.planning import one_method
from fsbench.plan.resolving import open_model
from fsbench.predict.held_out import GROUPS, fit_temperature, hold_out, likeness
from fsbench.predict.inputs import Examples, require_any_balance
from fsbench.storage.classifiers import ClassifierHeader, HeldOut, read_classifier, write_classifier
from fsbench.storage.tensors import checksum
from fsbench.training import load

_COLUMNS = ("image", "class", "confidence", "runner_up", "runner_up_confidence")
_IMAGES_AT_ONCE = 500
_PATTERNS, _TRIAL_IMAGES = 4, 5
# Each example that is held out alone costs a whole episode.
_MOST_HELD_OUT_ALONE = {True: 500, False: 100}  # by whether the method classifies features


def columns(reject: float | None) -> list[str]:
    return [*_COLUMNS] if reject is None else [*_COLUMNS, "nearest"]


@dataclass(frozen=True, eq=False)
class Predictor:
    instance: LoadedModel
    header: ClassifierHeader
    tensors: dict[str, Tensor]  # as its file has them

    @classmethod
    def fit(cls, examples: Examples, options: Options) -> Self:
        model, data = examples.model, examples.data
        instance = load(model, model.seeds[0], select_device(options.device), options.workers)
        configure(instance, None)
        fixed = FixedSet.of(data.images, "examples", "", 0)
        if model.spec.origin and data.sizes.max() > 1:
            Checker(instance, _trial_episodes(data, model.spec.declared.min_shots), model.name, fixed).evaluate()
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

        words = words_of_classes(data)
        temperature, held_out = _calibrated(instance, words, support, labels)
        if temperature is None:
            logger.warning("No class has two examples, so the confidences are not calibrated. They serve only to rank.")
        header = ClassifierHeader(
            _portable(model), model.seeds[0], data.class_names, temperature, held_out, examples.pixel_range, words
        )
        predictor = cls(instance, header, tensors)
        if model.spec.origin and instance.embeds_its_own_way:
            tensors["pattern_features"] = predictor.pattern_features()
        return predictor

    @classmethod
    def read(cls, path: Path, method: Any, backbone: Any, device: str) -> Self:
        header, tensors = read_classifier(path)
        weights = tensors["weights"].numpy().tobytes() if "weights" in tensors else None
        try:
            model = _saved_model(header, weights, method, backbone, device)
        except InputError as error:
            raise InputError(f"Cannot load the classifier {path}: {str(error).removesuffix('.')}.") from error
        instance = load(model, header.seed, select_device(device))
        configure(instance, None)
        if "training_mean" in tensors:
            instance.training_mean = tensors["training_mean"]
        predictor = cls(instance, header, tensors)
        is_edited = model.spec.version != header.model.method_version
        if predictor.embeds_otherwise() if "pattern_features" in tensors else is_edited and instance.embeds_its_own_way:
            raise InputError(
                f"Cannot load the classifier {path}: {model.name} has changed since it embedded the examples, so new "
                "images would get other features. Make the classifier again from the examples."
            )
        if is_edited or model.spec.origin:  # its scores may be others by now
            support, labels = (tensors[key].to(instance.device) for key in ("support", "labels"))
            temperature, held_out = _calibrated(instance, header.words or in_words(header.classes), support, labels)
            return replace(predictor, header=replace(header, temperature=temperature, held_out=held_out))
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
            write_classifier(path, self.header, self.tensors)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error

    @property
    def pixel_range(self) -> PixelRange | None:
        return PixelRange(*self.header.pixel_range) if self.header.pixel_range else None

    @property
    def facts(self) -> dict[str, Any]:
        model, held_out = self.instance.model, self.header.held_out
        return {
            "method": model.name,
            "backbone": model.backbone.name if model.backbone else "",
            "classes": len(self.header.classes),
            "examples": len(self.tensors["labels"]),
            "held_out": len(held_out.is_right),
            "leave_one_out_accuracy": held_out.accuracy,
        }

    def __str__(self) -> str:
        facts, held_out = self.facts, self.header.held_out
        backbone = f" on {facts['backbone']}" if facts["backbone"] else ""
        summary = f"{facts['method']}{backbone}, from {facts['examples']} examples of {facts['classes']} classes"
        if held_out.accuracy is None:
            return summary
        groups = "" if held_out.one_at_a_time else f", held out in up to {GROUPS} groups"
        counts = f"{sum(held_out.is_right)} of {len(held_out.is_right)}{groups}"
        return f"{summary}; leave-one-out accuracy {held_out.accuracy:.2f}% ({counts})"

    def answers(self, images: Images, names: list[str], reject: float | None) -> list[dict[str, Any]]:
        instance, header = self.instance, self.header
        support, labels = (self.tensors[key].to(instance.device) for key in ("support", "labels"))
        require_any_balance(instance.model)
        if instance.model.traits.transductive:
            logger.warning(
                f"{instance.model.name} is transductive: an image's class depends on the other images, "
                f"up to {_IMAGES_AT_ONCE} at a time."
            )
        threshold = header.held_out.threshold(reject) if reject else -np.inf
        records = {}
        # Each batch is spread over all the images, since a sorted folder would give a transductive method one class.
        batches = math.ceil(len(images) / _IMAGES_AT_ONCE)
        for start in progress(range(batches), "Predicting", "batches"):
            places = range(start, len(images), batches)
            query = self._embed(images.select(places))
            scores = _classify(instance, header.words or in_words(header.classes), support, labels, query)
            alike = likeness(support, labels, query) if instance.has_features else scores.amax(dim=1)
            top = (scores / (header.temperature or 1)).softmax(dim=1).topk(2)
            rows = zip(places, top.indices.tolist(), top.values.tolist(), alike.tolist(), strict=True)
            for place, pair, shares, value in rows:
                best, second = (header.classes[label] for label in pair)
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
    instance: LoadedModel, classes: tuple[str, ...], support: Tensor, labels: Tensor
) -> tuple[float | None, HeldOut]:
    classify, has_features = partial(_classify, instance, classes), instance.has_features
    # A transductive method needs other queries beside each.
    alone = len(labels) <= _MOST_HELD_OUT_ALONE[has_features] and not instance.model.traits.transductive
    alone &= not instance.method.tunes_backbone  # which would be tuned for each
    held_out = hold_out(classify, support, labels, one_at_a_time=alone, has_features=has_features)
    return fit_temperature(classify, support, labels), held_out


def _classify(
    instance: LoadedModel, classes: tuple[str, ...], support: Tensor, labels: Tensor, query: Tensor
) -> Tensor:
    # The queries come sorted by class.
    order = np.random.default_rng(checksum({"query": query[:1].cpu()})).permutation(len(query))
    with seeded(instance.seed, "classify"):
        scores = instance.classify(support[None].clone(), labels[None].clone(), query[order][None], [Given(classes)])
    check_scores(scores, [1, len(query), int(labels.max()) + 1], instance.model.name)
    return scores[0][order.argsort()].float()


def require_saveable(model: Model) -> None:
    if model.spec.trains and not model.spec.stores:
        raise InputError(f"{model.name} has no state_dict, so what it learns cannot be saved.")


def _portable(model: Model) -> ModelConfig:
    """Its record, naming only what the file will lack: the method and the backbone."""
    config = model.config()
    backbone = _absolute(named) if isinstance(named := config.sources.backbone, str) else named
    method = getattr(model.spec.origin, "__qualname__", model.spec.origin or model.name)
    return replace(
        config,
        preset=model.preset,
        method_version=model.spec.version,
        sources=ModelSources(method=method, backbone=backbone),
    )


@warning_once()
def _saved_model(header: ClassifierHeader, weights: bytes | None, method: Any, backbone: Any, device: str) -> Model:
    """`method` and `backbone` are the user's, where the file cannot or must not find them itself."""
    saved = header.model
    if method is None and saved.method not in registry.method_names():
        # A file that is passed around as data must not choose what code is run.
        raise InputError(f"its method, {saved.sources.method}, is not built in. Name it again with --method")
    spec = registry.find(saved.method) if method is None else one_method([method])
    if spec.name != saved.method:
        raise InputError(f"its method is {saved.method}, not {spec.name}")
    if spec.trains and weights is None:
        raise InputError(f"it holds no weights, and {spec.name} now trains")
    if backbone is None and saved.sources.backbone == PYTHON_OBJECT and (weights is None or spec.runs_on_backbone):
        raise InputError("its backbone is a torch.nn.Module. Pass that again as `backbone`")
    named = saved.sources.backbone if backbone is None else Options.parse(backbone=backbone).backbone
    sources = ModelSources(backbone=named, checkpoint=weights and _as_file(weights))
    asked = replace(saved, precision=chosen_precision() or default_precision(device), sources=sources)
    try:
        model = open_model(spec, asked, len(header.classes), DatasetLoader(), (), (header.seed,))
    except InputError as error:
        moved = (
            " If its backbone has moved, name it with --backbone" if saved.sources.backbone and backbone is None else ""
        )
        raise InputError(f"{error}{moved}") from error
    if (
        model.spec.runs_on_backbone
        and model.backbone
        and saved.backbone_digest not in ("", model.backbone.features_key)
    ):
        raise InputError(
            f"{model.backbone.name} is not the backbone that embedded its examples. Name that with --backbone"
        )
    return model


def _absolute(backbone: str) -> str:
    """A local file, alone, as ARCHITECTURE:FILE or as open_clip:MODEL/FILE, is found from any folder."""
    named = backbone.removesuffix(WITH_GELU)
    for start in (0, named.find(":") + 1, named.find("/") + 1 if named.startswith("open_clip:") else 0):
        if named[start:] and (path := Path(named[start:]).expanduser()).exists():
            return f"{named[:start]}{path.absolute()}{backbone[len(named) :]}"
    return backbone


def _as_file(weights: bytes) -> Path:
    path = cache_path("checkpoints", f"{hashlib.sha256(weights).hexdigest()[:32]}.weights")
    if not path.is_file() or path.read_bytes() != weights:
        with atomic_path(path) as partial:
            partial.write_bytes(weights)
    return path
