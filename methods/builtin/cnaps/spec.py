"""CNAPs' and CNAP-CMF's settings and records."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import added
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.traits import Traits
from fsbench.methods.backbones.files import CNAPS_RESNET, SIMPLE_CNAPS_RESNET
from fsbench.methods.toolkit.settings import LoopSettings
from fsbench.methods.toolkit.task_settings import VariableTaskShape

_SMALLEST_IMAGE = 32  # the set encoder halves it five times
_STEMS = {CNAPS_RESNET: "cnaps", SIMPLE_CNAPS_RESNET: "simple-cnaps", "resnet18": "imagenet"}


@dataclass(frozen=True)
class CNAPsSettings(VariableTaskShape, LoopSettings):
    steps: NonNegativeInt = 6875
    learning_rate: PositiveFloat = 5e-4
    validate_every: NonNegativeInt = 625
    keep_best: bool = True
    tasks_per_step: PositiveInt = 16
    # 5×5 with no pooling, on images in -1..1 or in 0..1; or the usual 7×7 and max-pool
    stem: Literal["cnaps", "simple-cnaps", "imagenet"] = "cnaps"
    autoregressive: bool = False
    norm: Literal["basic", "task-norm"] = "basic"
    head: Literal["linear", "mahalanobis"] = "linear"
    scale_std: NonNegativeFloat = 0.001  # the initial deviation of R, the learned scales of the generators' outputs
    penalty: NonNegativeFloat = 0.001  # the weight of ΣR² in the loss
    logit_scale: PositiveFloat = 1.0  # multiplies the logits in the training loss
    film: bool = True  # false scores the trained model on the unadapted backbone
    constant_embedding: bool = added(False)  # a control: the set embedding is learned, and reads no image

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(
            super().traits(declared, ways),
            adapts=(self.film and not self.constant_embedding) or self.norm == "task-norm",
            why_no_fixed_set="TaskNorm needs the task's own support" if self.norm == "task-norm" else "",
            adapts_backbone=True,
            mixes_precision=True,
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.constant_embedding and (self.autoregressive or self.norm == "task-norm"):
            raise InputError("constant_embedding must ignore the support, which autoregressive and task-norm read.")
        if image_size < _SMALLEST_IMAGE:
            raise InputError(f"The set encoder needs --image-size {_SMALLEST_IMAGE} or more, not {image_size}.")
        if backbone is None:  # a checkpoint brings its own
            return
        stem = _STEMS.get(backbone.architecture.partition(".")[0])
        if stem is None:
            raise InputError(f"CNAPs adapts a ResNet-18, but {backbone.name} is a {backbone.architecture}.")
        if stem != self.stem:
            own = (
                " CNAPs' own ResNet-18 is on no model hub: pass the authors' file with --backbone, or make one with "
                f"`fsbench train --method supervised --set network={CNAPS_RESNET}`."
            )
            raise InputError(
                f"{backbone.name} has the {stem} stem. Add --set stem={stem}.{own if stem == 'imagenet' else ''}"
            )


@dataclass(frozen=True)
class CMFSettings(CNAPsSettings):
    gate: Literal["after-norm", "before-norm", "input", "no-norm"] = "no-norm"

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.constant_embedding:
            raise InputError("With constant_embedding there is no set encoder to gate. Set it for cnaps alone.")


CNAPS = MethodSpec(
    name="cnaps",
    title="CNAPs",
    implementation="fsbench.methods.builtin.cnaps.method:CNAPs",
    summary="Networks read the support set, and adapt a frozen ResNet-18 (by FiLM) and a linear classifier to it.",
    citation="Requeima et al., Conditional Neural Adaptive Processes (2019), https://arxiv.org/abs/1906.07697",
    departures=(
        "The paper's backbone is on no model hub; `paper` takes it from --backbone. The other presets adapt an "
        "ImageNet-1k ResNet-18 with the usual stem.",
        "Only the training datasets vote in validation; the paper adds MSCOCO.",
        "Images are resized with antialiasing, which Meta-Dataset does not use.",
        "Under head=mahalanobis, a class of one image has zero covariance.",
    ),
    Settings=CNAPsSettings,
    presets={
        "cpu": {"stem": "imagenet", "tasks_per_step": 1, "scale_std": 0.05, "logit_scale": 0.03}
        | {"warmup_steps": 30, "final_rate": 0.0}
        | {"train_limits": (8, 24, 3), "validation_limits": (10, 50, 5), "validate_every": 0, "keep_best": False},
        "smoke": {"image_size": 32, "steps": 8, "warmup_steps": 2, "train_limits": (5, 8, 1)},
        "quick": {"image_size": 48, "steps": 500},
        "small": {
            "image_size": 64,
            "steps": 3600,
            "validate_every": 1200,
            "keep_best": True,
            "validation_episodes": 40,
        },
    },
    test_settings=("film",),
    supervised=True,
    adapts=True,
)

CNAP_CMF = replace(
    CNAPS,
    name="cnap-cmf",
    title="CNAP-CMF",
    implementation="fsbench.methods.builtin.cnaps.method:CNAPCMF",
    summary="CNAPs with gates in its set encoder, meant to make the adaptation the same for any support set.",
    citation="Li et al., Canonical Mean Filter for Almost Zero-Shot Multi-Task Classification, "
    "https://arxiv.org/abs/2204.03815",
    departures=(
        *CNAPS.departures,
        "The paper does not mention CNAPs' batch norms, which would cancel its gates. The set encoder here has none, "
        "as in its Equation 6. gate=after-norm and gate=before-norm keep them.",
        "The first block has no gate, since three input channels cannot weight 64 kernels.",
    ),
    Settings=CMFSettings,
)
