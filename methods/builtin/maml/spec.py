"""The MAML learners' settings and records."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import Fraction, Width
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import CPU_SCHEDULE, LoopSettings, check_image_size
from fsbench.methods.toolkit.task_settings import MixSettings, TaskShape


@dataclass(frozen=True)
class MAMLSettings(TaskShape, LoopSettings):
    steps: NonNegativeInt = 60_000
    tasks_per_step: PositiveInt = 4
    clip_value: NonNegativeFloat = 10.0  # bound on each gradient entry; 0 for none
    network: Literal["conv4", "conv5", "conv4-strided"] = "conv4"
    filters: Width = 32
    hidden_width: NonNegativeInt = 0  # a layer before the head; 0 for none
    head_init: Literal["xavier", "normal"] = "xavier"
    ink: bool = False  # read one channel, with strokes light on dark
    inner_steps: PositiveInt = 5
    inner_rate: PositiveFloat = 0.01
    first_order: bool = False
    adapt_norms: bool = False  # whether inner steps move the batch norms' shifts
    norm: Literal["query-batch", "support"] = "query-batch"  # whose statistics normalise the queries
    test_steps: NonNegativeInt = 10

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), transductive=self.norm == "query-batch")

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        check_image_size(self.network, image_size)


@dataclass(frozen=True)
class UMTRASettings(MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_shots: Literal[1] = 1
    train_queries: PositiveInt = 1
    hidden_width: NonNegativeInt = 32
    inner_steps: PositiveInt = 1
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50
    shift: Fraction = 0.24  # of the image's side: 20 of 84 pixels
    drop_chance: Fraction = 0.5  # of each pixel, where `ink` is on; photos get AutoAugment instead

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), least_images=self.ways_in_training(ways), needed_for="a task")


@dataclass(frozen=True)
class CAMeLUMAMLSettings(MixSettings, MAMLSettings):
    tasks_per_step: PositiveInt = 8
    train_queries: PositiveInt = 5
    inner_rate: PositiveFloat = 0.05
    test_steps: NonNegativeInt = 50

    def traits(self, declared: Traits, ways: int) -> Traits:
        needed_for = "a task's anchors and one image to mix in"
        return replace(
            super().traits(declared, ways), least_images=self.ways_in_training(ways) + 1, needed_for=needed_for
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.ink:
            raise InputError("Its tasks are in colour, so ink must stay false.")


CHARACTER_MAML = {"image_size": 28, "network": "conv4-strided", "ink": True, "clip_value": 0.0}
SMOKE_MAML = {"steps": 10, "warmup_steps": 2, "tasks_per_step": 2, "test_steps": 2}
MAMLSpec = partial(MethodSpec, fixed_ways=True, adapts_with_labels=True, test_settings=("test_steps",))

MAML = MAMLSpec(
    name="maml",
    title="MAML",
    implementation="fsbench.methods.builtin.maml.method:MAML",
    summary="Initial weights are trained on labelled tasks so that a few gradient steps solve a new one.",
    citation="Finn et al., Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks (2017), "
    "https://arxiv.org/abs/1703.03400",
    departures=("One model, trained on `train_shots`, serves every number of shots.",),
    Settings=MAMLSettings,
    presets={
        "characters": CHARACTER_MAML
        | {"filters": 64, "head_init": "normal", "tasks_per_step": 32, "train_queries": 1}
        | {"inner_steps": 1, "inner_rate": 0.4, "test_steps": 3},
        "cpu": CPU_SCHEDULE,
        "photos/cpu": {"image_size": 32, "train_queries": 3, "inner_steps": 1, "inner_rate": 0.05, "test_steps": 5},
        "characters/cpu": {"tasks_per_step": 8, "head_init": "xavier", "inner_rate": 0.1},
        "smoke": SMOKE_MAML,
        "quick": {"steps": 800},
        "small": {"steps": 1500},
    },
    supervised=True,
)

UMTRA = MAMLSpec(
    name="umtra",
    title="UMTRA",
    implementation="fsbench.methods.builtin.maml.method:UMTRA",
    summary="MAML on tasks in which each random image is a class and its augmented copy is the query.",
    citation="Khodadadeh et al., Unsupervised Meta-Learning for Few-Shot Image Classification (2019), "
    "https://arxiv.org/abs/1811.11819",
    departures=(
        "The original image is the support, as published; the authors' miniImageNet code has it the other way round.",
        "On photos, the strengths of the crop, turn and colour change after AutoAugment are this project's.",
    ),
    Settings=UMTRASettings,
    presets={
        "characters": CHARACTER_MAML
        | {"filters": 64, "hidden_width": 0, "steps": 1500, "tasks_per_step": 32}
        | {"inner_steps": 5, "inner_rate": 0.01, "shift": 0.21},
        "characters/paper": {"adapt_norms": True},
        "cpu": CPU_SCHEDULE | {"test_steps": 10},
        "photos/cpu": {"image_size": 32, "tasks_per_step": 4},
        "characters/cpu": {"tasks_per_step": 8, "filters": 32, "inner_steps": 1, "inner_rate": 0.2, "drop_chance": 0.2},
        "smoke": SMOKE_MAML,
        "quick": {"steps": 1000},
        "small": {"steps": 3000},
    },
)

CAMELU_MAML = MAMLSpec(
    name="camelu-maml",
    title="CAMeLU tasks + MAML",
    implementation="fsbench.methods.builtin.maml.method:CAMeLUMAML",
    summary="MAML on CAMeLU's pseudo-tasks, which shows what the tasks give without the transformer.",
    citation="Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025), Table 8, "
    "https://arxiv.org/abs/2405.16124",
    departures=("The paper gives no MAML settings for this row, so they are CACTUs-MAML's for photos.",),
    Settings=CAMeLUMAMLSettings,
    presets={
        "cpu": CPU_SCHEDULE
        | {"image_size": 32, "tasks_per_step": 4, "train_queries": 2, "inner_steps": 1, "test_steps": 5},
        "smoke": SMOKE_MAML,
        "quick": {"steps": 500},
        "small": {"steps": 3000},
    },
)
