"""CAMeLU-Ridge's settings and record. docs/camelu-ridge.md has the evidence for the values."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.methods.api.settings import Fraction, TrainingSettings
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.task_settings import MixSettings


@dataclass(frozen=True)
class CAMeLURidgeSettings(MixSettings, TrainingSettings):
    steps: NonNegativeInt = 200
    learning_rate: PositiveFloat = 1e-3
    final_rate: Fraction = 0.0
    tasks_per_step: PositiveInt = 8
    queries_per_task: PositiveInt = 32
    most_train_ways: Annotated[int, Field(ge=2)] = 15
    bank_images: NonNegativeInt = 10_000  # anchors whose views are embedded once; 0 for all
    bank_views: Annotated[int, Field(ge=2)] = 4
    bank_queries: PositiveInt = 2
    # Where training starts.
    feature_power: Annotated[float, Field(gt=0, le=1)] = 0.55  # signed features start at 1
    centring: Fraction = 0.75  # the share of the bank's mean that is subtracted
    shrinkage: PositiveFloat = 2.0  # a direction whose views vary this many times the average is scaled by 1/√2
    kernel_gain: PositiveFloat = 1.0
    penalty: Annotated[float, Field(ge=1e-4)] = 0.1

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(
            super().traits(declared, ways),
            fit_reads_ways=self.validate_every > 0,
            draws_by_dataset=True,
            makes_views=True,
            least_images=self.most_train_ways + 1,
            needed_for=f"most_train_ways={self.most_train_ways} anchors and one image to mix in",
        )


CAMELU_RIDGE = MethodSpec(
    name="camelu-ridge",
    title="fsbench's CAMeLU-Ridge",
    implementation="fsbench.methods.builtin.camelu_ridge.method:CAMeLURidge",
    summary="fsbench's own: a metric learned on CAMeLU's pseudo-tasks, and kernel ridge regression in each episode.",
    citation="This project's own method, from no paper. Its tasks are those of Vettoruzzo et al., Unsupervised "
    "Meta-Learning via In-Context Learning (ICLR 2025), https://arxiv.org/abs/2405.16124",
    departures=("It is not CAMeLU: it has no transformer, and its scores are not that paper's.",),
    Settings=CAMeLURidgeSettings,
    presets={
        # The banks of smoke and quick are CAMeLU's, so the two share their embedding.
        "smoke": {"steps": 10, "most_train_ways": 5, "bank_images": 48, "bank_views": 3},
        "quick": {"bank_images": 640, "bank_views": 3},
        "small": {"bank_images": 2000},
    },
    frozen_backbone=True,
)
