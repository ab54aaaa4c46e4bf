"""What a model has seen, in a form that can be stored and compared with a test set."""

import base64
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Source:
    """One body of data that shaped a model.

    `role` says how, such as "meta-training". Class names are comparable within one `vocabulary`,
    such as "wordnet"; None means that the data is undeclared. `packed_images` holds the content
    ids of the images where they are known.
    """

    role: str
    dataset: str
    vocabulary: str | None = None
    classes: tuple[str, ...] = ()
    packed_images: str = ""

    @property
    def image_ids(self) -> NDArray[np.uint64]:
        return np.frombuffer(base64.b64decode(self.packed_images), dtype="<u8")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "classes": tuple(fields["classes"])})


Lineage = tuple[Source, ...]


def undeclared(role: str, what: str = "undeclared data") -> Source:
    return Source(role, what)


def pack_image_ids(ids: NDArray[np.uint64]) -> str:
    return base64.b64encode(np.unique(ids).astype("<u8").tobytes()).decode()


def lineage_to_json(lineage: Lineage) -> list[dict[str, Any]]:
    return [asdict(source) for source in lineage]


def lineage_from_json(sources: Iterable[dict[str, Any]]) -> Lineage:
    return tuple(Source.from_json(fields) for fields in sources)
