"""The classifier format: a safetensors file of embedded examples and any trained weights. See docs/formats.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.torch import load_file
from torch import Tensor

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.methods.api.checksums import is_as_written, write_described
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
    write_described(
        path, tensors, FORMAT, {"version": FORMAT_VERSION, **_ADAPTER.dump_python(description, mode="json")}
    )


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
            tensors = load_file(path)
            if not is_as_written(tensors, document):
                raise ValueError("its content does not match its checksum")
            return _ADAPTER.validate_python(document), tensors
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"The classifier {path} is damaged: {cause}. Copy or save it again.") from error
    raise InputError(f"{path} has classifier format {version}, from a newer fsbench. Upgrade fsbench.")
