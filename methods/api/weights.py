"""Reading weight files safely, and loading them with nothing left over or left out."""

from __future__ import annotations

import argparse
import collections
import pathlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fsbench.core.cache import cached_json, digest, file_digest
from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.datasets.resizing import Resizing
from fsbench.methods.api.backbone import Normalisation
from fsbench.storage.tensors import is_safetensors

if TYPE_CHECKING:
    from torch import Tensor, nn

Shapes = dict[str, list[int]]
_DEEPEST_WRAPPER = 3
_NOT_A_NETWORK = re.compile(r"optim|^opt$|sched|scaler", re.IGNORECASE)


@dataclass(frozen=True)
class ForeignLayout:
    """How to read a state dict that fsbench did not write.

    Keys under `prefix` are the method's, with `rename` in its place; they imply `settings` and `ways`.
    """

    prefix: str = ""
    rename: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    ways: int | None = None
    image_size: int | None = None
    backbone_prefix: str | None = None
    ignored: tuple[str, ...] = ()
    translate: Callable[[str], str | None] = str  # a further renaming; None drops the key
    is_whole_model: bool = False  # so that no backbone is needed
    absent: tuple[str, ...] = ()  # prefixes of the method's keys that the file need not have
    backbone: str | None = None  # the one that it was published for, if it holds none
    is_native: bool = False  # whether its authors tested with `--preprocess native`, which is then the default
    resizing: Resizing | None = None  # the authors' resizing, for a method with no backbone
    unaccounted: tuple[str, ...] = ()  # those of the ignored keys that are no known head
    unknown: tuple[str, ...] = ()  # settings that its weights do not show, and that the user must give
    # The settings for each normalisation that its authors use, if the file does not show which is its own.
    normalisations: Mapping[Normalisation, Mapping[str, Any]] = field(default_factory=dict)

    def own_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = {key: value for key, value in under(self.prefix, state).items() if not key.startswith(self.ignored)}
        return {name: value for key, value in own.items() if (name := self.translate(self.rename + key))}


def read_weights(path: Path, wrapper: str = "") -> dict[str, Tensor]:
    """The tensors of a safetensors file or a torch file, under one of the `wrappers` that it has."""
    return _state_dicts(path)[wrapper]


def wrappers(path: Path) -> dict[str, Shapes]:
    """The state dicts in a file, by the keys that lead to them, as in "teacher"; "" is the file's top level.

    Cached, so that a run with nothing left to compute need not load torch.
    """

    def read() -> dict[str, Shapes]:
        found = _state_dicts(path).items()
        return {wrapper: {key: list(tensor.shape) for key, tensor in state.items()} for wrapper, state in found}

    return dict(cached_json("shapes", digest("by wrapper", file_digest(path)), read))


def _state_dicts(path: Path) -> dict[str, dict[str, Tensor]]:
    import torch

    def within(stored: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        if isinstance(stored, Mapping) and len(keys) <= _DEEPEST_WRAPPER:
            if tensors := {str(key): value for key, value in stored.items() if isinstance(value, torch.Tensor)}:
                yield ".".join(keys), tensors
            for key, value in stored.items():
                if isinstance(key, str) and not _NOT_A_NETWORK.search(key):
                    yield from within(value, (*keys, key))

    found = dict(within(_load(path), ()))
    if not found:
        raise InputError(f"{path} holds no state dict.")
    return found


def _load(path: Path) -> Any:
    """No code in the file is run."""
    import torch
    from safetensors.torch import load_file

    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_harmless()):
            return load_file(path) if is_safetensors(path) else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # the unpickler can raise nearly anything on a damaged file
        named = re.search(r"GLOBAL ([\w.]+)|got <class '([\w.]+)'>", str(error))
        cause = "it is damaged, or it is no weights file"
        if named:
            cause = f"it holds the Python object {named[1] or named[2]}, which is not loaded because that can run code"
        elif "TorchScript" in str(error):
            cause = "it is a TorchScript program, which is not loaded because it can run code"
        raise InputError(
            f"{path} is not a file of plain tensors: {cause}. "
            "Save its state dict alone, with safetensors or torch.save."
        ) from error


def _harmless() -> list[Any]:
    """What training scripts store beside their weights, and torch's allow-list lacks. These only hold data."""
    import torch

    numpy_makers = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.zeros(0).__reduce__()[0]}
    found: list[Any] = [argparse.Namespace, collections.defaultdict, np.dtype, np.ndarray]
    found += [dict, list, int, float, *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"}]
    # Python 3.13 moved the paths, and each system has only its own kind.
    kinds = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
    found += [(pathlib.PurePath, f"{module}.{kind}") for module in ("pathlib", "pathlib._local") for kind in kinds]
    # Lightning's own classes, as in the files of SimCLR and SwAV that the CAMeLU paper uses, become plain dicts.
    classes = ("utilities.parsing.AttributeDict", "callbacks.model_checkpoint.ModelCheckpoint")
    found += [(dict, f"pytorch_lightning.{name}") for name in classes]
    # NumPy 2 renamed the module.
    found += [
        (make, f"numpy.{core}.multiarray.{name}") for name, make in numpy_makers.items() for core in ("core", "_core")
    ]
    # Leaving the block would remove one that the user's program had allowed itself.
    return [entry for entry in found if entry not in torch.serialization.get_safe_globals()]


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_exactly(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    from torch.nn.parameter import is_lazy

    expected = module.state_dict()
    missing = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
    if missing:
        raise InputError(f"it lacks the key {some(missing)}")
    unexpected = [key for key in state if key not in expected]
    if unexpected:
        raise InputError(f"it has the unexpected key {some(unexpected)}")
    for key, value in state.items():
        if not is_lazy(expected[key]) and value.shape != expected[key].shape:
            raise InputError(f"its {key} has shape {list(value.shape)}, not {list(expected[key].shape)}")
    module.load_state_dict({**expected, **state})
