"""Showing and clearing the cache. Only entries that fsbench named count, since the folder may hold a user's files."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock, Timeout

from fsbench.core.cache import cache_path, cache_root
from fsbench.core.errors import InputError
from fsbench.core.files import size_on_disk

# Each kind's folders in the cache, and what they hold.
KINDS = {
    "checkpoints": (("checkpoints", "curves"), "Trained models, and the curves of `plot curves`"),
    "training": (("training",), "Snapshots of unfinished training runs"),
    "features": (("features", "banks", "checks"), "Embedded images and views"),
    "pixels": (("pixels", "arrays"), "Decoded images"),
    "indexes": (
        ("annotations", "backbones", "copies", "digests", "downloads", "files", "parquet", "scans", "shapes", "sides"),
        "Listings, hashes and checks of datasets and weights",
    ),
    "jobs": (("jobs", "scoring"), "Slurm's logs, and the locks of cells"),
}
COSTLY_KINDS = ("checkpoints", "training")
_OWN_NAME = re.compile(r"\.?[0-9a-f]{32}(\..+)?|\.tmp\w{6}")  # the second is safetensors' unfinished file


def usage(kind: str) -> tuple[int, int]:
    """Its number of files, locks aside, and their bytes."""
    sizes = []
    for path in _files(kind):
        try:
            sizes += [size_on_disk(path)] if path.suffix != ".lock" else []
        except FileNotFoundError:  # a running process has just renamed it
            continue
    return len(sizes), sum(sizes)


def clear(kinds: Collection[str]) -> None:
    require_idle()
    entries = [entry for kind in kinds for entry in _entries(kind)]
    if set(COSTLY_KINDS) <= set(kinds):  # while a model or a snapshot is left, so is the record of what it read
        entries += [path for path in cache_path("inputs").glob("*") if _OWN_NAME.fullmatch(path.name)]
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def require_idle() -> None:
    for path in [entry for kind in KINDS for entry in _entries(kind) if entry.suffix == ".lock"]:
        try:
            with FileLock(path, timeout=0):
                continue
        except Timeout:
            raise InputError(f"A run is using the cache in {cache_root()}. Clear it once that has ended.") from None


def _entries(kind: str) -> list[Path]:
    return [
        path for folder in KINDS[kind][0] for path in cache_path(folder).glob("*") if _OWN_NAME.fullmatch(path.name)
    ]


def _files(kind: str) -> list[Path]:
    return [path for entry in _entries(kind) for path in (entry, *entry.rglob("*")) if path.is_file()]
