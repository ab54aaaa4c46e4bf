"""Reading weight files safely, and loading them with nothing left over or left out."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from fsbench.core.cache import cached_json, file_digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.names import some

if TYPE_CHECKING:
    from torch import Tensor, nn

# Training scripts save their state dict under one of these, beside the optimiser's.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "student")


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


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file or a torch file. No code in the file is run."""
    import torch
    from safetensors.torch import load_file

    try:
        with warnings.catch_warnings(action="ignore"):
            stored = load_file(path) if is_safetensors(path) else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # the unpickler can raise nearly anything on a damaged file
        raise InputError(
            f"{path} is not a file of plain tensors: it is damaged, or it holds Python objects, which are not "
            "loaded because they can run code. Save its state dict alone, with safetensors or torch.save."
        ) from error
    for key in _WRAPPERS:
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    entries = stored.items() if isinstance(stored, Mapping) else ()
    tensors = {str(key): value for key, value in entries if isinstance(value, torch.Tensor)}
    if not tensors:
        raise InputError(f"{path} holds no state dict.")
    return tensors


def weight_shapes(path: Path) -> dict[str, list[int]]:
    """Cached, so that a run with nothing left to compute need not load torch."""

    def read() -> dict[str, list[int]]:
        return {key: list(tensor.shape) for key, tensor in read_weights(path).items()}

    return dict(cached_json("shapes", file_digest(path), read))


def under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_exactly(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    expected = module.state_dict()
    missing = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
    if missing:
        raise InputError(f"it lacks the key {some(missing)}")
    unexpected = [key for key in state if key not in expected]
    if unexpected:
        raise InputError(f"it has the unexpected key {some(unexpected)}")
    for key, value in state.items():
        if value.shape != expected[key].shape:
            raise InputError(f"its {key} has shape {list(value.shape)}, not {list(expected[key].shape)}")
    module.load_state_dict({**expected, **state})
