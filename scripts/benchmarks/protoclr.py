"""ProtoCLR's published Conv-4 on Omniglot's test classes, with the nearest class mean.

Usage: python scripts/benchmarks/protoclr.py CHECKPOINT DATA_FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fsbench
from fsbench.methods.api.weights import read_weights

WIDTH = 64


class Conv4(nn.Module):
    """Its parameters have the checkpoint's names."""

    def __init__(self) -> None:
        super().__init__()
        blocks = (
            nn.Sequential(nn.Conv2d(channels, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.MaxPool2d(2))
            for channels in (1, WIDTH, WIDTH, WIDTH)
        )
        self.encoder = nn.Sequential(*blocks)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """[B,3,28,28] of black on white to [B,64]. The network was trained on white on black."""
        return self.encoder(1 - images[:, :1]).flatten(1)


if __name__ == "__main__":
    checkpoint, data = sys.argv[1:]
    network = Conv4()
    network.load_state_dict(read_weights(Path(checkpoint), "model"))
    pixels = {"image_size": 28, "pixel_mean": 0, "pixel_std": 1}
    fsbench.run("centroid", backbone=network, dataset="omniglot", data=data, shots=[1, 5], episodes=2000, **pixels)
    print(fsbench.table())
