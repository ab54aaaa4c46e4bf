"""CAMeLU and CAML under `quick` on narrow features, with and without the scaled start values, on validation classes.

The features are ResNet-18's, projected on random orthonormal directions.

Usage: python scripts/benchmarks/narrow_features.py DATA
"""

import sys
import tempfile

import timm
import torch
from torch import nn
from torchvision.transforms import Normalize

import fsbench

WIDTHS = (384, 128, 64, 16)
UNSCALED = {"label_gain": 6.0, "attention_gain": 1.0, "camelu.learning_rate": 1.2e-4, "caml.learning_rate": 5e-5}


def projected(width: int) -> nn.Module:
    torch.manual_seed(0)
    resnet, projection = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0), nn.Linear(512, width)
    nn.init.orthogonal_(projection.weight)
    return nn.Sequential(Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"]), resnet, projection)


if __name__ == "__main__":
    for width in WIDTHS:
        options = {"dataset": "cifar-fs", "split": "val", "data": sys.argv[1], "image_size": 96, "quiet": True}
        options |= {"pixel_mean": 0, "pixel_std": 1}  # the module normalises
        for name, changes in (("scaled", {}), ("unscaled", UNSCALED)):
            with tempfile.TemporaryDirectory() as folder:
                table = fsbench.run("camelu,caml", backbone=projected(width), set=changes, results=folder, **options)
            print(f"{width} wide, {name}")
            print(table.pivot_table("accuracy", "method", "shots").round(1), flush=True)
