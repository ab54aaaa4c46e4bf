"""Meta-GMVAE's settings and record."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Width, added
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import (
    CHARACTER_NETWORK,
    CPU_PHOTO_NETWORK,
    BatchSize,
    EncoderSettings,
    LoopSettings,
)


@dataclass(frozen=True)
class MetaGMVAESettings(EncoderSettings):
    steps: NonNegativeInt = 15_000
    learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.05
    reconstruct: Literal["features", "pixels"] = "features"  # features come from a SimCLR stage, then frozen
    simclr_recipe: Literal["meta-gmvae", "photos", "characters"] = "meta-gmvae"  # the last two are `simclr`'s
    simclr_steps: NonNegativeInt = 30_000
    simclr_batch_size: BatchSize = 512
    simclr_cycling: bool = added(False)  # the authors' cycling cosine, in place of the recipe's schedule
    on_backbone: bool = added(False)  # model the frozen --backbone's features, and train no encoder
    feature_scale: PositiveFloat = added(1.0)  # of those features; it weighs reconstruction against the prior
    latent_width: Width = 32
    samples: PositiveInt = 256  # latents drawn for each training image
    sets_per_step: PositiveInt = 16
    set_size: BatchSize = 5
    components: PositiveInt = 5
    em_rounds: NonNegativeInt = 10
    test_samples: PositiveInt = 256
    test_em_rounds: NonNegativeInt = 10

    def traits(self, declared: Traits, ways: int) -> Traits:
        traits = replace(super().traits(declared, ways), least_images=max(2, self.components), needed_for="a set")
        return replace(traits, encoder=None) if self.on_backbone else traits

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        if self.on_backbone:  # `network` is not built, so it sets no least image size
            LoopSettings.check(self, ways, image_size, backbone)
        else:
            super().check(ways, image_size, backbone)
        if self.reconstruct == "pixels" and self.on_backbone:
            raise InputError("on_backbone models features. Add --set reconstruct=features.")
        if self.reconstruct == "pixels" and image_size != 28:
            raise InputError(
                "Its pixel decoder makes 28-pixel images. Use --image-size 28, or --set reconstruct=features."
            )
        if self.components > self.set_size * self.samples:
            raise InputError("A set has fewer latents than `components`. Raise set_size or samples.")


META_GMVAE = MethodSpec(
    name="meta-gmvae",
    title="Meta-GMVAE",
    implementation="fsbench.methods.builtin.meta_gmvae.method:MetaGMVAE",
    summary="A set-level VAE with a Gaussian-mixture prior, which EM fits to each episode.",
    citation="Lee et al., Meta-GMVAE: Mixture of Gaussian VAE for Unsupervised Meta-Learning (2021), "
    "https://openreview.net/forum?id=wS0UFjsNYjn",
    departures=(
        "One model serves all shots. `paper` chooses its weights on 1-shot validation; the others use the last.",
        "On characters only `paper` reconstructs pixels. The scaled-down presets use the paper's two-stage form "
        "for photos (SimCLR features, then the VAE), which learns far sooner; see reconstruct.",
        "The SimCLR stage's head has a batch norm, and its views are cut from images already squashed to size.",
        "With simclr_cycling, SimCLR's rate has the cycles that the authors' code gives on miniImageNet, on any data. "
        "In their code a cycle's length depends on the number of images.",
        "on_backbone=true is the form in the CAMeLU paper's tables. There the features are an ImageNet SimCLR's, "
        "through a tuned projection. Here they are --backbone's, centred and rescaled (feature_scale).",
    ),
    transductive=True,
    Settings=MetaGMVAESettings,
    presets={
        "characters": CHARACTER_NETWORK,
        "paper": {"validate_every": 1000, "keep_best": True},
        "photos/paper": {"simclr_cycling": True},
        "characters/paper": {"reconstruct": "pixels", "steps": 60_000, "learning_rate": 1e-3, "weight_decay": 1e-6}
        | {"latent_width": 64, "samples": 32, "test_samples": 32, "sets_per_step": 4, "set_size": 200},
        "cpu": {"learning_rate": 1e-3, "warmup_steps": 20, "final_rate": 0.0, "weight_decay": 0.0}
        | {"samples": 8, "test_samples": 32, "simclr_batch_size": 128},
        "photos/cpu": CPU_PHOTO_NETWORK | {"simclr_recipe": "photos"},
        "characters/cpu": {"simclr_recipe": "characters"},
        "smoke": {"steps": 10, "warmup_steps": 2, "simclr_steps": 4, "simclr_batch_size": 32},
        "quick": {"steps": 500, "simclr_steps": 150},
        "small": {"steps": 2000, "simclr_steps": 500},
    },
    test_settings=("test_samples", "test_em_rounds"),
    variants={
        "on_backbone": {
            "implementation": "fsbench.methods.builtin.meta_gmvae.method:MetaGMVAEOnBackbone",
            "frozen_backbone": True,
        }
    },
)
