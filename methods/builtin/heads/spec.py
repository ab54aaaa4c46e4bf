"""The inductive heads' settings and records."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fsbench.methods.api.settings import added
from fsbench.methods.api.spec import head_spec
from fsbench.methods.toolkit.settings import CentringSettings, ProbeSettings


@dataclass(frozen=True)
class FinetuneSettings:
    tuning_steps: PositiveInt = 200
    tuning_rate: PositiveFloat = 1e-4
    tuning_temperature: PositiveFloat = 1.0  # multiplies the cosines in the loss


@dataclass(frozen=True)
class SimpleShotSettings(CentringSettings):
    centre_on: Literal["nothing", "training", "support"] = added("nothing")


@dataclass(frozen=True)
class RidgeSettings:
    penalty: Annotated[float, Field(ge=1e-4)] = 0.3  # less would drown in the features' rounding


@dataclass(frozen=True)
class LogisticSettings:
    loss_weight: PositiveFloat = 1.0  # C, which multiplies the summed cross-entropy


CENTROID = head_spec(
    name="centroid",
    title="Centroid",
    implementation="fsbench.methods.builtin.heads.method:Centroid",
    summary="The nearest class mean of raw features, by Euclidean distance.",
    citation="Mensink et al., Distance-Based Image Classification (2013), https://doi.org/10.1109/TPAMI.2013.83",
)

SIMPLESHOT = head_spec(
    name="simpleshot",
    title="SimpleShot",
    implementation="fsbench.methods.builtin.heads.method:SimpleShot",
    summary="The nearest class mean of unit-length features.",
    citation="Wang et al., SimpleShot (2019), https://arxiv.org/abs/1911.04623",
    departures=("The default is the paper's L2N variant. centre_on=training gives CL2N.",),
    Settings=SimpleShotSettings,
)

LINEAR_PROBE = head_spec(
    name="linear-probe",
    title="Linear probe",
    implementation="fsbench.methods.builtin.heads.method:LinearProbe",
    summary="A new linear layer for each episode, trained on the support's raw features.",
    citation="The protocol of Vettoruzzo et al. (2025), section 4.6, https://arxiv.org/abs/2405.16124",
    departures=("The layer starts at zero, so scores depend on no seed and no class numbering.",),
    Settings=ProbeSettings,
)

FINETUNE = head_spec(
    name="finetune",
    title="Fine-tuned head",
    implementation="fsbench.methods.builtin.heads.method:Finetune",
    summary="A cosine classifier for each episode, started at the class means and tuned on the support.",
    citation="Chen et al., A Closer Look at Few-shot Classification (2019), its Baseline++ head as easyfsl has it,"
    " https://arxiv.org/abs/1904.04232",
    departures=("The start at the class means, the optimiser and its settings are easyfsl's, not the paper's.",),
    Settings=FinetuneSettings,
)

RIDGE = head_spec(
    name="ridge",
    title="Ridge",
    implementation="fsbench.methods.builtin.heads.method:Ridge",
    summary="Ridge regression on unit-length features, centred on the support's mean.",
    citation="Bertinetto et al., Meta-learning with differentiable closed-form solvers (2019), its R2-D2 head, "
    "https://arxiv.org/abs/1805.08136",
    departures=(
        "R2-D2 trains its encoder through the head, on raw features with a penalised bias and a penalty of 50 for each "
        "support image. On frozen features that swamps the data, so here they have unit length, the bias is free and "
        "the penalty is 0.3.",
    ),
    Settings=RidgeSettings,
)

LOGISTIC = head_spec(
    name="logistic",
    title="Logistic regression",
    implementation="fsbench.methods.builtin.heads.logistic:Logistic",
    summary="Multinomial logistic regression on unit-length features.",
    citation="Tian et al., Rethinking Few-Shot Image Classification (2020), its RFS head, "
    "https://arxiv.org/abs/2003.11539",
    departures=(
        "The published scores add five augmented copies of each support image, and this adds none.",
        "Accelerated gradient descent finds the same optimum as the authors' L-BFGS.",
    ),
    Settings=LogisticSettings,
)

MAHALANOBIS = head_spec(
    name="mahalanobis",
    title="Mahalanobis",
    implementation="fsbench.methods.builtin.heads.mahalanobis:Mahalanobis",
    summary="The nearest class mean of raw features, under a blend of the class's and the task's covariance.",
    citation="Bateni et al., Improved Few-Shot Visual Classification (2020), its Simple CNAPS head, "
    "https://arxiv.org/abs/1912.03432",
    departures=(
        "The backbone is not adapted to the task.",
        "A class of one image has no covariance. The authors' code fills it with its features' variance.",
    ),
)
