"""DINOv2 as the transformers library stores it, in the key names of timm's vision transformer."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

_RENAMES = (
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("encoder.layer.", "blocks."),
    ("attention.output.dense", "attn.proj"),
    ("layer_scale1.lambda1", "ls1.gamma"),
    ("layer_scale2.lambda1", "ls2.gamma"),
    ("layernorm.", "norm."),
)


def to_timm_keys(state: Mapping[str, Tensor], grid: int) -> dict[str, Tensor]:
    """The weights for images of `grid` × `grid` patches."""
    renamed = {}
    for key, value in state.items():
        for theirs, ours in _RENAMES:
            key = key.replace(theirs, ours)
        renamed[key] = value
    renamed.pop("embeddings.mask_token")
    for key in list(renamed):
        match = re.fullmatch(r"(.*)attention\.attention\.query\.(weight|bias)", key)
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        if match and all(part in renamed for part in parts):
            renamed[f"{match[1]}attn.qkv.{match[2]}"] = torch.cat([renamed.pop(part) for part in parts])
    if "pos_embed" in renamed:
        renamed["pos_embed"] = _resample_positions(renamed["pos_embed"], grid)
    return renamed


def _resample_positions(positions: Tensor, grid: int) -> Tensor:
    """[1,1+G*G,D] -> [1,1+grid*grid,D]. Without antialiasing, unlike timm, as the model was trained."""
    stored_grid = math.isqrt(positions.shape[1] - 1)
    patches = positions[:, 1:].unflatten(1, (stored_grid, stored_grid)).permute(0, 3, 1, 2)
    resampled = functional.interpolate(patches, size=(grid, grid), mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1], resampled.flatten(2).mT], dim=1)
