"""Dividing a training step among torchrun's processes.

Every process gets the same batch and computes the same loss. Only making the images and the heavy network's pass are
divided, so the gradient is that of one process, up to rounding, also where the loss compares a batch's images.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from fsbench.core import distributed

_may_divide = ContextVar("may_divide", default=False)


@contextmanager
def dividing(allowed: bool) -> Iterator[None]:
    """Only a step's own batch is the same in every process, and so may be divided. A share of it is not."""
    token = _may_divide.set(allowed)
    try:
        yield
    finally:
        _may_divide.reset(token)


def may_divide() -> bool:
    return _may_divide.get() and distributed.world_size() > 1


class _Step(nn.Module):
    def __init__(self, network: nn.Module, loss_at: Callable[[int], Tensor]) -> None:
        super().__init__()
        self.network, self._loss_at = network, loss_at

    def forward(self, step: int) -> Tensor:
        with dividing(True):
            return self._loss_at(step)


def shared_steps(network: nn.Module, loss_at: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
    """`loss_at`, with gradients averaged over the processes."""
    if distributed.world_size() == 1:
        return loss_at
    return DistributedDataParallel(_Step(network, loss_at), broadcast_buffers=False, find_unused_parameters=True)


def own_share(count: int) -> range:
    """The items that fall to this process. If some process would get none, each takes them all."""
    if not may_divide() or count < distributed.world_size():
        return range(count)
    return range(
        count * distributed.rank() // distributed.world_size(),
        count * (distributed.rank() + 1) // distributed.world_size(),
    )


def completed(images: Tensor) -> Tensor:
    """Each process has made its `own_share` of the `images`, and left the others black. All get them all."""
    if may_divide():
        images = images.contiguous()
        torch.distributed.all_reduce(images, torch.distributed.ReduceOp.MAX)  # so what all have made stays as it is
    return images


def divided(function: Callable[..., Tensor], *batches: Tensor, batch_norm: bool = False) -> Tensor:
    """`function(*batches)`, where each row of the result [B,...] comes from the same row of the batches.

    With `batch_norm`, the rows may also meet in batch-norm layers, whose statistics are then pooled.
    """
    count = len(batches[0])
    own = own_share(count)
    if len(own) == count:
        return function(*batches)
    with dividing(False), _PooledBatchNorm() if batch_norm else nullcontext():
        rows = function(*(batch[own.start : own.stop] for batch in batches))
    before, after = (rows.new_zeros(length, *rows.shape[1:]) for length in (own.start, count - own.stop))
    return _AllReduce.apply(torch.cat([before, rows, after]))


class _AllReduce(torch.autograd.Function):
    """Every process's loss reads the sum, so its gradient is a sum too. DDP's mean takes that factor out again."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _AllReduce.apply(gradients[0])


class _PooledBatchNorm(TorchFunctionMode):
    """torch's own SyncBatchNorm runs only on GPUs, and would change the networks' classes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"]:
            return _pooled_batch_norm(*args, **kwargs)
        return func(*args, **kwargs)


def _pooled_batch_norm(
    maps: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """maps [B,C,H,W] -> the same shape."""
    values, axes = maps.to(weight.dtype), (0, 2, 3)
    own_count = values.new_tensor([values[:, 0].numel()])
    sums, count = _AllReduce.apply(torch.cat([values.sum(axes), own_count])).split([len(weight), 1])
    mean = sums / count.detach()
    centred = values - mean[:, None, None]
    variance = _AllReduce.apply(centred.square().sum(axes)) / count.detach()
    with torch.no_grad():
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    scale = weight * (variance + eps).rsqrt()
    return torch.addcmul(bias[:, None, None], centred, scale[:, None, None]).to(maps.dtype)
