"""A benchmark harness for few-shot image classification.

The names in `__all__` are the public interface. They load on first use, so importing is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsbench.api import load_results, run
    from fsbench.core.errors import FsbenchError
    from fsbench.methods.base import Method
    from fsbench.methods.registry import register

__all__ = ["FsbenchError", "Method", "load_results", "register", "run"]

_HOMES = {
    "FsbenchError": "core.errors",
    "Method": "methods.base",
    "load_results": "api",
    "register": "methods.registry",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fsbench' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fsbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
