"""What CAMeLU and CAML share: everything but their tasks."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.base import FitContext, ForeignLayout
from fsbench.methods.families.trainable import Fraction, NetworkMethod, TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.images import Images
    from fsbench.methods.backbones.backbone import Backbone
    from fsbench.methods.tasks.batch import Tasks


@dataclass(frozen=True)
class InContextSettings(TrainingSettings):
    steps: NonNegativeInt = 50_000
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: NonNegativeInt = 1500
    final_rate: Fraction = 0.1
    clip_norm: NonNegativeFloat = 1.0  # 0 for no clipping
    tasks_per_step: PositiveInt = 1
    queries_per_task: PositiveInt = 25
    train_shots: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5,)  # steps take these in turn
    layers: PositiveInt = 8
    heads: PositiveInt = 8
    mlp_width: PositiveInt = 3072
    label_width: PositiveInt = 256
    class_table: Literal["learned", "elmes"] = "learned"
    label_first: bool = True  # the token's layout; the authors' code has the features first
    standardise_features: bool = False  # centre on the training mean, and scale to length √width
    attention_gain: NonNegativeFloat = 0.0  # above 0, queries and keys start as this × the image features
    label_gain: NonNegativeFloat = 0.0  # above 0, label codes start with entries of this size

    def images_per_class(self, ways: int) -> int:
        return max(self.train_shots) + math.ceil(self.queries_per_task / ways)


# With minutes of training the transformer cannot learn from scratch that similar images share a
# label, so these presets start its attention there. The values were chosen on validation classes.
_CPU_LEARNER = {
    "learning_rate": 5e-5,
    "warmup_steps": 30,
    "final_rate": 0.0,
    "clip_norm": 0.0,
    "tasks_per_step": 64,
    "queries_per_task": 1,
    "train_shots": (1, 1, 1, 3),
    "layers": 2,
    "heads": 1,
    "mlp_width": 256,
    "label_width": 64,
    "standardise_features": True,
    "attention_gain": 1.0,
    "label_gain": 6.0,
}
LEARNER_PRESETS: dict[str, dict[str, Any]] = {
    "smoke": _CPU_LEARNER | {"steps": 40, "warmup_steps": 4, "learning_rate": 5e-4, "tasks_per_step": 16},
    "quick": _CPU_LEARNER | {"steps": 700},
    "small": _CPU_LEARNER | {"steps": 1500, "label_gain": 4.0, "train_shots": (1, 5, 3, 5)},
}
BACKBONE_DEPARTURE = (
    "The paper's extractor is a ResNet-50 trained on ImageNet-964, which no model hub has. "
    "The presets' extractors were trained on ImageNet-1k; pass the paper's with --backbone."
)
CPU_DEPARTURE = (
    "Scaled-down presets centre and rescale the features, start attention as feature similarity and start the "
    "label codes large (standardise_features, attention_gain, label_gain). The paper does none of these."
)


class InContextMethod(NetworkMethod):
    frozen_backbone = True
    fixed_ways = True
    _draws_by_dataset = True
    settings: InContextSettings
    backbone: Backbone

    def build(self) -> None:
        from fsbench.methods.learners.in_context import build_transformer

        feature_width: Any = self.backbone.extractor(self.device).width
        if (feature_width + self.settings.label_width) % self.settings.heads:
            raise InputError(
                f"heads={self.settings.heads} does not divide the token's width, {feature_width} features + "
                f"label_width={self.settings.label_width}. Change one of them with --set."
            )
        self.network = build_transformer(self.settings, self.ways, feature_width).to(self.device)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        from fsbench.methods.learners.in_context import classify

        return classify(self.network, support, labels, query)

    def _features(self, images: Images) -> Tensor:
        """[len,D], through the feature cache."""
        import numpy as np

        from fsbench.methods.runtime.features import embed_images

        extractor, key = self.backbone.extractor(self.device), self.backbone.features_key
        return embed_images(extractor, images, np.arange(len(images)), self.image_size, self.device, key)

    def _fit_on(self, makers: Sequence[Tasks], means: list[Tensor], context: FitContext) -> None:
        """For each training dataset, a maker of tasks in features, and the mean of its features [D]."""
        import torch

        from fsbench.methods.learners.in_context import fit_transformer
        from fsbench.methods.tasks.batch import by_dataset

        if self.settings.standardise_features:
            self.network.feature_mean.copy_(torch.stack(means).mean(dim=0))
        fit_transformer(self.network, by_dataset(makers).draw, self.settings, context)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if settings.class_table == "elmes" and settings.label_width < ways:
            raise InputError(f"An ELMES table for {ways} ways needs label_width={ways} or more.")

    @classmethod
    def _describe_foreign(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        """CAMeLU's files hold the extractor too; the original CAML's prefix their keys and have 16 heads."""
        original_caml = any(key.startswith("transformer_encoder.") for key in shapes)
        prefix = "transformer_encoder." if original_caml else ""
        table, mlp = f"{prefix}label_elmes", f"{prefix}encoder.layers.encoder_layer_0.mlp.0.weight"
        for key in (table, mlp):
            if len(shapes.get(key, ())) != 2:
                raise InputError(f"it lacks the key {key}")
        layers = [int(match[1]) for key in shapes if (match := re.search(r"\.encoder_layer_(\d+)\.", key))]
        settings = {
            "layers": max(layers) + 1,
            "heads": 16 if original_caml else 8,
            "mlp_width": shapes[mlp][0],
            "label_width": shapes[table][1],
            "class_table": "elmes" if original_caml else "learned",
            "label_first": False,
            "standardise_features": False,
        }
        has_extractor = any(key.startswith("extractor.") for key in shapes)
        return ForeignLayout(
            prefix=prefix,
            settings=settings,
            ways=shapes[table][0],
            backbone_prefix="extractor." if has_extractor else None,
            ignored=("extractor.",),
        )
