"""The checkpoint format: a safetensors file whose header says how the weights were made."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from fsbench.config import ModelConfig
from fsbench.core.cache import cache_path, cached_json, digest, file_digest
from fsbench.core.device import FULL_PRECISION
from fsbench.core.errors import InputError, first_line
from fsbench.core.lineage import Source
from fsbench.datasets.fixed_set import FixedSetInfo
from fsbench.storage import upgrade
from fsbench.storage.tensors import is_as_written, read_metadata, write_described

if TYPE_CHECKING:
    from torch import Tensor


FORMAT_VERSION = 3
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
class CheckpointHeader:
    model: ModelConfig  # without its sources, since the file may be passed on
    ways: int | None  # None if the weights serve any number
    seed: int
    report: TrainingReport
    lineage: tuple[Source, ...] = field(repr=False)  # the backbone's included
    backbone_weights: str = ""  # their hash, at any image size
    encoder: str | None = None  # the architecture under `encoder.`, if it can serve as a backbone
    fixed_set: FixedSetInfo | None = None  # what a stripped model was adapted to


_ADAPTER = TypeAdapter(CheckpointHeader)


def write_checkpoint(path: Path, state: Mapping[str, Tensor], header: CheckpointHeader) -> None:
    write_described(
        path, state, _METADATA_KEY, {"version": FORMAT_VERSION, **_ADAPTER.dump_python(header, mode="json")}
    )


def cached_checkpoint(choices: dict[str, Any], *data: Any) -> Path:
    """Where the cache keeps the model that these training `choices` give on this `data`, or will."""
    own, *earlier = (
        cache_path("checkpoints", f"{digest(one, *data)}.safetensors")
        for one in (choices, *upgrade.earlier_training_choices(choices))
    )
    for path in () if own.exists() else earlier:
        with suppress(InputError):
            if path.exists() and (header := _described(path)) and header.model.precision == choices["precision"]:
                return path
    is_under_way = not (own.exists() or earlier[0].exists()) and training_folder(earlier[0]).exists()
    return earlier[0] if is_under_way else own


def training_folder(checkpoint: Path) -> Path:
    """It holds the snapshots of a cached model, until that is trained."""
    return cache_path("training", checkpoint.stem)


def read_verified_header(path: Path) -> CheckpointHeader:
    """Of a file that fsbench must have written. Its tensors are read again, even if it has not changed."""
    info = _described(path)
    if info is None or not _is_whole(path):
        raise _damaged(path)
    return info


def read_header(path: Path) -> CheckpointHeader | None:
    """None for a weights file that fsbench did not write. Each content is verified once, which needs torch."""
    info = _described(path)
    if info and not cached_json("digests", digest("whole", file_digest(path)), lambda: _is_whole(path)):
        raise InputError(f"{_damaged(path)} Copy it again, or train it again.")
    return info


def _is_whole(path: Path) -> bool:
    from safetensors.torch import load_file

    document = json.loads(read_metadata(path)[_METADATA_KEY])
    return not upgrade.has_checksum(document) or is_as_written(load_file(path), document)


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged: its content does not match its checksum.")


def _described(path: Path) -> CheckpointHeader | None:
    text = read_metadata(path).get(_METADATA_KEY)
    if text is None:
        return None
    try:
        document = json.loads(text)
        version = int(document["version"])
        if version <= FORMAT_VERSION:
            return _ADAPTER.validate_python(upgrade.checkpoint(document))
    except (ValidationError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"The description inside {path} is damaged: {first_line(error)}") from error
    raise InputError(f"{path} has checkpoint format {version}, from a newer fsbench. Upgrade fsbench.")
