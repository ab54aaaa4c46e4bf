"""What an outside method reads besides its code: files, environment variables and libraries.

They are found by watching what its code asks of Python. Each input has a name, such as "variable WEIGHTS", and a hash.
None marks what the method writes itself.
"""

import ast
import glob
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

from fsbench.core.cache import cache_root, digest, file_digest, file_stamp
from fsbench.core.errors import InputError, MethodFaultError
from fsbench.methods.api.source_files import LIBRARY_NAMES, SourceFiles, imported_packages, is_library, is_local, nodes

Hashes = dict[str, str | None]
FILE, LISTING, VARIABLE, LIBRARY = "file", "listing", "variable", "library"
ABSENT = "absent"
_HOME = "<method>/"  # so that a copy of the method's folder is held to its own files
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_WRITERS = ("save", "write", "dump", "to_")  # how the names of functions that write a file begin
# Native code reads most of these formats, unseen by Python. So such a file counts if the source names it.
_WEIGHTS = re.compile(r".+\.(safetensors|pth?|ckpt|ts|onnx|h5|hdf5|parquet|arrow|feather|bin)")
# These differ between the processes of one run, or between two commands in one shell.
_PASSING_VARIABLES = re.compile(
    r"(SLURM|SUBMITIT|TORCHELASTIC|TORCHINDUCTOR|MASTER|FSBENCH)_.*|.*(RANK|WORLD_SIZE|VISIBLE_DEVICES|NUM_THREADS)"
    r"|TMPDIR|HOSTNAME|OLDPWD|SHLVL|_"
)
_TRACED_CALLS = 100_000  # tracing slows the smallest networks by a quarter, so a long training soon goes without
_FILE_CLOCK_LAG = 0.02  # seconds; files are stamped by a clock that ticks at least this often
_active: list["Watcher"] = []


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


