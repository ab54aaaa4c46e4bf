"""The cache: everything in it is keyed on content and can be computed again."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from fsbench.core.files import write_text
from fsbench.core.log import logger

_SILENT_WAIT_SECONDS = 5


def cache_root() -> Path:
    moved = os.environ.get("FSBENCH_CACHE")
    return Path(moved).expanduser() if moved else platformdirs.user_cache_path("fsbench")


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
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        value = compute()
    write_text(path, json.dumps(value))
    return value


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
