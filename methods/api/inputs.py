"""The record of what an outside method reads besides its code: files, environment variables and libraries.

Each input has a name, such as "variable WEIGHTS", and a hash. None marks what the method writes itself.
"""

import glob
import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from fsbench.core.cache import digest, file_digest, file_stamp
from fsbench.methods.api.source_files import is_library

Hashes = dict[str, str | None]

FILE, LISTING, VARIABLE, LIBRARY = "file", "listing", "variable", "library"
ABSENT = "absent"
_HOME = "<method>/"  # so that a copy of the method's folder is held to its own files


class Inputs:
    """With a `ledger`, each is appended to that file at once, so that a killed run has recorded it too."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.hashes: Hashes = {}
        self.ledger: Path | None = None

    @property
    def read(self) -> Hashes:
        return {name: value for name, value in sorted(self.hashes.items()) if value is not None}

    def changed(self, recorded: Hashes) -> list[str]:
        return [name for name, value in recorded.items() if value is not None and value != self.hash_of(name)]

    def retire(self) -> None:
        """Nothing that was made under this ledger is used again."""
        self.note("the scores of replayed episodes", "changed")

    def note(self, name: str, value: str | None) -> None:
        if name not in self.hashes or self.hashes[name] != value:
            self.hashes[name] = value
            self._append(name)

    def merge_ledger(self) -> list[str]:
        """With what other processes have noted. Returns the inputs for which they had another value."""
        recorded = read_ledger(self.ledger) if self.ledger else {}
        for name, value in recorded.items():
            if value is None or self.hashes.get(name) is None:
                self.hashes[name] = value and self.hash_of(name)
        for name in self.hashes.keys() - recorded.keys():
            self._append(name)
        return [name for name, value in recorded.items() if self.hashes[name] != value]

    def _append(self, name: str) -> None:
        if self.ledger:
            self.ledger.parent.mkdir(parents=True, exist_ok=True)
            with self.ledger.open("a", encoding="utf-8") as file:
                file.write(json.dumps([name, self.hashes[name]]) + "\n")

    def hash_of(self, name: str) -> str:
        kind, _, which = name.partition(" ")
        if kind == VARIABLE:
            return digest(os.environ.get(which))[:16]
        if kind == LIBRARY:
            return _files_hash(tuple(map(file_stamp, library_files(which))))
        if kind == LISTING:
            found = map(Path, glob.glob(str(self.path_of(name)), recursive=True))  # noqa: PTH207
            return digest(sorted(path.name for path in found if path.name != "__pycache__"))[:16]
        with suppress(OSError, ValueError):
            if kind == FILE and (path := self.path_of(name)).is_file():
                return file_digest(path)[:16]
        return ABSENT

    def name_of(self, kind: str, path: Path) -> str:
        return f"{kind} {_HOME}{os.path.relpath(path, self.home)}" if path.is_absolute() else f"{kind} {path}"

    def path_of(self, name: str) -> Path:
        which = name.partition(" ")[2]
        return Path(os.path.normpath(self.home / which[len(_HOME) :]) if which.startswith(_HOME) else which)


def read_ledger(path: Path) -> Hashes:
    """Of each input's lines, the last holds."""
    try:
        return dict(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else {}
    except (ValueError, TypeError):
        return {"the record of its inputs": "damaged"}


def library_files(name: str) -> list[Path]:
    folders = [Path(entry) for entry in sys.path if is_library(entry)]
    found = ([*folder.glob(f"{name}.py"), *sorted((folder / name).rglob("*.py"))] for folder in folders)
    return next(filter(None, found), [])


@cache
def _files_hash(stamps: tuple[tuple[str, int, int, int], ...]) -> str:
    return digest([hashlib.sha256(Path(stamp[0]).read_bytes()).hexdigest() for stamp in stamps])[:16]
