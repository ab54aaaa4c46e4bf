"""P>M>F's test-time stage: the backbone is tuned on each support set, which an augmented copy of itself queries."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.method import Method
from fsbench.methods.api.settings import MethodSettings
from fsbench.methods.backbones.loading import require_extra
from fsbench.methods.toolkit.features import batch_size, embed_in_batches
from fsbench.methods.toolkit.heads import class_means
from fsbench.methods.toolkit.views import shift

_SCALE, _AUGMENTED_SHARE = 10, 0.9
_BATCHES_WITH_GRADIENTS = 4  # of the harness's batches, whose activations are held at once
Layers = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FinetuneBackboneSettings(MethodSettings):
    part: Literal["all", "last-block", "norms", "lora"] = "all"
    steps: NonNegativeInt = 40
    learning_rate: NonNegativeFloat = 1e-4
    views: Annotated[int, Field(ge=0, le=1000)] = 0  # augmented copies that the steps take in turn; 0 for ever new ones
    lora_rank: Annotated[int, Field(ge=1, le=256)] = 4

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        if self.part == "lora":
            require_extra("peft", "peft", "part=lora", "lora")

    def unused(self) -> dict[str, str]:
        return {} if self.part == "lora" else {"lora_rank": "without part=lora"}


class FinetuneBackbone(Method):
    """The nearest class mean by cosine, after the backbone is tuned on the episode's support."""

    title = "Fine-tuned backbone"
    citation = (
        "Hu et al., Pushing the Limits of Simple Pipelines for Few-Shot Learning (2022), its test-time stage, "
        "https://arxiv.org/abs/2204.07305"
    )
    departures = (
        "The backbone is not meta-trained first, so the cosines keep their first scale, 10.",
        "Batch norms keep their pretrained statistics.",
        "The paper tunes all the weights on ever new views, and chooses the rate for each dataset. Use `fsbench tune`.",
    )
    Settings = FinetuneBackboneSettings
    presets = {"smoke": {"steps": 2}, "quick": {"steps": 20}, "small": {"steps": 20}}
    tunes_backbone = True
    pretrained_on = ()
    settings: FinetuneBackboneSettings

    def build(self) -> None:
        part, network = self.settings.part, self.network
        probe = torch.rand(3, 3, self.image_size, self.image_size).to(self.device)
        self._frozen_layers: Layers = lambda images: images
        self._tuned_layers: Layers = network
        if part == "last-block":
            self._frozen_layers, self._tuned_layers = _from_last_block(network, probe)
        elif part == "norms":
            network.requires_grad_(False)
            for module in network.modules():
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_("Norm" in type(module).__name__)
        elif part == "lora":
            _add_adapters(network, probe, self.settings.lora_rank)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise InputError(f"{self.backbone.name} has no weights that part={part} would tune.")

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        if self.settings.learning_rate and self.settings.steps:
            with torch.enable_grad():
                self._tune(support, labels)
        return _logits(embed_in_batches(self.network, support), labels, embed_in_batches(self.network, query))

    def _tune(self, support: Tensor, labels: Tensor) -> None:
        settings, frozen = self.settings, partial(embed_in_batches, self._frozen_layers)
        weights = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        optimiser = torch.optim.Adam(weights, settings.learning_rate, fused=True)
        clean = frozen(support)
        views = [frozen(self._augmented(support)) for _ in range(min(settings.views, settings.steps))]

        def loss(features: Tensor) -> Tensor:
            return functional.cross_entropy(_logits(features[: len(labels)], labels, features[-len(labels) :]), labels)

        for step in range(settings.steps):
            inputs = clean
            if torch.rand(()) < _AUGMENTED_SHARE:
                inputs = torch.cat([clean, views[step % len(views)] if views else frozen(self._augmented(support))])
            optimiser.zero_grad()
            self._backward(loss, inputs)
            optimiser.step()

    def _augmented(self, images: Tensor) -> Tensor:
        """Its colour changes are made on normalised pixels, and the shift fills with their zero."""
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in self.backbone.normalisation)
        views = ((images.flip(-1) if torch.rand(()) < 0.5 else images) - mean) / std
        brightness, saturation, contrast = torch.rand(3, len(images), 1, 1, 1).to(images.device)
        views = views + (brightness - 0.5)
        views = views.mean(dim=1, keepdim=True).lerp(views, 2 * saturation)
        views = views.mean(dim=(1, 2, 3), keepdim=True).lerp(views, contrast + 0.5)
        return shift(views, int(images.shape[-1] / 8 + 0.5)) * std + mean

    def _backward(self, loss: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
        """Images meet only in the loss, so a large support's gradient is exactly the sum of its pieces'."""
        pieces = inputs.split(_BATCHES_WITH_GRADIENTS * batch_size(self.image_size, self.device))
        if len(pieces) == 1:
            loss(self._tuned_layers(inputs)).backward()
            return
        with torch.no_grad():
            features = [self._tuned_layers(piece).requires_grad_() for piece in pieces]
        for piece, slope in zip(pieces, torch.autograd.grad(loss(torch.cat(features)), features), strict=True):
            self._tuned_layers(piece).backward(slope)


def _logits(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    means = class_means(support[None], labels[None])[0]
    return _SCALE * functional.normalize(query, dim=-1) @ functional.normalize(means, dim=-1).T


# The parts of any network. Names differ between libraries, so they are found by running it.


def _finishing_order(network: nn.Module, probe: Tensor) -> list[nn.Module]:
    """Of the modules that it calls."""
    called: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(lambda module, *_: called.append(module)))
        network(probe)
    return called


def _add_adapters(network: nn.Module, probe: Tensor, rank: int) -> None:
    """To every linear map, convolution and attention that it calls. `peft` freezes all else."""
    from peft import LoraConfig, inject_adapter_in_model

    called, kinds = set(_finishing_order(network, probe)), (nn.Linear, nn.Conv2d, nn.MultiheadAttention)
    targets = [
        name
        for name, module in network.named_modules()
        if module in called and type(module) in kinds and getattr(module, "groups", 1) == 1
    ]
    network.requires_grad_(False)
    if targets:
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), network).eval()


