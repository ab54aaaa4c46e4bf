"""What a model has seen, in a form that can be stored and compared with a test set."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Source:
    """One body of data that shaped a model.

    `role` says how, such as "meta-training". Class names are comparable within one `vocabulary`,
    such as "wordnet"; None means that the data is undeclared. `packed_images` holds the content
    ids of the images where they are known, and `packed_thumbnails` shows some or all of its `files`.
    """

    role: str
    dataset: str
    vocabulary: str | None = None
    classes: tuple[str, ...] = ()
    packed_images: str = ""
    packed_thumbnails: str = ""
    files: int = 0

    @property
    def image_ids(self) -> NDArray[np.uint64]:
        return np.frombuffer(base64.b64decode(self.packed_images), dtype="<u8")

    def thumbnails(self, side: int) -> NDArray[np.uint8]:
        return np.frombuffer(base64.b64decode(self.packed_thumbnails), dtype=np.uint8).reshape(-1, side, side)


Lineage = tuple[Source, ...]


def undeclared(role: str, what: str = "undeclared data") -> Source:
    return Source(role, what)


def pack_image_ids(ids: NDArray[np.uint64]) -> str:
    return pack(np.unique(ids).astype("<u8"))


def pack(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()
