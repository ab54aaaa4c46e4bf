"""The interface between a method and the harness."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fsbench.datasets.images import Images
    from fsbench.datasets.samplers import MetaDatasetSampler
    from fsbench.methods.backbones.backbone import Backbone
    from fsbench.methods.tasks.batch import Tasks


@dataclass
class FitContext:
    """What the harness gives to `fit`.

    `folder` outlives an interrupted run and is removed once training ends. `validate()` gives the
    method's accuracy (%) on labelled validation classes; calling it is recorded as selection on them.
    """

    seed: int
    device: torch.device
    folder: Path
    validate: Callable[[], float]
    # For the shared loop: each validation set's accuracy, given whether it will choose the weights; and a log.
    _validate_each: Callable[[bool], list[float]]
    _curve: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class NoSettings:
    pass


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
    fixed_ways: ClassVar[bool] = False
    """Whether it has weights for each class number, and so serves only the ways that it was trained for."""
    adapts_with_labels: ClassVar[bool] = False
    """Whether `classify` changes the features by the support's labels. The AZS protocols then do not apply."""
    max_ways: ClassVar[int | None] = None
    min_shots: ClassVar[int] = 1
    max_shots: ClassVar[int | None] = None

    Settings: ClassVar[type] = NoSettings
    """A dataclass whose fields `--set` can change. Its defaults are the `paper` preset."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """For each preset, the settings (and `image_size`) that differ from the defaults."""
    test_settings: ClassVar[Sequence[str]] = ()
    """Settings that `fit` does not read, so that changing them needs no new training."""
    departures: ClassVar[Sequence[str]] = ()
    """How the method differs from its paper, beyond the values in `presets`."""

    image_size: int = 84
    settings: Any
    ways: int
    device: torch.device
    backbone: Backbone | None
    _cross_domain: bool = False  # whether the episodes being scored come from a dataset not trained on
    _adapts_backbone: ClassVar[bool] = False  # whether `embed` is a modulated `--backbone`, which calls for a control
    _draws_by_dataset: ClassVar[bool] = False  # whether each training dataset must fill a task by itself
    _mixes_precision: ClassVar[bool] = False  # whether its own network may run in bfloat16, as backbones do
    _most_pseudo_shots: ClassVar[int | None] = None
    _stripped: bool = False  # whether one adaptation is built in

    def build(self) -> None:
        """Create networks. Global random generators are seeded before the call."""

    def fit(self, data: Any, context: FitContext) -> None:
        """Train on `data`: labelled images if `supervised`, and otherwise images alone."""

    def adapt(self, images: Tensor) -> Any:
        """Label-free adaptation to images [S,3,H,W], the support or a fixed set; the result goes to `embed`."""
        return None

    def embed(self, images: Tensor, state: Any) -> Tensor:
        """images [B,3,H,W] -> features [B,...], each from its own image and `state` alone."""
        if self.frozen_backbone and self.backbone:
            return self.backbone.extractor(self.device)(images)
        return images

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Embedded support [E,S,...], labels [E,S] and query [E,Q,...] -> scores [E,Q,N]."""
        import torch

        episodes = zip(support, labels, query, strict=True)
        return torch.stack([torch.as_tensor(self.predict(*episode)).detach() for episode in episodes])

    def predict(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Embedded support [S,...], labels [S] in 0..N-1 and query [Q,...] -> scores [Q,N]."""
        raise NotImplementedError

    def state_dict(self) -> Mapping[str, Tensor] | None:
        """Everything that `fit` learned. With None, nothing is stored and `fit` runs again when needed."""
        return None

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave, after `build`."""
        raise NotImplementedError

    def _strip(self, state: Any) -> None:
        """Build in the state from `adapt`, and drop the parts that made it."""
        raise NotImplementedError

    def _pseudo_tasks(self, data: Images) -> Tasks:
        """The tasks that training makes from unlabelled images, in pixels."""
        raise NotImplementedError

    def _make_step_images(self, data: Images) -> Callable[[], object]:
        """A function that makes the augmented images of one training task, so that it can be timed."""
        raise NotImplementedError

    # Built-in methods override the hooks below where a declaration depends on the settings.

    @classmethod
    def _overrides(cls, stage: str) -> bool:
        return getattr(cls, stage) is not getattr(Method, stage)

    @classmethod
    def _is_transductive(cls, settings: Any) -> bool:
        return cls.transductive

    @classmethod
    def _adapts(cls, settings: Any) -> bool:
        return cls._overrides("adapt")

    @classmethod
    def _why_no_fixed_set(cls, settings: Any) -> str | None:
        return "its adaptation needs the support's labels" if cls.adapts_with_labels else None

    @classmethod
    def _choose_backbone(cls, settings: Any, spec: str | None, preset: str, image_size: int) -> Backbone:
        """For a method that `_adapts_backbone`, and so takes only some."""
        raise NotImplementedError

    @classmethod
    def _training_sampler(cls, settings: Any) -> MetaDatasetSampler | None:
        """The sampler that each training dataset must suit by itself."""
        return None

    @classmethod
    def _voting_episodes(cls, settings: Any) -> tuple[MetaDatasetSampler, int] | None:
        """The sampler and the number of episodes, if every training dataset votes in validation."""
        return None

    @classmethod
    def _fit_reads_ways(cls, settings: Any) -> bool:
        return True

    @classmethod
    def _stays_untrained(cls, settings: Any) -> bool:
        return False

    @classmethod
    def _needs_backbone(cls, settings: Any) -> bool:
        return cls.frozen_backbone

    @classmethod
    def _images_per_training_class(cls, settings: Any, ways: int) -> int:
        return 1

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        """Raise InputError for settings that cannot work together."""

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        """Raise InputError if there is too little to train on. `classes` is None without labels."""

    @classmethod
    def _describe_foreign(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout | None:
        """How to read a state dict that fsbench did not write, if the method knows that layout."""
        return None

    @classmethod
    def _encoder_architecture(cls, settings: Any) -> str | None:
        """The architecture of the weights under `encoder.`, if they can serve as a `--backbone`."""
        return None


@dataclass(frozen=True)
class ForeignLayout:
    """Keys under `prefix` are the method's, with `rename` in its place; they imply `settings` and `ways`."""

    prefix: str = ""
    rename: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    ways: int | None = None
    image_size: int | None = None
    backbone_prefix: str | None = None
    ignored: tuple[str, ...] = ()
    translate: Callable[[str], str | None] = str  # a further renaming; None drops the key
    is_whole_model: bool = False  # so that no backbone is needed
