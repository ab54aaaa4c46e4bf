"""A ResNet-18 whose blocks take FiLM values, with CNAPs' two ways to normalise. Its keys are torchvision's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fsbench.core.device import in_mixed_precision
from fsbench.methods.api.backbone import IMAGENET, SIGNED, UNIT
from fsbench.methods.api.extractor import Standardise

EPSILON = 1e-5
_STEM_INPUTS = {"cnaps": SIGNED, "simple-cnaps": UNIT, "imagenet": IMAGENET}
FILM_SHAPE = (2, 2, 2)  # blocks, norms in a block, γ and β
STAGE_WIDTHS = (64, 128, 256, 512)
STAGE_INPUTS = (64, 64, 128, 256)
_MOST_PIXELS_KEPT = 128 * 84 * 84


@dataclass(frozen=True)
class Moments:
    """One layer's statistics over a support set of `size` images."""

    mean: Tensor  # [C,1,1]
    variance: Tensor  # [C,1,1]
    size: int


class ImageMoments(torch.autograd.Function):
    """maps [B,C,H,W] -> each map's biased variance and mean [B,C,1,1].

    torch's own gradient takes four tensors of the input's size, and this takes one.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(maps, dim=(2, 3), keepdim=True, correction=0)
        ctx.save_for_backward(maps, mean)
        return variance, mean

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        maps, mean = ctx.saved_tensors
        of_variance, of_mean = (gradient / (maps.shape[2] * maps.shape[3]) for gradient in gradients)
        return (maps - mean).mul_(2 * of_variance).add_(of_mean)


class FrozenNorm(nn.BatchNorm2d):
    """Batch norm that keeps its pretraining statistics, with FiLM folded into its scale and shift."""

    def normalise(self, maps: Tensor, film: Tensor | None, support: Moments | None) -> tuple[Tensor, Moments | None]:
        """maps [B,C,H,W]; film [2,C] holds γ and β. Also returns the moments that queries must reuse."""
        scale, shift = self._affine(film)
        return functional.batch_norm(maps, self.running_mean, self.running_var, scale, shift, eps=EPSILON), None

    def _affine(self, film: Tensor | None) -> tuple[Tensor, Tensor]:
        return (self.weight, self.bias) if film is None else (film[0] * self.weight, film[0] * self.bias + film[1])


class TaskNorm(FrozenNorm):
    """TaskNorm-I (Bronskill et al., 2020): a learned blend of the support's moments with each image's own."""

    def __init__(self, channels: int, track_running_stats: bool = True) -> None:
        super().__init__(channels, track_running_stats=track_running_stats)
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, support: Tensor) -> Tensor:
        return self.normalise(support, None, None)[0]

    def normalise(self, maps: Tensor, film: Tensor | None, support: Moments | None) -> tuple[Tensor, Moments]:
        """Without `support`, `maps` are the support's."""
        positions = maps.shape[2] * maps.shape[3]
        spread, own_mean = ImageMoments.apply(maps)
        own_variance = spread * positions / max(positions - 1, 1)
        if support is None:  # from the images' own moments, since a second pass would double the gradient's memory
            between, mean = torch.var_mean(own_mean, dim=0, correction=0)
            values = len(maps) * positions
            support = Moments(mean, (spread.mean(dim=0) + between) * values / max(values - 1, 1), len(maps))
        share = torch.sigmoid(self.a * support.size + self.b)
        mean = torch.lerp(own_mean, support.mean, share)
        variance = torch.lerp(
            own_variance + (own_mean - mean).square(), support.variance + (support.mean - mean).square(), share
        )
        scale, shift = (part[:, None, None] for part in self._affine(film))
        scale = scale * torch.rsqrt(variance + EPSILON)
        return (maps * scale).add_(shift - mean * scale), support


def identity_film(width: int, device: torch.device) -> Tensor:
    """[2,2,2,C]: every γ is 1 and every β is 0."""
    return torch.tensor([[1.0], [0.0]], device=device).expand(*FILM_SHAPE, width)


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
        self.standardise = Standardise(*_STEM_INPUTS[stem])
        self.conv1, self.bn1 = nn.Conv2d(3, 64, *((5, 2, 1) if cnaps_stem else (7, 2, 3)), bias=False), norm(64)
        self.stages = []
        for number, (inputs, width) in enumerate(zip(STAGE_INPUTS, STAGE_WIDTHS, strict=True), 1):
            self.stages.append(nn.ModuleList([FilmBlock(inputs, width, norm), FilmBlock(width, width, norm)]))
            self.add_module(f"layer{number}", self.stages[-1])
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.endswith((".a", ".b")))
        self.to(memory_format=torch.channels_last)

    def stem(self, images: Tensor, support: Sequence[BlockMoments] = ()) -> tuple[Tensor, list[BlockMoments]]:
        """images [B,3,H,W] -> maps, and a list of one: the moments that queries must reuse."""
        maps, moments = recomputed(self, images, images, support[0] if support else NO_MOMENTS)
        return maps, [moments]

    def stage(
        self, number: int, images: Tensor, maps: Tensor, film: Tensor, support: Sequence[BlockMoments] = ()
    ) -> tuple[Tensor, list[BlockMoments]]:
        """The `maps` of `images`, under film [2,2,2,C] -> the next maps, and each block's moments."""
        found = []
        for block, own, moments in zip(self.stages[number], film, support or [NO_MOMENTS] * 2, strict=True):
            maps, moments = recomputed(block, images, maps, own, moments)
            found.append(moments)
        return maps, found

    def forward(self, images: Tensor, support: BlockMoments) -> tuple[Tensor, BlockMoments]:
        maps = self.conv1(self.standardise(images).contiguous(memory_format=torch.channels_last))
        maps, moments = self.bn1.normalise(maps, None, support[0])
        return (functional.max_pool2d(maps, 3, 2, 1) if self.pools else maps).relu(), (moments,)


def recomputed(block: nn.Module, images: Tensor, *inputs: Any) -> Any:
    """`block(*inputs)`. If they stem from many `images`, the backward pass runs the block again to save memory."""
    if torch.is_grad_enabled() and images[:, 0].numel() > _MOST_PIXELS_KEPT:
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)
