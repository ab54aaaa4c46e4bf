"""What a method is to the harness. Built-in and outside methods are declared alike, by these attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from fsbench.methods.api.settings import MethodSettings, TrainingSettings
from fsbench.methods.api.weights import load_exactly

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fsbench.methods.api.backbone import Backbone
    from fsbench.methods.api.context import FitContext


class Method:
    """A few-shot classifier. The shortest one defines only `predict`.

    The harness makes an instance with no arguments, sets `settings`, `image_size`, `ways`, `device`
    and `backbone`, and calls `build`. Then come `fit` (once), `adapt`, `embed` and `classify`.
    Images are float tensors [B,3,H,W] in 0..1.
    """

    name: ClassVar[str] = ""
    """What users type; by default, the class's name in lower case with hyphens."""
    title: ClassVar[str] = ""
    """What tables print; by default, `name`."""
    citation: ClassVar[str] = ""
    version: ClassVar[int] = 1
    """Raise it when scores can change for a reason that the source does not show."""

    supervised: ClassVar[bool] = False
    """Whether `fit` receives labels."""
    transductive: ClassVar[bool] = False
    """Whether a query's scores depend on the other queries."""
    pretrained_on: ClassVar[Sequence[str] | None] = None
    """The datasets behind any weights that the method brings itself: () for none, None if undeclared."""
    frozen_backbone: ClassVar[bool] = False
    """Whether `embed` is the frozen `--backbone`. Such a method gets a control beside it."""
    tunes_backbone: ClassVar[bool] = False
    """Whether it gets pixels, and a `network` that it may change. Such a method gets a control too."""
    fixed_ways: ClassVar[bool] = False
    """Whether it has weights for each class number, and so serves only the ways that it was trained for."""
    adapts_with_labels: ClassVar[bool] = False
    """Whether `classify` changes the features by the support's labels. The AZS protocols then do not apply."""
    max_ways: ClassVar[int | None] = None
    min_shots: ClassVar[int] = 1
    max_shots: ClassVar[int | None] = None
    reads_class_names: ClassVar[bool] = False
    """Whether it reads `class_names`. It then gets one episode at a time, and tables mark it."""
    needs_text_tower: ClassVar[bool] = False
    reads_validation: ClassVar[bool] = False
    """Whether it reads `validation`. It then gets one episode at a time, and results count those labels."""
    reads_support: ClassVar[bool] = True
    """If not, the support's features are zeros, and results count no labels."""
    reads_training_mean: ClassVar[bool] = False
    random_features: ClassVar[bool] = False
    """Whether `embed` samples on purpose."""
    assumes_balance: ClassVar[bool] = False
    """Whether it spreads the queries evenly over the classes, so that `fsbench predict` refuses it."""

    Settings: ClassVar[type] = MethodSettings
    """A dataclass whose fields `--set` can change. Its defaults are the `paper` preset."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """For each preset, the settings (and `image_size`) that differ from the defaults."""
    character_presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """What differs from `presets` when it trains on written characters."""
    setting_variants: ClassVar[Mapping[str, Callable[[], type[Method]]]] = {}
    """For a switch among its settings, the class that takes its place when that is on. It is not inherited."""
    prediction_settings: ClassVar[Mapping[str, Any]] = {}
    """The settings that `fsbench predict` starts from."""
    test_settings: ClassVar[Sequence[str]] = ()
    """Settings that `fit` does not read, so that changing them needs no new training."""
    departures: ClassVar[Sequence[str]] = ()
    """How the method differs from its paper, beyond the values in `presets`."""

    image_size: int = 84
    settings: Any
    ways: int
    device: torch.device
    backbone: Backbone
    """None unless the method declares that it needs one."""
    network: Any
    """If it `tunes_backbone`: a copy of the backbone in evaluation mode, which is restored for each episode."""
    class_names: tuple[str, ...]
    """The episode's, by label, if it `reads_class_names`."""
    benchmark: str = ""
    """Which of CoOp's eleven datasets is tested, if any, and if it `reads_class_names`."""
    validation: tuple[Tensor, Tensor] | None = None
    """The episode's embedded validation images [V,...] and their labels [V], if it `reads_validation` and has any."""
    views: Tensor | None = None
    """[S,V,...]: embedded random crops of the episode's support, if its traits ask for `views`."""
    training_mean: Tensor | None = None
    """[D]: the training images' mean feature, if it `reads_training_mean` and there are any."""
    cross_domain: bool = False
    """Whether it is tested on another dataset than it trained on, if its traits say that it `reads_domain`."""

    def build(self) -> None:
        """Create networks. Global random generators are seeded before the call."""

    def fit(self, data: Any, context: FitContext) -> None:
        """Train on `data`: labelled images if `supervised`, and otherwise images alone."""

    def adapt(self, images: Tensor) -> Any:
        """Label-free adaptation to images [S,3,H,W], the support or a fixed set; the result goes to `embed`."""
        return None

    def embed(self, images: Tensor, state: Any) -> Tensor:
        """images [B,3,H,W] -> features [B,...], each from its own image and `state` alone."""
        return self.backbone.embed(images) if self.frozen_backbone else images

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Embedded support [E,S,...], labels [E,S] and query [E,Q,...] -> scores [E,Q,N]."""
        import torch

        episodes = zip(support, labels, query, strict=True)
        # Copies, since `predict` may fill the same buffer every time.
        return torch.stack([torch.as_tensor(self.predict(*episode)).detach().clone() for episode in episodes])

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Embedded support [S,...], labels [S] in 0..N-1 and query [Q,...] -> scores [Q,N]."""
        raise NotImplementedError

    def state_dict(self) -> Mapping[str, Tensor] | None:
        """Everything that `fit` learned. With None, nothing is stored and `fit` runs again when needed."""
        return None

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave, after `build`."""
        raise NotImplementedError


class NetworkMethod(Method):
    """A method whose whole learned state is the module `network`, which `build` makes.

    The harness moves it to the device, stores and restores it, and scores it in evaluation mode.
    """

    Settings: ClassVar[type] = TrainingSettings

    def state_dict(self) -> Mapping[str, Tensor]:
        return dict(self.network.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        load_exactly(self.network, state)


def overrides(method: type[Method], stage: str) -> bool:
    return getattr(method, stage) is not getattr(Method, stage)
