"""A frozen extractor, described well enough to key a cache without loading torch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fsbench.core.cache import digest, file_digest
from fsbench.core.lineage import Lineage

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


@dataclass(frozen=True)
class Backbone:
    """`load` builds the network from the keys of `weights` that lie under `prefix`."""

    name: str
    architecture: str
    load: Callable[[Backbone], nn.Module] = field(repr=False)
    weights: Path
    image_size: int
    lineage: Lineage = field(repr=False)
    prefix: str = ""
    device: torch.device | str = "cpu"
    # By device. The methods of a run share the first, and never get hold of it. The second is one method's copy.
    _shared: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    _own: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def digest(self) -> str:
        """Names the function from pixels to features, at any image size."""
        return digest(self.architecture, self.prefix, file_digest(self.weights))

    @property
    def features_key(self) -> str:
        return digest("backbone", self.digest, self.image_size)

    @property
    def cache_key(self) -> str | None:
        """None once the method has the module, since it may have changed it."""
        return None if self._own else self.features_key

    @property
    def width(self) -> int:
        """The length of its features."""
        return int(self._loaded(self.device).width)

    def embed(self, images: Tensor) -> Tensor:
        """images [B,3,H,W] in 0..1 -> features [B,width], on the device."""
        module = self._own.get(str(self.device)) or self._loaded(self.device)
        return module(images.to(self.device))

    def extractor(self, device: torch.device | str | None = None) -> nn.Module:
        """The module behind `embed`, as a copy that no other method sees. It has the attribute `width`."""
        device = device or self.device
        if str(device) not in self._own:
            self._own[str(device)] = copy.deepcopy(self._loaded(device))
        return self._own[str(device)]

    def for_method(self, device: torch.device) -> Self:
        own = replace(self, device=device)
        object.__setattr__(own, "_shared", self._shared)
        own._loaded(device)  # bad weights are reported before any training
        return own

    def _loaded(self, device: torch.device | str) -> Any:
        if str(device) not in self._shared:
            from fsbench.methods.api.extractor import freeze

            label = f"{self.name} as {self.architecture}"
            self._shared[str(device)] = freeze(lambda: self.load(self), self.image_size, label).to(device)
        return self._shared[str(device)]
