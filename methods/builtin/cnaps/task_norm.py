"""CNAPs' two ways to normalise. Neither lets one query bear on another."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPSILON = 1e-5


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
