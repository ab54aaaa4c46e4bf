"""Cosines between images and the prompts of their possible classes."""

import torch
from torch import Tensor

from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.zero_shot import spec


@implements(spec.ZERO_SHOT)
class ZeroShot(Method):
    settings: spec.ZeroShotSettings
    class_names: tuple[str, ...]  # the episode's, by label

    def build(self) -> None:
        self._tower = self.backbone.text_tower()
        self._texts: dict[str, Tensor] = {}

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        # One at a time, so that a name's vector does not depend on the episode in which it first comes.
        for name in set(self.class_names) - self._texts.keys():
            prompt = self.settings.prompt.replace(spec.NAME, name)
            self._texts[name] = self._tower.embed_texts([prompt])[0].to(query.device)
        texts = torch.stack([self._texts[name] for name in self.class_names])
        return self._tower.scale * self._tower.embed_features(query) @ texts.T
