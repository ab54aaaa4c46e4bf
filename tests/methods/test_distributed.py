"""Two CPU processes under torchrun against one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import fsbench
from fsbench.storage.checkpoints import read_header

pytestmark = pytest.mark.sweep

# Adam's first steps are nearly signs, which magnify rounding, so the gradients are what is compared.
TRAINING = """
import contextlib, json, multiprocessing, sys, torch, fsbench
from fsbench.core import distributed
from fsbench.methods.toolkit.parallel import shared_steps
from fsbench.methods.builtin.from_scratch import DividedEncoder
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.builtin.camelu import MixedTasks

cases, folder = json.loads(sys.argv[1]), sys.argv[2]
step = torch.optim.Adam.step

def record(optimiser):
    grads = [weights.grad for group in optimiser.param_groups for weights in group["params"]]
    gradients.append(torch.cat([grad.flatten() for grad in grads if grad is not None]))
    step(optimiser)
    global made_in_training
    made_in_training = made.value

def count(module, inputs):
    if module.training and isinstance(module, (torch.nn.Conv2d, torch.nn.LayerNorm)):
        seen.append(inputs[0].numel())

def counted(make):
    def counting(*arguments):
        images = make(*arguments)
        made.value += images.numel()
        return images

    return counting

made = multiprocessing.Value("q")
PixelSource.read, MixedTasks._bytes = counted(PixelSource.read), counted(MixedTasks._bytes)
torch.optim.Adam.step = record
torch.nn.modules.module.register_module_forward_pre_hook(count)
for name, (method, settings) in cases.items():
    gradients, seen, made.value = [], [], 0
    settings = {"steps": 2, "learning_rate": 1e-8, "warmup_steps": 0} | settings
    options = {"preset": "smoke", "dataset": "glyphs", "episodes": 4, "shots": 1, "no_control": True}
    fsbench.run(method, set=settings, results=folder, workers=int(distributed.under_torchrun()), **options)
    if distributed.is_main_process():
        torch.save((gradients, sum(seen), made_in_training), f"{folder}/{name}.pt")

torch.manual_seed(0)
encoder, images = DividedEncoder("conv4", 16).double(), torch.rand(7, 3, 16, 16).double()
with distributed.process_group("cpu") if distributed.under_torchrun() else contextlib.nullcontext():
    loss_at = shared_steps(encoder, lambda step: torch.pdist(encoder(images)).sum())
    loss_at(0).backward()
if distributed.is_main_process():
    torch.save([*(weights.grad for weights in encoder.parameters()), *encoder.buffers()], f"{folder}/double.pt")
"""
CASES = {
    "tasks": ("caml", {"bank_images": 32, "tasks_per_step": 5}),
    "queries": (
        "camelu",
        {"bank_images": 0, "standardise_features": False, "tasks_per_step": 1, "queries_per_task": 5},
    ),
    "second-order": ("maml", {"tasks_per_step": 3}),
    "batch-norm": ("protonet", {}),
    "queue": ("psco", {"batch_size": 15}),
    "accumulated": ("cnaps", {"tasks_per_step": 4}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    (folder / "train.py").write_text(TRAINING)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for name, launcher in (("one", []), ("two", torchrun)):
        environment = os.environ | {"FSBENCH_CACHE": str(folder / f"cache-{name}"), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *launcher, "train.py", json.dumps(CASES), name]
        finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
        assert finished.returncode == 0, finished.stderr[-4000:]
    return folder


@pytest.mark.slow
def test_two_processes_divide_the_work_and_take_the_gradients_of_one(runs):
    # One test, since each of pytest's processes would start the runs again.
    in_double = [torch.load(runs / run / "double.pt") for run in ("one", "two")]
    torch.testing.assert_close(*in_double, atol=1e-10, rtol=1e-10)

    # In float32, rounding changes which value a few max-pools pick.
    for name in CASES:
        alone, all_values, all_images = torch.load(runs / "one" / f"{name}.pt")
        together, own_values, own_images = torch.load(runs / "two" / f"{name}.pt")
        assert name == "tasks" or 0 < own_images < 0.7 * all_images, name  # a bank has none
        assert len(alone) == len(together) == 2
        for expected, found in zip(alone, together, strict=True):
            assert (found - expected).norm() < 1e-2 * expected.norm(), name
        assert name == "second-order" or own_values < 0.7 * all_values, name  # vmap hides the number of tasks

    one, two = (fsbench.load_results(runs / run, level="query").drop(columns="confidence") for run in ("one", "two"))
    trained_alike = one["method"] != "cnaps"
    assert one[trained_alike].equals(two[trained_alike])

    for path in (runs / "cache-one" / "checkpoints").glob("*.safetensors"):
        other = runs / "cache-two" / "checkpoints" / path.name
        assert (read_header(path).report.processes, read_header(other).report.processes) == (1, 2)
        if read_header(path).model.method != "cnaps":  # its set encoder's running statistics are the leader's
            torch.testing.assert_close(load_file(other), load_file(path), atol=1e-5, rtol=1e-4)
