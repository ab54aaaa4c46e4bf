"""The size of each backbone that `fsbench list backbones` suggests, and its speed on ready tensors.

Usage: python scripts/benchmarks/backbones.py
"""

import statistics
import timeit
from functools import partial

import torch

from fsbench.core.processes import reuse_freed_memory
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.sources import SUGGESTED, find_backbone
from fsbench.methods.toolkit.features import embed_in_batches

IMAGES = 32

if __name__ == "__main__":
    reuse_freed_memory()
    for suggestion in SUGGESTED:
        backbone = find_backbone(Choice(suggestion.name), "quick", None)
        images = torch.rand(IMAGES, 3, backbone.image_size, backbone.image_size)
        seconds = timeit.repeat(partial(embed_in_batches, backbone.embed, images), number=1, repeat=4)[1:]
        millions = sum(parameter.numel() for parameter in backbone.extractor().parameters()) / 1e6
        megabytes = backbone.weights.stat().st_size / 1e6 if backbone.weights else 0
        speed = IMAGES / statistics.median(seconds)
        print(f"{suggestion.name}: {millions:.0f} M parameters, {megabytes:.0f} MB, {speed:.1f} images a second")
