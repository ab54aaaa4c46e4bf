"""The feature cache, in which each distinct image is embedded once, and getting pixels onto the device for it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fsbench.core import distributed
from fsbench.core.cache import cache_path, digest, lock
from fsbench.core.device import FULL_PRECISION, precision_on
from fsbench.core.errors import InputError, NoMemoryError
from fsbench.core.files import atomic_path
from fsbench.core.log import logger, progress
from fsbench.core.processes import lacks_memory, pieces
from fsbench.datasets.images import Images, feature_width, inputs_of, resized_by, storage_order
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.toolkit.parallel import completed
from fsbench.storage.tensors import checksum

Embed = Callable[[Tensor], Tensor]
_SHARD_IMAGES = 2048
_CPU_BATCHES_DECODED_TOGETHER = 8
_SCATTERED_BYTES = 256 * 2**20
_CACHE_VERSION = 3
# Small batches stay in a CPU's cache, which is faster; a GPU needs large ones.
_BATCH_PIXELS = {"cpu": 64 * 96 * 96, "other": 128 * 224 * 224}
_lowered: dict[int, int] = {}  # a GPU's batch for each image size, where the usual one did not fit
_Item = TypeVar("_Item")


@torch.no_grad()
def embed_in_batches(embed: Embed, images: Tensor) -> Tensor:
    """images [B,3,H,W] -> features [B,...]. Where a GPU's memory runs out, the batch is halved, and stays so."""
    size, parts, done = images.shape[-1] if images.ndim > 2 else 0, list[Tensor](), 0
    while done < len(images) or not parts:
        batch = images[done : done + batch_size(size, images.device)]
        try:
            parts.append(embed(batch))
            done += len(batch)
        except (NoMemoryError, RuntimeError) as error:
            if images.device.type == "cpu" or len(batch) < 2 or not lacks_memory(error):
                raise
            _lowered[size] = len(batch) // 2
            logger.info(f"The GPU's memory ran out. Embedding {_lowered[size]} images at a time.")
    features = torch.cat(parts)
    if len(features) != len(images):
        raise InputError(f"embed returned {len(features)} rows for {len(images)} images.")
    return features


def embed_images(
    embed: Embed,
    images: Images,
    positions: NDArray[np.int64],
    size: int,
    device: torch.device,
    key: str | None,
    *,
    by_storage: bool = False,
) -> Tensor:
    """Features [P,...] on the CPU. `key` must name `embed`, `size` and the resizing by content; None stores nothing.

    Batches are in the order of content ids, which says nothing of classes. `by_storage` reads faster, but groups
    the images by class, so it is only for an `embed` that no method has a hand in.
    """
    key = None if feature_width(images) else key  # they are at hand already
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

    folder = cache_path("features", key_on(device, digest(key, _CACHE_VERSION)))
    # Other sets of images are not held up: their shards have other names.
    with lock(folder.with_name(digest(folder.name, images.digest)), "embedding these images") if key else nullcontext():
        for rows, features in _stored_features(folder, ids):
            enter(rows, features)
        pending = np.flatnonzero(missing)
        if by_storage:
            pending = pending[storage_order(images, distinct[pending])]
        with progress(None, "Embedding", "images", total=len(pending)) as bar:
            for shard in pieces(pending, _SHARD_IMAGES):
                parts = []
                for batch in _batches(images, distinct[shard], size, device, by_storage):
                    parts.append(embed_in_batches(embed, batch).cpu())
                    bar.update(len(batch))
                features = torch.cat(parts)
                enter(shard, features)
                if key:
                    _store(folder, ids[shard], features)
    assert table is not None
    return table[inverse]


def backbone_features(backbone: Backbone, images: Images) -> Tensor:
    """Every image's features [len,D], on the CPU."""
    everything, device, key = np.arange(len(images)), torch.device(backbone.device), backbone.cache_key
    images = resized_by(images, backbone.resizing)
    return embed_images(backbone.embed, images, everything, backbone.image_size, device, key, by_storage=bool(key))


def key_on(device: torch.device, key: str) -> str:
    """Features computed in one precision never answer for the other."""
    precision = precision_on(device)
    return key if precision == FULL_PRECISION else digest(key, precision)


