"""Writes that a reader sees whole or not at all, and reading what was written."""

import errno
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from fsbench.core.errors import FullDiskError, InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reporting_full_disk(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        code = _no_room(error)
        if code is None:
            raise
        raise FullDiskError(
            f"Cannot write {what}: {os.strerror(code)}. What was finished is kept. "
            "Make room (see `fsbench cache`), and run the command again."
        ) from error


def _no_room(error: BaseException | None) -> int | None:
    """The system's error number. torch hides it behind another error, safetensors quotes it, and NumPy drops it."""
    if error is None or isinstance(error, FullDiskError):
        return None
    code = getattr(error, "errno", None)
    if quoted := re.search(r"\(os error (\d+)\)", str(error)):
        code = int(quoted[1])
    elif isinstance(error, OSError) and re.search(r"\d+ requested and \d+ written", str(error)):
        code = errno.ENOSPC
    return code if code in _NO_ROOM else _no_room(error.__context__)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write to, and move it to `path` once the block ends without error."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with reporting_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()
            usual_mode = partial.stat().st_mode
            yield partial
            partial.chmod(usual_mode)  # safetensors makes its files private, whatever the umask
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def size_on_disk(path: Path) -> int:
    """Its bytes, less the holes of a sparse file."""
    status = path.stat()
    return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))


def has_sparse_files(folder: Path) -> bool:
    """Whether a file's unwritten parts take no room there. On Windows and on FAT they do."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".tmp") as file:
        file.truncate(2**22)
        return size_on_disk(Path(file.name)) < 2**22


def parse_json(stored: bytes) -> Any:
    """As `json.loads`, but deep nesting is a ValueError here, and not a RecursionError now or later."""
    return from_json(stored.decode(json.detect_encoding(stored)))


def require_writable(folder: Path, option: str) -> None:
    """Fail now, not after the long work whose output belongs in `folder`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place with {option}.") from error


def require_free(output: Path, overwrite: bool, option: str = "--output") -> None:
    require_writable(output.parent, option)
    if output.is_dir() or (output.exists() and not overwrite):
        raise InputError(f"{output} exists. Choose another {option}, or replace a file with --overwrite.")
