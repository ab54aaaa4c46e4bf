"""The checkpoint format: a safetensors file whose metadata says how the weights were made."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from fsbench.core.cache import cached_json, digest, file_digest
from fsbench.core.device import FULL_PRECISION
from fsbench.core.errors import InputError, first_line
from fsbench.core.lineage import Source
from fsbench.datasets.fixed_set import FixedSetInfo
from fsbench.datasets.resizing import SQUASH, Resizing
from fsbench.methods.api.checksums import is_as_written, write_described
from fsbench.methods.api.weights import read_metadata, under

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2
_METADATA_KEY = "fsbench"


@dataclass(frozen=True)
class TrainingReport:
    seconds: float
    hardware: str
    selected_on: str = ""  # the labelled validation data that the method consulted
    classes_left_out: tuple[str, ...] = ()  # too small for a task
    curve: tuple[tuple[int, float], ...] = ()  # (step, validation accuracy)
    precision: str = FULL_PRECISION
    processes: int = 1


@dataclass(frozen=True)
class CheckpointInfo:
    method: str
    method_version: str
    preset: str
    settings: dict[str, Any]
    ways: int | None  # None if the weights serve any number
    image_size: int
    seed: int
    train_on: tuple[str, ...]
    report: TrainingReport
    lineage: tuple[Source, ...] = field(repr=False)  # the backbone's included
    replaced: dict[str, Any] = field(default_factory=dict)  # the preset's own value of each changed setting
    backbone: str = ""
    backbone_digest: str = ""
    encoder: str | None = None  # the architecture under `encoder.`, if it can serve as a backbone
    fixed_set: FixedSetInfo | None = None  # what a stripped model was adapted to
    # Version 2 has these, of the frozen backbone.
    preprocess: str = SQUASH
    weights_key: str = ""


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

    def own_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = {key: value for key, value in under(self.prefix, state).items() if not key.startswith(self.ignored)}
        return {name: value for key, value in own.items() if (name := self.translate(self.rename + key))}


_ADAPTER = TypeAdapter(CheckpointInfo)


def write_checkpoint(path: Path, state: Mapping[str, Tensor], info: CheckpointInfo) -> None:
    # Release 1 can read version 1, but would overlook what version 2 adds.
    version = 1 if (info.preprocess, info.weights_key) == (SQUASH, "") else FORMAT_VERSION
    write_described(path, state, _METADATA_KEY, {"version": version, **_ADAPTER.dump_python(info, mode="json")})


def read_verified_info(path: Path) -> CheckpointInfo:
    """Of a file that fsbench must have written. Its tensors are read again, even if it has not changed."""
    info = _described(path)
    if info is None or not _is_whole(path):
        raise _damaged(path)
    return info


def read_info(path: Path) -> CheckpointInfo | None:
    """None for a weights file that fsbench did not write. Each content is verified once, which needs torch."""
    info = _described(path)
    if info and not cached_json("digests", digest("whole", file_digest(path)), lambda: _is_whole(path)):
        raise InputError(f"{_damaged(path)} Copy it again, or train it again.")
    return info


def _is_whole(path: Path) -> bool:
    """A file with no checksum passes: release 1 stored none, and training again could take days."""
    from safetensors.torch import load_file

    document = json.loads(read_metadata(path)[_METADATA_KEY])
    return "checksum" not in document or is_as_written(load_file(path), document)


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged: its content does not match its checksum.")


def _described(path: Path) -> CheckpointInfo | None:
    text = read_metadata(path).get(_METADATA_KEY)
    if text is None:
        return None
    try:
        document = json.loads(text)
        version = int(document["version"])
        if version <= FORMAT_VERSION:
            return _ADAPTER.validate_python(document)
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"The description inside {path} is damaged: {first_line(error)}") from error
    raise InputError(f"{path} has checkpoint format {version}, from a newer fsbench. Upgrade fsbench.")
