"""The text side of a CLIP, in each library that can hold one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class OpenClipTower:
    """`projects` says that the backbone's features lie before the image tower's last projection, as timm's do."""

    def __init__(self, model: Any, tokenizer: Any, projects: bool) -> None:
        self._projection = model.visual.proj.detach() if projects else None
        del model.visual
        self._model, self._tokenizer = model.eval(), tokenizer
        self.scale = float(model.logit_scale.detach().exp())

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self._model.encode_text(self._tokenizer(list(texts)), normalize=True)

    def embed_features(self, features: Tensor) -> Tensor:
        if self._projection is not None:
            self._projection = self._projection.to(features.device)
            features = features @ self._projection
        return functional.normalize(features, dim=-1)


class TransformersTower:
    def __init__(self, folder: Path, vocabulary_folder: Path) -> None:
        from transformers import CLIPModel, CLIPTokenizer

        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        self._tokenizer = CLIPTokenizer.from_pretrained(vocabulary_folder, **options)
        self._model: Any = CLIPModel.from_pretrained(folder, dtype=torch.float32, **options).eval()
        del self._model.vision_model
        self.scale = float(self._model.logit_scale.detach().exp())

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        most = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer(list(texts), padding=True, truncation=True, max_length=most, return_tensors="pt")
        pooled = self._model.text_model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask).pooler_output
        return functional.normalize(self._model.text_projection(pooled), dim=-1)

    def embed_features(self, features: Tensor) -> Tensor:
        return functional.normalize(features, dim=-1)
