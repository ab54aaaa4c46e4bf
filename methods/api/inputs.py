"""What an outside method reads besides its code: files, environment variables and libraries.

Each input has a name, such as "variable WEIGHTS", and a hash. None marks what the method writes itself.
"""

import ast
import hashlib
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from fsbench.core.cache import digest, file_digest, file_stamp
from fsbench.core.errors import InputError
from fsbench.methods.api.source_files import LIBRARY_NAMES, SourceFiles, imported_packages, is_library, is_local, nodes

Hashes = dict[str, str | None]

_OPENED, _NAMED, _VARIABLE, _LIBRARY = "opened", "named", "variable", "library"
_HOME = "<method>/"  # so that a copy of the method's folder is held to its own files
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_WRITERS = ("save", "write", "dump", "to_")  # how the names of functions that write a file begin
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Native code reads these formats, unseen by Python. So such a file counts if the source names it.
_READ_NATIVELY = re.compile(r".+\.(safetensors|pth?|ts|onnx|h5|hdf5|parquet|arrow|feather|bin)")
# These differ between the processes of one run.
_LAUNCHERS_VARIABLES = re.compile(
    r"(SLURM|SUBMITIT|TORCHELASTIC|MASTER|FSBENCH)_.*|.*(RANK|WORLD_SIZE|VISIBLE_DEVICES|NUM_THREADS|TMPDIR)|HOSTNAME"
)

_TRACED_CALLS = 100_000  # tracing slows the smallest networks by a quarter, so a long training soon goes without

_watching: list["Inputs"] = []


