"""CNAPs' summary of a set of images, with or without Canonical Mean Filter gates."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.methods.builtin.cnaps.task_norm import TaskNorm
from fsbench.methods.toolkit.recompute import recomputed

WIDTH = 64
_BLOCKS = 5


class Gate(nn.Module):
    """maps [N,C,H,W] -> one weight for each channel [C,1,1], shared by the whole set."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.Linear(WIDTH, WIDTH // 4), nn.ReLU(), nn.Linear(WIDTH // 4, WIDTH))

    def forward(self, maps: Tensor) -> Tensor:
        return self.attention(functional.adaptive_max_pool2d(maps, 1).flatten(1)).mean(dim=0)[:, None, None]


class SetBlock(nn.Module):
    """`gate` says where the gate acts: on the "input", "before-norm" or "after-norm"."""

    def __init__(self, inputs: int, task_norm: bool, gate: str | None) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, WIDTH, 3, padding=1)
        # Without running statistics, the set's own are used in testing too.
        self.norm = (TaskNorm if task_norm else nn.BatchNorm2d)(WIDTH, track_running_stats=False)
        self.gate, self.gate_position = Gate() if gate else None, gate

    def forward(self, maps: Tensor) -> Tensor:
        weights = self.gate(maps) if self.gate else None
        for position, layer in (("input", self.conv), ("before-norm", self.norm), ("after-norm", _pool)):
            maps = layer(maps * weights if weights is not None and position == self.gate_position else maps)
        return maps


class SetEncoder(nn.Module):
    """images [N,3,H,W] in 0..1 -> z [64]. The first block has no gate: three channels cannot weight 64 kernels."""

    def __init__(self, task_norm: bool, gate: str | None) -> None:
        super().__init__()
        later = [SetBlock(WIDTH, task_norm, gate) for _ in range(_BLOCKS - 1)]
        self.blocks = nn.ModuleList([SetBlock(3, task_norm, None), *later])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.encodings(images).mean(dim=0)

    def encodings(self, images: Tensor) -> Tensor:
        """-> [N,64]."""
        maps = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            maps = recomputed(block, images, maps)
        return maps.mean(dim=(2, 3))


def _pool(maps: Tensor) -> Tensor:
    # Pooling before the ReLU is the same function as after it, on a quarter of the values.
    return functional.max_pool2d(maps, 2).relu()
