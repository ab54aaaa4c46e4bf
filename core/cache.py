"""The cache: everything in it is keyed on content, verified when it is read, and can be computed again."""

import hashlib
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path
from fsbench.core.log import logger

_SILENT_WAIT_SECONDS = 5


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
