"""CNAPs (Requeima et al., 2019) and CNAP-CMF (Li et al.): networks read a support set, and adapt a frozen ResNet.

In the paper's order: the set encoder, the FiLM generators, the classifier, the whole network and its loss. The settings
and methods follow, and then the controls, the stripped model and the authors' files.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core import distributed
from fsbench.core.errors import InputError
from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.backbone import Backbone, normalisation_of_encoder
from fsbench.methods.api.context import FitContext, TaskBatch
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.settings import Traits
from fsbench.methods.api.weights import ForeignLayout
from fsbench.methods.backbones.files import CNAPS_RESNET, SIMPLE_CNAPS_RESNET
from fsbench.methods.toolkit.features import to_unit_range
from fsbench.methods.toolkit.film_resnet import (
    FILM_SHAPE,
    STAGE_INPUTS,
    STAGE_WIDTHS,
    BlockMoments,
    FilmResNet,
    TaskNorm,
    identity_film,
    recomputed,
)
from fsbench.methods.toolkit.heads import class_means
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.settings import Each, LoopSettings, VariableTaskShape, scaled_down
from fsbench.methods.toolkit.tasks.drawn import VariableTasks
from fsbench.methods.toolkit.workers import prefetch

# The paper's 16 tasks a step. It is fixed whatever `tasks_per_step` is, so that the penalty keeps its weight.
_LOSS_DIVISOR = 16
_SMALLEST_IMAGE = 32  # the set encoder halves it five times
_STEMS = {CNAPS_RESNET: "cnaps", SIMPLE_CNAPS_RESNET: "simple-cnaps", "resnet18": "imagenet"}
_STEM_INPUTS = {stem: normalisation_of_encoder(name) for name, stem in _STEMS.items()}
SUMMARY_WIDTH = 64
_BLOCKS = 5
_HEADS = 8
_HEAD_ORDER = ("gamma1", "beta1", "gamma2", "beta2")
_GENERATOR = r"feature_adaptation_network\.layers\.(\d)\."
_ENCODER = r"set_encoder\.pre_pooling_fn\.layer(\d)\."
# A second copy of the backbone, the last task's moments, and statistics that the set encoder never reads.
_UNUSED = re.compile(
    r"feature_adaptation_network\.feature_extractor\..*|.*\.(batch_mean|batch_var|context_size)"
    rf"|{_ENCODER}1\.(running_mean|running_var|num_batches_tracked)"
)


class SetEncoder(nn.Module):
    """images [N,3,H,W] in 0..1 -> z [64]. The first block has no gate: three channels cannot weight 64 kernels."""

    def __init__(self, task_norm: bool, gate: str | None) -> None:
        super().__init__()

        def block(inputs: int, gated: bool) -> nn.Module:
            if gate == "no-norm":
                return KernelBlock(inputs, gated)
            return SetBlock(inputs, task_norm, gate if gated else None)

        later = [block(SUMMARY_WIDTH, gated=True) for _ in range(_BLOCKS - 1)]
        self.blocks = nn.ModuleList([block(3, gated=False), *later])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.encodings(images).mean(dim=0)

    def encodings(self, images: Tensor) -> Tensor:
        """-> [N,64]."""
        maps = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            maps = recomputed(block, images, maps)
        return maps.mean(dim=(2, 3))


class SetBlock(nn.Module):
    """`gate` says where the gate acts: on the "input", "before-norm" or "after-norm"."""

    def __init__(self, inputs: int, task_norm: bool, gate: str | None) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, SUMMARY_WIDTH, 3, padding=1)
        # Without running statistics, the set's own are used in testing too.
        self.norm = (TaskNorm if task_norm else nn.BatchNorm2d)(SUMMARY_WIDTH, track_running_stats=False)
        self.gate, self.gate_position = Gate() if gate else None, gate

    def forward(self, maps: Tensor) -> Tensor:
        weights = self.gate(maps) if self.gate else None
        for position, layer in (("input", self.conv), ("before-norm", self.norm), ("after-norm", _pool)):
            maps = layer(maps * weights if weights is not None and position == self.gate_position else maps)
        return maps


class Gate(nn.Module):
    """maps [N,C,H,W] -> one weight for each channel [C,1,1], shared by the whole set."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Sequential(
            nn.Linear(SUMMARY_WIDTH, SUMMARY_WIDTH // 4), nn.ReLU(), nn.Linear(SUMMARY_WIDTH // 4, SUMMARY_WIDTH)
        )

    def forward(self, maps: Tensor) -> Tensor:
        return self.attention(maps.amax(dim=(2, 3))).mean(dim=0)[:, None, None]


