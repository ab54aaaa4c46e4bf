"""The cache: everything in it is keyed on content, verified when it is read, and can be computed again."""

import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, size_on_disk
from fsbench.core.log import logger

_SILENT_WAIT_SECONDS = 5
# Each kind's folders in the cache, and what they hold.
KINDS = {
    "checkpoints": (("checkpoints", "curves"), "Trained models, and the curves of `plot curves`"),
    "training": (("training", "answers"), "Snapshots of unfinished training runs and cells"),
    "features": (("features", "banks", "checks", "texts"), "Embedded images, views and prompts"),
    "pixels": (("pixels", "arrays"), "Decoded images"),
    "indexes": (
        ("annotations", "backbones", "copies", "digests", "downloads", "files", "parquet", "scans", "shapes", "sides"),
        "Listings, hashes and checks of datasets and weights",
    ),
    "jobs": (("jobs", "scoring"), "Slurm's logs, and the locks of cells"),
}
COSTLY_KINDS = ("checkpoints", "training")
_OWN_NAME = re.compile(r"\.?[0-9a-f]{32}(\..+)?|\.tmp\w{6}")  # the second is safetensors' unfinished file


def cache_root() -> Path:
    moved = os.environ.get("FSBENCH_CACHE")
    return Path(moved).expanduser() if moved else platformdirs.user_cache_path("fsbench")


def decoded_limit() -> float | None:
    """The most bytes in the store of one large set's decoded images, where a quota calls for a limit."""
    given = os.environ.get("FSBENCH_DECODED_GB", "").strip()
    if given and not re.fullmatch(r"\d+(\.\d+)?", given):
        raise InputError(f"FSBENCH_DECODED_GB takes a number of gigabytes, such as 20, not '{given}'.")
    return 1e9 * float(given) if given else None


@contextmanager
def empty_cache() -> Iterator[None]:
    """Inside the block, nothing that was cached earlier is found, and nothing is kept afterwards."""
    before = os.environ.get("FSBENCH_CACHE")
    with tempfile.TemporaryDirectory(prefix="fsbench-") as folder:
        os.environ["FSBENCH_CACHE"] = folder
        try:
            yield
        finally:
            del os.environ["FSBENCH_CACHE"]
            os.environ.update({} if before is None else {"FSBENCH_CACHE": before})


def cache_path(*parts: str) -> Path:
    return cache_root().joinpath(*parts)


def digest(*parts: Any) -> str:
    """A stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def lock(path: Path, work: str = "") -> Iterator[None]:
    """Held while `path` is computed, so that two runs do it once. A killed process loses its locks at once.

    `work` completes "Waiting for another process that is ...".
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    held = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        held.acquire(timeout=_SILENT_WAIT_SECONDS if work else -1)
    except Timeout:
        logger.info(f"Waiting for another process that is {work}.")
        held.acquire()
    try:
        yield
    finally:
        held.release()


def cached_json(kind: str, key: str, compute: Callable[[], Any]) -> Any:
    """The JSON value cached under `key`, computed first if it is absent or damaged."""
    path = cache_path(kind, f"{key}.json")
    if stored := _read_verified(path):
        return json.loads(stored)
    value = compute()
    store_json(kind, key, value)
    return value


def store_json(kind: str, key: str, value: Any) -> None:
    _write_verifiable(cache_path(kind, f"{key}.json"), json.dumps(value).encode())


def stored_array(kind: str, key: str) -> NDArray[Any] | None:
    """None if it is absent or damaged."""
    stored = _read_verified(cache_path(kind, f"{key}.array"))
    return np.load(io.BytesIO(stored), allow_pickle=False) if stored else None


def store_array(kind: str, key: str, values: NDArray[Any]) -> None:
    stored = io.BytesIO()
    np.save(stored, values, allow_pickle=False)
    _write_verifiable(cache_path(kind, f"{key}.array"), stored.getvalue())


def _write_verifiable(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(b"%08x\n" % zlib.crc32(content) + content)


def _read_verified(path: Path) -> bytes | None:
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    return content if checksum == b"%08x" % zlib.crc32(content) else None


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does. The change time catches edits that restore size and mtime."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """A hash of the file's bytes, read only once for each state of the file."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]

    return str(cached_json("digests", digest(file_stamp(path)), read))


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
