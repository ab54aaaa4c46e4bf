"""MatchingNet's settings and record."""

from dataclasses import dataclass

from pydantic import NonNegativeInt

from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.toolkit.settings import CPU_PHOTO_NETWORK, CPU_SCHEDULE, Architecture, EncoderSettings
from fsbench.methods.toolkit.task_settings import Limits, VariableTaskShape


@dataclass(frozen=True)
class MatchingSettings(VariableTaskShape, EncoderSettings):
    steps: NonNegativeInt = 75_000
    network: Architecture = "resnet18"
    train_limits: Limits = (50, 500, 10)
    unit_query: bool = False  # true gives Vinyals's cosine; false lets a query's length sharpen its attention


MATCHINGNET = MethodSpec(
    name="matchingnet",
    title="MatchingNet",
    implementation="fsbench.methods.builtin.matchingnet.method:MatchingNet",
    summary="A query attends to the support images, and takes their labels in proportion.",
    citation="Vinyals et al., Matching Networks for One Shot Learning (2016), as Triantafillou et al. (2020) run "
    "it, https://arxiv.org/abs/1606.04080",
    departures=(
        "As in Meta-Dataset, there are no full-context embeddings, and only the support is scaled to unit length.",
        "The encoder starts at random, where Meta-Dataset's starts from an ImageNet classifier. The schedule is "
        "not Meta-Dataset's tuned one.",
    ),
    Settings=MatchingSettings,
    presets={
        "cpu": CPU_SCHEDULE | {"train_limits": (20, 40, 3), "validation_limits": (10, 50, 5)},
        "photos/cpu": CPU_PHOTO_NETWORK,
        "characters": {"image_size": 28, "network": "conv4-grey"},
        "smoke": {"steps": 10, "warmup_steps": 2, "train_limits": (5, 10, 2)},
        "quick": {"steps": 600},
        "small": {"steps": 2000},
    },
    supervised=True,
)
