"""What the results in a folder share, stored once beside them: a split's names, and episodes that were listed."""

import gzip
import shutil
import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field, TypeAdapter

from fsbench.config import EpisodeConfig
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import atomic_path
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.storage.results import Result, file_stem
from fsbench.storage.sampling import Draws, Sampling, names_checksum

_Content = TypeVar("_Content")
# A file is expanded no further than its result can explain.
_MOST_BYTES_A_NAME = 2048
_MOST_BYTES_A_LISTED_IMAGE = 64


@dataclass(frozen=True)
class SplitNames:
    """Of a split's classes [C], and of its images in class order. An id names an image's content."""

    classes: list[str]
    images: list[str]
    ids: list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]]
    format: Literal["fsbench-names"] = "fsbench-names"
    version: Literal[1] = 1


@dataclass(frozen=True)
class _Listed:
    """For each episode: the support images, their labels, the queries and their labels."""

    episodes: list[tuple[list[int], list[int], list[int], list[int]]]
    format: Literal["fsbench-listed-episodes"] = "fsbench-listed-episodes"
    version: Literal[1] = 1


def side_paths(folder: Path, test: EpisodeConfig) -> tuple[Path, Path]:
    """Of the names, and of the listed episodes."""
    stem = f"{file_stem(test.dataset)}_{file_stem(test.split)}_{file_stem(test.dataset_digest)[:12]}"
    return folder / f"{stem}.names.gz", folder / f"{stem}_{file_stem(test.fingerprint)}.episodes.gz"


def write_side_files(folder: Path, result: Result, episodes: Episodes) -> None:
    """Those that `result` needs and `folder` lacks."""
    if result.sampling is None:
        return
    (names, listed), data = side_paths(folder, result.test), episodes.data
    ids = [f"{image_id:016x}" for image_id in data.images.ids.tolist()]
    current = SplitNames(list(data.class_names), data.images.names(np.arange(len(data))), ids)
    if read_names(replace(result, file=names)) != current:  # a renamed image leaves the dataset's digest as it was
        _write(names, current)
    if result.sampling.listed_images and not listed.exists():
        parts = ((one.support, one.support_labels, one.query, one.query_labels) for one in episodes.batches(1))
        _write(listed, _Listed([(a[0].tolist(), b[0].tolist(), c[0].tolist(), d[0].tolist()) for a, b, c, d in parts]))


def read_names(result: Result) -> SplitNames | None:
    path = result.file and side_paths(result.file.parent, result.test)[0]
    if not (result.sampling and path and path.exists()):
        return None
    classes, images = result.sampling.classes, int(result.sampling.sizes.sum())
    names = _read(path, SplitNames, _MOST_BYTES_A_NAME * (classes + images))
    ids = np.array([int(text, 16) for text in names.ids], dtype=np.uint64)
    if len(names.images) != images or names_checksum(names.classes, ids) != result.sampling.names_checksum:
        raise _damaged(path, f"it does not match {result.file}")
    return names


def read_listed(result: Result) -> Draws | None:
    path = result.file and side_paths(result.file.parent, result.test)[1]
    if not (result.sampling and path and path.exists()):
        return None
    return _listed_draws(path, path.stat().st_mtime_ns, result.sampling.listed_images, _plain(result.sampling))


def _plain(sampling: Sampling) -> Sampling:
    """Without what differs between the results on one set of episodes."""
    return Sampling(sampling.classes, sampling.class_sizes, sampling.checksum)


@lru_cache(maxsize=64)
def _listed_draws(path: Path, mtime_ns: int, images: int, sampling: Sampling) -> Draws:
    """`mtime_ns` is only part of the cache's key, so that a rewritten file is read again."""
    episodes = _read(path, _Listed, _MOST_BYTES_A_LISTED_IMAGE * (images + 2)).episodes
    try:
        batches = (EpisodeBatch(max(parts[1]) + 1, *(np.array([part]) for part in parts)) for parts in episodes)
        draws = Draws.of(sampling.sizes, batches)
    except (ValueError, TypeError, OverflowError) as error:
        raise _damaged(path, first_line(error)) from error
    if draws.checksum != sampling.checksum:
        raise _damaged(path, "it holds other episodes than its results")
    return draws


def _write(path: Path, content: Any) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(gzip.compress(TypeAdapter(type(content)).dump_json(content), compresslevel=6, mtime=0))


def _read(path: Path, kind: type[_Content], most_bytes: int) -> _Content:
    try:
        with gzip.open(path) as file:
            return TypeAdapter(kind).validate_json(file.read(most_bytes))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise _damaged(path, first_line(error)) from error


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"The side file {path} is damaged, or from a newer fsbench: {cause}. Move it away, and write it again "
        f"with `fsbench upgrade {path.parent}`."
    )


def copy_side_files(result: Result, folder: Path) -> None:
    """Those that lie beside its file, and that `folder` lacks."""
    for source in side_paths(result.file.parent, result.test) if result.file else ():
        if source.exists() and not (folder / source.name).exists():
            with atomic_path(folder / source.name) as partial:
                shutil.copyfile(source, partial)
