"""finetune-backbone against a plain loop of the same recipe: ResNet-18 at 64 pixels, 5 ways, 5 shots and 15 queries.

Usage: python scripts/benchmarks/finetuning.py
"""

import copy
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

from plain_finetuning import tuned_logits

from fsbench.loaded import Given
from fsbench.methods.api.backbone import IMAGENET
from fsbench.methods.backbones.sources import RESNET_18
from fsbench.methods.toolkit.seeding import seeded
from helpers import instance_of

SIDE, STEPS, RATE, ROUNDS = 64, 40, 1e-4, 3


def race(part: str, views: int) -> str:
    settings = {"part": part, "views": views, "steps": STEPS, "learning_rate": RATE}
    instance = instance_of("finetune-backbone", backbone=RESNET_18, image_size=SIDE, set=settings)
    network = timm.create_model(RESNET_18, pretrained=True, num_classes=0).eval().requires_grad_(part == "all")
    network.layer4[-1].requires_grad_()
    episode = torch.rand(25, 3, SIDE, SIDE), torch.arange(25) % 5, torch.rand(75, 3, SIDE, SIDE)
    sides = (
        lambda: instance.classify(*(one[None] for one in episode), [Given()])[0],
        lambda: tuned_logits(copy.deepcopy(network), *episode, *IMAGENET, STEPS, RATE, views),
    )
    times, logits = np.zeros((ROUNDS, 2)), [torch.empty(0)] * 2
    for turn, side in np.ndindex(times.shape):
        with seeded("race"):
            start, logits[side] = time.perf_counter(), sides[side]()
            times[turn, side] = time.perf_counter() - start
    (ours, plain), ratios = np.median(times, axis=0), times[:, 1] / times[:, 0]
    gap = float((logits[0] - logits[1]).abs().max())
    ratio = f"{np.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
    return f"{part} | {views} | {ours:.1f}, {plain:.1f} | {ratio} | {gap:.2g}"


if __name__ == "__main__":
    print("part | views | seconds an episode: fsbench, plain | ratio | largest difference in a logit")
    for case in (("all", 0), ("last-block", 10)):
        print(race(*case), flush=True)
