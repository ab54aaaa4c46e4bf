"""Modules that turn other models' outputs into features [B,width]."""

import inspect
from typing import Any

from torch import Tensor, nn

from fsbench.core.errors import InputError

# Their classifiers read the class token. Their pooler is a further layer, which most files lack.
CLASS_TOKEN_MODELS = ("vit", "deit", "vit_msn")


class TransformersFeatures(nn.Module):
    """A CLIP's image embedding, a plain ViT's class token, and otherwise the pooled output."""

    def __init__(self, model: Any, interpolates: bool) -> None:
        super().__init__()
        self.is_two_towers = hasattr(model, "get_image_features")
        is_classifier = type(model).__name__.endswith("ForImageClassification")
        self.model = getattr(model, "vision_model", model.base_model) if is_classifier else model
        if self.is_two_towers and hasattr(model, "text_model"):
            del model.text_model
        parameters = inspect.signature(self._forward).parameters
        takes_it = "interpolate_pos_encoding" in parameters or hasattr(self.model, "vision_model")
        self.options = {"interpolate_pos_encoding": True} if interpolates and takes_it else {}

    @property
    def _forward(self) -> Any:
        return self.model.get_image_features if self.is_two_towers else self.model.forward

    def forward(self, images: Tensor) -> Tensor:
        output = self._forward(pixel_values=images, **self.options)
        if isinstance(output, Tensor):
            return output
        if self.model.config.model_type in CLASS_TOKEN_MODELS:
            return output.last_hidden_state[:, 0]
        for name in ("image_embeds", "pooler_output"):
            if getattr(output, name, None) is not None:
                return getattr(output, name).flatten(1)
        raise InputError(
            f"A {self.model.config.model_type} model gives no pooled features, so it cannot be a backbone."
        )


class Flat(nn.Module):
    """Holds a user's module to the shape that methods expect."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images)
        if isinstance(output, Tensor) and output.ndim >= 2 and output.numel() == len(images) * output.shape[1]:
            return output.flatten(1)
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"A backbone must give one tensor [B, D] for images [B, 3, H, W], and this gives {found}.")


class NoNetwork(nn.Module):
    """Stands for the extractor of precomputed features. It has their width, and takes only images of no size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, images: Tensor) -> Tensor:
        if images.numel():
            raise InputError("There is no backbone for images, since the features were precomputed. Name --backbone.")
        return images.new_zeros(len(images), self.width)
