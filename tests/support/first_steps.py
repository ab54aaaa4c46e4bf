"""Each built-in method's first training steps and its scores after them, as figures that hold on any CPU.

The methods run in float64. Rounding then stays far below any term of a loss, and is too small to change which entry
an argmax, a top-k or a max-pool picks.
"""

import json
import math
import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sklearn.cluster import KMeans, MiniBatchKMeans
from torch import nn

from fsbench.core.cache import digest
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.loaded import LoadedModel
from fsbench.methods.api import registry
from fsbench.methods.api.settings import setting_names
from fsbench.methods.toolkit import training
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.seeding import seeded
from fsbench.training import TrainingContext
from golden import noise, scores
from helpers import CPU, FIXTURES, ON_ANY_BACKBONE, fit_on, model_of, split_of

RECORD = FIXTURES / "first-steps.json"
TOLERANCE = 1e-6
_UNLABELLED_IMAGES = 48
# Some biases' gradients are zero but for rounding. With Adam's usual ε, weight decay grows that a thousandfold a step.
_EPSILON_FACTOR = 1e4

# Changes to `smoke`, for every method that has the setting.
_SHARED = {
    "steps": 3,
    "embedding_steps": 2,
    "simclr_steps": 2,
    "batch_size": 6,
    "embedding_batch_size": 6,
    "simclr_batch_size": 6,
    "tasks_per_step": 2,
    "train_queries": 1,
    "train_shots": 2,  # so that a class's mean differs from its sum
    "filters": 8,
    "head_width": 32,
    "projection_width": 16,
    "weight_decay": 0.01,
    "augmentations_per_view": 0,  # they round to bytes, which another CPU may do differently
}
_IN_CONTEXT = {"train_shots": (1, 2), "queries_per_task": 3, "heads": 2, "bank_images": 12}
_PAPERS_LEARNER = {"standardise_features": False, "attention_gain": 0, "label_gain": 0, "clip_norm": 0.1}
# A random ResNet's features are small, and with `smoke`'s scales the penalty would drown the rest of the gradient.
_CNAPS = {"steps": 2, "logit_scale": 20, "scale_std": 0.3}

# Each method's own changes. A memory or a queue fills and is read within the steps.
_OWN = {
    "camelu": _IN_CONTEXT,
    "caml": _IN_CONTEXT,
    "camelu-ridge": {"bank_images": 12, "bank_views": 2},  # two equal views leave no eigenvectors to rounding
    "tim": {"tuning_steps": 5},
    "alpha-tim": {"tuning_steps": 5},
    "umtra": {"train_shots": 1},
    "cnaps": _CNAPS,
    "cnap-cmf": _CNAPS | {"steps": 1},
    "psco": {"queue_size": 16, "pseudo_shots": 2, "adaptation": "always"},
    "swav": {"prototypes": 8, "frozen_prototype_steps": 1, "queue_size": 12, "queue_start": 1},
    "meta-gmvae": {"sets_per_step": 2, "samples": 3},
    "beclr": {"steps": 4, "memory_size": 24, "clusters": 4, "repulsion": 0.5, "opta_keep": 0.3},
}

# Further changes, which reach other code.
_VARIANTS = {
    "camelu": {
        "paper": _PAPERS_LEARNER | {"bank_images": 0},
        "kmeans": {"tasks": "kmeans"},
        "patch": {"mix": "patch"},
        "learned": {"learn_attention": True, "components": 8},
    },
    "caml": {"elmes": _PAPERS_LEARNER | {"class_table": "elmes", "label_first": False, "queries_per_task": 1}},
    "maml": {
        "first-order": {"first_order": True, "inner_steps": 2},
        "clipped": {"clip_value": 0.05, "inner_steps": 2, "adapt_norms": True},
        "support-norm": {"norm": "support", "network": "conv4", "hidden_width": 8},
    },
    "cnaps": {
        "task-norm": {"norm": "task-norm", "tasks_per_step": 1},
        "autoregressive-mahalanobis": {"autoregressive": True, "head": "mahalanobis", "steps": 1},
        "constant": {"constant_embedding": True, "steps": 1},
    },
    "cnap-cmf": {gate: {"gate": gate, "tasks_per_step": 1} for gate in ("before-norm", "input", "after-norm")},
    "meta-gmvae": {
        "pixels": {"reconstruct": "pixels"},
        "cycling": {"simclr_cycling": True},
        "backbone": {"on_backbone": True},
    },
    # timm's RandAugment rounds to bytes, so it has no case.
    "beclr": {"paper": {"mask_share": 0.15, "mask_spread": 0.1, "mask_fill": "mean", "recluster_every": 0.75}},
    "matchingnet": {"unit-query": {"unit_query": True}},
    "simclr": {"sgd-knn": {"optimiser": "sgd", "weight_decay": 1.0, "classifier": "knn"}},
}

CASES = [*ON_ANY_BACKBONE, *(f"{name}/{variant}" for name, variants in _VARIANTS.items() for variant in variants)]


def recorded():
    return json.loads(RECORD.read_text(encoding="utf-8"))


def identity(case):
    """What keys its stored results. Its figures may move only with this."""
    model = _model(case)
    return f"version {model.spec.version}, settings {digest(model.values)[:8]}"


