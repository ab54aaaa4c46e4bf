"""The controls' records."""

from dataclasses import dataclass
from functools import partial

from pydantic import PositiveFloat, PositiveInt

from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.toolkit.settings import ProbeSettings


@dataclass(frozen=True)
class FinetuneSettings:
    tuning_steps: PositiveInt = 200
    tuning_rate: PositiveFloat = 1e-4
    tuning_temperature: PositiveFloat = 1.0  # multiplies the cosines in the loss


_Control = partial(MethodSpec, frozen_backbone=True, trains=False, stores=False)

CENTROID = _Control(
    name="centroid",
    title="Centroid",
    implementation="fsbench.methods.builtin.heads.method:Centroid",
    summary="The nearest class mean of raw features, by Euclidean distance.",
    citation="Mensink et al., Distance-Based Image Classification (2013), https://doi.org/10.1109/TPAMI.2013.83",
)

SIMPLESHOT = _Control(
    name="simpleshot",
    title="SimpleShot",
    implementation="fsbench.methods.builtin.heads.method:SimpleShot",
    summary="The nearest class mean of unit-length features.",
    citation="Wang et al., SimpleShot (2019), its L2N variant, https://arxiv.org/abs/1911.04623",
)

LINEAR_PROBE = _Control(
    name="linear-probe",
    title="Linear probe",
    implementation="fsbench.methods.builtin.heads.method:LinearProbe",
    summary="A new linear layer for each episode, trained on the support's raw features.",
    citation="The protocol of Vettoruzzo et al. (2025), section 4.6, https://arxiv.org/abs/2405.16124",
    departures=("The layer starts at zero, so scores depend on no seed and no class numbering.",),
    Settings=ProbeSettings,
)

FINETUNE = _Control(
    name="finetune",
    title="Fine-tuned head",
    implementation="fsbench.methods.builtin.heads.method:Finetune",
    summary="A cosine classifier for each episode, started at the class means and tuned on the support.",
    citation="Chen et al., A Closer Look at Few-shot Classification (2019), its Baseline++ head as easyfsl has it,"
    " https://arxiv.org/abs/1904.04232",
    departures=("The start at the class means, the optimiser and its settings are easyfsl's, not the paper's.",),
    Settings=FinetuneSettings,
)
