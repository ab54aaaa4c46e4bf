"""The fixed images that drive feature adaptation under the AZS protocols."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.names import canonical
from fsbench.core.seeds import counter_hash, derive_seed, draw_distinct
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.images import Images, resized_by
from fsbench.datasets.resizing import SQUASHING, Resizing

NOISE = "noise"
_STREAM = derive_seed("fixed set")


def is_noise(spec: object) -> bool:
    return isinstance(spec, str) and canonical(spec) == NOISE


@dataclass(frozen=True)
class FixedSetInfo:
    """What results and stripped models record. Image ids are in hexadecimal; noise has no ids and no split."""

    source: str
    split: str
    seed: int
    size: int
    image_ids: tuple[str, ...]

    @property
    def digest(self) -> str:
        return digest(self.image_ids or (NOISE, self.seed, self.size))[:16]

    @property
    def ids(self) -> NDArray[np.uint64]:
        return np.array([int(text, 16) for text in self.image_ids], dtype=np.uint64)


@dataclass(frozen=True, eq=False)
class FixedSet:
    """`images` is None for noise, and for the set that a stripped model was made with."""

    info: FixedSetInfo
    images: Images | None = None
    dataset: Dataset | None = None  # the one that it was drawn from

    @classmethod
    def of(cls, images: Images, source: str, split: str, seed: int) -> Self:
        ids = tuple(f"{image_id:016x}" for image_id in images.ids.tolist())
        return cls(FixedSetInfo(source, split, seed, len(images), ids), images)

    @classmethod
    def draw(cls, dataset: Dataset, size: int, seed: int) -> Self:
        """From the train classes, or else the val classes; from test classes only if there are no others."""
        names = [name for name in dataset.split_names if name != "test"] or ["test"]
        split = next((dataset.split(name) for name in names if len(dataset.split(name).data) >= size), None)
        if split is None:
            raise InputError(
                f"A fixed set needs {size} images, but {dataset.split(names[0])} has "
                f"{len(dataset.split(names[0]).data)}. Lower --fixed-size."
            )
        pool = split.data.images.in_content_order()
        chosen = draw_distinct(counter_hash(seed, _STREAM, np.arange(size)), len(pool))
        return replace(cls.of(pool.select(chosen), dataset.name, split.name, seed), dataset=dataset)

    @classmethod
    def noise(cls, size: int, seed: int) -> Self:
        return cls(FixedSetInfo(NOISE, "", seed, size, ()))

    @property
    def is_at_hand(self) -> bool:
        return self.images is not None or not self.info.image_ids

    def pixels(self, side: int, resizing: Resizing = SQUASHING) -> NDArray[np.uint8]:
        """[size,3,side,side]. Noise is uniform, and drawn at this side so that no resizing smooths it."""
        if self.images is not None:
            return resized_by(self.images, resizing).pixels(np.arange(len(self.images)), side)
        assert self.is_at_hand
        bits = counter_hash(self.info.seed, _STREAM, np.arange(self.info.size)[:, None], np.arange(3 * side**2))
        return (bits >> np.uint64(56)).astype(np.uint8).reshape(-1, 3, side, side)
