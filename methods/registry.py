"""Methods by name: the built-in ones, registered classes and installed packages' entry points."""

import dataclasses
import importlib
import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger
from fsbench.core.names import canonical, choose
from fsbench.methods.base import Method
from fsbench.methods.plugins import load_class, source_digest

ENTRY_POINT_GROUP = "fsbench.methods"
CONTROL = "simpleshot"

BUILT_IN = {
    "camelu": "camelu:CAMeLU",
    "caml": "caml:CAML",
    "camelu-maml": "camelu_maml:CAMeLUMAML",
    "psco": "psco:PsCo",
    "umtra": "umtra:UMTRA",
    "cactus-maml": "cactus:CactusMAML",
    "cactus-protonet": "cactus:CactusProtoNet",
    "cnaps": "cnaps:CNAPs",
    "cnap-cmf": "cnaps:CNAPCMF",
    "meta-gmvae": "meta_gmvae:MetaGMVAE",
    "beclr": "beclr:BECLR",
    "simclr": "simclr:SimCLR",
    "swav": "swav:SwAV",
    "maml": "maml:MAML",
    "protonet": "protonet:ProtoNet",
    "matchingnet": "matchingnet:MatchingNet",
    "supervised": "supervised:Supervised",
    "centroid": "controls:Centroid",
    "simpleshot": "controls:SimpleShot",
    "linear-probe": "controls:LinearProbe",
    "finetune": "controls:Finetune",
}
_GROUPS = {"cactus": ("cactus-maml", "cactus-protonet")}

_registered: dict[str, type[Method]] = {}
_MethodClass = TypeVar("_MethodClass", bound=type[Method])
MethodSpec = str | type[Method]


@dataclass(frozen=True)
class NamedMethod:
    """`version` changes whenever the method's scores can: it keys checkpoints and results."""

    name: str
    cls: type[Method]
    version: str
    spec: MethodSpec  # how to name it again

    @property
    def title(self) -> str:
        return vars(self.cls).get("title") or self.name


def register(method: _MethodClass) -> _MethodClass:
    """Make a `Method` subclass available by its name. Usable as a class decorator."""
    name = _name_outside_method(_validated(method, repr(method)))
    earlier = _registered.get(name, method)
    # Running a notebook cell again defines a new class of the same name, and that is no clash.
    if (earlier.__module__, earlier.__qualname__) != (method.__module__, method.__qualname__):
        raise InputError(f"The method name '{name}' is taken by {earlier.__module__}.{earlier.__qualname__}.")
    _registered[name] = method
    return method


def method_names() -> list[str]:
    installed = [canonical(point.name) for point in entry_points(group=ENTRY_POINT_GROUP)]
    for name in sorted(set(installed) & {*BUILT_IN, *_GROUPS, "all"}):
        logger.warning(f"An installed package offers a method '{name}'. It is ignored, because that name is built in.")
    return list(dict.fromkeys([*BUILT_IN, *_registered, *installed]))


def resolve(spec: MethodSpec | NamedMethod) -> list[NamedMethod]:
    """The methods that a name, a group's name, `file.py:Class` or a class stands for."""
    if isinstance(spec, NamedMethod):
        return [spec]
    if not isinstance(spec, str):
        return [_outside(_validated(spec, repr(spec)), spec)]
    if ":" in spec or spec.endswith(".py"):
        return [_outside(_validated(load_class(spec), spec), spec)]
    names = method_names()
    groups = {"all": tuple(names), **_GROUPS}
    name = choose("method", spec, [*names, *groups])
    return [find(member) for member in groups.get(name, (name,))]


def portable(method: NamedMethod) -> MethodSpec | NamedMethod:
    """How to name it to another process. A class that cannot be imported travels whole, and so keeps its version."""
    travels_whole = method.cls.__module__ == "__main__" or "<locals>" in method.cls.__qualname__
    return method if travels_whole else method.spec


def find(name: str) -> NamedMethod:
    if name in BUILT_IN:
        module, class_name = BUILT_IN[name].split(":")
        method = getattr(importlib.import_module(f"fsbench.methods.{module}"), class_name)
        return NamedMethod(name, method, str(method.version), name)
    points = {point.value: point for point in entry_points(group=ENTRY_POINT_GROUP) if canonical(point.name) == name}
    if not points:
        return _outside(_registered[name], _registered[name], name)
    if len(points) > 1:
        raise InputError(f"Several packages provide the method '{name}': {', '.join(points)}. Uninstall one.")
    ((target, point),) = points.items()
    try:
        method = point.load()
    except Exception as error:
        raise InputError(f"The method '{name}' ({target}) failed to load: {first_line(error)}") from error
    return _outside(_validated(method, target), name, name)


def _outside(method: type[Method], spec: MethodSpec, name: str | None = None) -> NamedMethod:
    return NamedMethod(name or _name_outside_method(method), method, f"{method.version}+{source_digest(method)}", spec)


def _name_outside_method(method: type[Method]) -> str:
    # Only the class's own name counts: a subclass of a built-in is not that built-in.
    name = canonical(vars(method).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", method.__name__))
    if name in BUILT_IN or name in _GROUPS or name == "all":
        raise InputError(f"The method name '{name}' is built in. Give {method.__name__} another `name`.")
    return name


def _validated(method: Any, origin: str) -> type[Method]:
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{origin} is not a subclass of fsbench.Method.")
    if not (method._overrides("predict") or method._overrides("classify")):
        raise InputError(f"{origin} defines neither predict nor classify.")
    if method._overrides("state_dict") != method._overrides("load_state_dict"):
        raise InputError(f"{origin} must define both state_dict and load_state_dict, or neither.")
    if not dataclasses.is_dataclass(method.Settings):
        raise InputError(f"The Settings of {origin} must be a dataclass.")
    if isinstance(method.pretrained_on, str):
        raise InputError(f"The pretrained_on of {origin} must be a list of dataset names, not one string.")
    return method
