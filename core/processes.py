"""Processes and cores."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def in_new_process(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """It starts afresh, and inherits neither memory nor the state of any module."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def usable_cores() -> int:
    """Those that the scheduler, such as Slurm, lets this process run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
