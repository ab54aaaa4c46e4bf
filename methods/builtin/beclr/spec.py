"""BECLR's settings and record."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Fraction, Width, added
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import CHARACTER_NETWORK, CPU_PHOTO_NETWORK
from fsbench.methods.toolkit.view_settings import (
    CPU_CHARACTER_VIEWS,
    NO_COLOUR,
    STEPS_DEPARTURE,
    VIEWS_DEPARTURE,
    TwoViewSettings,
)


@dataclass(frozen=True)
class BECLRSettings(TwoViewSettings):
    learning_rate: PositiveFloat = 0.3
    final_rate: Fraction = 1e-6 / 0.3
    weight_decay: NonNegativeFloat = 1e-4
    projection_width: Width = 512
    teacher_momentum: Fraction = 0.995  # at the start; it rises to 1
    heavy_views: bool = True  # blur, RandAugment and vertical flips
    # torchvision's: magnitude 10 of 30, always. timm's, as the authors have it: 10 of 10, each with chance 0.5.
    rand_augment: Literal["torchvision", "timm"] = added("torchvision")
    mask_share: Fraction = 0.3
    mask_spread: Annotated[float, Field(ge=0, le=0.5)] = added(0.0)  # a view's share is uniform in mask_share ± this
    mask_fill: Literal["black", "mean"] = added("black")  # "mean" is zero once the image is standardised
    repulsion: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 2.0
    memory_size: PositiveInt = 8192
    clusters: PositiveInt = 200
    neighbours: PositiveInt = 5
    enhancement_start: Fraction = 0.125  # the share of training that runs before DyCE adds neighbours
    # The share of training between runs of k-means; 0 for only one run.
    recluster_every: Annotated[float, Field(ge=0, le=1)] = added(0.0)
    opta: bool = True
    opta_keep: Fraction = 0.0  # the unmoved prototype's share above one shot; the authors' code has 0.3

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), transductive=self.opta, assumes_balance=self.opta)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.memory_size < self.clusters * self.neighbours:
            raise InputError("memory_size must be at least clusters × neighbours.")
        if self.mask_spread > self.mask_share or self.mask_share + self.mask_spread > 1:
            raise InputError("mask_share ± mask_spread must lie between 0 and 1. Lower mask_spread with --set.")


BECLR = MethodSpec(
    name="beclr",
    title="BECLR",
    implementation="fsbench.methods.builtin.beclr.method:BECLR",
    summary="Contrastive learning with a clustered memory of positives, and optimal transport at test time.",
    citation="Poulakakis-Daktylidis and Jamali-Rad, BECLR: Batch Enhanced Contrastive Few-Shot Learning (2024), "
    "https://arxiv.org/abs/2402.02444",
    departures=(
        "`fsbench predict` leaves out OpTA, which would spread any images evenly over the classes.",
        "OpTA and DyCE's assignments and neighbours follow the paper. The authors' code assigns to far clusters and "
        "fetches neighbours from outside the cluster; neither is reproduced.",
        "SGD's momentum and the chance of jitter are the code's (the paper: 0.995 and 0.1).",
        "In `paper`, the masked share, the start of enhancement and the repeated k-means are those of the code's "
        "miniImageNet configuration, on any data (the paper masks 0.3 and clusters once).",
        "k-means takes one start; the code keeps the best of ten.",
        "Masked patches are drawn one by one, not in blocks. Test images are squashed, as the training images are; "
        "the authors' checkpoints get their centre crop.",
        "The paper has no configuration for characters; theirs here is the other methods' network.",
        VIEWS_DEPARTURE,
        STEPS_DEPARTURE,
    ),
    Settings=BECLRSettings,
    presets={
        "photos": {"image_size": 224, "network": "resnet18", "jitter": (0.4, 0.4, 0.2, 0.1)},
        "characters": CHARACTER_NETWORK | NO_COLOUR | {"heavy_views": False},
        "paper": {"mask_share": 0.15, "mask_spread": 0.1, "mask_fill": "mean"}
        | {"enhancement_start": 60 / 400, "recluster_every": 60 / 400},
        "photos/paper": {"rand_augment": "timm"},
        "cpu": {"optimiser": "adam", "learning_rate": 3e-3, "warmup_steps": 20, "weight_decay": 0.0}
        | {"batch_size": 64, "projection_width": 256, "teacher_momentum": 0.95, "heavy_views": False}
        | {
            "mask_share": 0.05,
            "memory_size": 2048,
            "clusters": 100,
            "neighbours": 3,
            "repulsion": 1.0,
            "temperature": 0.2,
        },
        "photos/cpu": CPU_PHOTO_NETWORK,
        "characters/cpu": CPU_CHARACTER_VIEWS,
        "smoke": {"steps": 10, "warmup_steps": 2, "batch_size": 16, "memory_size": 96, "clusters": 8},
        "quick": {"steps": 400},
        "small": {"steps": 1000},
    },
    test_settings=("opta", "opta_keep"),
    in_prediction={"opta": False},
)