def entry_for(case, earlier):
    """Its new record. Raises ValueError if stored results would go on answering for code that has changed."""
    found, figures = measure(case), earlier.get("figures", {})
    if changed(found, figures):
        if identity(case) == earlier.get("identity"):
            raise ValueError(f"{case} has moved, and its version has not. Raise the version of its class.")
        figures = {name: [float(f"{value:.10g}") for value in values] for name, values in found.items()}
    return {"identity": identity(case), "figures": figures}


def measure(case):
    """Figures by name: each step's loss, gradient and update, then the scores of a 1-shot and a 2-shot episode."""
    model, figures = _model(case), {}
    with tempfile.TemporaryDirectory() as folder, _portable(Path(folder)), _recording(figures):
        instance = LoadedModel.build(model, 0, CPU)
        if model.spec.trains:
            data, _ = model.training.view(model.spec, model.traits)
            with seeded("fit"):
                fit_on(
                    instance,
                    data if model.spec.declared.supervised else data.select(range(_UNLABELLED_IMAGES)),
                    Path(folder),
                )
            instance.method.network.eval()
        for shots in (1, 2):
            with seeded("score"):
                figures[f"{shots}-shot scores"] = _summary([scores(instance.method, *_episode(model, shots))])
    return figures


def changed(found, expected):
    """The differences that exceed the tolerance, in the order of the steps."""
    return {name: size for name, size in differences(found, expected).items() if size > TOLERANCE}


def differences(found, expected):
    """For each figure, its largest change as a share of the loss or the norm. Infinite if one side lacks it."""

    def difference(name):
        if name not in found or name not in expected or not np.isfinite(found[name]).all():
            return math.inf
        return float(np.abs(np.subtract(found[name], expected[name])).max()) / abs(expected[name][0])

    return {name: difference(name) for name in expected | found}


def _model(case):
    name, _, variant = case.partition("/")
    known = setting_names(registry.find(name).declared.Settings)
    values = {key: value for key, value in _SHARED.items() if key in known} | _OWN.get(name, {})
    model = model_of(name, set=values | (_VARIANTS[name][variant] if variant else {}))
    # No published weights bear on the figures. Without a backbone, CNAPs' ResNet keeps its random start.
    small = replace(model.backbone, load=_small_backbone) if model.traits.needs_backbone else None
    return replace(model, backbone=small)


def _small_backbone(backbone):
    with seeded("backbone"):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * backbone.image_size**2, 32), nn.Tanh())


def _episode(model, shots):
    data = _test_data()
    episode = FixedSampler(model.ways, shots, 2).draw(data.sizes, 0, 1)
    pixels = PixelSource(data.images, model.image_size, CPU)
    return pixels(episode.support[0]), episode.support_labels[0].tolist(), pixels(episode.query[0])


@cache
def _test_data():
    return split_of("glyphs").data


@contextmanager
def _portable(folder):
    """Float64, one thread, a larger ε for Adam, a cache of its own, and clusters that scikit-learn cannot change."""
    optimiser_for = training.optimiser_for

    def damped(network, settings):
        optimiser = optimiser_for(network, settings)
        for group in optimiser.param_groups:
            if "eps" in group:
                group["eps"] *= _EPSILON_FACTOR
        return optimiser

    def in_turn(model, vectors):
        return np.arange(len(vectors)) % model.n_clusters

    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    try:
        with (
            mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
            mock.patch.object(training, "optimiser_for", damped),
            mock.patch.dict(os.environ, FSBENCH_CACHE=str(folder / "cache")),
            mock.patch.object(KMeans, "fit_predict", in_turn),
            mock.patch.object(MiniBatchKMeans, "fit_predict", in_turn),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)


def _recording(figures):
    """Adds every step of `context.train` to `figures`. Gradients are taken after clipping.

    Weight decay is no part of the loss or its gradient, and shows in the update.
    """
    train = TrainingContext.train

    def recorded_train(context, network, loss, *, clip=None, **options):
        stage, label = len(context.stages) + 1, ""
        weights = [parameter for parameter in network.parameters() if parameter.requires_grad]
        start = [weight.detach().clone() for weight in weights]

        def recorded_loss(step):
            nonlocal label
            label, value = f"stage {stage} step {step + 1}", loss(step)
            figures[f"{label} loss"] = [value.item()]
            return value

        def recorded_clip(parameters):
            if clip:
                clip(parameters)
            figures[f"{label} gradient"] = _summary(weight.grad for weight in weights if weight.grad is not None)

        train(context, network, recorded_loss, clip=recorded_clip, **options)
        figures[f"stage {stage} update"] = _summary(new.detach() - old for new, old in zip(weights, start, strict=True))

    return mock.patch.object(TrainingContext, "train", recorded_train)


def _summary(tensors):
    """The norm of all the entries, and their projections on two fixed directions, which show signs.

    A tensor's directions follow from its shape, so renaming or reordering parameters changes nothing.
    """
    squares, projections = 0.0, torch.zeros(2)
    for tensor in tensors:
        assert tensor.dtype == torch.float64
        values = tensor.flatten()
        squares += float(values @ values)
        projections += _directions(tuple(tensor.shape)).double() @ values
    return [math.sqrt(squares), *projections.tolist()]


@cache
def _directions(shape):
    return noise(str(shape), (2, math.prod(shape)))
