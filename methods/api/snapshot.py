"""A method's state in memory, so that it can be put back between episodes and between the checker's experiments."""

import argparse
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsbench.methods.api.class_state import is_own, names_used
from fsbench.methods.api.plugins import local_file
from fsbench.methods.api.source_files import own_packages

# Other libraries' objects may own threads or files, as a SummaryWriter does, and must not be turned back.
_PLAIN_OBJECTS = (nn.Module, torch.optim.Optimizer, SimpleNamespace, argparse.Namespace)
_ABSENT = object()


class Snapshot:
    """Of a method or its class: attributes, the globals that its own code uses, and all that these hold.

    It is taken and restored inside `Model.running`. Objects keep their identity.
    """

    def __init__(self, method: object) -> None:
        self._root, self._packages = method, own_packages(method if isinstance(method, type) else type(method))
        self._values: list[Callable[[], object]] = []
        self._generators: list[Callable[[], object]] = []
        self._parameters: list[tuple[Tensor, Tensor]] = []
        seen: dict[int, object] = {}  # holds each value, so that its id is not used again
        pending = [method]
        while pending:
            value = pending.pop()
            if type(value) not in (type(None), bool, int, float, str) and id(value) not in seen:
                seen[id(value)] = value
                pending += self._save(value)

    def restore(self) -> None:
        for undo in self._values:
            undo()
        self.rewind()

    def has_tuned_parameter(self) -> bool:
        return any(not torch.equal(tensor.detach().cpu(), values) for tensor, values in self._parameters)

    def rewind(self) -> None:
        """Only its own random generators."""
        for undo in self._generators:
            undo()

    def _save(self, value: Any) -> Iterable[object]:
        """Returns what `value` holds."""
        if rewind := _rewinder(value):
            self._generators.append(rewind)
        elif isinstance(value, Tensor):
            if value.layout == torch.strided and not (value.is_meta or nn.parameter.is_lazy(value)):
                values = value.detach().to("cpu", copy=True)
                self._values.append(partial(_restore_tensor, value, value.data, values))
                if isinstance(value, nn.Parameter):
                    self._values.append(partial(setattr, value, "requires_grad", value.requires_grad))
                    self._values.append(partial(setattr, value, "grad", value.grad))
                if value.is_leaf and value.requires_grad:
                    self._parameters.append((value, values))
                    self._values.append(partial(setattr, value, "grad", value.grad))
                    return [value.grad]
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._values.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, dict):
            self._values.append(partial(_restore_dict, value, dict(value)))
            return list(value.values())
        elif isinstance(value, list | deque | set):
            self._values.append(partial(_restore_items, value, list(value)))
            return list(value)
        elif isinstance(value, tuple):
            return value
        else:
            return self._save_object(value)
        return ()

    def _save_object(self, value: Any) -> Iterable[object]:
        if isinstance(value, CellType):
            with suppress(ValueError):  # an empty one
                self._values.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif isinstance(value, MethodType | staticmethod | classmethod | property):
            return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
        elif isinstance(value, FunctionType):
            held = [vars(value)]  # with `__wrapped__`, under a library's decorator
            if not is_own(value, value.__module__ or "", self._packages):
                return held
            used = {name: value.__globals__.get(name, _ABSENT) for name in names_used(value.__code__)}
            self._values.append(partial(_restore_globals, value.__globals__, used))
            imported = filter(local_file, map(sys.modules.get, used))
            return [*held, *used.values(), *imported, value.__defaults__, value.__kwdefaults__, value.__closure__]
        elif isinstance(value, type | ModuleType):
            if is_own(value, value.__module__ if isinstance(value, type) else value.__name__, self._packages):
                self._values.append(partial(_restore_attributes, value, _attributes(value)))
                return [*_attributes(value).values(), *getattr(value, "__bases__", ())]
        elif self._is_plain(value):
            return [type(value), getattr(value, "__dict__", None)]
        return ()

    def _is_plain(self, value: object) -> bool:
        kind = type(value)
        if isinstance(value, nn.modules.lazy.LazyModuleMixin):  # its first call changes its class
            return False
        is_known = isinstance(value, _PLAIN_OBJECTS) or kind.__module__.startswith("sklearn.")
        return is_known or value is self._root or is_own(kind, kind.__module__, self._packages)


def _rewinder(value: object) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
        tensor.data = data
    if not torch.equal(data.cpu(), values):
        with torch.inference_mode():
            data.copy_(values)


def _differ(now: Iterable[object], saved: Iterable[object]) -> bool:
    return list(map(id, now)) != list(map(id, saved))


def _restore_dict(value: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if _differ([*value, *value.values()], [*saved, *saved.values()]):
        value.clear()
        value.update(saved)


def _restore_items(value: Any, saved: list[Any]) -> None:
    if _differ(value, saved):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(saved)


def _restore_globals(names: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        if value is _ABSENT:
            names.pop(name, None)
        else:
            names[name] = value


def _attributes(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("__") or callable(value)}


def _restore_attributes(owner: object, saved: Mapping[str, Any]) -> None:
    now = _attributes(owner)
    for name in now.keys() - saved.keys():
        if not isinstance(now[name], ModuleType):  # a package keeps the modules that were imported since
            delattr(owner, name)
    for name, value in saved.items():
        if now.get(name, _ABSENT) is not value:
            setattr(owner, name, value)
