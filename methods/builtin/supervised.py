"""The baselines that train an encoder on labels: ProtoNet, MatchingNet and plain pretraining."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.context import FitContext, TaskMaker
from fsbench.methods.api.settings import Fraction, Traits
from fsbench.methods.builtin.from_scratch import EncoderMethod
from fsbench.methods.toolkit.features import from_shares
from fsbench.methods.toolkit.heads import nearest_centroid, nearest_unit_centroid, one_hot
from fsbench.methods.toolkit.settings import (
    VIEWS_DEPARTURE,
    Architecture,
    BatchSize,
    Each,
    EncoderSettings,
    Limits,
    TaskShape,
    VariableTaskShape,
    ViewSettings,
    scaled_down,
)
from fsbench.methods.toolkit.tasks.drawn import VariableTasks
from fsbench.methods.toolkit.views import strong_view
from fsbench.methods.toolkit.workers import prefetch


@dataclass(frozen=True)
class ProtoNetSettings(TaskShape, EncoderSettings):
    steps: NonNegativeInt = 60_000
    network: Architecture = "conv4"
    train_ways: Annotated[int, Field(ge=2)] = 30
    final_rate: Fraction = 0.0

    def ways_in_training(self, ways: int) -> int:
        """The network has no head, so --ways does not bear on training."""
        return self.train_ways


class ProtoNet(EncoderMethod):
    """An encoder is trained on labelled tasks so that the nearest class mean is the right one."""

    title = "ProtoNet"
    citation = "Snell et al., Prototypical Networks for Few-Shot Learning (2017), https://arxiv.org/abs/1703.05175"
    departures: ClassVar[Sequence[str]] = (
        "The rate follows a cosine where the paper halves it at intervals. One model serves all shots.",
    )
    Settings = ProtoNetSettings
    supervised = True
    settings: ProtoNetSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        self.fit_on(None, context)

    def fit_on(self, maker: TaskMaker | None, context: FitContext) -> None:
        """Without a `maker`, the tasks are of the true classes."""
        settings = self.settings
        tasks = context.tasks(settings.train_ways, settings.train_shots, settings.train_queries, maker=maker)

        def loss(step: int) -> Tensor:
            batch = tasks.draw(settings.tasks_per_step).embedded(self.encoder)
            logits = self.classify(batch.support, batch.support_labels, batch.query)
            return functional.cross_entropy(logits.flatten(0, 1), batch.query_labels.flatten())

        context.train(self.encoder, loss)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return nearest_centroid(support, labels, query)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 600, 1500),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        train_ways=Each(5, 10, 10),
        train_queries=3,
    )
    character_presets = scaled_down(
        image_size=28, network="conv4-grey", train_ways=Each(5, 40, 40), train_queries=2
    ) | {"paper": {"image_size": 28, "steps": 30_000, "network": "conv4-grey", "train_ways": 60, "train_queries": 5}}


@dataclass(frozen=True)
class MatchingSettings(VariableTaskShape, EncoderSettings):
    steps: NonNegativeInt = 75_000
    network: Architecture = "resnet18"
    train_limits: Limits = (50, 500, 10)
    unit_query: bool = False  # true gives Vinyals's cosine; false lets a query's length sharpen its attention


class MatchingNet(EncoderMethod):
    """A query attends to the support images, and takes their labels in proportion."""

    title = "MatchingNet"
    citation = (
        "Vinyals et al., Matching Networks for One Shot Learning (2016), as Triantafillou et al. (2020) run "
        "it, https://arxiv.org/abs/1606.04080"
    )
    departures = (
        "As in Meta-Dataset, there are no full-context embeddings, and only the support is scaled to unit length.",
        "The encoder starts at random, where Meta-Dataset's starts from an ImageNet classifier. The schedule is "
        "not Meta-Dataset's tuned one.",
    )
    Settings = MatchingSettings
    supervised = True
    settings: MatchingSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        tasks = VariableTasks.of(data, self.settings, self.pixels(data.images).read_share)

        def loss(step: int) -> Tensor:
            task = prefetch(tasks.draw).changed(partial(from_shares, device=self.device))
            task = task.to(self.device).embedded(self.encoder)
            log_shares = self.classify(task.support, task.support_labels, task.query)
            return functional.nll_loss(log_shares[0], task.query_labels[0])

        context.train(self.encoder, loss)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """The log of each class's share of a softmax over the similarities to the support images."""
        query = functional.normalize(query, dim=-1) if self.settings.unit_query else query
        attention = (query @ functional.normalize(support, dim=-1).mT).log_softmax(dim=-1)
        return (attention[..., None] + one_hot(labels, support).log()[:, None]).logsumexp(dim=2)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 600, 2000),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        final_rate=0.0,
        network="conv4",
        train_limits=Each((5, 10, 2), (20, 40, 3), (20, 40, 3)),
        validation_limits=(10, 50, 5),
    )
    character_presets = scaled_down(image_size=28, network="conv4-grey") | {
        "paper": {"image_size": 28, "network": "conv4-grey"}
    }


@dataclass(frozen=True)
class SupervisedSettings(ViewSettings, EncoderSettings):
    steps: NonNegativeInt = 600_000
    learning_rate: PositiveFloat = 0.1
    final_rate: Fraction = 0.0
    optimiser: Literal["adam", "sgd"] = "sgd"
    weight_decay: NonNegativeFloat = 1e-4
    network: Architecture = "resnet50"
    batch_size: BatchSize = 256

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), least_classes=2, needed_for="a classifier")


class Supervised(EncoderMethod):
    """An ordinary classifier of the training classes, scored as SimpleShot on its features."""

    title = "Pretraining"
    citation = (
        "He et al., Deep Residual Learning for Image Recognition (2016), for the `paper` recipe, "
        "https://arxiv.org/abs/1512.03385"
    )
    departures = (
        "The rate follows a cosine, not steps on plateaus; crops and colour jitter are those of the other methods.",
        VIEWS_DEPARTURE,
    )
    supervised = True
    Settings = SupervisedSettings
    image_size = 224
    settings: SupervisedSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        pixels, labels = self.pixels(data.images), torch.from_numpy(data.labels)
        classifier = nn.Sequential(self.encoder, nn.Linear(self.encoder.width, len(data.sizes)))

        def loss(step: int) -> Tensor:
            positions, images = pixels.random_rows(1, min(self.settings.batch_size, len(pixels)))
            logits = classifier(strong_view(images[0], self.settings))
            return functional.cross_entropy(logits, labels[positions[0]].to(self.device))

        context.train(classifier, loss)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return nearest_unit_centroid(support, labels, query)

    presets = scaled_down(
        image_size=32,
        steps=Each(10, 600, 1500),
        learning_rate=3e-3,
        warmup_steps=Each(2, 20, 20),
        optimiser="adam",
        weight_decay=0.0,
        network="conv4",
        min_crop=0.5,
        jitter_chance=0.2,
        grey_chance=0.05,
        batch_size=Each(32, 128, 128),
    )
    character_presets = scaled_down(
        image_size=28,
        network="conv4-grey-ceil",
        min_crop=0.7,
        flip=False,
        distortion=1.0,
        jitter_chance=0.0,
        grey_chance=0.0,
    ) | {
        "paper": {
            "image_size": 28,
            "network": "conv4-grey-ceil",
            "min_crop": 0.7,
            "flip": False,
            "distortion": 1.0,
            "jitter_chance": 0.0,
            "grey_chance": 0.0,
        }
    }
