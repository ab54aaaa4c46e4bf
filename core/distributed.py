"""The processes that `torchrun` starts. Outside `process_group`, the rank is 0 and the world size is 1."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

# The others wait while rank 0 fills the cache, or while another run holds the model's lock.
_TIMEOUT = timedelta(days=7)

_Value = TypeVar("_Value")
_in_group = False


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main_process() -> bool:
    """Whether this is the one process that prints the outcome and writes the user's files."""
    return not under_torchrun() or os.environ["RANK"] == "0"


@contextmanager
def process_group(device_type: str) -> Iterator[None]:
    """Inside the block, every process must make the same calls in the same order."""
    global _in_group
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo", timeout=_TIMEOUT)
        atexit.register(distributed.destroy_process_group)
    _in_group = True
    try:
        yield
        barrier()
    finally:
        _in_group = False


def barrier() -> None:
    if _in_group:
        from torch import distributed

        distributed.barrier()


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if _in_group else 1


def rank() -> int:
    return int(os.environ["RANK"]) if _in_group else 0


def broadcast(value: _Value) -> _Value:
    """Rank 0's `value`. Whatever decides the next calls must pass through here."""
    if not _in_group:
        return value
    from torch import distributed

    box = [value]
    distributed.broadcast_object_list(box, 0)
    return box[0]
