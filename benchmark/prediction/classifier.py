"""`fsbench.Classifier`."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.core.log import logger, progress, quietly
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images
from fsbench.methods.toolkit.features import embed_images
from fsbench.methods.toolkit.loading import to_unit_range
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options.groups import Options
from fsbench.plan.prediction import FIT_OPTIONS, Examples, plan_examples, require_share, unlabelled
from fsbench.prediction.held_out import GROUPS, fit_temperature, hold_out, likeness
from fsbench.prediction.recipes import model_of, recipe_of, require_saveable
from fsbench.prediction.storage import Description, read_classifier, write_classifier
from fsbench.scoring.evaluation import check_scores, shared_features
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load

_IMAGES_AT_ONCE = 500
# Each example that is held out alone costs a whole episode.
_MOST_HELD_OUT_ALONE = {True: 500, False: 100}  # by whether the method classifies features


class Classifier:
    """A method with a few labelled examples, which names the class of new images. `fit` or `load` makes one."""

    def __init__(self, instance: Instance, description: Description, tensors: dict[str, Tensor]) -> None:
        self._instance, self._description, self._tensors = instance, description, tensors
        self._support, self._labels = (tensors[key].to(instance.device) for key in ("support", "labels"))
        instance.set_domain(None)
        with seeded(instance.seed, "adapt"):
            pixels = tensors.get("adapted_to")
            self._state = None if pixels is None else instance.adapt(to_unit_range(pixels.numpy(), instance.device))

    @classmethod
    def fit(cls, examples: Any, method: Any = "simpleshot", *, seed: int | None = None, **options: Any) -> Self:
        """`examples` is any dataset that `fsbench.run` takes. Options and defaults are `fsbench predict`'s."""
        for keyword in options.keys() - set(FIT_OPTIONS):
            raise TypeError(f"Classifier.fit has no option '{keyword}'. It has {', '.join(FIT_OPTIONS)}.")
        parsed = Options.parse(method=method, seeds=seed, **options)
        with quietly(parsed.execution.quiet):
            return cls(*fitted(plan_examples(parsed, examples), parsed))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, method: Any = None, backbone: Any = None, device: str = "auto"
    ) -> Self:
        """Give `method` again if it is your own file or class, and `backbone` if it has moved or is a module."""
        description, tensors = read_classifier(Path(path).expanduser())
        weights = tensors["weights"].numpy().tobytes() if "weights" in tensors else None
        try:
            model = model_of(description.recipe, len(description.classes), weights, method, backbone)
        except InputError as error:
            raise InputError(f"Cannot load the classifier {path}: {str(error).removesuffix('.')}.") from error
        chosen = select_device(Options.parse(device=device).execution.device)
        return cls(load(model, description.recipe.seed, chosen), description, tensors)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self._description.classes))

    @property
    def leave_one_out_accuracy(self) -> float | None:
        """In percent, over the examples that are not alone in their class. None if all are."""
        return self._description.held_out.accuracy

    def predict(self, images: Any, reject: float | None = None) -> pd.DataFrame:
        """A row for each image, in order. `images` is a folder, an image, or a list of paths, PIL images or arrays.

        With `reject`, the class is missing where an image is less like every class than that share of the examples.
        """
        require_share(reject, len(self._description.held_out.likeness))
        records = answers(self, *unlabelled(images, pixel_range_of(self)), reject)
        return pd.DataFrame(records, columns=columns(reject)).astype(
            {"confidence": float, "runner_up_confidence": float}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file, which needs neither the examples nor a checkpoint. It names a frozen backbone."""
        require_saveable(self._instance.model)
        try:
            write_classifier(Path(path).expanduser(), self._description, self._tensors)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return f"<Classifier: {summary_of(self)}>"


# What the command needs beyond the public interface.


def fitted(examples: Examples, options: Options) -> tuple[Instance, Description, dict[str, Tensor]]:
    model, data = examples.model, examples.data
    instance = load(model, model.seeds[0], select_device(options.execution.device))
    instance.set_domain(None)
    fixed = FixedSet.of(data.images, "examples", "", 0)
    support = shared_features(instance, data.images, np.arange(len(data)), fixed)
    labels = torch.tensor(data.labels, device=support.device)
    tensors = {"support": support, "labels": labels}
    if instance.adapts:
        tensors["adapted_to"] = torch.from_numpy(fixed.pixels(instance.method.image_size, model.resizing))
    if instance.file:
        tensors["weights"] = torch.from_numpy(np.fromfile(instance.file, dtype=np.uint8))

    classify, has_features = partial(_classify, instance), instance.has_features
    # A transductive method needs other queries beside each.
    alone = len(data) <= _MOST_HELD_OUT_ALONE[has_features] and not model.traits.transductive
    held_out = hold_out(classify, support, labels, one_at_a_time=alone, has_features=has_features)
    temperature = fit_temperature(classify, support, labels)
    if temperature is None:
        logger.warning("No class has two examples, so the confidences are not calibrated. They serve only to rank.")
    recipe = recipe_of(model, options.model)
    return instance, Description(recipe, data.class_names, temperature, held_out, examples.pixel_range), tensors


def columns(reject: float | None) -> list[str]:
    return [
        "image",
        "class",
        "confidence",
        "runner_up",
        "runner_up_confidence",
        *([] if reject is None else ["nearest"]),
    ]


def answers(classifier: Classifier, images: Images, names: list[str], reject: float | None) -> list[dict[str, Any]]:
    instance, description = classifier._instance, classifier._description
    support, labels, size = classifier._support, classifier._labels, instance.method.image_size
    if instance.model.traits.transductive:
        logger.warning(
            f"{instance.model.name} is transductive: an image's class depends on the other images, {_IMAGES_AT_ONCE} "
            "at a time."
        )
    threshold = description.held_out.threshold(reject) if reject else -np.inf
    records = []
    for start in progress(range(0, len(images), _IMAGES_AT_ONCE), "Predicting", "batches"):
        places = np.arange(start, min(start + _IMAGES_AT_ONCE, len(images)))
        with seeded(instance.seed, "embed"):  # not cached, since a program may ask for one image at a time for ever
            embed = partial(instance.embed, classifier._state)
            query = embed_images(embed, instance.view(images), places, size, instance.device, None).to(instance.device)
        scores = _classify(instance, support, labels, query)
        alike = likeness(support, labels, query) if instance.has_features else scores.amax(dim=1)
        top = (scores / (description.temperature or 1)).softmax(dim=1).topk(2)
        for place, pair, shares, value in zip(
            places, top.indices.tolist(), top.values.tolist(), alike.tolist(), strict=True
        ):
            best, second = (description.classes[label] for label in pair)
            answer = [None] * 4 if value < threshold else [best, shares[0], second, shares[1]]
            records.append(dict(zip(columns(reject), [names[place], *answer, best], strict=False)))
    return records


def pixel_range_of(classifier: Classifier) -> PixelRange | None:
    stored = classifier._description.pixel_range
    return stored and PixelRange(*stored)


def choices_of(classifier: Classifier) -> dict[str, Any]:
    model = classifier._instance.model
    return {"preset": model.preset, "image_size": model.image_size}


def facts_of(classifier: Classifier) -> dict[str, Any]:
    model = classifier._instance.model
    return {
        "method": model.name,
        "backbone": model.backbone.name if model.backbone else "",
        "classes": len(classifier.classes),
        "examples": len(classifier._labels),
        "held_out": len(classifier._description.held_out.is_right),
        "leave_one_out_accuracy": classifier.leave_one_out_accuracy,
    }


def summary_of(classifier: Classifier) -> str:
    facts, held_out = facts_of(classifier), classifier._description.held_out
    summary = "{method}{on}, from {examples} examples of {classes} classes".format(
        **facts, on=facts["backbone"] and f" on {facts['backbone']}"
    )
    if held_out.accuracy is None:
        return summary
    groups = "" if held_out.one_at_a_time else f", held out in up to {GROUPS} groups"
    counts = f"{sum(held_out.is_right)} of {len(held_out.is_right)}{groups}"
    return f"{summary}; leave-one-out accuracy {held_out.accuracy:.2f}% ({counts})"


def _classify(instance: Instance, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    with seeded(instance.seed, "classify"):
        scores = instance.classify(support[None].clone(), labels[None].clone(), query[None].clone())
    check_scores(scores, [1, len(query), int(labels.max()) + 1], instance.model.name)
    return scores[0].float()
