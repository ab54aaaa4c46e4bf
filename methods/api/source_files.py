"""The files that an outside method is made of, and the hash that names them."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from fsbench.core.cache import digest

# Libraries wherever they are installed. The last is a module that torch writes to a temporary folder.
LIBRARY_NAMES = frozenset({"fsbench", "torch", "torchvision", "_remote_module_non_scriptable"})
_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(np.__file__).parents[1])


@cache
def is_library(path: str | Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(path).parts)) or any(
        map(Path(path).is_relative_to, _LIBRARY_FOLDERS)
    )


def is_local(module: str, file: str) -> bool:
    return file.endswith(".py") and module.partition(".")[0] not in LIBRARY_NAMES and not is_library(file)


class SourceFiles:
    """Each file is read once, so the hash names the text that runs, whatever is edited afterwards."""

    def __init__(self, main: Path) -> None:
        self._main, self.home, self.is_hashed = main, main.parent, False
        self.texts: dict[Path, bytes] = {}

    def read(self, file: Path) -> bytes:
        if file not in self.texts:
            self.texts[file] = file.read_bytes()
        return self.texts[file]

    def digest(self, class_name: str, files: Iterable[Path | None]) -> str:
        """Of `files`, of those read so far, and of all that these import from the user's folders."""
        done: set[Path] = set()
        pending = {*filter(None, files), *self.texts}
        while pending:
            done |= pending
            pending = {found for file in pending for found in _local_imports(file, self.read(file))} - done
        hashes = [_hash(text) + ("" if file == self._main else self._name(file)) for file, text in self.texts.items()]
        self.is_hashed = True
        return digest(class_name, sorted(hashes))[:12]

    def _name(self, file: Path) -> str:
        """The same wherever the method's folder is moved."""
        return file.relative_to(self.home).as_posix() if file.is_relative_to(self.home) else file.name


def own_classes(method: type) -> list[type]:
    others = LIBRARY_NAMES | sys.stdlib_module_names
    return [cls for cls in method.__mro__ if cls.__module__.partition(".")[0] not in others or cls is method]


def own_packages(method: type) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in own_classes(method)} - LIBRARY_NAMES


def class_files(method: type) -> Iterator[Path | None]:
    """The file of it and of each base. None stands for a class from a notebook or a function."""
    for cls in own_classes(method):
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        is_source = file and file.endswith(".py") and Path(file).is_file() and "<locals>" not in cls.__qualname__
        yield Path(str(file)).resolve() if is_source else None


def nodes(text: bytes) -> Iterator[ast.AST]:
    """There are none in a file that Python will refuse."""
    with suppress(SyntaxError):
        yield from ast.walk(ast.parse(text))


@lru_cache(maxsize=256)  # every run hashes its method's files again
def _imports(text: bytes) -> list[ast.AST]:
    return [node for node in nodes(text) if isinstance(node, ast.Import | ast.ImportFrom)]


def imported_packages(text: bytes) -> set[str]:
    """The first names of its absolute imports."""
    names = set()
    for node in _imports(text):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _hash(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()


def _local_imports(file: Path, text: bytes) -> Iterator[Path]:
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    folders = [*(folder for entry in sys.path if not is_library(folder := Path(entry).resolve())), file.parent, root]
    for node in _imports(text):
        if isinstance(node, ast.Import):
            names, bases = [alias.name for alias in node.names], folders
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            bases = list(file.parents[node.level - 1 : node.level]) if node.level else folders
            names += ["__init__"] if node.level else []
        else:
            continue
        for parts in (name.split(".") for name in names if name.partition(".")[0] not in LIBRARY_NAMES):
            # Of the installed packages, only the method's own counts.
            own = [base for base in bases if not is_library(base) or base != root or base / parts[0] in file.parents]
            yield from next(filter(None, (_module_files(base, parts) for base in own)), ())


def _module_files(folder: Path, parts: list[str]) -> list[Path]:
    """Those that importing the dotted name runs. A package need not have an __init__.py."""
    targets = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
    files = (file for target in targets for file in (target.with_suffix(".py"), target / "__init__.py"))
    return [file.resolve() for file in files if file.is_file()]
