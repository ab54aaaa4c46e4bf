"""CAMeLU's and CAML's settings and records."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Depth, Fraction, Width, added
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import LoopSettings, merge_presets
from fsbench.methods.toolkit.task_settings import SPARE_IMAGES_FACTOR, MixSettings

_PRESETS_WIDTH = 512  # of the features on which the scaled-down presets were chosen
_HIGHEST_RATE = 4e-3  # above it, training is unstable


@dataclass(frozen=True)
class InContextSettings(LoopSettings):
    steps: NonNegativeInt = 50_000
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: NonNegativeInt = 1500
    final_rate: Fraction = 0.1
    clip_norm: NonNegativeFloat = 1.0  # 0 for no clipping
    tasks_per_step: PositiveInt = 1
    queries_per_task: PositiveInt = 25
    train_shots: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5,)  # steps take these in turn
    layers: Depth = 8
    heads: Width = 8
    mlp_width: Width = 3072
    label_width: Width = 256
    class_table: Literal["learned", "elmes"] = "learned"
    label_first: bool = True  # the token's layout; the authors' code has the features first
    standardise_features: bool = False  # centre on the training mean, and scale to length √width
    centre: Literal["training", "support", "shrunk"] = added("training")  # that mean in testing; shrunk lies between
    attention_gain: NonNegativeFloat = 0.0  # above 0, queries and keys start as this × the image features
    label_gain: NonNegativeFloat = 0.0  # above 0, label codes start with entries of this size
    learn_attention: bool = added(False)  # attention starts at random, as in the paper; presets then have other values
    components: NonNegativeInt = added(0)  # keep this many principal components of the bank's features; 0 for no PCA
    feature_dropout: Annotated[float, Field(ge=0, le=0.9)] = added(0.0)  # the share that a training task loses

    def reduced_width(self, feature_width: int) -> int:
        return min(self.components or feature_width, feature_width)

    def images_per_class(self, ways: int) -> int:
        return max(self.train_shots) + math.ceil(self.queries_per_task / ways)

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), draws_by_dataset=True)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if (self.components or self.feature_dropout) and not self.standardise_features:
            raise InputError("components and feature_dropout need standardise_features=true. Add it with --set.")
        if self.class_table == "elmes" and self.label_width < ways:
            raise InputError(f"An ELMES table for {ways} ways needs label_width={ways} or more.")

    def derived(self, preset: Mapping[str, Any], backbone: Backbone | None) -> Mapping[str, Any]:
        """Narrow features keep their share of a token, attention its sharpness, and a step its effect."""
        if not (backbone and preset.get("attention_gain") and self.standardise_features):
            return {}
        ratio = _PRESETS_WIDTH / self.reduced_width(backbone.width)
        scaled = {
            "label_gain": preset["label_gain"] / math.sqrt(ratio),
            "attention_gain": preset["attention_gain"] * ratio**0.2,
            "learning_rate": min(preset["learning_rate"] * ratio, _HIGHEST_RATE),
        }
        return {key: float(f"{value:.3g}") for key, value in scaled.items() if ratio > 1}

    def unused(self) -> Mapping[str, str]:
        return {} if self.standardise_features else {"centre": "while standardise_features is off"}


@dataclass(frozen=True)
class CAMeLUSettings(MixSettings, InContextSettings):
    tasks: Literal["views", "kmeans"] = "views"  # a class is one image's views, or a cluster of features
    clusters: PositiveInt = 500
    bank_images: NonNegativeInt = 0  # anchors whose views are embedded once; 0 makes every task afresh
    bank_views: PositiveInt = 6  # support views of each anchor
    bank_queries: PositiveInt = 4  # mixed queries of each anchor
    balanced_queries: bool = added(False)  # as many in each class, as in the authors' code; otherwise drawn at random

    def fewest_to_cluster(self, ways: int) -> int:
        return ways * SPARE_IMAGES_FACTOR * self.images_per_class(ways)

    def traits(self, declared: Traits, ways: int) -> Traits:
        traits = super().traits(declared, ways)
        if self.tasks == "kmeans":
            return replace(traits, least_images=self.fewest_to_cluster(ways), needed_for="clusters that fill a task")
        return replace(
            traits, makes_views=True, least_images=ways + 1, needed_for=f"{ways} anchors and one image to mix in"
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.tasks == "kmeans":
            if self.clusters < ways:
                raise InputError(f"Its training tasks need clusters={ways} or more.")
        elif not self.bank_images:
            if self.standardise_features:
                raise InputError("standardise_features takes its mean from the bank. Turn it off, or set bank_images.")
        elif self.bank_images < ways or self.bank_views < max(self.train_shots):
            raise InputError(
                f"The bank is too small for its tasks: set bank_images={ways} or more, and "
                f"bank_views={max(self.train_shots)} or more."
            )


@dataclass(frozen=True)
class CAMLSettings(InContextSettings):
    bank_images: NonNegativeInt = 0  # train on about this many images, spread over the classes; 0 for all

    def traits(self, declared: Traits, ways: int) -> Traits:
        traits = replace(super().traits(declared, ways), images_per_class=self.images_per_class(ways))
        return replace(traits, least_classes=ways, needed_for=f"{ways}-way tasks")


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
# Under `learn_attention` it must learn that from its tasks. Few features make that quick, and the dropout keeps it
# from memorising a small bank. These were chosen on validation classes too.
_RANDOM_START = _CPU_LEARNER | {
    "steps": 1200,
    "learning_rate": 1e-3,
    "tasks_per_step": 128,
    "train_shots": (1,),
    "heads": 4,
    "label_width": 32,
    "attention_gain": 0.0,
    "label_gain": 1.0,
    "centre": "shrunk",
    "components": 128,
    "feature_dropout": 0.7,
}
_RANDOM_START_PRESETS = {
    "smoke": _RANDOM_START | {"steps": 40, "warmup_steps": 4, "tasks_per_step": 16},
    "quick": _RANDOM_START,
    "small": _RANDOM_START | {"train_shots": (1, 1, 1, 5)},
}
_CAMELU_BANKS: dict[str, dict[str, Any]] = {
    "smoke": {"bank_images": 48, "bank_views": 3, "bank_queries": 2},
    "quick": {"bank_images": 640, "bank_views": 3, "bank_queries": 2},
    "small": {"bank_images": 2000, "bank_views": 8, "bank_queries": 8},
    "paper": {"balanced_queries": True},
}
_CAML_BANKS = {"smoke": {"bank_images": 256}, "quick": {"bank_images": 10_000}, "small": {"bank_images": 64_000}}
BACKBONE_DEPARTURE = (
    "The paper's extractor is a ResNet-50 trained on ImageNet-964, which no model hub has. "
    "The presets' extractors were trained on ImageNet-1k; pass the paper's with --backbone."
)
CPU_DEPARTURE = (
    "Scaled-down presets centre and rescale the features, start attention as feature similarity and start the "
    "label codes large (standardise_features, attention_gain, label_gain). The paper does none of these. "
    "On features narrower than 512, both gains and the learning rate are scaled to the width. "
    "learn_attention=true starts attention at random as the paper does, and adds PCA and dropout to learn in time."
)

CAMELU = MethodSpec(
    name="camelu",
    title="CAMeLU",
    implementation="fsbench.methods.builtin.in_context.method:CAMeLU",
    summary="A transformer learns in-context classification from pseudo-tasks made of unlabelled images.",
    citation="Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025), "
    "https://arxiv.org/abs/2405.16124",
    departures=(
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
        "In testing, `quick` moves the features' centre from the bank's mean towards each episode's support (centre).",
        "Scaled-down presets draw tasks from a bank of views and mixed queries that is embedded once (bank_images).",
        "A CLIP backbone gets the normalisation that it was trained with. The authors' code appears to give it "
        "ImageNet's, which is not reproduced, since every method and control here shares one backbone's features.",
        "One model serves every number of shots, and its last weights are used.",
    ),
    Settings=CAMeLUSettings,
    presets=merge_presets(
        LEARNER_PRESETS, _CAMELU_BANKS, {"quick": {"steps": 300, "learning_rate": 1.2e-4, "centre": "shrunk"}}
    ),
    variants={
        "learn_attention": {
            "presets": merge_presets(
                _RANDOM_START_PRESETS, _CAMELU_BANKS, {"small": {"bank_views": 5, "bank_queries": 3}}
            )
        }
    },
    test_settings=("centre",),
    frozen_backbone=True,
    fixed_ways=True,
)

CAML = MethodSpec(
    name="caml",
    title="CAML",
    implementation="fsbench.methods.builtin.in_context.method:CAML",
    summary="CAMeLU's learner, trained on labelled tasks.",
    citation="Fifty et al., Context-Aware Meta-Learning (ICLR 2024), https://arxiv.org/abs/2310.10971",
    supervised=True,
    departures=(
        "The defaults are the CAML of the CAMeLU paper: its sizes, its schedule and a learned class table. "
        "class_table=elmes gives the original frozen table; the original also has 24 layers on CLIP features "
        "(--backbone vit_base_patch16_clip_224.openai, which brings the authors' resize and crop).",
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
    ),
    Settings=CAMLSettings,
    presets=merge_presets(LEARNER_PRESETS, _CAML_BANKS),
    variants={"learn_attention": {"presets": merge_presets(_RANDOM_START_PRESETS, _CAML_BANKS)}},
    test_settings=("centre",),
    frozen_backbone=True,
    fixed_ways=True,
)
