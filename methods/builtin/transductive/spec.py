"""The transductive heads' settings and records. The defaults are their authors'."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.methods.api.settings import Fraction, MethodSettings
from fsbench.methods.api.spec import head_spec
from fsbench.methods.api.traits import Traits
from fsbench.methods.toolkit.settings import CentringSettings


@dataclass(frozen=True)
class BDCSPNSettings(CentringSettings):
    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), assumes_balance=True)  # it moves their mean to the support's


@dataclass(frozen=True)
class LaplacianShotSettings(CentringSettings):
    laplacian_weight: NonNegativeFloat = 1.0  # λ
    neighbours: PositiveInt = 2  # other queries; the authors' knn=3 counts the query itself
    rounds: NonNegativeInt = 20
    rectify: bool = True  # start from BD-CSPN's prototypes and shifted queries

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), assumes_balance=self.rectify)


@dataclass(frozen=True)
class TIMSettings(MethodSettings):
    tuning_steps: NonNegativeInt = 1000
    tuning_rate: PositiveFloat = 1e-4
    sharpness: PositiveFloat = 15.0  # τ
    support_weight: NonNegativeFloat = 0.1  # of the cross-entropy
    marginal_weight: NonNegativeFloat = 1.0  # of the entropy of the queries' mean prediction
    conditional_weight: NonNegativeFloat = 0.1  # of the queries' mean entropy

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, assumes_balance=self.marginal_weight > 0)


@dataclass(frozen=True)
class AlphaTIMSettings(TIMSettings):
    support_weight: NonNegativeFloat = 1.0
    conditional_weight: NonNegativeFloat = 1.0
    alpha: Annotated[float, Field(ge=1)] | None = None  # by default 2 at one shot, 7 from five, and 5 between

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, assumes_balance=self.marginal_weight > 0 and self.alpha == 1)  # which is TIM's entropy


@dataclass(frozen=True)
class PTMAPSettings(MethodSettings):
    feature_power: Annotated[float, Field(gt=0, le=1)] = 0.5  # β
    sharpness: PositiveFloat = 10.0  # λ
    rounds: NonNegativeInt = 20
    prototype_step: Fraction = 0.2  # α

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, assumes_balance=True)


_transductive = partial(head_spec, transductive=True)
_RECTIFYING_DEPARTURES = (
    "With neither --train-on nor train classes, features are centred on the support's mean, and the result says so.",
    "A class to which no image is assigned keeps its first prototype, and a lone query is not shifted.",
)

BD_CSPN = _transductive(
    name="bd-cspn",
    title="BD-CSPN",
    implementation="fsbench.methods.builtin.transductive.bd_cspn:BDCSPN",
    summary="Queries are shifted onto the support, and prototypes move to the images nearest to them.",
    citation="Liu et al., Prototype Rectification for Few-Shot Learning (2020), https://arxiv.org/abs/1911.10713",
    departures=(
        "It is the version in LaplacianShot's code, which uses every query and divides by each class's count.",
        *_RECTIFYING_DEPARTURES,
    ),
    Settings=BDCSPNSettings,
)

LAPLACIANSHOT = _transductive(
    name="laplacianshot",
    title="LaplacianShot",
    implementation="fsbench.methods.builtin.transductive.laplacianshot:LaplacianShot",
    summary="A query takes the nearest prototype's class, unless its nearest other queries disagree.",
    citation="Ziko et al., Laplacian Regularized Few-Shot Learning (2020), https://arxiv.org/abs/2006.15486",
    departures=(
        "laplacian_weight is untuned. The authors choose it on validation classes, for each number of shots.",
        *_RECTIFYING_DEPARTURES,
    ),
    Settings=LaplacianShotSettings,
)

TIM = _transductive(
    name="tim",
    title="TIM",
    implementation="fsbench.methods.builtin.transductive.tim:TIM",
    summary="Prototypes are tuned to make predictions on the queries confident and balanced.",
    citation="Boudiaf et al., Transductive Information Maximization for Few-Shot Learning (2020), its TIM-GD, "
    "https://arxiv.org/abs/2008.11297",
    Settings=TIMSettings,
)

ALPHA_TIM = _transductive(
    name="alpha-tim",
    title="Alpha-TIM",
    implementation="fsbench.methods.builtin.transductive.tim:AlphaTIM",
    summary="TIM with Tsallis entropies, which tolerate unbalanced queries.",
    citation="Veilleux et al., Realistic Evaluation of Transductive Few-Shot Learning (2021), "
    "https://arxiv.org/abs/2204.11181",
    departures=("Where classes have unequal shots, their mean chooses alpha.",),
    Settings=AlphaTIMSettings,
)

PT_MAP = _transductive(
    name="pt-map",
    title="PT-MAP",
    implementation="fsbench.methods.builtin.transductive.pt_map:PTMAP",
    summary="After a power transform, optimal transport shares the queries equally among moving prototypes.",
    citation="Hu et al., Leveraging the Feature Distribution in Transfer-based Few-Shot Learning (2021), "
    "https://arxiv.org/abs/2006.03806",
    departures=(
        "Negative features, such as a ViT's, would give NaN. They take the power of their size and keep their sign.",
        "Each run of Sinkhorn's iteration starts where the last ended. It has the same limit, and comes nearer to it.",
        "A lone query cannot be centred or shared out, so it takes the nearest prototype.",
    ),
    Settings=PTMAPSettings,
)
