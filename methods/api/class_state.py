"""The version of a method that is given as a class.

Python runs what is in memory, which its files need not show: an attribute may have been set since the import, or a
file edited. So the version names both.
"""

import hashlib
import inspect
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from fsbench.core.cache import digest
from fsbench.methods.api.plugins import local_file
from fsbench.methods.api.source_files import SourceFiles, class_files, own_packages

# Attributes that the hash leaves out: locations, and those that Python adds by itself.
_NOT_STATE = {"_abc_impl", "__dict__", "__weakref__", "__slotnames__", "__annotations__", "__module__", "__doc__"}

_known: dict[tuple[str, str], str] = {}  # a version that has been given, by the hashes of the files and of memory
_latest: dict[type, tuple[SourceFiles, str]] = {}


def class_version(method: type, *, just_imported: bool = False) -> tuple[str, SourceFiles]:
    """With its files. A class from a notebook or a function gets a new one on each call, since no file shows it."""
    if not all(class_files(method)):
        return uuid.uuid4().hex[:12], SourceFiles(Path.cwd() / "<memory>")
    files, hashes = _read(method)
    version = _known.setdefault(hashes, hashes[0] if just_imported else digest(hashes)[:12])
    _latest[method] = files, version
    return version, files


@cache  # a worker asks before it runs the method, which may then change itself
def has_version(method: type, version: str) -> bool:
    """Whether the class that another process has imported again is the one that got this version."""
    if method.__module__ == "__main__" or not all(class_files(method)):
        return True  # it was sent whole
    hashes = _read(method)[1]
    return version in (hashes[0], digest(hashes)[:12])


@contextmanager
def keeping_versions() -> Iterator[None]:
    """Around a run: what a method itself changes, such as a counter or a cache, does not make it another method."""
    _latest.clear()
    try:
        yield
    finally:
        for method, (files, version) in _latest.items():
            now, hashes = _read(method)
            if all(now.texts.get(file) == text for file, text in files.texts.items()):
                for file in now.texts:
                    files.read(file)
                _known.setdefault(hashes, version)


def memory_of(value: object) -> str:
    """A hash of a class or an object as it is in memory: its attributes, its code and the globals that it uses."""
    return _State(value).hash.hexdigest()


def _read(method: type) -> tuple[SourceFiles, tuple[str, str]]:
    own_files, state = list(filter(None, class_files(method))), _State(method)
    files = SourceFiles(own_files[0])
    return files, (files.digest(method.__qualname__, [*own_files, *state.files]), state.hash.hexdigest())


class _State:
    """A hash of a class's code and attributes, and of all that they refer to, up to where libraries begin."""

    def __init__(self, method: object) -> None:
        self._packages = own_packages(method) if isinstance(method, type) else {"__main__"}
        self.hash = hashlib.sha256()
        self.files: set[Path] = set()
        seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not used again
        pending: list[Any] = [method]
        while pending:
            value = pending.pop()
            if type(value) in (type(None), bool, int, float, complex, str, bytes):
                self.hash.update(f"{value!r},".encode())
            elif id(value) in seen:
                self.hash.update(f"@{seen[id(value)][0]},".encode())
            else:
                # Python shares equal constants as it pleases, so only what can change has an identity.
                if not isinstance(value, tuple | frozenset | CodeType):
                    seen[id(value)] = len(seen), value
                parts = list(self._parts(value))
                pending += [*parts, len(parts), type(value).__name__]

    def _is_own(self, value: Any, module: str) -> bool:
        self.files.update(filter(None, [own_file(value, module)]))
        return is_own(value, module, self._packages)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, ModuleType):
            is_namespace = "__path__" in vars(value) and not vars(value).get("__file__")
            is_own = is_namespace or self._is_own(value, value.__name__)
            yield from (item for item in vars(value).items() if is_own and not item[0].startswith("__"))
            yield value.__name__
        elif isinstance(value, type):
            yield value.__qualname__
            if self._is_own(value, value.__module__):
                yield from (*value.__bases__, *(item for item in vars(value).items() if item[0] not in _NOT_STATE))
        elif isinstance(value, FunctionType):
            yield from (value.__qualname__, vars(value).get("__wrapped__"))
            if self._is_own(value, value.__module__ or ""):
                names = list(dict.fromkeys(names_used(value.__code__)))
                yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), value.__closure__)
                yield from ((name, value.__globals__[name]) for name in names if name in value.__globals__)
                yield from filter(local_file, map(sys.modules.get, names))  # imported inside the function
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, dict | MappingProxyType):
            yield from value.items()
        elif isinstance(value, list | tuple):
            yield from value
        else:
            yield from _contents(value)


def own_file(value: object, module: str) -> Path | None:
    return local_file(value) or local_file(sys.modules.get(module))


def is_own(value: object, module: str, packages: set[str]) -> bool:
    """Whether it is part of a method's code, and not of a library's."""
    return module.partition(".")[0] in packages or bool(own_file(value, module))


def names_used(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from names_used(inner)


def _contents(value: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(value, torch.Tensor):
            return [tuple(value.shape), value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, CellType | staticmethod | classmethod | property | cached_property):
            return [getattr(value, name, None) for name in ("cell_contents", "__func__", "fget", "func")]
        pickled = value.__reduce_ex__(4)
        if isinstance(pickled, str):  # such as a function under lru_cache
            return [pickled, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in pickled]
    except Exception:  # such as a lock or an open file, which is known by its type alone
        return []
