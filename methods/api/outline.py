"""A built-in method's declarations, without the seconds that importing torch takes.

`list`, and a run whose results are stored, need only a class's attributes and its settings. So its file is run under
another name, with a placeholder for whatever computes, as Sphinx mocks imports. The real class is imported later.
"""

import builtins
import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

BUILT_IN_PACKAGE = "fsbench.methods.builtin"
SUFFIX = "_outline"
_COMPUTING = (
    "torch",
    "sklearn",
    "fsbench.methods.toolkit",
    "fsbench.methods.api.context",
    "fsbench.methods.backbones.encoders",
)
_DECLARING = "fsbench.methods.toolkit.settings"


class _Inert(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls


class _Placeholder(metaclass=_Inert):
    """It can be extended, called and used as a decorator."""


@cache
def outline(name: str) -> ModuleType:
    real = find_spec(name)
    spec = real and spec_from_file_location(name + SUFFIX, real.origin)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(name: str, *arguments: Any) -> Any:
    if name.startswith(BUILT_IN_PACKAGE):
        return outline(name)
    return _Placeholder if name.startswith(_COMPUTING) and name != _DECLARING else __import__(name, *arguments)
