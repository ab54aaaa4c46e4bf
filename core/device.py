"""Choosing and describing the device. torch loads only when a choice has to be made."""

from __future__ import annotations

import os
import platform
import re
from typing import TYPE_CHECKING

from fsbench.core.errors import InputError

if TYPE_CHECKING:
    import torch


def check_device_name(name: str) -> str:
    spelled = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", spelled):
        raise InputError(f"Unknown device '{name}'. Choose auto, cpu, cuda, cuda:N or mps.")
    return spelled


def select_device(name: str) -> torch.device:
    import torch

    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    present = {
        "cpu": True,
        "cuda": (device.index or 0) < torch.cuda.device_count(),
        "mps": torch.backends.mps.is_available(),
    }
    if not present[device.type]:
        raise InputError(f"torch finds no device '{name}' on this machine. Use --device auto or cpu.")
    return device


def describe_hardware(device: torch.device) -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    kind = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else device.type
    return f"{platform.machine()} {kind}, {torch.get_num_threads()} of {os.cpu_count()} cores"
