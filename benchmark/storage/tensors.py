"""safetensors files with a JSON header, and with the checksum that their format lacks."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import atomic_path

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


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_metadata(path: Path) -> dict[str, str]:
    if not is_safetensors(path):
        return {}
    try:
        with safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or incomplete: {first_line(error)}") from error


def write_described(path: Path, tensors: Mapping[str, Tensor], key: str, document: Mapping[str, Any]) -> None:
    """The metadata has the JSON `document` under `key`, with a checksum of itself and of the tensors."""
    from safetensors.torch import save_file

    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    sealed = {**document, "checksum": checksum(copies, json.dumps(document))}
    with atomic_path(path) as partial:
        save_file(copies, partial, {key: json.dumps(sealed)})


def is_as_written(tensors: Mapping[str, Tensor], document: Mapping[str, Any]) -> bool:
    unsealed = {key: value for key, value in document.items() if key != "checksum"}
    return bool(document.get("checksum") == checksum(tensors, json.dumps(unsealed)))
