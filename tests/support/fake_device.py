"""A simulated GPU: `--device cuda` or `mps` runs on CPU data, and fails where a real device would.

A TorchFunctionMode sees each Python-level torch call. "On the device" is a mark on a tensor's storage, so views,
parameters, autograd, vmap and fused optimisers stay ordinary CPU tensors. It cannot see backward passes, child
processes or kernels.
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
import torch._dynamo  # it inspects the functions that are patched below, so it must load first
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_CROSSING = {
    "copy_",
    "__deepcopy__",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
    "is_same_size",
}
_NO_SCALARS = {"cat", "stack", "concat", "hstack", "vstack"}  # elsewhere CUDA takes a 0-d CPU tensor
_SYNCS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "bincount"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def on_device(tensor):
    return getattr(_storage(tensor), "_on_pretend_gpu", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class FakeDevice(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.counts = torch.device(kind, 0), Counter()

    def mark(self, result):
        for tensor in _tensors(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64.")
            _storage(tensor)._on_pretend_gpu = True
        return result

    def move(self, tensor, there, dtype=None, **options):
        crosses = there != on_device(tensor)
        self.counts["to device" if there else "sync"] += crosses
        options["copy"] = crosses or options.get("copy", False)
        moved = tensor.to(CPU, dtype or tensor.dtype, **options)
        return self.mark(moved) if there else moved

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if on_device(args[0]):
                answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
                return answers[attribute] if attribute in answers else self.mark(func(*args))
            return func(*args)
        if name == "_parse_to" or func is torch.device or (name == "__set__" and func.__self__.__name__ == "data"):
            return func(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self.move(args[0], name == "cuda")
        if name in ("to", "type_as"):
            options = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
            if args[1:] and isinstance(args[1], Tensor):
                return self.move(args[0], on_device(args[1]), args[1].dtype, **options)
            device, dtype, _, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and device.type == "meta":
                return func(*args, **kwargs)
            return self.move(args[0], on_device(args[0]) if device is None else device != CPU, dtype, **options)
        if name == "pin_memory":
            if on_device(args[0]):
                raise RuntimeError("cannot pin a device tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        if name == "get_device" and on_device(args[0]):
            return 0

        tensors = _tensors((args, kwargs))
        here = [on_device(tensor) for tensor in tensors]
        there = any(here)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            there, kwargs["device"] = torch.device(kwargs["device"]).type != "cpu", CPU
            if name in ("as_tensor", "asarray"):  # these may alias their input
                return self.move(func(*args, **kwargs), there)
        elif name in _CROSSING:
            there = here[0]
        elif there and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        elif there and name in ("__getitem__", "__setitem__"):
            indices, there = _tensors(args[1]), here[0]
            if not there and any(on_device(index) and index.dim() for index in indices):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            advanced = any(index.dim() for index in indices) or hasattr(args[1], "__array_interface__")
            if advanced and args[2:] and isinstance(args[2], Tensor) and args[2].dim() and on_device(args[2]) != there:
                self.refuse(name)
        elif there and not all(here):
            strays = [tensor for tensor, placed in zip(tensors, here, strict=True) if not placed]
            in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
            if (
                name in _NO_SCALARS
                or any(tensor.dim() for tensor in strays)
                or (in_place and not here[0] and "foreach" not in name)
            ):
                self.refuse(name)
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.device.type}' device type for generator but found 'cpu'")
        self.counts["sync" if name in _SYNCS else "calls"] += there
        result = func(*args, **kwargs)
        return self.mark(result) if there else result

    def refuse(self, name):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {self.device} and cpu! (in {name})"
        )


@contextlib.contextmanager
def fake_device(kind="cuda", capability=(9, 0), gpus=1):
    """With capability (8, 0) or more, CUDA's autocast becomes the CPU's, in bfloat16."""
    real_autocast = torch.autocast.__init__

    def autocast(self, device_type, *args, **kwargs):
        real_autocast(self, "cpu", *args, **kwargs)

    answers = {
        "torch.cuda.is_available": kind == "cuda",
        "torch.cuda.device_count": gpus if kind == "cuda" else 0,
        "torch.cuda.get_device_capability": capability,
        "torch.cuda.get_arch_list": ["sm_70", "sm_80", "sm_90"],
        "torch.cuda.get_device_name": "fake GPU",
        "torch.cuda.max_memory_allocated": 0,
        "torch.cuda.is_current_stream_capturing": False,
        "torch.cuda.set_device": None,
        "torch.accelerator.synchronize": None,
        "torch.accelerator.current_accelerator": None,  # or optimisers ask the driver for a stream
        "torch.backends.mps.is_available": kind == "mps",
    }
    with contextlib.ExitStack() as stack:
        for target, answer in answers.items():
            stack.enter_context(mock.patch(target, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast))
        yield stack.enter_context(FakeDevice(kind))