class Inputs:
    """One method's. With a `ledger`, each is appended to that file at once, so that a killed run has recorded it."""

    def __init__(self, sources: SourceFiles, packages: Iterable[str] = ()) -> None:
        self.sources, self._packages = sources, set(packages)
        self.hashes: Hashes = {}
        self.ledger: Path | None = None
        self._started, self._changed = 0, ""

    @contextmanager
    def watching(self, settings: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Raises if an input is no longer what this run, or another that shares the ledger, has read."""
        if self in _watching:
            yield
            return
        self._started = time.time_ns()
        if self.ledger:
            self._join(self.ledger, settings or {})
        _install_hook()
        _watching.append(self)
        environment, os.environ.__class__ = type(os.environ), _WatchedEnvironment
        try:
            yield
        finally:
            os.environ.__class__ = environment
            _watching.remove(self)
            for name in [name for name in self.hashes if name.startswith(_NAMED)]:
                if self._is_fresh(self._path(name)):
                    self._note(name, None)
        self._require_unchanged()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Around `fit`, which no replay covers: a file counts if its own code passes the path to any function."""
        own: dict[CodeType, bool] = {}
        calls = count()

        def trace(frame: FrameType, event: str, value: object) -> None:
            caller = frame.f_back
            if caller and caller.f_code not in own:
                own[caller.f_code] = self._is_own(caller)
            # Python's own library opens files in sight of the audit hook.
            if caller and own[caller.f_code] and _module_of(frame).partition(".")[0] not in sys.stdlib_module_names:
                for argument in list(frame.f_locals.values()):
                    if issubclass(type(argument), str | Path):
                        with suppress(AttributeError):  # a path that is still being made
                            self._name(str(argument), is_output=frame.f_code.co_name.startswith(_WRITERS))
                if next(calls) > _TRACED_CALLS:
                    sys.settrace(None)

        before = sys.gettrace()
        sys.settrace(before or trace)  # a debugger keeps its own
        try:
            yield
        finally:
            sys.settrace(before)

    @property
    def read(self) -> Hashes:
        return {name: value for name, value in sorted(self.hashes.items()) if value is not None}

    def changed(self, recorded: Hashes) -> list[str]:
        return [name for name, value in recorded.items() if value is not None and value != self._hash(name)]

    def retire(self) -> None:
        """Nothing that was made under this ledger is used again."""
        self._note("answers", "changed")

    def _join(self, ledger: Path, settings: Mapping[str, Any]) -> None:
        recorded = read_ledger(ledger)
        for name, value in recorded.items():
            if value is None or name not in self.hashes:
                self.hashes[name] = value and self._hash(name)
            if self.hashes[name] not in (value, None):
                self._changed = name
        self._require_unchanged()
        for name in self.read.keys() - recorded.keys():
            self._append(name)
        libraries, texts = self._in_source
        for name in libraries:
            if name not in self.hashes:
                self._note(name, self._hash(name))
        for text in (*texts, *settings.values()):
            self._name(text)

    def _require_unchanged(self) -> None:
        if self._changed:
            raise InputError(
                f"Something that the method reads ({self._changed}) changed after the run began, or another run is "
                "using another value. Run the command again."
            )

    def _note(self, name: str, value: str | None) -> None:
        if name in self.hashes and value is not None:
            self._changed = name if self.hashes[name] not in (value, None) else self._changed
        elif self.hashes.get(name, "") is not None:
            # An output that was never read needs no record, and logs have new names each time.
            is_recorded = value is not None or name in self.hashes or name.startswith(_NAMED)
            self.hashes[name] = value
            if is_recorded:
                self._append(name)

    def _append(self, name: str) -> None:
        if self.ledger:
            self.ledger.parent.mkdir(parents=True, exist_ok=True)
            with self.ledger.open("a", encoding="utf-8") as file:
                file.write(json.dumps([name, self.hashes[name]]) + "\n")

    def _hash(self, name: str) -> str:
        kind, _, which = name.partition(" ")
        if kind == _VARIABLE:
            return digest(os.environ.get(which))[:16]
        if kind == _LIBRARY:
            return _files_hash(tuple(map(file_stamp, _library_files(which))))
        with suppress(OSError, ValueError):
            if kind in (_OPENED, _NAMED) and (path := self._path(name)).is_file():
                return file_digest(path)[:16]
        return "absent"

    def _path(self, name: str) -> Path:
        which = name.partition(" ")[2]
        return Path(os.path.normpath(self.sources.home / which[len(_HOME) :]) if which.startswith(_HOME) else which)

    def _file_name(self, kind: str, path: Path) -> str:
        return f"{kind} {_HOME}{os.path.relpath(path, self.sources.home)}" if path.is_absolute() else f"{kind} {path}"

    def _is_fresh(self, path: Path) -> bool:
        """Whether it was written while the method ran, as `torch.save` does unseen."""
        return os.path.exists(path) and path.stat().st_ctime_ns > self._started  # noqa: PTH110

    def _name(self, text: object, *, is_output: bool = False) -> None:
        """Notes the file that `text` may name, from the working folder or the method's."""
        if isinstance(text, str) and text:
            for path in (Path(os.path.expanduser(text)), self.sources.home / text):  # noqa: PTH111
                if os.path.isfile(path) and path.suffix != ".py" and not str(path).startswith(_SYSTEM):  # noqa: PTH113
                    name = self._file_name(_NAMED, path)
                    if is_output or self._is_fresh(path):
                        self._note(name, None)
                    elif name not in self.hashes:
                        self._note(name, self._hash(name))

    @cached_property
    def _in_source(self) -> tuple[list[str], list[str]]:
        """The libraries that it imports, and its strings that may name a file."""
        sources = self.sources.texts.values()
        texts = {str(node.value) for text in sources for node in nodes(text) if isinstance(node, ast.Constant)}
        # Built-in methods are not trained again for a new torch or NumPy either.
        skipped = {*sys.stdlib_module_names, *LIBRARY_NAMES, "numpy", *self._packages}
        libraries = filter(_library_files, {name for text in sources for name in imported_packages(text)} - skipped)
        return [f"{_LIBRARY} {name}" for name in sorted(libraries)], sorted(filter(_READ_NATIVELY.fullmatch, texts))

    def _is_own(self, frame: FrameType) -> bool:
        module, file = _module_of(frame), frame.f_globals.get("__file__")
        is_source = isinstance(file, str) and (is_local(module, file) or Path(file) in self.sources.texts)
        return is_source or module.partition(".")[0] in self._packages

    def see_open(self, file: str, flags: int, frame: FrameType | None) -> None:
        """It counts if the method's own code is nearer on the stack than fsbench's."""
        is_import = False
        while frame and not self._is_own(frame):
            if _module_of(frame).startswith(("fsbench.", "importlib.metadata", "linecache")):
                return
            is_import |= frame.f_code.co_name == "_find_and_load"
            frame = frame.f_back
        with suppress(ValueError):
            file = importlib.util.source_from_cache(file) if file.endswith(".pyc") else file
        path = Path(file)
        is_skipped = is_library(path) or path in self.sources.texts if path.suffix == ".py" else is_import
        if frame and not is_skipped and not file.startswith(_SYSTEM):
            name = self._file_name(_OPENED, path)
            is_output = flags & _WRITING or (name not in self.hashes and self._is_fresh(path))
            if self.hashes.get(name, "") is not None:
                self._note(name, None if is_output else self._hash(name))
            for named in (self._file_name(_NAMED, spelled) for spelled in (path, path.absolute())):
                if is_output and named in self.hashes:
                    self._note(named, None)

    def see_variable(self, key: str, frame: FrameType | None, *, is_set: bool) -> None:
        """Libraries read many for their own ends, so only the method's own code counts."""
        while frame and _module_of(frame) in ("os", "collections.abc", "posixpath", "pathlib"):
            frame = frame.f_back
        if frame and self._is_own(frame) and not _LAUNCHERS_VARIABLES.fullmatch(key):
            name = f"{_VARIABLE} {key}"
            self._note(name, None if is_set else self._hash(name))
            self._name(os.environ.get(key))


def read_ledger(path: Path) -> Hashes:
    try:
        return dict(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else {}
    except (ValueError, TypeError):
        return {"ledger": "damaged"}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _library_files(name: str) -> list[Path]:
    folders = [Path(entry) for entry in sys.path if is_library(entry)]
    found = ([*folder.glob(f"{name}.py"), *sorted((folder / name).rglob("*.py"))] for folder in folders)
    return next(filter(None, found), [])


@cache
def _files_hash(stamps: tuple[tuple[str, int, int, int], ...]) -> str:
    return digest([hashlib.sha256(Path(stamp[0]).read_bytes()).hexdigest() for stamp in stamps])[:16]


class _WatchedEnvironment(os._Environ[str]):
    def __getitem__(self, key: str) -> str:
        if _watching and isinstance(key, str):
            _watching[-1].see_variable(key, sys._getframe(1), is_set=False)
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: str) -> None:
        super().__setitem__(key, value)
        if _watching:
            _watching[-1].see_variable(key, sys._getframe(1), is_set=True)


@cache  # Python cannot remove one
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watching and event in ("open", "sqlite3.connect") and not isinstance(arguments[0], int):
            flags = arguments[2] if event == "open" else os.O_RDONLY
            _watching[-1].see_open(os.fsdecode(arguments[0]), flags, sys._getframe().f_back)

    sys.addaudithook(hook)
