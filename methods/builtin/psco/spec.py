"""PsCo's settings and record."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.datasets.resizing import centre_crop
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Fraction, added
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.view_settings import (
    CONTRASTIVE_PRESETS,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    ContrastiveSettings,
)


@dataclass(frozen=True)
class PsCoSettings(ContrastiveSettings):
    network_momentum: Fraction = 0.99
    queue_size: PositiveInt = 16_384
    pseudo_shots: PositiveInt = 4
    task_temperature: PositiveFloat = 1.0
    moco_temperature: PositiveFloat = 0.2
    adaptation: Literal["cross-domain", "always", "never"] = "cross-domain"  # when to tune the heads
    adaptation_steps: PositiveInt = 50
    centre_crop: bool = added(False)  # of test images, after a bicubic resize; otherwise they are squashed

    def traits(self, declared: Traits, ways: int) -> Traits:
        # The authors' ResNets see seven eighths of the shorter side, and their small networks all of it.
        resizing = (
            centre_crop(0.875 if self.network.startswith("resnet") else 1, "bicubic") if self.centre_crop else None
        )
        return replace(
            super().traits(declared, ways), reads_domain=self.adaptation == "cross-domain", resizing=resizing
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.pseudo_shots > self.queue_size:
            raise InputError("pseudo_shots cannot exceed queue_size.")


PSCO = MethodSpec(
    name="psco",
    title="PsCo",
    implementation="fsbench.methods.builtin.psco.method:PsCo",
    summary="Contrastive learning on pseudo-tasks whose supports come from a momentum network's queue.",
    citation="Jang et al., Unsupervised Meta-Learning via Few-Shot Pseudo-Supervised Contrastive Learning (2023), "
    "https://arxiv.org/abs/2303.00996",
    departures=(
        "Head widths and the chance of jitter are those of the authors' code; their paper has 2048, 128 and 0.1.",
        VIEWS_DEPARTURE,
        STEPS_DEPARTURE,
    ),
    adapts_with_labels=True,
    Settings=PsCoSettings,
    presets=CONTRASTIVE_PRESETS
    | {
        "characters": CONTRASTIVE_PRESETS["characters"] | {"pseudo_shots": 1},
        "cpu": CONTRASTIVE_PRESETS["cpu"]
        | {"queue_size": 4096, "network_momentum": 0.95, "task_temperature": 0.2, "moco_temperature": 0.1},
        "smoke": CONTRASTIVE_PRESETS["smoke"] | {"queue_size": 128, "adaptation_steps": 2},
        "photos/paper": {"centre_crop": True},
        "quick": {"steps": 400},
        "small": {"steps": 1200},
    },
    test_settings=("adaptation", "adaptation_steps", "centre_crop"),
)
