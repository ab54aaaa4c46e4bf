"""MAML's convolutional classifiers, whose batch norm has a shift but no scale and no running statistics."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 1e-3  # TensorFlow's, in which the published models were trained


def as_ink(images: Tensor) -> Tensor:
    """[...,3,H,W] -> [...,1,H,W]: strokes near 1 on a background of 0, whichever way round they were stored."""
    grey = images.mean(dim=-3, keepdim=True)
    return torch.where(grey.mean(dim=(-1, -2), keepdim=True) > 0.5, 1 - grey, grey)


class ShiftNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, values: Tensor, reference: int | None) -> Tensor:
        """values [B,C,...]. The statistics are those of the first `reference` rows, or of all."""
        axes = (0, *range(2, values.dim()))
        counted = values[:reference] if reference else values
        share = values.shape[1] / counted.numel()
        # mean, square and subtraction would each add passes over the maps to the first and second derivatives.
        centred = values + counted.sum(axes, keepdim=True) * -share
        counted = centred[:reference] if reference else centred
        scale = ((counted * counted).sum(axes, keepdim=True) * share + _EPSILON).rsqrt()
        return torch.addcmul(self.shift.view(-1, *[1] * (values.dim() - 2)), centred, scale)


class MAMLNetwork(nn.Module):
    """Strided layers end in a spatial mean; pooled ones are flattened."""

    def __init__(
        self, *, channels: int, image_size: int, blocks: int, filters: int, strided: bool, hidden: int, ways: int
    ) -> None:
        super().__init__()
        self.strided = strided
        # Batch norm would cancel a bias in these layers.
        self.convolutions = nn.ModuleList(
            nn.Conv2d(filters if i else channels, filters, 3, 2 if strided else 1, padding=1, bias=False)
            for i in range(blocks)
        )
        width = filters if strided else filters * (image_size // 2**blocks) ** 2
        self.hidden = nn.Linear(width, hidden, bias=False) if hidden else None
        self.norms = nn.ModuleList(ShiftNorm(size) for size in [filters] * blocks + ([hidden] if hidden else []))
        self.head = nn.Linear(hidden or width, ways)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor, reference: int | None = None) -> Tensor:
        """images [B,C,H,W] -> logits [B,ways], normalised by the first `reference` images or by all."""
        values = images
        for convolution, norm in zip(self.convolutions, self.norms, strict=False):
            values = norm(convolution(values), reference)
            values = (values if self.strided else functional.max_pool2d(values, 2)).relu()
        values = values.mean(dim=(2, 3)) if self.strided else values.flatten(1)
        if self.hidden:
            values = self.norms[-1](self.hidden(values), reference).relu()
        return self.head(values)
