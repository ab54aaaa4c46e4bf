"""Trading time for memory on large tasks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_MOST_PIXELS_KEPT = 128 * 84 * 84


def recomputed(block: nn.Module, images: Tensor, *inputs: Any) -> Any:
    """`block(*inputs)`. If they stem from many `images`, the backward pass runs the block again to save memory."""
    if torch.is_grad_enabled() and images[:, 0].numel() > _MOST_PIXELS_KEPT:
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)
