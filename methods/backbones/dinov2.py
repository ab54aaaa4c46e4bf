"""DINOv2's weights as the transformers library stores them, under the keys of timm's vision transformer."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fsbench.methods.api.backbone import IMAGENET

IMAGE_SIZE, _PATCH = 224, 14
_SIZES = {384: "small", 768: "base", 1024: "large"}  # by width
_RENAMES = (
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("encoder.layer.", "blocks."),
    ("attention.output.dense", "attn.proj"),
    # A model in memory has these keys in newer versions of transformers.
    ("attention.o_proj", "attn.proj"),
    *((f"attention.{part[0]}_proj", f"attention.attention.{part}") for part in ("query", "key", "value")),
    ("layer_scale1.lambda1", "ls1.gamma"),
    ("layer_scale2.lambda1", "ls2.gamma"),
    ("layernorm.", "norm."),
)


def prefixes(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    has_layers = "encoder.layer.0.layer_scale1.lambda1" in shapes and "embeddings.register_tokens" not in shapes
    return [""] if has_layers and shapes.get("embeddings.mask_token", [0])[-1] in _SIZES else []


def architecture_of(shapes: Mapping[str, Sequence[int]]) -> str:
    return f"vit_{_SIZES[shapes['embeddings.mask_token'][-1]]}_patch14_dinov2"


def is_as_published(config: Mapping[str, Any], processor: Mapping[str, Any]) -> bool:
    """Whether these two files of a folder say nothing that its weights do not."""
    width = config.get("hidden_size", 0) if config.get("model_type") == "dinov2" else 0
    usual = {"num_attention_heads": width // 64, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    usual |= {"image_mean": list(IMAGENET.mean), "image_std": list(IMAGENET.std), "do_normalize": True}
    stated = {**processor, **config}
    return width in _SIZES and all(stated.get(key, own) == own for key, own in usual.items())


def to_timm_keys(state: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The weights for images of this `size`."""
    import torch

    grid = size // _PATCH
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
        # Resampled without antialiasing, unlike timm, as the model was trained.
        first, patches = renamed["pos_embed"][:, :1], renamed["pos_embed"][:, 1:]
        maps = patches.unflatten(1, (math.isqrt(patches.shape[1]), -1)).permute(0, 3, 1, 2)
        maps = torch.nn.functional.interpolate(maps, size=(grid, grid), mode="bicubic", align_corners=False)
        renamed["pos_embed"] = torch.cat([first, maps.flatten(2).mT], dim=1)
    return renamed
