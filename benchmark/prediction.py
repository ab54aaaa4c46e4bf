"""Naming the class of unlabelled images, from a few labelled examples."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsbench.core.device import select_device
from fsbench.core.log import logger, progress
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options.groups import Options
from fsbench.plan.prediction import plan_prediction
from fsbench.report.grid import Grid
from fsbench.scoring.evaluation import check_scores, shared_features
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load

_IMAGES_AT_ONCE = 500
_MOST_HELD_OUT_ROUNDS = 20
_TEMPERATURES = torch.logspace(-3, 2, 101)  # as multiples of the scores' own spread

Classify = Callable[[Tensor, Tensor, Tensor], Tensor]  # support [S,...], labels [S], query [Q,...] -> [Q,N]


def predict(options: Options, examples_path: Path, images_path: Path) -> Grid:
    model, examples, images = plan_prediction(options, examples_path, images_path)
    seed, name = model.seeds[0], model.name
    instance = load(model, seed, select_device(options.execution.device))
    instance.set_domain(None)
    if model.traits.transductive:
        logger.warning(
            f"{name} is transductive: an image's class depends on the other images, {_IMAGES_AT_ONCE} at a time."
        )

    embed, classify = partial(_embed, instance, examples), partial(_classify, instance)
    support = embed(examples.images)
    labels = torch.tensor(examples.labels, device=support.device)
    temperature = fit_temperature(classify, support, labels)
    if temperature is None:
        logger.warning("No class has two examples, so the confidences are not calibrated. They serve only to rank.")
    records = []
    for start in progress(range(0, len(images), _IMAGES_AT_ONCE), "Predicting", "batches"):
        batch = images.select(range(start, min(start + _IMAGES_AT_ONCE, len(images))))
        top = (classify(support, labels, embed(batch)) / (temperature or 1)).softmax(dim=1).topk(2)
        for image, (first, second), shares in zip(
            batch.names(range(len(batch))), top.indices, top.values.tolist(), strict=True
        ):
            chosen = {"image": image, "class": examples.class_names[first], "confidence": shares[0]}
            records.append(chosen | {"runner_up": examples.class_names[second], "runner_up_confidence": shares[1]})
    note = f"Predicted by {name} from {len(examples)} examples. Each image is taken to be of one of their classes."
    return Grid(records, [note])


def fit_temperature(classify: Classify, support: Tensor, labels: Tensor) -> float | None:
    """The softmax temperature that best predicts examples held out from the support; None if none can be spared."""
    members = [torch.nonzero(labels == label)[:, 0] for label in labels.unique()]
    spared = [places for places in members if len(places) > 1]
    rounds = []
    for turn in range(min(_MOST_HELD_OUT_ROUNDS, max(map(len, spared), default=0))):
        held = torch.zeros_like(labels, dtype=torch.bool)
        held[torch.stack([places[turn] for places in spared if turn < len(places)])] = True
        rounds.append((classify(support[~held], labels[~held], support[held]), labels[held]))
    if not rounds:
        return None
    scores, true = (torch.cat(parts).cpu() for parts in zip(*rounds, strict=True))
    scores = scores.clamp(min=scores[scores.isfinite()].min())
    # Laplace's rule of succession, so that a few right answers do not pass for certainty.
    smoothing = len(members) / (len(members) - 1) / (len(true) + 2)
    candidates = _TEMPERATURES * (scores.std(dim=1).mean().item() or 1)
    losses = [
        torch.nn.functional.cross_entropy(scores / value, true, label_smoothing=smoothing) for value in candidates
    ]
    return candidates[torch.stack(losses).argmin()].item()


def _embed(instance: Instance, examples: LabelledImages, images: Images) -> Tensor:
    return shared_features(instance, images, np.arange(len(images)), FixedSet.of(examples.images, "examples", "", 0))


def _classify(instance: Instance, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    with seeded(instance.seed, "classify"):
        scores = instance.classify(support[None].clone(), labels[None].clone(), query[None].clone())
    check_scores(scores, [1, len(query), int(labels.max()) + 1], instance.model.name)
    return scores[0].float()
