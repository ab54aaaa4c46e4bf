"""CAMeLU: mixed pseudo-tasks with the in-context learner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from fsbench.core.errors import InputError
from fsbench.methods.base import FitContext
from fsbench.methods.cactus import SPARE_IMAGES_FACTOR
from fsbench.methods.families.in_context import (
    BACKBONE_DEPARTURE,
    CPU_DEPARTURE,
    LEARNER_PRESETS,
    InContextMethod,
    InContextSettings,
)
from fsbench.methods.families.mixing import MixSettings
from fsbench.methods.families.trainable import require_enough

if TYPE_CHECKING:
    from torch import Tensor

    from fsbench.datasets.images import Images
    from fsbench.methods.tasks.batch import Tasks


@dataclass(frozen=True)
class CAMeLUSettings(MixSettings, InContextSettings):
    tasks: Literal["views", "kmeans"] = "views"  # a class is one image's views, or a cluster of features
    clusters: PositiveInt = 500
    bank_images: NonNegativeInt = 0  # anchors whose views are embedded once; 0 makes every task afresh
    bank_views: PositiveInt = 6  # support views of each anchor
    bank_queries: PositiveInt = 4  # mixed queries of each anchor


class CAMeLU(InContextMethod):
    """A transformer learns in-context classification from pseudo-tasks made of unlabelled images."""

    title = "CAMeLU"
    citation = "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025)"
    departures = (
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
        "Scaled-down presets draw tasks from a bank of views and mixed queries that is embedded once (bank_images).",
        "One model serves every number of shots, and its last weights are used.",
    )
    Settings = CAMeLUSettings
    presets = {
        "smoke": LEARNER_PRESETS["smoke"] | {"bank_images": 48, "bank_views": 3, "bank_queries": 2},
        "quick": LEARNER_PRESETS["quick"] | {"bank_images": 2000, "bank_views": 3, "bank_queries": 2},
        "small": LEARNER_PRESETS["small"] | {"bank_images": 2000, "bank_views": 8, "bank_queries": 8},
    }
    settings: CAMeLUSettings

    def fit(self, data: Images, context: FitContext) -> None:
        make = self._clustered if self.settings.tasks == "kmeans" else self._mixed
        made = [make(part, self.settings.bank_images // len(data.parts), context) for part in data.parts]
        self._fit_on([tasks for tasks, _ in made], [mean for _, mean in made if mean is not None], context)

    def _pseudo_tasks(self, data: Images) -> Tasks:
        if self.settings.tasks == "kmeans":
            raise InputError("k-means tasks are made of plain images, and there is nothing to draw.")
        return self.settings.mixed_tasks(data, self.image_size)

    def _make_step_images(self, data: Images) -> Callable[[], object]:
        settings = self.settings
        return partial(
            self._pseudo_tasks(data).draw, 1, self.ways, max(settings.train_shots), settings.queries_per_task
        )

    def _mixed(self, images: Images, bank_images: int, context: FitContext) -> tuple[Tasks, Tensor | None]:
        from fsbench.methods.runtime.distributed import divided
        from fsbench.methods.runtime.features import key_on
        from fsbench.methods.tasks.batch import Embedded
        from fsbench.methods.tasks.mixed import MixedBank

        def embed(pixels: Tensor) -> Tensor:
            return self.embed(pixels.to(self.device), None)

        settings, tasks = self.settings, self.settings.mixed_tasks(images, self.image_size)
        if not settings.bank_images:
            return Embedded(tasks, partial(divided, embed)), None
        sizes = (max(bank_images, self.ways), settings.bank_views, settings.bank_queries)
        key = key_on(self.device, f"{self.version}/{self.backbone.features_key}")
        bank = MixedBank.embed(tasks, embed, *sizes, context.seed, key)
        return bank, bank.mean()

    def _clustered(self, images: Images, bank_images: int, context: FitContext) -> tuple[Tasks, Tensor]:
        from fsbench.methods.tasks.clustered import ClusteredTasks, partition

        settings, needed = self.settings, self.settings.images_per_class(self.ways)
        # As many images as a mixed bank has views. They are in hash order, so the first ones are a fair sample.
        wanted = max(
            bank_images * (settings.bank_views + settings.bank_queries), _fewest_to_cluster(settings, self.ways)
        )
        features = self._features(images.select(range(min(wanted, len(images)))) if settings.bank_images else images)
        clusters = min(settings.clusters, len(features) // (SPARE_IMAGES_FACTOR * needed))
        labels = partition(
            features.numpy(),
            0,
            clusters=clusters,
            min_size=needed,
            min_usable=self.ways,
            seed=context.seed,
            minibatch=False,
        )
        return ClusteredTasks.from_labels([labels], needed, features.__getitem__), features.mean(dim=0)

    @classmethod
    def _check(cls, settings: Any, ways: int, image_size: int) -> None:
        super()._check(settings, ways, image_size)
        if settings.tasks == "kmeans":
            if settings.clusters < ways:
                raise InputError(f"Its training tasks need clusters={ways} or more.")
        elif not settings.bank_images:
            if settings.standardise_features:
                raise InputError("standardise_features takes its mean from the bank. Turn it off, or set bank_images.")
        elif settings.bank_images < ways or settings.bank_views < max(settings.train_shots):
            raise InputError(
                f"The bank is too small for its tasks: set bank_images={ways} or more, and "
                f"bank_views={max(settings.train_shots)} or more."
            )

    @classmethod
    def _check_training_data(cls, settings: Any, ways: int, images: int, classes: int | None) -> None:
        if settings.tasks == "kmeans":
            require_enough(images, _fewest_to_cluster(settings, ways), "images", "clusters that fill a task")
        require_enough(images, ways + 1, "images", f"{ways} anchors and one image to mix in")


def _fewest_to_cluster(settings: CAMeLUSettings, ways: int) -> int:
    return ways * SPARE_IMAGES_FACTOR * settings.images_per_class(ways)
