"""Cosines between images and the prompts of their possible classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import MethodSettings
from fsbench.methods.builtin.heads import FrozenHead

NAME = "{}"


@dataclass(frozen=True)
class ZeroShotSettings(MethodSettings):
    prompt: str = f"a photo of a {NAME}."

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        if NAME not in self.prompt:
            raise InputError(f"The prompt needs {NAME} where the class's name goes, as in '{ZeroShotSettings.prompt}'")


class ZeroShot(FrozenHead):
    """The class whose name, in a prompt, is nearest under CLIP's text tower. It ignores the support."""

    title = "Zero-shot"
    citation = (
        "Radford et al., Learning Transferable Visual Models From Natural Language Supervision (2021), "
        "https://arxiv.org/abs/2103.00020"
    )
    departures = ("It takes one prompt, where the paper averages several that were written for each dataset.",)
    Settings = ZeroShotSettings
    reads_class_names = needs_text_tower = True
    settings: ZeroShotSettings

    def build(self) -> None:
        self._tower = self.backbone.text_tower()
        self._texts: dict[str, Tensor] = {}

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        # One at a time, so that a name's vector does not depend on the episode in which it first comes.
        for name in set(self.class_names) - self._texts.keys():
            prompt = self.settings.prompt.replace(NAME, name)
            self._texts[name] = self._tower.embed_texts([prompt])[0].to(query.device)
        texts = torch.stack([self._texts[name] for name in self.class_names])
        return self._tower.scale * self._tower.embed_features(query) @ texts.T
