"""Getting pixels onto a device fast enough to keep it busy."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Small batches stay in a CPU's cache, which is faster; a GPU needs large ones.
_BATCH_PIXELS = {"cpu": 32 * 96 * 96, "other": 128 * 224 * 224}

_Item = TypeVar("_Item")


def batch_size(image_size: int, device: torch.device) -> int:
    return max(4, _BATCH_PIXELS.get(device.type, _BATCH_PIXELS["other"]) // max(image_size, 1) ** 2)


def to_unit_range(pixels: NDArray[np.uint8] | NDArray[np.float32] | Tensor, device: torch.device) -> Tensor:
    """Bytes cross to a GPU from pinned memory, and become floats there. Floats stay as they are."""
    values = torch.as_tensor(pixels)
    if values.is_floating_point():
        return values.to(device)
    if device.type == "cuda" and values.is_cpu:
        values = values.pin_memory().to(device, non_blocking=True)
    return values.to(device).float().div_(255)


def one_ahead(items: Iterable[_Item]) -> Iterator[_Item]:
    """The same items, each made in another thread while the one before it is in use."""
    source = iter(items)

    def next_or_none() -> list[_Item]:
        return list(islice(source, 1))

    with ThreadPoolExecutor(1) as loader:
        coming = loader.submit(next_or_none)
        while ready := coming.result():
            coming = loader.submit(next_or_none)
            yield ready[0]
