"""Loading a method from a user's file, and telling when its source has changed."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsbench.core.cache import digest
from fsbench.core.errors import FsbenchError, InputError, first_line
from fsbench.core.names import suggestion

# Python keeps running the code that it imported, whatever happens to the file afterwards.
_digest_at_first_use: dict[type, str] = {}
_sibling_sources: dict[Path, bytes] = {}


def load_class(spec: str) -> Any:
    """The object that `path/to/file.py:Class` names."""
    file_name, _, class_name = spec.rpartition(":")
    if not file_name.endswith(".py") or not class_name.isidentifier():
        raise InputError(f"'{spec}' does not name a class. Write --method path/to/file.py:ClassName.")
    path = Path(file_name).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"The method file {file_name} does not exist.")

    module_spec = importlib.util.spec_from_file_location(f"_fsbench_plugin_{digest(str(path))[:8]}", path)
    assert module_spec is not None
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    _forget_edited_siblings(path)
    try:
        # Compiled here because Python's bytecode cache misses a same-length edit within one second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except FsbenchError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{file_name} failed to load{where}: {type(error).__name__}: {first_line(error)}") from error
    if not hasattr(module, class_name):
        raise InputError(f"{file_name} has no class '{class_name}'.{suggestion(class_name, vars(module))}")
    return getattr(module, class_name)


def source_digest(method: type) -> str:
    """A hash of the files that define `method` and of the modules beside them that they import.

    A class with no source of its own (from a notebook, or made by a function) gets a new value on
    each call: nothing shows that it is unchanged, so nothing stored may answer for it.
    """
    own_classes = [
        cls
        for cls in method.__mro__
        if cls.__module__.partition(".")[0] not in ("fsbench", *sys.stdlib_module_names) or cls is method
    ]
    files = [_source_file(cls) for cls in own_classes]
    if not all(files):
        return uuid.uuid4().hex[:12]
    if method not in _digest_at_first_use:
        reached = {found for file in files if file for found in _with_local_imports(file)}
        hashes = sorted(hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest() for file in reached)
        _digest_at_first_use[method] = digest(method.__qualname__, hashes)[:12]
    return _digest_at_first_use[method]


def _source_file(cls: type) -> Path | None:
    try:
        name = inspect.getsourcefile(cls)
    except (TypeError, OSError):
        return None
    return Path(name) if name and Path(name).is_file() and "<locals>" not in cls.__qualname__ else None


def _forget_edited_siblings(plugin: Path) -> None:
    siblings = {file: file.read_bytes() for file in _with_local_imports(plugin) - {plugin}}
    if any(_sibling_sources.get(file, source) != source for file, source in siblings.items()):
        for name, module in list(sys.modules.items()):
            if Path(vars(module).get("__file__") or "") in siblings:
                del sys.modules[name]
    _sibling_sources.update(siblings)


def _with_local_imports(file: Path) -> set[Path]:
    reached, pending = {file}, [file]
    while pending:
        found = set(_local_imports(pending.pop())) - reached
        reached |= found
        pending += found
    return reached


def _local_imports(file: Path) -> Iterator[Path]:
    """The files that `file` imports from its own package or, outside a package, from its folder."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:
        return
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, bases = [alias.name for alias in node.names], {root, file.parent}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            bases = set(file.parents[node.level - 1 : node.level]) if node.level else {root, file.parent}
        else:
            continue
        for base in bases:
            for parts in (name.split(".") for name in names):
                # In site-packages, every other installed library lies beside the method's package.
                installed = base.name in ("site-packages", "dist-packages")
                if parts[0] == "fsbench" or (installed and not file.is_relative_to(base / parts[0])):
                    continue
                for depth in range(1, len(parts) + 1):
                    target = base.joinpath(*parts[:depth])
                    yield from filter(Path.is_file, (target.with_suffix(".py"), target / "__init__.py"))
