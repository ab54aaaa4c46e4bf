"""Reading pickles of plain data and arrays, without running anything that they name."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from fsbench.core.errors import InputError, first_line


class _Parts:
    """Stands in for a NumPy array or type. NumPy's own unpickling trusts its input, so it never sees the file."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _number(kind: _Parts, stored: bytes) -> Any:
    return np.frombuffer(stored, _numeric_type(kind))[0].item()


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Parts,
    ("numpy", "dtype"): _Parts,
    ("numpy.core.multiarray", "_reconstruct"): _Parts,
    ("numpy.core.numeric", "_frombuffer"): _Parts,
    ("numpy.core.multiarray", "scalar"): _number,
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin-1"),
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): lambda *factory: {},
    ("builtins", "list"): list,
    ("__builtin__", "list"): list,
}


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module.replace("._core", ".core"), name))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not loaded because it could run code")
        return stand_in


def read_pickle(path: Path) -> dict[str, Any]:
    """A dictionary, with Python 2's byte strings as text. A tuple's or a list's items are numbered."""
    try:
        with path.open("rb") as file:
            content = _plain(_Restricted(file, encoding="bytes").load())
        if isinstance(content, list) and len(content) <= 2:
            return {str(place): item for place, item in enumerate(content)}
        return content if isinstance(content, dict) else {"": content}
    except OSError:
        raise
    except Exception as error:  # the unpickler can raise nearly anything on a damaged file
        raise InputError(f"{path} is not a pickle of plain images and labels: {first_line(error)}.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, _Parts):
        if value.state is None:
            stored, kind, shape, order = value.arguments
        else:
            _, shape, kind, is_fortran, stored = value.state
            order = "F" if is_fortran else "C"
        return np.frombuffer(stored, _numeric_type(kind)).reshape(shape, order=order)
    if isinstance(value, dict):
        return {_plain(key) if isinstance(key, bytes) else key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _numeric_type(kind: Any) -> np.dtype[Any]:
    found = np.dtype(_plain(kind.state[1]) + _plain(kind.arguments[0]))
    if found.kind not in "biufUS":
        raise ValueError(f"it holds an array of {found}, not of numbers or text")
    return found
