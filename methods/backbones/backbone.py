"""A description of a frozen extractor, complete enough to key a cache without loading torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fsbench.core.cache import digest, file_digest
from fsbench.core.lineage import Lineage

if TYPE_CHECKING:
    import torch
    from torch import nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CNAPS_RESNET = "resnet18-cnaps"  # a 5×5 stem with no pooling, on images in -1..1


@dataclass(frozen=True)
class Backbone:
    """`layout` says whose key names `weights` uses; only the keys under `prefix` are read.

    "timm-hub" is a published timm model, "timm" a user's state dict for a timm architecture,
    "dinov2" the transformers library's DINOv2, "cnaps" the CNAPs authors' ResNet, and "fsbench" an
    encoder trained here.
    """

    name: str
    architecture: str
    layout: Literal["timm-hub", "timm", "dinov2", "cnaps", "fsbench"]
    weights: Path
    image_size: int
    lineage: Lineage = field(repr=False)
    prefix: str = ""
    _loaded: dict[str, nn.Module] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def digest(self) -> str:
        """Names the function from pixels to features, at any image size."""
        return digest(self.architecture, self.prefix, file_digest(self.weights))

    @property
    def features_key(self) -> str:
        return digest("backbone", self.digest, self.image_size)

    def extractor(self, device: torch.device) -> nn.Module:
        """images [B,3,H,W] in 0..1 -> features [B,width]. Frozen, and with an attribute `width`."""
        if str(device) not in self._loaded:
            from fsbench.methods.backbones.extractor import load_extractor

            self._loaded[str(device)] = load_extractor(self).to(device)
        return self._loaded[str(device)]
