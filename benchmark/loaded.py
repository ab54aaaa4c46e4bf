"""A model in memory. The harness scores a method only through this."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.datasets.images import Images, inputs_of, resized_by
from fsbench.methods.api.backbone import Backbone, backbone_info
from fsbench.methods.api.extractor import preprocessing
from fsbench.methods.api.method import Method, NetworkMethod
from fsbench.methods.api.snapshot import Snapshot
from fsbench.methods.toolkit.features import to_unit_range
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.seeding import seeded
from fsbench.plan.model import Model
from fsbench.storage.checkpoints import TrainingReport


class Given(NamedTuple):
    """What an episode holds for a method that asks for more than the support. `Method` describes each."""

    class_names: tuple[str, ...] = ()
    validation: tuple[Tensor, Tensor] | None = None
    views: Tensor | None = None


@dataclass(eq=False)
class LoadedModel:
    model: Model
    method: Method
    seed: int
    device: torch.device
    backbone: Backbone | None  # the method's own view of it
    weights: str | None  # names what the method has learned; None if nothing does
    report: TrainingReport | None = None
    file: Path | None = None

    @classmethod
    def build(cls, model: Model, seed: int, device: torch.device) -> Self:
        """With the weights that it starts from. It shares nothing that it could change with another method."""
        backbone: Any = model.backbone and model.backbone.for_method(device)
        kind = model.spec.load()
        with model.running(), seeded(seed, "build"), model.tracing():
            method = kind()
            method.settings, method.image_size = copy.deepcopy(model.settings), model.image_size
            method.ways, method.device, method.backbone = model.ways, device, backbone
            if kind.tunes_backbone:
                method.network = backbone.tunable()
            method.build()
        if isinstance(method, NetworkMethod):
            if not isinstance(getattr(method, "network", None), torch.nn.Module):
                raise InputError(f"{model.name} is a NetworkMethod, so its build must set self.network to a module.")
            method.network.to(device).eval()
        return cls(model, method, seed, device, backbone, None if model.spec.trains else f"seed {seed}")

    @property
    def adapts(self) -> bool:
        return self.model.traits.adapts and not self.model.built_in_set

    @property
    def has_own_embed(self) -> bool:
        return getattr(self.method.embed, "__func__", None) is not Method.embed

    @property
    def has_features(self) -> bool:
        return self.has_own_embed or bool(self.method.frozen_backbone)

    @property
    def embeds_with_plain_backbone(self) -> bool:
        """Whether no code or choice of the method's bears on its features, so that every method may share them."""
        method, backbone = self.method, self.backbone
        if self.has_own_embed or not method.frozen_backbone or backbone is None:
            return False
        return method.backbone is backbone and method.image_size == backbone.image_size and bool(backbone.cache_key)

    @property
    def embeds_its_own_way(self) -> bool:
        return self.has_features and not self.embeds_with_plain_backbone

    @property
    def features_key(self) -> str | None:
        """Names `embed` by content. With None, features are not stored."""
        if self.backbone and self.embeds_with_plain_backbone:
            return self.backbone.cache_key
        if self.weights is None or not self.has_features or self.model.traits.random_features:
            return None
        resizing = self.model.resizing.key_parts
        return digest(self.model.training_choices, self.model.values, self.model.ways, self.weights, *resizing)

    def view(self, images: Images) -> Images:
        """With the resizing that it is tested under."""
        return resized_by(images, self.model.resizing)

    def pixel_source(self, images: Images) -> PixelSource:
        return PixelSource(self.view(images), self.method.image_size, self.device)

    def pixels(self, images: Images, positions: NDArray[np.int64]) -> Tensor:
        """A few of the images, once."""
        return to_unit_range(inputs_of(self.view(images), positions, self.method.image_size), self.device)

    def preprocessing(self) -> dict[str, Any] | None:
        method, backbone = self.method, self.backbone
        if backbone and self.model.spec.runs_on_backbone:
            known = backbone_info(backbone)["preprocessing"]
            if method.image_size == backbone.image_size or not known:
                return known
            return known | {"resizing": self.model.resizing.at(method.image_size).description}
        modules = [value for value in vars(method).values() if isinstance(value, torch.nn.Module)]
        return preprocessing(modules, self.model.resizing, method.image_size)

    @property
    def training_mean(self) -> Tensor | None:
        return self.method.training_mean if self.model.traits.reads_training_mean else None

    @training_mean.setter
    def training_mean(self, mean: Tensor | None) -> None:
        self.method.training_mean = None if mean is None else mean.to(self.device)

    def state(self) -> dict[str, Tensor] | None:
        with self.model.running():
            state = self.method.state_dict()
        for key, value in (state or {}).items():
            if not isinstance(value, Tensor):
                raise InputError(f"The state_dict of {self.model.name} must hold only tensors, and '{key}' is none.")
        return None if state is None else {key: value.detach().to("cpu", copy=True) for key, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        with self.model.running():
            self.method.load_state_dict({key: value.to(self.device) for key, value in state.items()})
        if isinstance(self.method, NetworkMethod):
            self.method.network.eval()

    def adapt(self, images: Tensor) -> Any:
        with self.model.running():
            return self.method.adapt(images.clone()) if self.adapts else None

    # Outputs are copied, since a method may fill the same buffer every time.

    def embed(self, state: Any, images: Tensor) -> Tensor:
        with self.model.running():
            return torch.as_tensor(self.method.embed(images, state)).detach().clone()

    @property
    def takes_one_episode(self) -> bool:
        traits = self.model.traits
        return bool(traits.reads_class_names or traits.reads_validation or traits.views or self.method.tunes_backbone)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor, given: Iterable[Given] = ()) -> Tensor:
        """If it `takes_one_episode`, there is a `given` for each."""
        if not self.takes_one_episode:
            return self._classify(support, labels, query)
        scores, method = [], self.method
        for own, *episode in zip(given, support.split(1), labels.split(1), query.split(1), strict=True):
            if self.model.traits.reads_class_names:
                method.class_names = own.class_names
            method.validation, method.views = own.validation, own.views
            scores.append(self._classify(*episode))
        return torch.cat(scores) if len(scores) > 1 else scores[0]

    def _classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        with self.model.running(), ExitStack() as afterwards:
            if self.method.tunes_backbone:
                afterwards.callback(setattr, self.method, "network", self.method.network)
                afterwards.callback(Snapshot(self.method.network).restore)
            return torch.as_tensor(self.method.classify(support, labels, query)).detach().clone()
