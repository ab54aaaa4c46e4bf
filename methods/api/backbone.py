"""A frozen extractor, described well enough to key a cache without loading torch."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from fsbench.core.cache import cached_json, digest, file_digest
from fsbench.core.device import FULL_PRECISION, computing_in
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage
from fsbench.datasets.resizing import NATIVE, SQUASH, SQUASHING, Resizing

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

COMMIT = re.compile("[0-9a-f]{40}")


class Normalisation(NamedTuple):
    """Of pixels in 0..1, by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:.8g}" for value in (part if len({*part}) > 1 else part[:1])) for part in self)
        return f"--pixel-mean {mean} --pixel-std {std}"

    def is_close(self, other: Normalisation) -> bool:
        ours, theirs = self.mean + self.std, other.mean + other.std
        return len(ours) == len(theirs) and all(
            math.isclose(one, another, abs_tol=1e-6) for one, another in zip(ours, theirs, strict=True)
        )


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
UNIT, SIGNED = Normalisation((0.0,) * 3, (1.0,) * 3), Normalisation((0.5,) * 3, (0.5,) * 3)
_MEANINGS = {IMAGENET: "for ImageNet's values", UNIT: "if it takes pixels in 0..1", SIGNED: "if it takes them in -1..1"}
_OF_VARIANTS = {"unit": UNIT, "cnaps": SIGNED, "grey": Normalisation((0.92206,), (0.08426,))}


def normalisation_of_encoder(architecture: str) -> Normalisation:
    """Of a network that fsbench trains."""
    return next((own for variant, own in _OF_VARIANTS.items() if variant in architecture.split("-")), IMAGENET)


def unknown_normalisation(name: object, readings: Iterable[Normalisation]) -> str:
    options = "; or ".join(f"{one} {_MEANINGS.get(one, '')}".strip() for one in readings)
    return f"{name} does not show how its pixels were normalised, and the score depends on it. Add {options}."


class TextTower(Protocol):
    """It puts texts and a backbone's features into one space, where vectors are scaled to `unit` length."""

    scale: float  # of their cosines, as it was trained

    def embed_texts(self, texts: Sequence[str], unit: bool = True) -> Tensor:
        """-> [len,J], on the CPU."""

    def embed_features(self, features: Tensor, unit: bool = True) -> Tensor:
        """[...,width] -> [...,J]."""


