"""Folding a frozen network's batch norms into the convolutions before them."""

import copy
from collections import Counter
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_TOLERANCE = 1e-4  # of the features' length; rounding is about a hundredth of it


@torch.no_grad()
def folded(network: nn.Module, image_size: int) -> nn.Module:
    """A faster copy that gives the same features, up to rounding; or else the network itself."""
    if not any(type(module) is nn.BatchNorm2d for module in network.modules()):
        return network
    probe = torch.rand(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    # A user's module may do anything with its layers, so the copy has to prove itself.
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
