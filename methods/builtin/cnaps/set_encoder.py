"""CNAPs' summary of a set of images, with or without Canonical Mean Filter gates."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.methods.builtin.cnaps.recompute import recomputed
from fsbench.methods.builtin.cnaps.task_norm import TaskNorm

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


class KernelBlock(nn.Module):
    """The CMF paper's Equation 6 as it is printed: the gate weights the kernels, and nothing is normalised."""

    def __init__(self, inputs: int, gated: bool) -> None:
        super().__init__()
        self.conv, self.gate = nn.Conv2d(inputs, WIDTH, 3, padding=1), Gate() if gated else None

    def forward(self, maps: Tensor) -> Tensor:
        kernels = self.conv.weight * self.gate(maps)[..., None] if self.gate else self.conv.weight
        return _pool(functional.conv2d(maps, kernels, self.conv.bias, padding=1))


class SetEncoder(nn.Module):
    """images [N,3,H,W] in 0..1 -> z [64]. The first block has no gate: three channels cannot weight 64 kernels."""

    def __init__(self, task_norm: bool, gate: str | None) -> None:
        super().__init__()

        def block(inputs: int, gated: bool) -> nn.Module:
            if gate == "no-norm":
                return KernelBlock(inputs, gated)
            return SetBlock(inputs, task_norm, gate if gated else None)

        later = [block(WIDTH, gated=True) for _ in range(_BLOCKS - 1)]
        self.blocks = nn.ModuleList([block(3, gated=False), *later])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.encodings(images).mean(dim=0)

    def encodings(self, images: Tensor) -> Tensor:
        """-> [N,64]."""
        maps = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            maps = recomputed(block, images, maps)
        return maps.mean(dim=(2, 3))


class ConstantEmbedding(nn.Module):
    """A control: z [64] is learned, and the same for every set."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.rand(WIDTH))

    def forward(self, images: Tensor | None = None) -> Tensor:
        return self.embedding


def _pool(maps: Tensor) -> Tensor:
    # Pooling before the ReLU is the same function as after it, on a quarter of the values.
    return functional.max_pool2d(maps, 2).relu()
