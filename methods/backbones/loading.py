"""The loader that all sources of weights share.

A source builds its network and puts the weights in. The loader refuses what was left over, adds the normalisation,
and holds the whole to the library's own output.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.weights import load_exactly, read_weights, under
from fsbench.methods.backbones import hub
from fsbench.methods.backbones.networks import Network, choose_network, unaccounted, why_unused

if TYPE_CHECKING:
    from torch import Tensor, nn

WITH_GELU = "+gelu"  # ends a `--backbone` value
GELU, QUICK_GELU = "GELU", "QuickGELU"
_TOLERANCE = 1e-3  # of the largest value; one level of a byte is about four times that


@dataclass(frozen=True)
class Built:
    """`network` takes normalised images. `prepare` and `embed` are its library's own, for images of side `size`."""

    network: nn.Module
    prepare: Callable[[Image.Image], Tensor] | None = None
    embed: Callable[[Tensor], Tensor] | None = None
    size: int = 0


def loader(build: Callable[..., Built], *arguments: Any) -> Callable[[Backbone], nn.Module]:
    """A backbone's `load`, from `build(*arguments, backbone)`."""
    return partial(_load, partial(build, *arguments))


def _load(build: Callable[[Backbone], Built], backbone: Backbone) -> nn.Module:
    from torch import nn

    from fsbench.methods.api.extractor import Standardise

    built = build(backbone)
    built.network.eval()
    if not backbone.is_recorded:
        _require_as_library(built, backbone)
    return nn.Sequential(Standardise(*backbone.normalisation), built.network)


def _require_as_library(built: Built, backbone: Backbone) -> None:
    """With the publishers' resizing and normalisation, whichever the user chose instead."""
    import torch

    from fsbench.methods.api.extractor import Standardise

    if built.prepare is None:
        return
    size = built.size or backbone.image_size
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(47, 59, 3), dtype=np.uint8))
    pixels = torch.tensor(backbone.native.exactly(image, size)).float()
    ours = Standardise(*backbone.normalisations[0])(pixels if backbone.native.at(size).gives_floats else pixels / 255)
    theirs = built.prepare(image)
    try:
        with torch.no_grad():
            features = built.network(ours[None]), (built.embed or built.network)(theirs[None])
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(f"it cannot take {size}-pixel images ({first_line(error)}). Change --image-size") from error
    for what, (found, expected) in (("pixels", (ours, theirs)), ("features", features)):
        bound = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
        if found.shape != expected.shape or not torch.allclose(found, expected, 0, bound, equal_nan=True):
            raise InputError(
                f"on a test image, fsbench does not get the {what} that its library does. Compute its features with "
                "that library, and give them as the --dataset"
            )


def tensors(backbone: Backbone, network: Network | None = None) -> dict[str, Tensor]:
    """Those of one `network` in its file, or else of the file and all its shards."""
    weights = backbone.weights
    assert weights
    if network:
        return under(network.prefix, read_weights(weights, network.wrapper))
    files: list[Path] = [weights.with_name(shard) for shard in hub.shards_of(weights)] or [weights]
    state: dict[str, Tensor] = {}
    for file in files:
        found = choose_network(file, None)
        assert found
        state |= read_weights(file, found.wrapper)
    return {key.removeprefix("module."): value for key, value in state.items()}


def fill(model: nn.Module, state: Mapping[str, Tensor], backbone: Backbone) -> None:
    """From weights that have the model's own keys."""
    expected, computed = model.state_dict(), dict(model.named_buffers())
    require_used([key for key in state if key not in expected and key not in computed], expected, backbone)
    load_exactly(model, {key: value for key, value in state.items() if key in expected})


def require_used(unused: Iterable[str], used: Collection[str], backbone: Backbone) -> None:
    strays = unaccounted(unused, used)
    if strays and not backbone.is_recorded:
        raise InputError(why_unused(strays))
    if strays:
        logger.warning(f"{backbone.name} runs without its {some(strays)}, as it did when this model was stored.")


def require_whole_patches(patch: int, size: int, own_size: int) -> None:
    if size != own_size and size % patch:
        raise InputError(f"--image-size must be a multiple of its {patch}-pixel patches, and {size} is not")


def unknown_activation(name: object, quick: str, plain: str) -> InputError:
    return InputError(
        f"{name} does not show its activation, and its architecture is published with two. If it began as OpenAI's "
        f"CLIP, MetaCLIP or DFN, and kept their {QUICK_GELU}, write --backbone {quick}. If it was trained with {GELU}, "
        f"write --backbone {plain}{WITH_GELU}."
    )


def require_extra(module: str, package: str, name: str, extra: str = "") -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{name} needs the {module} library. Install it with: pip install {package}. In a clone of fsbench, "
            f"`pip install '.[{extra or module.replace('_', '-')}]'` does the same."
        )