@dataclass(frozen=True)
class Backbone:
    """A frozen feature extractor.

    `load` builds its network, for images in 0..1. `prefix` tells it from others in the file `weights`.
    """

    name: str
    architecture: str
    load: Callable[[Backbone], nn.Module] = field(repr=False)
    weights: Path | None
    image_size: int
    lineage: Lineage = field(repr=False)
    prefix: str = ""
    device: torch.device | str = "cpu"
    _: KW_ONLY
    source: Any = field(default=None, repr=False, compare=False)  # the `--backbone` that finds it
    weights_key: str = ""  # which of a file's networks it is, if there are several
    takes_weights_key: bool = False
    identity: tuple[str, ...] = field(default=(), repr=False)  # whatever else decides the network
    native: Resizing = SQUASHING  # how its weights' own pipeline makes images square
    preprocess: str = SQUASH  # whether that is used
    normalisations: tuple[Normalisation, ...] = ()  # its publishers'; if there are several, it must be `told`
    told: Normalisation | None = None
    activation: str = ""  # where its architecture is published with several
    is_recorded: bool = False  # whether a stored hash vouches for this reading of its weights
    load_text_tower: Callable[[Backbone], TextTower] | None = field(default=None, repr=False)
    # Modules by device. `_shared` serves all of a run's methods, through `embed` only. `_own` is one method's copy.
    _shared: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    _own: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def digest(self) -> str:
        """A hash of the architecture, the weights and the normalisation, without the image size."""
        weights = self.weights and file_digest(self.weights)
        told = [self.told] if self.told and not self.told.is_close(self.normalisations[0]) else []
        return digest(self.architecture, self.prefix, weights, *self.identity, *told)

    @property
    def normalisation(self) -> Normalisation:
        return self.told or self.normalisations[0]

    @property
    def revision(self) -> str:
        """The commit, if its weights are from the hub."""
        folder = self.weights.parent if self.weights else Path()
        return folder.name if folder.parent.name == "snapshots" and COMMIT.fullmatch(folder.name) else ""

    @property
    def features_key(self) -> str:
        return digest("backbone", self.digest, self.image_size, *self.resizing.key_parts)

    @property
    def resizing(self) -> Resizing:
        return self.native if self.preprocess == NATIVE else SQUASHING

    @property
    def cache_key(self) -> str | None:
        """None once the method has the module, since it may have changed it."""
        return None if self._own else self.features_key

    @property
    def width(self) -> int:
        """The length of its features."""
        return int(backbone_info(self)["width"])

    def embed(self, images: Tensor) -> Tensor:
        """images [B,3,H,W] in 0..1 -> features [B,width], on the device. Precomputed features [B,width] pass."""
        if images.ndim == 2:
            self.require_width(images.shape[1])
            return images.to(self.device)
        module = self._own.get(str(self.device)) or self._loaded(self.device)
        return module(images.to(self.device))

    def text_tower(self) -> TextTower:
        """This method's own, loaded once. A method that calls this declares `needs_text_tower`."""
        return self._text_tower

    @cached_property
    def _text_tower(self) -> TextTower:
        import torch

        if self.load_text_tower is None:
            raise InputError(f"{self.name} has no text tower.")
        try:
            with torch.random.fork_rng(devices=[]):
                return self.load_text_tower(self)
        except InputError as error:
            raise InputError(f"Cannot use the text tower of {self.name}: {str(error).removesuffix('.')}.") from error

    def require_width(self, width: int) -> None:
        if width != self.width:
            raise InputError(f"The dataset has {width} features a row, and {self.name} gives {self.width}.")

    def extractor(self, device: torch.device | str | None = None) -> nn.Module:
        """The module behind `embed`, as a copy that no other method sees, and with its batch norms unfolded.

        It has the attribute `width`.
        """
        device = device or self.device
        if str(device) not in self._own:
            self._own[str(device)] = self._frozen().to(device)
        return self._own[str(device)]

    def tunable(self) -> nn.Module:
        """A new copy of the module behind `embed`, whose weights need gradients."""
        from fsbench.methods.api.extractor import Extractor

        return Extractor(self._frozen().network, self.image_size).requires_grad_().to(self.device)

    def verify(self) -> None:
        """Raises unless it loads. Each content is tried once, which needs torch."""
        with computing_in(FULL_PRECISION):
            cached_json("backbones", digest("loads", self.digest), lambda: self._frozen().width)

    def for_method(self, device: torch.device) -> Self:
        own = replace(self, device=device)
        object.__setattr__(own, "_shared", self._shared)
        backbone_info(own)  # bad weights are reported before any training
        return own

    def _loaded(self, device: torch.device | str) -> Any:
        if str(device) not in self._shared:
            from fsbench.methods.api.extractor import folded

            with computing_in(FULL_PRECISION):
                self._shared[str(device)] = folded(self._frozen(), self.image_size).to(device)
        return self._shared[str(device)]

    def _frozen(self) -> Any:
        """On the CPU."""
        from fsbench.methods.api.extractor import freeze

        return freeze(lambda: self.load(self), self.image_size, f"{self.name} as {self.architecture}")


def backbone_info(backbone: Backbone) -> dict[str, Any]:
    """Its `width`, and its `preprocessing` as results record it. Cached, so that stored features need no network."""

    def look() -> dict[str, Any]:
        from fsbench.methods.api.extractor import preprocessing

        module, size = backbone._loaded(backbone.device), backbone.image_size
        return {"width": module.width, "preprocessing": preprocessing([module], backbone.resizing, size)}

    if "facts" not in backbone._shared:
        facts = cached_json("backbones", digest("facts", backbone.features_key), look)
        if backbone.activation:
            facts["preprocessing"]["activation"] = backbone.activation
        backbone._shared["facts"] = facts
    return dict(backbone._shared["facts"])