def cached_tensor(kind: str, key: str, compute: Callable[[], Tensor]) -> Tensor:
    path = cache_path(kind, f"{key}.safetensors")
    value = read_verified(path, "value")
    if value is None:
        value = compute().cpu().contiguous()
        write_verifiable(path, {"value": value})
    return value


def shared_tensor(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    """The tensor in `path`, computed if it is absent or damaged. Every process gets rank 0's."""
    value = distributed.broadcast(read_verified(path, "value"))
    if value is None:
        value = distributed.broadcast(compute().cpu().contiguous())
        if distributed.rank() == 0:
            write_verifiable(path, {"value": value})
    return value


def write_verifiable(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic_path(path) as partial:
        save_file(tensors, partial, {name: str(checksum({name: tensor})) for name, tensor in tensors.items()})


def read_verified(path: Path, name: str) -> Tensor | None:
    """None if the file is absent. A damaged one is removed."""
    try:
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            tensor, checksums = file.get_tensor(name), file.metadata()
            if checksums and checksums.get(name) == str(checksum({name: tensor})):
                return tensor
    except FileNotFoundError:
        return None
    logger.warning(f"The cached file {path} is damaged; computing it again.")
    path.unlink(missing_ok=True)
    return None


def _batches(
    images: Images, positions: NDArray[np.int64], size: int, device: torch.device, by_storage: bool
) -> Iterator[Tensor]:
    """An accelerator's next batch is decoded while it works. A CPU's cores do the one and then the other."""
    step, on_cpu = batch_size(size, device), device.type == "cpu"
    together = _CPU_BATCHES_DECODED_TOGETHER if on_cpu else 1
    if not by_storage:  # each piece is a pass through the files, so there are few
        together = max(together, _SCATTERED_BYTES // (3 * max(size, 1) ** 2 * step))
    parts = pieces(positions, step * together)
    decoded = (inputs_of(images, piece, size) for piece in parts)
    for pixels in decoded if on_cpu else one_ahead(decoded):
        for batch in torch.from_numpy(pixels).split(step):
            yield to_unit_range(batch, device)


def _stored_features(folder: Path, ids: NDArray[np.uint64]) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
    """For each shard that has some of the sorted `ids`: their places in `ids`, and their features."""
    for path in sorted(folder.glob("*.safetensors")):
        stored_ids = read_verified(path, "ids")
        if stored_ids is not None:
            stored = stored_ids.numpy().view(np.uint64)
            rows = np.searchsorted(ids, stored).clip(max=len(ids) - 1)
            wanted = ids[rows] == stored
            if wanted.any() and (features := read_verified(path, "features")) is not None:
                yield rows[wanted], features[wanted]


def _store(folder: Path, ids: NDArray[np.uint64], features: Tensor) -> None:
    name = hashlib.sha256(ids.tobytes()).hexdigest()[:32]
    tensors = {"ids": torch.from_numpy(ids.view(np.int64)), "features": features.contiguous()}
    write_verifiable(folder / f"{name}.safetensors", tensors)


def batch_size(image_size: int, device: torch.device) -> int:
    usual = max(4, _BATCH_PIXELS.get(device.type, _BATCH_PIXELS["other"]) // max(image_size, 1) ** 2)
    return usual if device.type == "cpu" else _lowered.get(image_size, usual)


def to_unit_range(pixels: NDArray[np.uint8] | NDArray[np.float32] | Tensor, device: torch.device) -> Tensor:
    """Bytes become floats once they are on the device. Floats stay as they are."""
    values = moved(torch.as_tensor(pixels), device)
    return values if values.is_floating_point() else values.float().div_(255)


def from_shares(pixels: Tensor, device: torch.device) -> Tensor:
    """The same, of images of which each of torchrun's processes has made its share."""
    return to_unit_range(completed(moved(pixels, device)), device)


def moved(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a GPU's copy does not hold up the host."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def one_ahead(items: Iterable[_Item]) -> Iterator[_Item]:
    """The same items, each made in another thread while the one before it is in use."""
    source = iter(items)

    def next_or_empty() -> list[_Item]:
        return list(islice(source, 1))

    with ThreadPoolExecutor(1) as loader:
        coming = loader.submit(next_or_empty)
        while ready := coming.result():
            coming = loader.submit(next_or_empty)
            yield ready[0]