def _last_block(network: nn.Module, called: list[nn.Module]) -> nn.Module:
    """The last innermost member of a list of layers that has several weight matrices, or else one."""

    def matrices(module: nn.Module) -> int:
        return sum(name.endswith("weight") and weight.ndim > 1 for name, weight in module.named_parameters())

    members = {
        one for module in network.modules() if isinstance(module, nn.Sequential | nn.ModuleList) for one in module
    }
    listed = [one for one in called if one in members and matrices(one) < matrices(network)]
    blocks = [one for one in listed if matrices(one) > 1] or [one for one in listed if matrices(one)]
    blocks = blocks or [one for one in called if matrices(one)] or [network]
    return next(one for one in reversed(blocks) if not any(inner in blocks for inner in [*one.modules()][1:]))


class _ReachedBlockError(Exception):
    """It ends a pass early, and carries the block's input."""


def _from_last_block(network: nn.Module, probe: Tensor) -> tuple[Layers, Layers]:
    """Freezes all before the last block. Returns the layers up to it, and those from it on, if they can run apart."""
    called = _finishing_order(network, probe)
    block = _last_block(network, called)

    def with_input(change: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        def hook(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return (change(arguments[0]), *arguments[1:]) if arguments and torch.is_tensor(arguments[0]) else arguments

        with block.register_forward_pre_hook(hook):
            return network(images)

    def stop(values: Tensor) -> Tensor:
        raise _ReachedBlockError(values)

    def frozen(images: Tensor) -> Tensor:
        try:
            return with_input(stop, images)
        except _ReachedBlockError as reached:
            return reached.args[0]

    def tuned(values: Tensor) -> Tensor:
        """One image stands in for the batch until the block."""
        return with_input(lambda _: values, probe[:1])

    for module in called[: min(called.index(inner) for inner in block.modules() if inner in called)]:
        module.requires_grad_(False)
    # What is left may hold bare weights, from before the block as a position embedding is, or from after it.
    others = [parameter for parameter in network.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        slopes = (
            torch.autograd.grad(with_input(Tensor.detach, probe).sum(), others, allow_unused=True) if others else ()
        )
    for parameter, slope in zip(others, slopes, strict=True):
        parameter.requires_grad_(slope is not None)

    # Later layers may also read earlier ones, as in a DenseNet.
    with suppress(RuntimeError, InputError), torch.no_grad():
        whole, apart = network(probe), tuned(frozen(probe))
        if whole.shape == apart.shape and (whole - apart).norm() <= 1e-4 * whole.norm():
            return frozen, tuned
    return lambda images: images, network
