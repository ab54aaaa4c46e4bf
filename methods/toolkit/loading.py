"""Getting pixels onto a device fast enough to keep it busy."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsbench.methods.toolkit.parallel import completed

# Small batches stay in a CPU's cache, which is faster; a GPU needs large ones.
_BATCH_PIXELS = {"cpu": 64 * 96 * 96, "other": 128 * 224 * 224}

_Item = TypeVar("_Item")


def batch_size(image_size: int, device: torch.device) -> int:
    return max(4, _BATCH_PIXELS.get(device.type, _BATCH_PIXELS["other"]) // max(image_size, 1) ** 2)


def to_unit_range(pixels: NDArray[np.uint8] | NDArray[np.float32] | Tensor, device: torch.device) -> Tensor:
    """Bytes become floats once they are on the device. Floats stay as they are."""
    values = moved(torch.as_tensor(pixels), device)
    return values if values.is_floating_point() else values.float().div_(255)


def from_shares(pixels: Tensor, device: torch.device) -> Tensor:
    """The same, of images of which each of torchrun's processes has made its share."""
    return to_unit_range(completed(moved(pixels, device)), device)


def moved(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a GPU's copy does not hold up the host."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def one_ahead(items: Iterable[_Item]) -> Iterator[_Item]:
    """The same items, each made in another thread while the one before it is in use."""
    source = iter(items)

    def next_or_empty() -> list[_Item]:
        return list(islice(source, 1))

    with ThreadPoolExecutor(1) as loader:
        coming = loader.submit(next_or_empty)
        while ready := coming.result():
            coming = loader.submit(next_or_empty)
            yield ready[0]