class Watcher:
    """A stage is the time inside one `watching`. `packages` hold the method's own code, wherever they are installed."""

    def __init__(self, sources: SourceFiles, packages: Iterable[str] = ()) -> None:
        self.sources, self.inputs, self._packages = sources, Inputs(sources.home), set(packages)
        self._is_tracing = False

    @contextmanager
    def watching(self, settings: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Raises if an input is no longer what this run, or another that shares its ledger, has read."""
        if self in _active:
            yield
            return
        self._started, self._changed = time.time_ns(), self.inputs.merge_ledger()
        self._touched: dict[str, set[str]] = {}  # how each file or listing was used in this stage
        self._require_unchanged()
        if self.inputs.ledger:
            libraries, texts = self._in_source
            for name in libraries - self.inputs.hashes.keys():
                self._read(name)
            for text in (*texts, *settings.values()) if settings else texts:
                self._name(text)
        _install_hook()
        _active.append(self)
        environment, os.environ.__class__ = type(os.environ), _WatchedEnvironment
        try:
            yield
        finally:
            os.environ.__class__ = environment
            _active.remove(self)
            self._settle()
        self._require_unchanged()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """For the stages that no replay covers: a file also counts if its code passes the path to any function."""
        own: dict[CodeType, bool] = {}
        calls = count()

        def trace(frame: FrameType, event: str, value: object) -> None:
            caller = frame.f_back
            if caller and caller.f_code not in own:
                own[caller.f_code] = self._is_own(caller)
            if caller and own[caller.f_code]:
                self._see_call(frame)
                if next(calls) > _TRACED_CALLS:
                    sys.settrace(None)

        time.sleep(_FILE_CLOCK_LAG)  # or what it writes at once would seem older than the stage, and so an input
        before, self._is_tracing = sys.gettrace(), True
        sys.settrace(before or trace)  # a debugger keeps its own
        try:
            yield
        finally:
            sys.settrace(before)
            self._is_tracing = False

    def _require_unchanged(self) -> None:
        if self._changed:
            raise InputError(
                f"Something that the method reads ({self._changed[0]}) changed after the run began, or another run is "
                "using another value. Run the command again."
            )

    def _read(self, name: str) -> None:
        value = self.inputs.hash_of(name)
        if self.inputs.hashes.get(name) in (None, value):
            self.inputs.note(name, value)
        else:
            self._changed.append(name)

    def _use(self, path: Path, use: str) -> None:
        """`use` is "named", "sought", "read" or "written"."""
        if str(path.absolute()).startswith(("/proc/", "/sys/", "/dev/", f"{cache_root().absolute()}/")):
            return
        name, known = self.inputs.name_of(FILE, path), self.inputs.hashes
        uses = self._touched.setdefault(name, set())
        if use == "written" and "read before" in uses and self._is_tracing and _WEIGHTS.fullmatch(name):
            raise MethodFaultError(
                f"The method is refused: it loads {path} and then overwrites it, so each training would start from the "
                "last one's weights. Keep a file to resume from in context.folder, which is each training's own."
            )
        if use == "written" or self._is_fresh(path):
            if name in known or _WEIGHTS.fullmatch(name):  # logs have new names each time, and need no record
                self.inputs.note(name, None)
        elif use == "read":
            uses.add("read before")
            self._read(name)
        elif name not in known:
            self._read(name)
        uses.add(use)

    def _settle(self) -> None:
        """What the stage has changed is its output, unless it made a file because there was none, and read that."""
        for name, uses in self._touched.items():
            if name.startswith(LISTING):
                if self.inputs.changed({name: self.inputs.hashes[name]}):
                    self.inputs.note(name, None)
            elif self._is_fresh(self.inputs.path_of(name)) and "read before" not in uses:
                is_cache = {"sought", "read"} <= uses
                if is_cache or name in self.inputs.hashes:
                    self.inputs.note(name, self.inputs.hash_of(name) if is_cache else None)

    def _is_fresh(self, path: Path) -> bool:
        """Whether it was written during this stage, as native code does unseen."""
        # A file's time lags the clock by some milliseconds, so one that was absent a moment ago counts too.
        was_absent = "sought" in self._touched.get(self.inputs.name_of(FILE, path), ())
        return os.path.isfile(path) and (was_absent or path.stat().st_ctime_ns > self._started)  # noqa: PTH113

    def _name(self, text: object, use: str = "named") -> None:
        """Notes the file that `text` may name, from the working folder or the method's."""
        if isinstance(text, str) and text:
            here, beside = Path(os.path.expanduser(text)), self.sources.home / text  # noqa: PTH111
            for path in [here] if here.absolute() == beside else [here, beside]:
                if os.path.isfile(path) and path.suffix != ".py":  # noqa: PTH113
                    self._use(path, use)

    @cached_property
    def _in_source(self) -> tuple[set[str], list[str]]:
        """The libraries that it imports, and its strings that may name weights."""
        sources = self.sources.texts.values()
        texts = {str(node.value) for text in sources for node in nodes(text) if isinstance(node, ast.Constant)}
        # Built-in methods are not trained again for a new torch or NumPy either.
        skipped = {*sys.stdlib_module_names, *LIBRARY_NAMES, "numpy", *self._packages}
        libraries = filter(library_files, {name for text in sources for name in imported_packages(text)} - skipped)
        return {f"{LIBRARY} {name}" for name in libraries}, sorted(filter(_WEIGHTS.fullmatch, texts))

    def _is_own(self, frame: FrameType) -> bool:
        module, file = _module_of(frame), frame.f_globals.get("__file__")
        is_source = isinstance(file, str) and (is_local(module, file) or Path(file) in self.sources.texts)
        return is_source or module.partition(".")[0] in self._packages

    def _frames_from_own(self, frame: FrameType | None) -> list[FrameType] | None:
        """Those above the method's own code. None if it is fsbench, or Python's bookkeeping, that asks."""
        between = []
        while frame and not self._is_own(frame):
            if _module_of(frame).startswith(("fsbench.", "importlib.metadata", "linecache")):
                return None
            between.append(frame)
            frame = frame.f_back
        return between if frame else None

    def _see_call(self, frame: FrameType) -> None:
        function, is_pythons = frame.f_code.co_name, _module_of(frame).partition(".")[0] in sys.stdlib_module_names
        if is_pythons and function not in ("exists", "isfile", "is_file"):
            return  # it opens files in sight of the audit hook
        for argument in list(frame.f_locals.values()):
            if issubclass(type(argument), str | Path):
                if not is_pythons:
                    self._name(str(argument), "written" if function.startswith(_WRITERS) else "named")
                elif self.inputs.hash_of(self.inputs.name_of(FILE, Path(argument))) == ABSENT:
                    self._use(Path(argument), "sought")

    def see_open(self, file: str, flags: int, frame: FrameType | None) -> None:
        if (between := self._frames_from_own(frame)) is not None:
            with suppress(ValueError):
                file = importlib.util.source_from_cache(file) if file.endswith(".pyc") else file
            path = Path(file)
            if not (is_library(path) or path in self.sources.texts if path.suffix == ".py" else _is_import(between)):
                self._use(path, "written" if flags & _WRITING else "read")

    def see_listing(self, pattern: Path, frame: FrameType | None) -> None:
        between = self._frames_from_own(frame)
        if between is not None and not _is_import(between) and not pattern.absolute().is_relative_to(cache_root()):
            name = self.inputs.name_of(LISTING, pattern)
            if name not in self.inputs.hashes:
                self._read(name)
            self._touched[name] = set()

    def see_variable(self, key: str, frame: FrameType | None) -> None:
        """Libraries read many for their own ends, so only the method's own code counts."""
        while frame and _module_of(frame) in ("os", "collections.abc", "posixpath", "pathlib"):
            frame = frame.f_back
        name = f"{VARIABLE} {key}"
        is_output = name in self.inputs.hashes and self.inputs.hashes[name] is None
        if frame and self._is_own(frame) and not (is_output or _PASSING_VARIABLES.fullmatch(key)):
            self._read(name)
            self._name(os.environ.get(key))

    def see_variable_set(self, key: str, frame: FrameType) -> None:
        if (name := f"{VARIABLE} {key}") in self.inputs.hashes or self._is_own(frame):
            self.inputs.note(name, None)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_import(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_name == "_find_and_load" for frame in frames)


class _WatchedEnvironment(os._Environ[str]):
    def __getitem__(self, key: str) -> str:
        if _active and isinstance(key, str):
            _active[-1].see_variable(key, sys._getframe(1))
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: str) -> None:
        super().__setitem__(key, value)
        if _active:
            _active[-1].see_variable_set(key, sys._getframe(1))


@cache  # Python cannot remove one
def _install_hook() -> None:
    events = {
        "open",
        "sqlite3.connect",
        "os.listdir",
        "os.scandir",
        "glob.glob",
        "pathlib.Path.glob",
        "pathlib.Path.rglob",
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not (_active and event in events) or isinstance(arguments[0], int):
            return
        watcher, frame, path = _active[-1], sys._getframe().f_back, os.fsdecode(arguments[0] or ".")
        if event in ("open", "sqlite3.connect"):
            watcher.see_open(path, arguments[2] if event == "open" else os.O_RDONLY, frame)
        elif event.startswith("pathlib"):
            watcher.see_listing(Path(path, "**" if event.endswith("rglob") else "", arguments[1]), frame)
        elif event == "glob.glob":
            watcher.see_listing(Path(path), frame)
        elif frame and (_module_of(frame) not in ("glob", "pathlib") or frame.f_code.co_name == "iterdir"):
            watcher.see_listing(Path(path, "*"), frame)

    sys.addaudithook(hook)
