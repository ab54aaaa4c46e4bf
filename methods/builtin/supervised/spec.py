"""Supervised pretraining's settings and record."""

from dataclasses import dataclass, replace

from pydantic import NonNegativeInt

from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import CHARACTER_NETWORK, CPU_PHOTO_NETWORK, BatchSize, EncoderSettings
from fsbench.methods.toolkit.view_settings import CPU_CHARACTER_VIEWS, NO_COLOUR, VIEWS_DEPARTURE, ViewSettings


@dataclass(frozen=True)
class SupervisedSettings(ViewSettings, EncoderSettings):
    steps: NonNegativeInt = 600_000
    batch_size: BatchSize = 256

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), least_classes=2, needed_for="a classifier")


SUPERVISED = MethodSpec(
    name="supervised",
    title="Pretraining",
    implementation="fsbench.methods.builtin.supervised.method:Supervised",
    summary="An ordinary classifier of the training classes, scored as SimpleShot on its features.",
    citation="He et al., Deep Residual Learning for Image Recognition (2016), for the `paper` recipe, "
    "https://arxiv.org/abs/1512.03385",
    departures=(
        "The rate follows a cosine, not steps on plateaus; crops and colour jitter are those of the other methods.",
        VIEWS_DEPARTURE,
    ),
    supervised=True,
    Settings=SupervisedSettings,
    presets={
        "photos": {"final_rate": 0.0},
        "characters": CHARACTER_NETWORK | NO_COLOUR | CPU_CHARACTER_VIEWS | {"final_rate": 0.0},
        "paper": {"optimiser": "sgd", "learning_rate": 0.1, "weight_decay": 1e-4},
        "photos/paper": {"image_size": 224, "network": "resnet50"},
        "cpu": {"learning_rate": 3e-3, "warmup_steps": 20, "batch_size": 128},
        "photos/cpu": CPU_PHOTO_NETWORK | {"min_crop": 0.5, "jitter_chance": 0.2, "grey_chance": 0.05},
        "smoke": {"steps": 10, "warmup_steps": 2, "batch_size": 32},
        "quick": {"steps": 600},
        "small": {"steps": 1500},
    },
)
