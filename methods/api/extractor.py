"""A backbone's network as a frozen module, with its batch norms folded into its convolutions."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fsbench.core.device import in_mixed_precision
from fsbench.core.errors import InputError, first_line
from fsbench.datasets.resizing import Resizing

_TOLERANCE = 1e-4  # of the features' length; rounding is about a hundredth of it


class Standardise(nn.Module):
    """With a single mean, the three channels are averaged into one."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.channels, self.values = len(mean), (list(mean), list(std))
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.channels == 1:
            images = images.mean(dim=-3, keepdim=True)
        return (images - self.mean) / self.std


def preprocessing(modules: Iterable[nn.Module], resizing: Resizing, image_size: int) -> dict[str, Any] | None:
    """What happens to images. The mean and the deviation are None where other code normalises."""
    if not image_size:
        return None
    found = next((part for module in modules for part in module.modules() if isinstance(part, Standardise)), None)
    mean, std = found.values if found else (None, None)
    return {"resizing": resizing.at(image_size).description, "mean": mean, "std": std}


class Extractor(nn.Module):
    """images [B,3,H,W] in 0..1 -> features [B,width]. It starts frozen, and in evaluation mode."""

    def __init__(self, network: nn.Module, image_size: int) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).to(memory_format=torch.channels_last)
        self.eval()
        self.width: int = self(torch.zeros(1, 3, image_size, image_size)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        return in_mixed_precision(self.network, images.contiguous(memory_format=torch.channels_last))


class FrozenExtractor(Extractor):
    """It has no training mode. A method may still unfreeze its own copy, or train what lies before it."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def freeze(load: Callable[[], nn.Module], image_size: int, label: str) -> FrozenExtractor:
    # Building a network draws random numbers; whether it was loaded earlier must not change a method's.
    with torch.random.fork_rng(devices=[]):
        try:
            network = load()
        except InputError as error:
            raise InputError(f"Cannot use {label}: {error}.") from error
        tensors = [*network.named_parameters(), *network.named_buffers()]
        if broken := next((key for key, values in tensors if values.isnan().any()), None):
            raise InputError(f"Cannot use {label}: its weights have NaN in {broken}, as after a diverged training run.")
        try:
            return FrozenExtractor(network, image_size)
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{label} cannot take {image_size}-pixel images ({first_line(error)}). Change --image-size."
            ) from error


@torch.no_grad()
def folded(network: nn.Module, image_size: int) -> nn.Module:
    """A faster copy that gives the same features, up to rounding; or else the network itself."""
    if not any(type(module) is nn.BatchNorm2d for module in network.modules()):
        return network
    probe = torch.rand(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    # torch.fx cannot trace every network. A user's may do anything with its layers, so the copy has to prove itself.
    with suppress(Exception):
        expected, pairs = _traced(network, probe)
        faster = copy.deepcopy(network)
        for convolution, norm in pairs:
            fused = fuse_conv_bn_eval(faster.get_submodule(convolution), faster.get_submodule(norm))  # type: ignore
            faster.set_submodule(convolution, fused)
            faster.set_submodule(norm, nn.Identity())
        if (faster(probe) - expected).norm() <= _TOLERANCE * expected.norm():
            return faster.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    return network


def _traced(network: nn.Module, images: Tensor) -> tuple[Tensor, list[tuple[str, str]]]:
    """Its output, and the names of each convolution and the batch norm that takes its maps untouched."""
    names = {module: name for name, module in network.named_modules() if type(module) in (nn.Conv2d, nn.BatchNorm2d)}
    calls, pairs = Counter[str](), []
    last: tuple[str, Tensor, int] | None = None

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last
        calls[names[module]] += 1
        if isinstance(module, nn.Conv2d):
            last = names[module], output, output._version
        elif last and last[1] is inputs[0] and last[2] == inputs[0]._version and module.running_mean is not None:
            pairs.append((last[0], names[module]))

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        output = network(images)
    return output, [pair for pair in pairs if all(calls[name] == 1 for name in pair)]
