"""A ResNet-18 whose residual blocks take FiLM values. Its keys are torchvision's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.device import in_mixed_precision
from fsbench.methods.backbones.encoders import resnet_input
from fsbench.methods.builtin.cnaps.task_norm import FrozenNorm, Moments, TaskNorm

STAGE_WIDTHS = (64, 128, 256, 512)
STAGE_INPUTS = (64, 64, 128, 256)

# For each norm layer of a block, the support's moments: None where there are none, or none yet.
BlockMoments = tuple[Moments | None, ...]
NO_MOMENTS: BlockMoments = (None, None, None)


class FilmBlock(nn.Module):
    def __init__(self, inputs: int, width: int, norm: type[FrozenNorm]) -> None:
        super().__init__()
        stride = 1 if inputs == width else 2
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), norm(width)
        shortcut = [nn.Conv2d(inputs, width, 1, stride, bias=False), norm(width)] if stride > 1 else []
        self.downsample = nn.ModuleList(shortcut)

    def forward(self, maps: Tensor, film: Tensor, support: BlockMoments) -> tuple[Tensor, BlockMoments]:
        """film [2,2,C]: γ and β after each of the two norms."""
        hidden, first = self.bn1.normalise(in_mixed_precision(self.conv1, maps), film[0], support[0])
        hidden, second = self.bn2.normalise(in_mixed_precision(self.conv2, hidden.relu_()), film[1], support[1])
        third = None
        if self.downsample:
            convolution, norm = self.downsample
            assert isinstance(norm, FrozenNorm)
            maps, third = norm.normalise(in_mixed_precision(convolution, maps), None, support[2])
        return (hidden + maps).relu_(), (first, second, third)


class FilmResNet(nn.Module):
    """Calling it runs only the stem, since each stage's FiLM may depend on the maps that enter the stage."""

    def __init__(self, stem: str, task_norm: bool) -> None:
        super().__init__()
        norm, cnaps_stem = TaskNorm if task_norm else FrozenNorm, stem != "imagenet"
        self.pools = not cnaps_stem
        self.standardise = resnet_input(cnaps_stem, stem == "simple-cnaps")
        self.conv1, self.bn1 = nn.Conv2d(3, 64, *((5, 2, 1) if cnaps_stem else (7, 2, 3)), bias=False), norm(64)
        self.stages = []
        for number, (inputs, width) in enumerate(zip(STAGE_INPUTS, STAGE_WIDTHS, strict=True), 1):
            self.stages.append(nn.ModuleList([FilmBlock(inputs, width, norm), FilmBlock(width, width, norm)]))
            self.add_module(f"layer{number}", self.stages[-1])
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.endswith((".a", ".b")))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, support: BlockMoments) -> tuple[Tensor, BlockMoments]:
        maps = self.conv1(self.standardise(images).contiguous(memory_format=torch.channels_last))
        maps, moments = self.bn1.normalise(maps, None, support[0])
        return (functional.max_pool2d(maps, 3, 2, 1) if self.pools else maps).relu(), (moments,)
