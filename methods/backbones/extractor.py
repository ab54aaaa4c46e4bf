"""Turning a `Backbone` into a frozen module."""

from collections.abc import Mapping
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from fsbench.core.device import in_mixed_precision
from fsbench.core.errors import InputError, first_line
from fsbench.methods.backbones.backbone import Backbone
from fsbench.methods.backbones.dinov2 import to_timm_keys
from fsbench.methods.networks.encoders import Standardise, build_encoder
from fsbench.methods.weights import load_exactly, read_weights, under


class FrozenExtractor(nn.Module):
    """images [B,3,H,W] in 0..1 -> features [B,width]. It has no training mode."""

    def __init__(self, network: nn.Module, image_size: int) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).to(memory_format=torch.channels_last)
        self.eval()
        self.width: int = self(torch.zeros(1, 3, image_size, image_size)).shape[1]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return in_mixed_precision(self.network, images.contiguous(memory_format=torch.channels_last))


def load_extractor(backbone: Backbone) -> FrozenExtractor:
    # Building a network draws random numbers; whether it was loaded earlier must not change a method's.
    with torch.random.fork_rng(devices=[]):
        try:
            network = _load_own(backbone) if backbone.layout in ("fsbench", "cnaps") else _load_timm(backbone)
        except InputError as error:
            raise InputError(f"Cannot use {backbone.name} as {backbone.architecture}: {error}.") from error
        try:
            return FrozenExtractor(network, backbone.image_size)
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"{backbone.name} cannot take {backbone.image_size}-pixel images ({first_line(error)}). "
                "Change --image-size."
            ) from error


def _load_own(backbone: Backbone) -> nn.Module:
    encoder = build_encoder(backbone.architecture, backbone.image_size)
    state = under(backbone.prefix, read_weights(backbone.weights))
    if backbone.layout == "cnaps":
        state = {f"body.{key}": value for key, value in state.items() if not key.startswith("fc.")}
    load_exactly(encoder, state)
    return encoder


def _load_timm(backbone: Backbone) -> nn.Module:
    size = backbone.image_size
    options: dict[str, Any] = {"num_classes": 0}
    if backbone.layout == "timm-hub":
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(backbone.weights), "custom_load": False}}
    elif backbone.layout == "dinov2":
        options["img_size"] = size
    model: Any = timm.create_model(backbone.architecture, **options)

    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and size % patch[0]:
        raise InputError(f"--image-size must be a multiple of its {patch[0]}-pixel patches, and {size} is not")
    if backbone.layout == "dinov2":
        load_exactly(model, to_timm_keys(read_weights(backbone.weights), size // model.patch_embed.patch_size[0]))
    else:
        if backbone.layout == "timm":
            load_exactly(model, _body_weights(model, under(backbone.prefix, read_weights(backbone.weights))))
        if size != model.pretrained_cfg["input_size"][-1] and hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(size, size))
    return nn.Sequential(Standardise(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model)


def _body_weights(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without heads and wrappers' prefixes. Surplus layers inside the body stay, to be refused."""
    expected = model.state_dict()
    first = next(iter(expected))
    prefix = min((key.removesuffix(first) for key in state if key.endswith(first)), key=len, default="")
    parts = {key.partition(".")[0] for key in expected}
    heads = model.pretrained_cfg["classifier"]
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ()))
    return {
        key: value
        for key, value in under(prefix, state).items()
        if key.partition(".")[0] in parts and (key in expected or not key.startswith(head_prefixes))
    }
