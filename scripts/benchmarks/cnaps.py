"""Time the stripped CNAPs against the standard one, and measure the memory of a 500-image support set.

Usage: python scripts/benchmarks/cnaps.py speed|memory DATA_FOLDER
Neither figure depends on the weights' values, so the networks are untrained.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torchvision.models import resnet18

import fsbench
from fsbench import runner
from fsbench.core.processes import reuse_freed_memory
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.builtin.cnaps import task_loss
from fsbench.options import Options
from fsbench.papers import stripping
from fsbench.plan.planning import plan_training
from fsbench.training import load

MEMORY_VARIANTS = ("norm=basic", "norm=task-norm", "autoregressive=true")
UNTRAINED = ["steps=0", "validate_every=0", "keep_best=false"]


def speed(data: str, work: Path) -> None:
    """Each run decodes and embeds its images itself: the cache starts with only the dataset's index."""
    options = Options.parse(method="cnaps", preset="small", set=UNTRAINED, data=data)
    whole = runner.train(options, None, overwrite=False)
    stripping.strip(options, work / "stripped.safetensors", overwrite=False)
    episodes = {"dataset": "cub", "shots": 5, "episodes": 600, "data": data, "results": work / "results"}
    fsbench.run("cnaps", checkpoint=whole, **(episodes | {"episodes": 1}))
    seconds = []
    for name, checkpoint in (("standard", whole), ("stripped, azs-2", work / "stripped.safetensors")):
        started = time.perf_counter()
        fsbench.run("cnaps", checkpoint=checkpoint, **episodes)
        seconds.append(time.perf_counter() - started)
        print(f"{name}: {seconds[-1]:.1f} s")
    print(f"speed-up: {seconds[0] / seconds[1]:.1f}")


def memory(work: Path) -> None:
    resnet = resnet18()
    resnet.conv1 = nn.Conv2d(3, 64, 5, 2, 1, bias=False)
    torch.save({"state_dict": resnet.state_dict()}, work / "backbone.pt")
    for variant in MEMORY_VARIANTS:  # a process each, since a peak cannot be reset
        subprocess.run([sys.executable, __file__, variant, work / "backbone.pt"], check=True)


def largest_task(variant: str, backbone: str) -> None:
    """The paper's CNAP-CMF at 84 pixels, on 50 ways with 500 support images and 500 queries."""
    model = plan_training(
        Options.parse(method="cnap-cmf", preset="paper", backbone=backbone, set=[variant, *UNTRAINED])
    )
    method = load(model, 0, torch.device("cpu")).method
    labels = torch.arange(500)[None] % 50
    task = TaskBatch(torch.rand(1, 500, 3, 84, 84), labels, torch.rand(1, 500, 3, 84, 84), labels)
    method.adapt(task.support[0])
    adapting = peak_gigabytes()
    optimiser = torch.optim.Adam(method.network.parameters())
    task_loss(method.network, task, method.settings).backward()
    optimiser.step()
    print(f"{variant}: {adapting:.1f} GB to adapt, {peak_gigabytes():.1f} GB for a training step")


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("speed", "memory", *MEMORY_VARIANTS):
        sys.exit(__doc__)
    reuse_freed_memory()  # as the command line does
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FSBENCH_CACHE"] = folder
        if sys.argv[1] == "speed":
            speed(sys.argv[2], Path(folder))
        elif sys.argv[1] == "memory":
            memory(Path(folder))
        else:
            largest_task(*sys.argv[1:])
