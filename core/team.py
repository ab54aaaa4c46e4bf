"""The processes that `torchrun` starts for one training run. Alone, a process is the leader of a team of one."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

# The others wait while the leader fills the cache, or while another run holds the model's lock.
_PATIENCE = timedelta(days=7)

_Value = TypeVar("_Value")
_joined = False


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def speaks_for_all() -> bool:
    """Whether this is the one process that prints the outcome and writes the user's files."""
    return not under_torchrun() or os.environ["RANK"] == "0"


@contextmanager
def joined(device_type: str) -> Iterator[None]:
    """Inside the block, every process must make the same calls in the same order."""
    global _joined
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(distributed.destroy_process_group)
    _joined = True
    try:
        yield
        wait_for_all()
    finally:
        _joined = False


def wait_for_all() -> None:
    if _joined:
        from torch import distributed

        distributed.barrier()


def size() -> int:
    return int(os.environ["WORLD_SIZE"]) if _joined else 1


def rank() -> int:
    return int(os.environ["RANK"]) if _joined else 0


def leads() -> bool:
    return rank() == 0


def from_leader(value: _Value) -> _Value:
    """The leader's `value`. Whatever decides the next calls must pass through here."""
    if not _joined:
        return value
    from torch import distributed

    box = [value]
    distributed.broadcast_object_list(box, 0)
    return box[0]
