"""Balanced assignment by Sinkhorn's iteration, for PsCo, SwAV and BECLR."""

import torch
from torch import Tensor


@torch.no_grad()
def sinkhorn(scores: Tensor, epsilon: float, rounds: int, tolerance: float = 0.0) -> Tensor:
    """scores [...,R,C] -> a plan ∝ exp(scores/epsilon) whose rows sum to 1 and whose columns approach R/C.

    With a tolerance, it stops once every column's share of the total is that close to 1/C.
    """
    rows, columns = scores.shape[-2:]
    # Columns are scaled first, so shifting each changes nothing but keeps it from underflowing.
    kernel = ((scores - scores.amax(dim=-2, keepdim=True)) / epsilon).exp()
    kernel.clamp_(min=torch.finfo(kernel.dtype).tiny ** 0.5)
    row_scale = torch.ones_like(scores[..., :1])
    for _ in range(rounds):
        column_scale = (rows / columns) / (kernel.mT @ row_scale)
        row_scale = 1 / (kernel @ column_scale)
        if tolerance and ((kernel.mT @ row_scale) * column_scale / rows - 1 / columns).abs().max() < tolerance:
            break
    return row_scale * kernel * column_scale.mT
