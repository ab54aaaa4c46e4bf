"""The feature cache: each distinct image is embedded once."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fsbench.core.cache import cache_path, lock
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path
from fsbench.core.progress import progress
from fsbench.datasets.images import Images

Embed = Callable[[Tensor], Tensor]

_SHARD_IMAGES = 2048
# Small batches stay in a CPU's cache, which is faster; a GPU needs large ones.
_BATCH_PIXELS = {"cpu": 32 * 96 * 96, "other": 128 * 224 * 224}


def to_unit_range(pixels: NDArray[np.uint8] | Tensor, device: torch.device) -> Tensor:
    return torch.as_tensor(pixels, device=device).float().div_(255)


def batch_size(image_size: int, device: torch.device) -> int:
    return max(4, _BATCH_PIXELS.get(device.type, _BATCH_PIXELS["other"]) // image_size**2)


@torch.no_grad()
def embed_in_batches(embed: Embed, images: Tensor) -> Tensor:
    """images [B,3,H,W] -> features [B,...]."""
    features = torch.cat([embed(batch) for batch in images.split(batch_size(images.shape[-1], images.device))])
    if len(features) != len(images):
        raise InputError(f"embed returned {len(features)} rows for {len(images)} images.")
    return features


def embed_images(
    embed: Embed, images: Images, positions: NDArray[np.int64], size: int, device: torch.device, key: str | None
) -> Tensor:
    """Features [P,...] on the CPU. `key` must name `embed` and `size` by content; None stores nothing."""
    ids, first, inverse = np.unique(images.ids[positions], return_index=True, return_inverse=True)
    distinct = positions[first]
    table: Tensor | None = None
    missing = np.ones(len(ids), dtype=bool)

    def enter(rows: NDArray[np.int64], features: Tensor) -> None:
        nonlocal table
        if table is None:
            table = features.new_empty((len(ids), *features.shape[1:]))
        table[rows] = features
        missing[rows] = False

    folder = cache_path("features", key or "unkeyed")
    with lock(folder) if key else nullcontext():
        for rows, features in _stored_features(folder, ids):
            enter(rows, features)
        pending = np.flatnonzero(missing)
        pending = pending[images.storage_order(distinct[pending])]
        step = batch_size(size, device)
        with progress(None, "Embedding", "images", total=len(pending)) as bar:
            for shard in np.split(pending, range(_SHARD_IMAGES, len(pending), _SHARD_IMAGES)):
                for start in range(0, len(shard), step):
                    rows = shard[start : start + step]
                    enter(
                        rows, embed_in_batches(embed, to_unit_range(images.pixels(distinct[rows], size), device)).cpu()
                    )
                    bar.update(len(rows))
                if key and len(shard) and table is not None:
                    _store(folder, ids[shard], table[shard])
    assert table is not None
    return table[inverse]


def cached_tensor(kind: str, key: str, compute: Callable[[], Tensor]) -> Tensor:
    return stored_tensor(cache_path(kind, f"{key}.safetensors"), compute)


def stored_tensor(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    """The tensor in `path`, computed and written first if the file is absent or damaged."""
    try:
        return load_file(path)["value"]
    except (FileNotFoundError, SafetensorError):
        value = compute().cpu().contiguous()
    with atomic_path(path) as partial:
        save_file({"value": value}, partial)
    return value


def _stored_features(folder: Path, ids: NDArray[np.uint64]) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
    """For each shard that has some of the sorted `ids`: their places in `ids`, and their features."""
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as shard:
                stored = shard.get_tensor("ids").numpy().view(np.uint64)
                rows = np.searchsorted(ids, stored).clip(max=len(ids) - 1)
                wanted = ids[rows] == stored
                if wanted.any():
                    yield rows[wanted], shard.get_tensor("features")[wanted]
        except SafetensorError:
            path.unlink()


def _store(folder: Path, ids: NDArray[np.uint64], features: Tensor) -> None:
    name = hashlib.sha256(ids.tobytes()).hexdigest()[:32]
    with atomic_path(folder / f"{name}.safetensors") as partial:
        save_file({"ids": torch.from_numpy(ids.view(np.int64)), "features": features.contiguous()}, partial)
