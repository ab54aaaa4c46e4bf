"""The networks that turn a set's summary into one ResNet stage's FiLM values."""

import torch
from torch import Tensor, nn

from fsbench.methods.builtin.cnaps.set_encoder import WIDTH as SUMMARY_WIDTH

FILM_SHAPE = (2, 2, 2)  # blocks, norms in a block, γ and β
_HEADS = 8


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.linear(values)


def identity_film(width: int, device: torch.device) -> Tensor:
    """[2,2,2,C]: every γ is 1 and every β is 0."""
    return torch.tensor([[1.0], [0.0]], device=device).expand(*FILM_SHAPE, width)


class Generator(nn.Module):
    """Eight heads on a shared layer. Each head's output is scaled by its own learned vector in `scales`, R."""

    def __init__(self, shared: nn.Module, heads: list[nn.Sequential], width: int, scale_std: float) -> None:
        super().__init__()
        self.shared, self.heads = shared, nn.ModuleList(heads)
        self.scales = nn.ParameterList(scale_std * torch.randn(width) for _ in heads)

    def forward(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        """summary [64], and the support's maps [S,C,H,W] that enter the stage -> FiLM [2,2,2,C]."""
        hidden = self._hidden(summary, maps)
        changes = torch.stack([scale * head(hidden) for head, scale in zip(self.heads, self.scales, strict=True)])
        return identity_film(changes.shape[1], changes.device) + changes.unflatten(0, FILM_SHAPE)

    def penalty(self) -> Tensor:
        return torch.stack(list(self.scales)).square().sum()

    def _hidden(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        raise NotImplementedError


class PlainGenerator(Generator):
    def __init__(self, inputs: int, width: int, scale_std: float) -> None:
        heads = [nn.Sequential(Residual(width), *_residuals(width, 2)) for _ in range(_HEADS)]
        super().__init__(nn.Sequential(nn.Linear(SUMMARY_WIDTH, width), nn.ReLU()), heads, width, scale_std)

    def _hidden(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        return self.shared(summary)


class AutoRegressiveGenerator(Generator):
    def __init__(self, inputs: int, width: int, scale_std: float) -> None:
        heads = [nn.Sequential(nn.Linear(width + SUMMARY_WIDTH, width), *_residuals(width, 3)) for _ in range(_HEADS)]
        super().__init__(nn.Sequential(nn.Linear(inputs, width), *_residuals(width, 3)), heads, width, scale_std)
        self.after_mean = nn.Sequential(nn.Linear(width, width), nn.ReLU())

    def _hidden(self, summary: Tensor, maps: Tensor | None) -> Tensor:
        assert maps is not None
        return torch.cat([self.after_mean(self.shared(maps.mean(dim=(2, 3))).mean(dim=0)), summary])


def _residuals(width: int, count: int) -> list[nn.Module]:
    return [layer for _ in range(count) for layer in (nn.ReLU(), Residual(width))]
