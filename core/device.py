"""Choosing and describing the device. torch loads only when a choice has to be made."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fsbench.core import distributed
from fsbench.core.errors import InputError
from fsbench.core.names import choose

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PRECISIONS = FULL_PRECISION, MIXED_PRECISION = "float32", "bfloat16"
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's

_precision: str | None = None  # no context variable, since a GPU's backward pass has threads of its own


def check_device_name(name: str) -> str:
    spelled = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", spelled):
        raise InputError(f"Unknown device '{name}'. Choose auto, cpu, cuda, cuda:N or mps.")
    return spelled


def usable_gpus() -> list[int]:
    """Those that CUDA can start, and that this build of torch has kernels for."""
    import torch

    if not torch.cuda.is_available():
        return []
    built = [match for name in torch.cuda.get_arch_list() if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))]

    def has_kernels(major: int, minor: int) -> bool:
        """A binary serves its own generation, and `compute` code is compiled for any later one."""
        older = [match for match in built if (int(match[2]), int(match[3])) <= (major, minor)]
        return not built or any(match[1] == "compute" or int(match[2]) == major for match in older)

    return [gpu for gpu in range(torch.cuda.device_count()) if has_kernels(*torch.cuda.get_device_capability(gpu))]


def select_device(name: str) -> torch.device:
    import torch

    if name == "auto":
        gpus = usable_gpus()
        name = "cpu" if not gpus else f"cuda:{gpus[0]}" if gpus[0] else "cuda"
    if name == "cuda" and distributed.under_torchrun():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = torch.device(name)
    present = {
        "cpu": True,
        "cuda": (device.index or 0) < torch.cuda.device_count(),
        "mps": torch.backends.mps.is_available(),
    }
    if not present[device.type]:
        raise InputError(f"torch finds no device '{name}' on this machine. Use --device auto or cpu.")
    if device.type == "cuda" and (device.index or 0) not in usable_gpus():
        raise InputError(
            f"torch {torch.__version__} cannot run on '{name}': the driver is too old for it, or it has no kernels for "
            "that GPU. Install a build of torch that suits them, or use --device cpu."
        )
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def devices_in_turn(name: str, count: int) -> list[str]:
    """A device for each of `count` processes. Unless `name` says which GPU, they take the GPUs in turn."""
    gpus = usable_gpus() if name in ("auto", "cuda") else []
    return [f"cuda:{gpus[number % len(gpus)]}" if gpus else name for number in range(count)]


def chosen_precision() -> str | None:
    chosen = os.environ.get("FSBENCH_PRECISION")
    return choose("FSBENCH_PRECISION", chosen, PRECISIONS) if chosen else None


def default_precision(name: str) -> str:
    """GPUs from before bfloat16 stay in float32, since float16 can overflow. A cluster's unseen GPU counts as new."""
    may_have_gpu = "torch" in sys.modules or shutil.which("nvidia-smi") or any(Path(p).exists() for p in _GPU_DRIVERS)
    if may_have_gpu and name.startswith(("auto", "cuda")):
        import torch

        gpus = usable_gpus()
        if (number := min(gpus, default=0) if name == "auto" else int(name.partition(":")[2] or 0)) in gpus:
            return MIXED_PRECISION if torch.cuda.get_device_capability(number) >= (8, 0) else FULL_PRECISION
    return MIXED_PRECISION if name.startswith("cuda") else FULL_PRECISION


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """In float32 a GPU does not take TF32, whose 10 bits would give other features than a CPU's under their key."""
    global _precision
    torch = sys.modules.get("torch")
    switches = [torch.backends.cudnn, torch.backends.cuda.matmul] if torch and precision == FULL_PRECISION else []
    switched = [switch for switch in switches if _precision != precision and switch.allow_tf32]
    before, _precision = _precision, precision
    for switch in switched:
        switch.allow_tf32 = False
    try:
        yield
    finally:
        _precision = before
        for switch in switched:
            switch.allow_tf32 = True


def precision_on(device: torch.device) -> str:
    """The running model's precision. Outside a model, FSBENCH_PRECISION or the device's default."""
    return _precision or chosen_precision() or default_precision(str(device))


def in_mixed_precision(network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`network(*inputs)`. The result is float32, since scores in bfloat16 would often tie."""
    import torch

    device = inputs[0].device
    if precision_on(device) == FULL_PRECISION:
        return network(*inputs)
    with torch.autocast(device.type, torch.bfloat16):
        return network(*inputs).float()


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """On easy classes the gradients fall below 1e-38, where Intel CPUs compute several times more slowly."""
    import torch

    before = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """GPU kernels may sum in any order. In the block they do not, where an operation has a deterministic one."""
    import torch

    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if device.type != "cpu":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # what cuBLAS needs for it
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        if device.type != "cpu":
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def describe_hardware(device: torch.device) -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    kind = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else device.type
    return f"{platform.machine()} {kind}, {torch.get_num_threads()} of {os.cpu_count()} cores"


def clock_on(device: torch.device) -> float:
    """Seconds, read once the device has done the work that it was given."""
    import torch

    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
