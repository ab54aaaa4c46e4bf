"""Loading a method from a user's file, with local modules of its own, and the hash that names its files."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from fsbench.core.cache import digest
from fsbench.core.errors import FsbenchError, InputError, first_line
from fsbench.core.names import suggestion
from fsbench.methods.api.inputs import Watcher
from fsbench.methods.api.source_files import SourceFiles, class_files, imported_packages, is_library, is_local

_library_modules = {"__main__", "__mp_main__"}  # the names in sys.modules that every plug-in shares


class Plugin:
    """A method's file. Inside `with plugin:`, Python imports as if that file were the only one of the user's.

    So two plug-ins may each have a `utils.py`, also where they import it inside a function, and neither gets a
    module that was imported before an edit. The caller's `sys.path` and modules are back afterwards.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, SourceFiles(path)
        self.watcher = Watcher(self.files)
        self._search_path = [str(path.parent), *sys.path]
        self._modules: dict[str, ModuleType] = {}
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        active = next((finder for finder in sys.meta_path if isinstance(finder, Plugin)), None)
        self._entered.append(nullcontext() if active is self else self._isolated())
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(None, None, None)

    def run(self) -> ModuleType:
        name = f"_fsbench_plugin_{digest(str(self.path))[:8]}"
        spec = importlib.util.spec_from_file_location(name, self.path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(_Loader(name, self.path, self.files).get_code(name), vars(module))
        return module

    def digest(self, method: type, class_name: str) -> str:
        with self:
            # A module that is loaded by its path passes no finder, but what it defines shows where it came from.
            values = [value for module in _local_modules().values() for value in vars(module).values()]
            by_path = set(filter(None, map(local_file, values))) - self.files.texts.keys()
            for file in by_path:
                with suppress(OSError):  # its bytecode could outlive an edit
                    Path(importlib.util.cache_from_source(file)).unlink()
            return self.files.digest(class_name, [*class_files(method), *by_path])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Makes this a finder for `sys.meta_path`."""
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec") and type(finder) is not Plugin]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if not (spec and spec.origin and is_local(name, spec.origin) and Path(spec.origin).is_file()):
            return spec
        file = Path(spec.origin).resolve()
        # A neighbour must not replace a library that fsbench or torch is about to import.
        if path is None and (installed := _installed_rival(name, self.path.parent)):
            return installed
        spec.loader = _Loader(name, file, self.files)
        return spec

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        outer_path, outer_modules = list(sys.path), _swap_local_modules(self._modules)
        sys.path[:] = self._search_path
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._search_path, self._modules = list(sys.path), _swap_local_modules(outer_modules)
            # A library that has extended the path is loaded once, for everyone.
            sys.path[:] = outer_path + [entry for entry in sys.path if entry not in outer_path and is_library(entry)]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, files: SourceFiles) -> None:
        super().__init__(name, str(file))
        self._files = files

    def get_code(self, fullname: str) -> CodeType:
        """Compiled from the text that is hashed. Python's bytecode cache misses a same-length edit in one second."""
        if self._files.is_hashed and Path(self.path) not in self._files.texts:
            raise InputError(
                f"The method finds {self.path} only while it runs, too late for its version to cover that file. Import "
                "it at the top of the method's file."
            )
        text, home = self._files.read(Path(self.path)), self._files.home
        for name in sorted(imported_packages(text)):
            if installed := _installed_rival(name, home):
                raise InputError(
                    f"`import {name}` in {self.path} could mean its neighbour in {home}, or the installed "
                    f"{installed.origin}. Rename the neighbour."
                )
        return compile(text, self.path, "exec", dont_inherit=True)


def _installed_rival(name: str, folder: Path) -> ModuleSpec | None:
    """The library that shares its name with a module in `folder`, unless the caller's own path settles that."""
    neighbour = PathFinder.find_spec(name, [str(folder)])
    is_settled = sys.path.count(str(folder)) > 1 and name not in sys.modules
    if not (neighbour and neighbour.origin) or is_library(folder) or is_settled or local_file(sys.modules.get(name)):
        return None
    installed = PathFinder.find_spec(name, list(filter(is_library, sys.path)))
    return installed if installed and installed.origin else None


def load_class(named: str) -> tuple[Any, Plugin]:
    """The object that `path/to/file.py:Class` names."""
    file_name, _, class_name = named.rpartition(":")
    if not file_name.endswith(".py") or not class_name.isidentifier():
        raise InputError(f"'{named}' does not name a class. Write --method path/to/file.py:ClassName.")
    path = Path(file_name).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"The method file {file_name} does not exist.")
    importlib.invalidate_caches()
    plugin = Plugin(path)
    try:
        with plugin.watcher.watching(), plugin, plugin.watcher.tracing():
            module = plugin.run()
    except FsbenchError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{file_name} failed to load{where}: {type(error).__name__}: {first_line(error)}") from error
    if not hasattr(module, class_name):
        raise InputError(f"{file_name} has no class '{class_name}'.{suggestion(class_name, vars(module))}")
    return getattr(module, class_name), plugin


def local_file(value: object) -> Path | None:
    """The user's own file that is this module, or that defines this function or this class's methods."""
    if inspect.isclass(value):
        return next(filter(None, map(local_file, filter(inspect.isfunction, vars(value).values()))), None)
    names = value.__globals__ if inspect.isfunction(value) else _names_in(value)
    file = names.get("__file__")
    return Path(file).resolve() if file and is_local(names.get("__name__", ""), file) and Path(file).exists() else None


def _names_in(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _local_modules() -> dict[str, ModuleType]:
    found = {}
    for name in sys.modules.keys() - _library_modules:
        names = _names_in(sys.modules[name])
        files = [str(names["__file__"])] if names.get("__file__") else []
        # A package with no __init__.py has folders alone.
        with suppress(KeyError):  # they are looked up in its parent, which a failed import has taken away
            files = files or [f"{folder}/__init__.py" for folder in names.get("__path__") or ()]
        if not all(is_local(name, file) for file in files):
            _library_modules.add(name)
        elif files:
            found[name] = sys.modules[name]
    return found


def _swap_local_modules(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Returns those that it took out."""
    taken = {name: sys.modules.pop(name) for name in _local_modules()}
    sys.modules.update(modules)
    return taken
