"""Checksums for safetensors files, which have none of their own."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> int:
    """The CRC-32 of `text`, and of each tensor's name, type, shape and values."""
    import torch

    running = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        running = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), running)
        if tensor.numel():
            values = tensor.contiguous().as_strided([tensor.numel()], [1])
            running = zlib.crc32(values.view(torch.uint8).numpy().data, running)
    return running