class KernelBlock(nn.Module):
    """The CMF paper's Equation 6 as it is printed: the gate weights the kernels, and nothing is normalised."""

    def __init__(self, inputs: int, gated: bool) -> None:
        super().__init__()
        self.conv, self.gate = nn.Conv2d(inputs, SUMMARY_WIDTH, 3, padding=1), Gate() if gated else None

    def forward(self, maps: Tensor) -> Tensor:
        kernels = self.conv.weight * self.gate(maps)[..., None] if self.gate else self.conv.weight
        return _pool(functional.conv2d(maps, kernels, self.conv.bias, padding=1))


def _pool(maps: Tensor) -> Tensor:
    # Pooling before the ReLU is the same function as after it, on a quarter of the values.
    return functional.max_pool2d(maps, 2).relu()


class Generator(nn.Module):
    """Eight heads on a shared layer. Each head's output is scaled by its own learned vector in `scales`, R."""

    def __init__(self, shared: nn.Module, heads: list[nn.Sequential], width: int, scale_std: float) -> None:
        super().__init__()
        self.shared, self.heads = shared, nn.ModuleList(heads)
        self.scales = nn.ParameterList(scale_std * torch.randn(width) for _ in heads)

    def forward(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        """summary [64], and the support's maps [S,C,H,W] that enter the stage -> FiLM [2,2,2,C]."""
        hidden = self._hidden(summary, maps)
        changes = torch.stack([scale * head(hidden) for head, scale in zip(self.heads, self.scales, strict=True)])
        return identity_film(changes.shape[1], changes.device) + changes.unflatten(0, FILM_SHAPE)

    def penalty(self) -> Tensor:
        return torch.stack(list(self.scales)).square().sum()

    def _hidden(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        raise NotImplementedError


class PlainGenerator(Generator):
    def __init__(self, inputs: int, width: int, scale_std: float) -> None:
        heads = [nn.Sequential(Residual(width), *_residuals(width, 2)) for _ in range(_HEADS)]
        super().__init__(nn.Sequential(nn.Linear(SUMMARY_WIDTH, width), nn.ReLU()), heads, width, scale_std)

    def _hidden(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        return self.shared(summary)


class AutoRegressiveGenerator(Generator):
    def __init__(self, inputs: int, width: int, scale_std: float) -> None:
        heads = [nn.Sequential(nn.Linear(width + SUMMARY_WIDTH, width), *_residuals(width, 3)) for _ in range(_HEADS)]
        super().__init__(nn.Sequential(nn.Linear(inputs, width), *_residuals(width, 3)), heads, width, scale_std)
        self.after_mean = nn.Sequential(nn.Linear(width, width), nn.ReLU())

    def _hidden(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        assert maps is not None
        return torch.cat([self.after_mean(self.shared(maps.mean(dim=(2, 3))).mean(dim=0)), summary])


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.linear(values)


def _residuals(width: int, count: int) -> list[nn.Module]:
    return [layer for _ in range(count) for layer in (nn.ReLU(), Residual(width))]


class AdaptedLinear(nn.Module):
    """A linear classifier whose weights and biases are made from the class means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights, self.biases = _three_layers(width, width), _three_layers(width, 1)

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        means = class_means(support, labels)
        return query @ (means + self.weights(means)).mT + self.biases(means).mT


def _three_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ELU(), nn.Linear(width, width), nn.ELU(), nn.Linear(width, width))


@dataclass(frozen=True)
class Adaptation:
    """All that the backbone takes from a support set."""

    film: Sequence[Tensor]  # for each stage, [2,2,2,C]
    moments: Sequence[Sequence[BlockMoments]] = ((),) * 5  # TaskNorm's, for the stem and each stage


class FilmNetwork(nn.Module):
    """The backbone and the classifier."""

    def __init__(self, backbone: FilmResNet, classifier: nn.Module) -> None:
        super().__init__()
        self.backbone, self.classifier = backbone, classifier

    def features(self, images: Tensor, adaptation: Adaptation) -> Tensor:
        """images [B,3,H,W] -> [B,512], each from its own image alone."""
        maps, _ = self.backbone.stem(images, adaptation.moments[0])
        for stage, film in enumerate(adaptation.film):
            maps, _ = self.backbone.stage(stage, images, maps, film, adaptation.moments[1 + stage])
        return maps.mean(dim=(2, 3))

    def parts(self) -> dict[str, list[nn.Module]]:
        """The modules that are called, by the part that they belong to."""
        blocks = [block for stage in self.backbone.stages for block in stage]
        return {"backbone": [self.backbone, *blocks], "classifier": [self.classifier]}


class CNAPsNetwork(FilmNetwork):
    def __init__(self, settings: "CNAPsSettings") -> None:
        task_norm, autoregressive = settings.norm == "task-norm", settings.autoregressive
        classifier = MahalanobisHead() if settings.head == "mahalanobis" else AdaptedLinear(STAGE_WIDTHS[-1])
        super().__init__(FilmResNet(settings.stem, task_norm), classifier)
        generator = AutoRegressiveGenerator if autoregressive else PlainGenerator
        self.generators = nn.ModuleList(
            generator(inputs, width, settings.scale_std)
            for inputs, width in zip(STAGE_INPUTS, STAGE_WIDTHS, strict=True)
        )
        gate = getattr(settings, "gate", None)
        self.set_encoder = ConstantEmbedding() if settings.constant_embedding else SetEncoder(task_norm, gate)
        self.task_norm, self.autoregressive = task_norm, autoregressive
        self.has_constant_film = settings.constant_embedding and settings.film

    def read_support(self, support: Tensor, film: bool = True) -> tuple[Adaptation, Tensor]:
        """support [S,3,H,W] -> the adaptation, and the support's features [S,512] under it."""
        summary = self.set_encoder(support) if film else None
        maps, found = self.backbone.stem(support)
        films, moments = [], [found]
        for stage, generator in enumerate(self.generators):
            films.append(generator(summary, maps) if film else identity_film(STAGE_WIDTHS[stage], support.device))
            maps, found = self.backbone.stage(stage, support, maps, films[-1])
            moments.append(found)
        return Adaptation(films, moments), maps.mean(dim=(2, 3))

    def adapt(self, support: Tensor, film: bool = True) -> Adaptation:
        if self.task_norm or self.autoregressive or not film:
            return self.read_support(support, film)[0]
        return self._from_summary(self.set_encoder(support))  # which needs no pass through the backbone

    def default_adaptation(self) -> Adaptation:
        if self.has_constant_film:
            return self._from_summary(self.set_encoder())
        return Adaptation([identity_film(width, self.backbone.conv1.weight.device) for width in STAGE_WIDTHS])

    def penalty(self) -> Tensor:
        return torch.stack([generator.penalty() for generator in self.generators]).sum()  # type: ignore[operator]

    def parts(self) -> dict[str, list[nn.Module]]:
        return {"set encoder": [self.set_encoder], "generators": list(self.generators), **super().parts()}

    def _from_summary(self, summary: Tensor) -> Adaptation:
        return Adaptation([generator(summary, None) for generator in self.generators])


def task_loss(network: CNAPsNetwork, task: TaskBatch, settings: "CNAPsSettings") -> Tensor:
    adaptation, support = network.read_support(task.support[0])
    query = network.features(task.query[0], adaptation)
    logits = network.classifier(support[None], task.support_labels, query[None])[0]
    summed = functional.cross_entropy(settings.logit_scale * logits, task.query_labels[0], reduction="sum")
    return summed / _LOSS_DIVISOR + settings.penalty * network.penalty()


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
    constant_embedding: bool = False  # a control: the set embedding is learned, and reads no image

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
        if not backbone.normalisation.is_close(own_inputs := _STEM_INPUTS[stem]):
            raise InputError(
                f"The {stem} stem runs with {own_inputs}, and {backbone.name} with {backbone.normalisation}."
            )


class CNAPs(NetworkMethod):
    """Networks read the support set, and adapt a frozen ResNet-18 (by FiLM) and a linear classifier to it."""

    title = "CNAPs"
    citation = "Requeima et al., Conditional Neural Adaptive Processes (2019), https://arxiv.org/abs/1906.07697"
    departures: ClassVar[Sequence[str]] = (
        "The paper's backbone is on no model hub; `paper` takes it from --backbone. The other presets adapt an "
        "ImageNet-1k ResNet-18 with the usual stem.",
        "Only the training datasets vote in validation; the paper adds MSCOCO.",
        "Photos are turned upright by their EXIF tags and resized with antialiasing. Meta-Dataset does neither.",
        "Under head=mahalanobis, a class of one image has zero covariance.",
    )
    Settings = CNAPsSettings
    test_settings = ("film",)
    supervised = True
    pretrained_on = ()
    settings: CNAPsSettings

    def build(self) -> None:
        self.network = CNAPsNetwork(self.settings)
        if self.backbone:  # a checkpoint brings its own
            _standardise, pretrained = self.backbone.extractor().get_submodule("network").children()
            own = self.network.backbone
            own.load_state_dict(own.state_dict() | pretrained.state_dict())

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        settings, network = self.settings, self.network
        tasks = VariableTasks.of(
            data, settings, PixelSource.for_training(data.images, self.image_size, self.device).read
        )

        def loss_at(step: int) -> Tensor:
            """Gradients of all but the last task are taken here, so that the device holds one task at a time."""
            own = prefetch(tasks.draw_share, settings.tasks_per_step)
            # The processes' gradients are averaged.
            weight = 1 if len(own) == settings.tasks_per_step else distributed.world_size()

            def loss_of(task: TaskBatch) -> Tensor:
                on_device = task.changed(partial(to_unit_range, device=self.device)).to(self.device)
                return weight * task_loss(network, on_device, settings)

            earlier = 0.0
            for task in own[:-1]:
                loss = loss_of(task)
                loss.backward()
                earlier += loss.item()
            return loss_of(own[-1]) + earlier

        context.train(network, loss_at)

    @torch.no_grad()
    def adapt(self, images: Tensor) -> Adaptation:
        return self.network.adapt(images, self.settings.film)

    def embed(self, images: Tensor, state: Adaptation | None) -> Tensor:
        return self.network.features(images, state or self.network.default_adaptation())

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return self.network.classifier(support, labels, query)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if "film" in state:
            self.strip_to(self.network.default_adaptation())
        super().load_state_dict(state)

    def strip_to(self, state: Adaptation) -> None:
        self.network = StrippedNetwork(self.network, state)

    presets = scaled_down(
        image_size=Each(32, 48, 64),
        steps=Each(8, 500, 3600),
        warmup_steps=Each(2, 30, 30),
        final_rate=0.0,
        validate_every=Each(0, 0, 1200),
        keep_best=Each(False, False, True),
        train_limits=Each((5, 8, 1), (8, 24, 3), (8, 24, 3)),
        validation_limits=(10, 50, 5),
        validation_episodes=Each(200, 200, 40),
        tasks_per_step=1,
        stem="imagenet",
        scale_std=0.05,
        logit_scale=0.03,
    )

    @classmethod
    def authors_layout(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        return _authors_layout(shapes)


@dataclass(frozen=True)
class CMFSettings(CNAPsSettings):
    gate: Literal["after-norm", "before-norm", "input", "no-norm"] = "no-norm"

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.constant_embedding:
            raise InputError("With constant_embedding there is no set encoder to gate. Set it for cnaps alone.")


class CNAPCMF(CNAPs):
    """CNAPs with gates in its set encoder, meant to make the adaptation the same for any support set."""

    title = "CNAP-CMF"
    citation = (
        "Li et al., Canonical Mean Filter for Almost Zero-Shot Multi-Task Classification, "
        "https://arxiv.org/abs/2204.03815"
    )
    departures = (
        *CNAPs.departures,
        "The paper does not mention CNAPs' batch norms, which would cancel its gates. The set encoder here has none, "
        "as in its Equation 6. gate=after-norm and gate=before-norm keep them.",
        "The first block has no gate, since three input channels cannot weight 64 kernels.",
    )
    Settings = CMFSettings


class ConstantEmbedding(nn.Module):
    """A control: z [64] is learned, and the same for every set."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.rand(SUMMARY_WIDTH))

    def forward(self, images: Tensor | None = None) -> Tensor:
        return self.embedding


class MahalanobisHead(nn.Module):
    """Simple CNAPS (Bateni et al., 2020): each class's covariance is shrunk towards the task's.

    The `mahalanobis` head gives the same distances faster, but its QR step has no usable gradient.
    """

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return torch.stack([self._episode(*episode) for episode in zip(support, labels, query, strict=True)])

    def _episode(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        task, identity = _covariance(support), torch.eye(support.shape[1], device=support.device)
        logits = []
        for label in labels.unique():
            members = support[labels == label]
            shrunk = torch.lerp(task, _covariance(members), len(members) / (len(members) + 1)) + identity
            offsets = (query - members.mean(dim=0)).T
            whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), offsets, upper=False)
            logits.append(-whitened.square().sum(dim=0))
        return torch.stack(logits, dim=1)


def _covariance(rows: Tensor) -> Tensor:
    """Unbiased, and zero for a single row."""
    return torch.cov(rows.T, correction=int(len(rows) > 1))


class StrippedNetwork(FilmNetwork):
    """Stored FiLM values in place of the set encoder and the generators."""

    film: Tensor

    def __init__(self, full: FilmNetwork, adaptation: Adaptation) -> None:
        super().__init__(full.backbone, full.classifier)
        self.register_buffer("film", torch.cat(list(adaptation.film), dim=len(FILM_SHAPE)))

    def default_adaptation(self) -> Adaptation:
        return Adaptation(self.film.split(list(STAGE_WIDTHS), dim=len(FILM_SHAPE)))


def _authors_layout(shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
    stem = "feature_extractor.conv1.weight"
    if stem not in shapes:
        remedy = " It looks like a backbone; pass it with --backbone" if "conv1.weight" in shapes else ""
        raise InputError(f"it lacks the key {stem}.{remedy}")
    settings = {
        "stem": "cnaps" if shapes[stem][-1] == 5 else "imagenet",
        "autoregressive": any(".shared_layer_post." in key for key in shapes),
        "norm": "task-norm" if "feature_extractor.bn1.a" in shapes else "basic",
        "head": "linear" if any(key.startswith("classifier_adaptation_network.") for key in shapes) else "mahalanobis",
    }
    layout = ForeignLayout(settings=settings, image_size=84, translate=_own_key, is_whole_model=True)
    if (settings["stem"], settings["head"]) == ("cnaps", "mahalanobis"):  # Simple CNAPS publishes both kinds
        readings = {_STEM_INPUTS[stem]: {"stem": stem} for stem in ("cnaps", "simple-cnaps")}
        layout = replace(layout, normalisations=readings)
    if any(key.startswith("feature_adaptation_network.") for key in shapes):
        return layout
    # Their `no_adaptation`. With R at zero, the generators change nothing even if FiLM is switched on.
    return replace(layout, settings={**settings, "film": False, "scale_std": 0}, absent=("generators.",))


def _own_key(key: str) -> str | None:
    """None for a key that is not needed. An unknown key is kept, to be refused by name."""
    if _UNUSED.fullmatch(key):
        return None
    if match := re.fullmatch(rf"{_ENCODER}([01])\.(.*)", key):
        return f"set_encoder.blocks.{int(match[1]) - 1}.{('conv', 'norm')[int(match[2])]}.{match[3]}"
    if match := re.fullmatch(rf"{_GENERATOR}((?:gamma|beta)[12])_(processors|regularizers)\.(\d)(.*)", key):
        stage, head, kind, block, rest = match.groups()
        number = len(_HEAD_ORDER) * int(block) + _HEAD_ORDER.index(head)
        return f"generators.{stage}.{'heads' if kind == 'processors' else 'scales'}.{number}{rest}"
    if match := re.fullmatch(rf"{_GENERATOR}shared_layer(_post)?\.(.*)", key):
        return f"generators.{match[1]}.{'after_mean' if match[2] else 'shared'}.{match[3]}"
    if match := re.fullmatch(r"classifier_adaptation_network\.(weight|bias)_means_processor\.linear(\d)\.(.*)", key):
        return f"classifier.{'weights' if match[1] == 'weight' else 'biases'}.{2 * int(match[2]) - 2}.{match[3]}"
    return re.sub(r"^feature_extractor\.", "backbone.", key)
