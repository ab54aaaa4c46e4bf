"""CNAPs and CNAP-CMF."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.backbones.backbone import CNAPS_RESNET, Backbone
from fsbench.methods.backbones.finding import PRESET_BACKBONES, find_backbone
from fsbench.methods.base import FitContext, ForeignLayout
from fsbench.methods.families.episodic import VariableEpisodes, VariableTaskShape
from fsbench.methods.families.trainable import TrainingSettings
from fsbench.methods.networks.cnaps_layout import describe_authors_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.labelled import LabelledImages
    from fsbench.methods.networks.cnaps_network import Adaptation

_SMALLEST_IMAGE = 32  # the set encoder halves it five times


@dataclass(frozen=True)
class CNAPsSettings(VariableTaskShape, TrainingSettings):
    steps: NonNegativeInt = 6875
    learning_rate: PositiveFloat = 5e-4
    validate_every: NonNegativeInt = 625
    keep_best: bool = True
    tasks_per_step: PositiveInt = 16
    stem: Literal["cnaps", "imagenet"] = "cnaps"  # 5×5 with no pooling, or the usual 7×7 and max-pool
    autoregressive: bool = False
    norm: Literal["basic", "task-norm"] = "basic"
    head: Literal["linear", "mahalanobis"] = "linear"
    scale_std: NonNegativeFloat = 0.001  # the spread that R starts with
    penalty: NonNegativeFloat = 0.001  # on ΣR²
    logit_scale: PositiveFloat = 1.0  # multiplies the logits in the training loss
    film: bool = True  # false scores the trained model on the unadapted backbone


@dataclass(frozen=True)
class CMFSettings(CNAPsSettings):
    gate: Literal["after-norm", "before-norm", "input"] = "after-norm"


class CNAPs(VariableEpisodes):
    """Networks read the support set, and adapt a frozen ResNet-18 (by FiLM) and a linear classifier to it."""

    title = "CNAPs"
    citation = "Requeima et al., Conditional Neural Adaptive Processes (2019)"
    departures: ClassVar[Sequence[str]] = (
        "The paper's backbone is on no model hub; `paper` takes it from --backbone. The other presets adapt an "
        "ImageNet-1k ResNet-18 with the usual stem.",
        "Only the training datasets vote in validation; the paper adds MSCOCO.",
        "Images are resized with antialiasing, which Meta-Dataset does not use.",
        "Under head=mahalanobis, a class of one image has zero covariance.",
    )
    _mixes_precision = True
    Settings: ClassVar[type] = CNAPsSettings
    presets = {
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
    }
    test_settings = ("film",)
    _adapts_backbone = True
    settings: CNAPsSettings

    def build(self) -> None:
        from fsbench.methods.networks.cnaps_network import CNAPsNetwork

        settings = self.settings
        self.network = CNAPsNetwork(
            cnaps_stem=settings.stem == "cnaps",
            task_norm=settings.norm == "task-norm",
            autoregressive=settings.autoregressive,
            mahalanobis=settings.head == "mahalanobis",
            scale_std=settings.scale_std,
            gate=getattr(settings, "gate", None),
        ).to(self.device)
        if self.backbone:  # a checkpoint brings its own
            _, pretrained = self.backbone.extractor(self.device).get_submodule("network").children()
            own = self.network.backbone
            own.load_state_dict(own.state_dict() | pretrained.state_dict())

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        from fsbench.methods.learners.cnaps import fit_cnaps

        fit_cnaps(self.network, self._variable_tasks(data), self.settings, context)

    def adapt(self, images: Tensor) -> Adaptation:
        import torch

        with torch.no_grad():
            return self.network.adapt(images, self.settings.film)

    def embed(self, images: Tensor, state: Adaptation | None) -> Tensor:
        return self.network.features(images, state or self.network.default_adaptation())

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        import torch

        with torch.no_grad():
            return self.network.classifier(support, labels, query)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if "film" in state:
            self._strip(self.network.default_adaptation())
        super().load_state_dict(state)

    def _strip(self, state: Adaptation) -> None:
        from fsbench.methods.networks.cnaps_network import StrippedNetwork

        self.network, self._stripped = StrippedNetwork(self.network, state), True

    @classmethod
    def _adapts(cls, settings: Any) -> bool:
        return bool(settings.film or settings.norm == "task-norm")

    @classmethod
    def _why_no_fixed_set(cls, settings: Any) -> str | None:
        return "TaskNorm needs the task's own support" if settings.norm == "task-norm" else None

    @classmethod
    def _choose_backbone(cls, settings: Any, spec: str | None, preset: str, image_size: int) -> Backbone:
        if settings.stem == "cnaps" and spec is None:
            raise InputError(
                "CNAPs' own ResNet-18 is on no model hub. Pass the authors' file with --backbone, make one with "
                f"`fsbench train --method supervised --set network={CNAPS_RESNET}`, or use --set stem=imagenet."
            )
        backbone = find_backbone(spec or PRESET_BACKBONES["small"][0], preset, image_size)
        stem = {CNAPS_RESNET: "cnaps", "resnet18": "imagenet"}.get(backbone.architecture.partition(".")[0])
        if stem is None:
            raise InputError(f"CNAPs adapts a ResNet-18, but {backbone.name} is a {backbone.architecture}.")
        if stem != settings.stem:
            raise InputError(f"{backbone.name} has the {stem} stem. Add --set stem={stem}.")
        return backbone

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if image_size < _SMALLEST_IMAGE:
            raise InputError(f"The set encoder needs --image-size {_SMALLEST_IMAGE} or more, not {image_size}.")

    @classmethod
    def _describe_foreign(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        return describe_authors_checkpoint(shapes)


class CNAPCMF(CNAPs):
    """CNAPs with gates in its set encoder, meant to make the adaptation the same for any support set."""

    title = "CNAP-CMF"
    citation = "Li et al., Canonical Mean Filter for Almost Zero-Shot Multi-Task Classification"
    departures = (
        *CNAPs.departures,
        "Gates act after the batch norm, which would cancel them; gate=before-norm is the paper's literal form.",
        "The first block has no gate, since three input channels cannot weight 64 kernels.",
    )
    Settings = CMFSettings
