"""SimCLR's and SwAV's settings and records."""

from dataclasses import dataclass, fields
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.toolkit.settings import ProbeSettings, merge_presets
from fsbench.methods.toolkit.view_settings import (
    CONTRASTIVE_PRESETS,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    ContrastiveSettings,
)

PROBED_DEPARTURE = (
    "Trained here, it has the PsCo paper's networks and schedule. The CAMeLU paper scores an ImageNet "
    "ResNet-50 instead; pass such weights with --checkpoint."
)


_TEST_SETTINGS = ("classifier", *(field.name for field in fields(ProbeSettings)))


@dataclass(frozen=True)
class ProbedSettings(ProbeSettings, ContrastiveSettings):
    classifier: Literal["linear", "knn"] = "linear"  # the 100-step probe, or cosine k-NN with k = shots


@dataclass(frozen=True)
class SimCLRSettings(ProbedSettings):
    temperature: PositiveFloat = 0.5


@dataclass(frozen=True)
class SwAVSettings(ProbedSettings):
    temperature: PositiveFloat = 0.1
    prototypes: PositiveInt = 3000
    frozen_prototype_steps: NonNegativeInt = 150
    sinkhorn_epsilon: PositiveFloat = 0.05
    sinkhorn_rounds: PositiveInt = 3
    queue_size: NonNegativeInt = 3840
    queue_start: NonNegativeInt = 2250  # the first step whose projections are used again


SIMCLR = MethodSpec(
    name="simclr",
    title="SimCLR",
    implementation="fsbench.methods.builtin.contrastive.method:SimCLR",
    summary="Two views of an image are drawn together, and apart from the rest of the batch.",
    citation="Chen et al., A Simple Framework for Contrastive Learning of Visual Representations (2020), "
    "https://arxiv.org/abs/2002.05709",
    departures=(PROBED_DEPARTURE, VIEWS_DEPARTURE, STEPS_DEPARTURE),
    Settings=SimCLRSettings,
    presets=merge_presets(CONTRASTIVE_PRESETS, {"cpu": {"temperature": 0.2}}),
    test_settings=_TEST_SETTINGS,
)

SWAV = MethodSpec(
    name="swav",
    title="SwAV",
    implementation="fsbench.methods.builtin.contrastive.method:SwAV",
    summary="Each view of an image predicts the other's balanced assignment to learned prototypes.",
    citation="Caron et al., Unsupervised Learning of Visual Features by Contrasting Cluster Assignments (2020), "
    "https://arxiv.org/abs/2006.09882",
    departures=(PROBED_DEPARTURE, "Two full-size views, without multi-crop.", VIEWS_DEPARTURE, STEPS_DEPARTURE),
    Settings=SwAVSettings,
    presets=merge_presets(
        CONTRASTIVE_PRESETS, {"cpu": {"prototypes": 512, "frozen_prototype_steps": 50, "queue_size": 0}}
    ),
    test_settings=_TEST_SETTINGS,
)
