"""Slow copies of a network, and queues of its past outputs."""

import copy

import torch
from torch import Tensor, nn


def frozen_copy(network: nn.Module) -> nn.Module:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(slow: nn.Module, online: nn.Module, momentum: float) -> None:
    """slow ← momentum·slow + (1-momentum)·online. Batch-norm statistics are copied."""
    for kept, new in zip(slow.parameters(), online.parameters(), strict=True):
        kept.lerp_(new, 1 - momentum)
    for kept_buffer, new_buffer in zip(slow.buffers(), online.buffers(), strict=True):
        kept_buffer.copy_(new_buffer)


def pushed(queue: Tensor, rows: Tensor) -> Tensor:
    """The queue with `rows` in front and as many of its oldest gone. A new tensor: a loss may hold the old."""
    return torch.cat([rows.detach(), queue])[: len(queue)]
