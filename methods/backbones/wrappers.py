"""Libraries' models as modules from images to features, and their text towers."""

import copy
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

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
        if isinstance(output, Tensor) and output.ndim >= 2 and output.shape[2:].numel() == 1:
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


class Copies(TorchFunctionMode):
    """Notes what is copied into each tensor, by its `id`. That is how `load_state_dict` fills a model."""

    def __init__(self) -> None:
        self.sources: dict[int, Tensor] = {}
        self._filled: list[Tensor] = []  # so that no id is used again

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0]  # timm copies the configuration that holds the weights, which would cut their graph
        if func is Tensor.copy_:
            self.sources[id(args[0])] = args[1]
            self._filled.append(args[0])
        return func(*args, **(kwargs or {}))


class OpenClipTower:
    """`projects` says that the backbone's features lie before the image tower's last projection, as timm's do."""

    def __init__(self, model: Any, tokenizer: Any, projects: bool) -> None:
        self._projection = model.visual.proj.detach() if projects else None
        del model.visual
        self._model, self._tokenizer = model.eval(), tokenizer
        self.scale = float(model.logit_scale.detach().exp())

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str], unit: bool = True) -> Tensor:
        model, tokens = self._model, self._tokenizer(list(texts))
        if getattr(model, "text_pool_type", "") == "argmax" and model.attn_mask is not None:
            # No token sees a later one, so the padding, which is most of the work, changes nothing.
            length, model = int(tokens.argmax(dim=1).max()) + 1, copy.copy(model)
            tokens, cut = tokens[:, :length], model.positional_embedding[:length]
            vars(model).update(positional_embedding=cut, attn_mask=model.attn_mask[:length, :length])
        return model.encode_text(tokens, normalize=unit)

    def embed_features(self, features: Tensor, unit: bool = True) -> Tensor:
        if self._projection is not None:
            self._projection = self._projection.to(features.device)
            features = features @ self._projection
        return functional.normalize(features, dim=-1) if unit else features


class TransformersTower:
    def __init__(self, folder: Path, vocabulary_folder: Path) -> None:
        from transformers import CLIPModel, CLIPTokenizer

        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        self._tokenizer = CLIPTokenizer.from_pretrained(vocabulary_folder, **options)
        self._model: Any = CLIPModel.from_pretrained(folder, dtype=torch.float32, **options).eval()
        del self._model.vision_model
        self.scale = float(self._model.logit_scale.detach().exp())

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str], unit: bool = True) -> Tensor:
        most = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer(list(texts), padding=True, truncation=True, max_length=most, return_tensors="pt")
        pooled = self._model.text_model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask).pooler_output
        return self.embed_features(self._model.text_projection(pooled), unit)

    def embed_features(self, features: Tensor, unit: bool = True) -> Tensor:
        return functional.normalize(features, dim=-1) if unit else features
