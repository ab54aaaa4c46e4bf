"""The classifier format: a safetensors file of embedded examples and any trained weights. See docs/formats.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from torch import Tensor

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import atomic_path, parse_json
from fsbench.methods.api.checksums import checksum
from fsbench.methods.api.weights import read_metadata
from fsbench.prediction.held_out import HeldOut

FORMAT, FORMAT_VERSION = "fsbench-classifier", 1


@dataclass(frozen=True)
class Recipe:
    """What makes its model again."""

    method: str
    method_version: str
    origin: str  # how an outside method that has no registered name was given; empty for any other
    preset: str
    settings: dict[str, Any]
    seed: int
    backbone: str | None
    backbone_digest: str
    weights_key: str | None
    preprocess: str | None
    image_size: int | None


@dataclass(frozen=True)
class Description:
    recipe: Recipe
    classes: tuple[str, ...]  # by label
    temperature: float | None
    held_out: HeldOut
    pixel_range: tuple[float, float] | None


_ADAPTER = TypeAdapter(Description)


def write_classifier(path: Path, description: Description, tensors: dict[str, Tensor]) -> None:
    document = {"version": FORMAT_VERSION, **_ADAPTER.dump_python(description, mode="json")}
    copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
    document["checksum"] = checksum(copies, json.dumps(document))
    with atomic_path(path) as partial:
        save_file(copies, partial, {FORMAT: json.dumps(document)})


def read_classifier(path: Path) -> tuple[Description, dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"The classifier {path} does not exist.")
    text = read_metadata(path).get(FORMAT)
    if text is None:
        raise InputError(
            f"{path} is not a classifier that `fsbench predict --save` wrote. A model goes to --checkpoint."
        )
    try:
        document = parse_json(text.encode())
        version = int(document["version"])
        if version <= FORMAT_VERSION:
            stored, tensors = document.pop("checksum"), load_file(path)
            if stored != checksum(tensors, json.dumps(document)):
                raise ValueError("its content does not match its checksum")
            return _ADAPTER.validate_python(document), tensors
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"The classifier {path} is damaged: {cause}. Copy or save it again.") from error
    raise InputError(f"{path} has classifier format {version}, from a newer fsbench. Upgrade fsbench.")
