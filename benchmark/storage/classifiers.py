"""The classifier format: a safetensors file of embedded examples and any trained weights."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from safetensors.torch import load_file
from torch import Tensor

from fsbench.config import ModelConfig
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.storage import upgrade
from fsbench.storage.tensors import is_as_written, read_metadata, write_described

FORMAT, FORMAT_VERSION = "fsbench-classifier", 2


@dataclass(frozen=True)
class HeldOut:
    """Of every example but those that are alone in their class."""

    is_right: tuple[bool, ...]
    likeness: tuple[float, ...]
    one_at_a_time: bool

    @property
    def accuracy(self) -> float | None:
        return 100 * sum(self.is_right) / len(self.is_right) if self.is_right else None

    def threshold(self, share: float) -> float:
        """The likeness that this share of the examples fall below, to the nearest example."""
        return float(np.quantile(self.likeness, share, method="hazen"))


@dataclass(frozen=True)
class ClassifierHeader:
    model: ModelConfig
    seed: int
    classes: tuple[str, ...]  # by label
    temperature: float | None
    held_out: HeldOut
    pixel_range: tuple[float, float] | None
    words: tuple[str, ...] = ()  # the classes' names as a method that reads them gets them


_ADAPTER = TypeAdapter(ClassifierHeader)


def write_classifier(path: Path, header: ClassifierHeader, tensors: dict[str, Tensor]) -> None:
    write_described(path, tensors, FORMAT, {"version": FORMAT_VERSION, **_ADAPTER.dump_python(header, mode="json")})


def read_classifier(path: Path) -> tuple[ClassifierHeader, dict[str, Tensor]]:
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
            return _ADAPTER.validate_python(upgrade.classifier(document)), tensors
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"The classifier {path} is damaged: {cause}. Copy or save it again.") from error
    raise InputError(f"{path} has classifier format {version}, from a newer fsbench. Upgrade fsbench.")
