"""DINOv2 as the transformers library stores it, loaded into timm's vision transformer, so that it needs no extra."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fsbench.datasets.resizing import NATIVE
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.weights import load_exactly, read_weights
from fsbench.methods.backbones import repositories, timm_models
from fsbench.methods.backbones.hub import download
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.pretraining import lineage_of_repository

IMAGE_SIZE = 224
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


def find(choice: Choice) -> Backbone | None:
    match = re.fullmatch(r"(?:facebook/)?dinov2[-_](small|base|large)", choice.named.strip().lower())
    if match is None:
        return None
    name, architecture = f"facebook/dinov2-{match[1]}", f"vit_{match[1]}_patch14_dinov2"
    if choice.preprocess == NATIVE:
        return repositories.on_hub(name, name)
    weights = download(name, name, ["model.safetensors"])
    return Backbone(name, architecture, load, weights, IMAGE_SIZE, lineage_of_repository(name))


def prefixes(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    has_layers = "encoder.layer.0.layer_scale1.lambda1" in shapes and "embeddings.register_tokens" not in shapes
    return [""] if has_layers and shapes.get("embeddings.mask_token", [0])[-1] in _SIZES else []


def architecture_of(shapes: Mapping[str, Sequence[int]]) -> str:
    return f"vit_{_SIZES[shapes['embeddings.mask_token'][-1]]}_patch14_dinov2"


def is_published_size(config: Mapping[str, Any]) -> bool:
    width = config.get("hidden_size", 0)
    return width in _SIZES and config.get("num_attention_heads") == width // 64


def load(backbone: Backbone) -> Any:
    assert backbone.weights
    model = timm_models.create(backbone, img_size=backbone.image_size)
    grid = backbone.image_size // model.patch_embed.patch_size[0]
    load_exactly(model, _to_timm_keys(read_weights(backbone.weights, backbone.wrapper), grid))
    return timm_models.standardised(model)


def _to_timm_keys(state: Mapping[str, Any], grid: int) -> dict[str, Any]:
    """The weights for images of `grid` × `grid` patches."""
    import torch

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
