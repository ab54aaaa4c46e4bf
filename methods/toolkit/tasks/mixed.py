"""CAMeLU's pseudo-tasks: augmented views of an image as support, and mixtures with other images as queries."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from fsbench.core.cache import digest
from fsbench.core.log import progress
from fsbench.datasets.images import Images, resizing_of
from fsbench.datasets.resizing import SQUASHING
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.toolkit.features import Embed, cached_tensor, embed_in_batches, key_on
from fsbench.methods.toolkit.parallel import own_share
from fsbench.methods.toolkit.seeding import distinct_rows, seeded
from fsbench.methods.toolkit.task_settings import MixSettings
from fsbench.methods.toolkit.tasks.combining import grouped_labels

MAX_MIX = 0.5
_BANK_CHUNK = 32
_BANK_VERSION = 2


def _query_labels(count: int, ways: int, queries: int, balanced: bool) -> Tensor:
    return torch.rand(count, queries).argsort(dim=1) % ways if balanced else torch.randint(ways, (count, queries))


@dataclass(frozen=True)
class Mixer:
    """Puts a share λ of another image into a view, by "pixel" or as a "patch"."""

    how: str = "pixel"
    alpha: float = 1.0
    beta: float = 1.0

    def share(self) -> Tensor:
        """λ from Beta(alpha, beta), given that it is below one half."""
        from scipy import special  # slow to import, and scoring does not need it

        below = float(torch.rand(())) * special.betainc(self.alpha, self.beta, MAX_MIX)
        return torch.tensor(special.betaincinv(self.alpha, self.beta, below), dtype=torch.float32)

    def mix(self, view: Tensor, other: Tensor, share: Tensor) -> Tensor:
        """Images [3,H,H] -> the same shape. A patch is a square at a random place, wholly inside the image."""
        if self.how == "pixel":
            return share * other + (1 - share) * view
        mixed, side = view.clone(), round(view.shape[-1] * float(share.sqrt()))
        top, left = torch.randint(view.shape[-1] - side + 1, (2,)).tolist()
        mixed[:, top : top + side, left : left + side] = other[:, top : top + side, left : left + side]
        return mixed


@dataclass(frozen=True)
class MixedTasks:
    """Tasks in pixels, made afresh for every draw."""

    images: Images
    size: int
    augmentations: Sequence[Callable[[Image.Image], Image.Image]]
    per_view: int
    mixer: Mixer = field(default_factory=Mixer)
    balanced: bool = False  # whether every class has equally many queries; the paper draws their classes at random

    @classmethod
    def of(cls, images: Images, size: int, settings: MixSettings, balanced: bool = False) -> Self:
        from fsbench.methods.toolkit.tasks.augmentations import paper_augmentations  # torchvision is slow to import

        mixer = Mixer(settings.mix, settings.mix_alpha, settings.mix_beta)
        return cls(images, size, paper_augmentations(size), settings.augmentations_per_view, mixer, balanced)

    def banked(self, backbone: Backbone, anchors: int, views: int, queries: int, seed: int) -> "MixedBank":
        """From a bank of `anchors` images' `views` and mixed `queries`."""
        key = backbone.cache_key and key_on(torch.device(backbone.device), f"{_BANK_VERSION}/{backbone.cache_key}")
        return MixedBank.embed(self, backbone.embed, anchors, views, queries, seed, key)

    def view(self, image: Image.Image) -> Tensor:
        """[3,size,size]: `per_view` different augmentations of the full-size image, then resizing."""
        return self.plain(self._augmented(image))

    def query(self, image: Image.Image, other: int) -> Tensor:
        """A view, mixed with image `other`, which is not augmented."""
        share, view = self.mixer.share(), self.view(image)
        return view if self.mixer.how == "none" else self.mixer.mix(view, self.plain(self.images.open(other)), share)

    def others(self, anchors: Sequence[int], count: int) -> list[int]:
        """`count` random images to mix in, none of them an anchor."""
        picks = torch.randint(len(self.images) - len(anchors), (count,))
        for anchor in sorted(anchors):
            picks += picks >= anchor
        return picks.tolist()

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        """In bytes, which cost a quarter as much to pass on.

        Each image has a seed of its own, so that under torchrun a process makes its share alone.
        """
        query_labels, length = _query_labels(count, ways, queries, self.balanced), ways * shots + queries
        recipes: list[tuple[int, int | None]] = []  # each image's anchor, and what is mixed into it
        for anchors, labels in zip(distinct_rows(count, ways, len(self.images)).tolist(), query_labels, strict=True):
            recipes += [(anchor, None) for anchor in anchors for _ in range(shots)]
            recipes += zip([anchors[label] for label in labels.tolist()], self.others(anchors, queries), strict=True)
        seeds, original = torch.randint(2**62, (len(recipes),)).tolist(), lru_cache(ways)(self.images.open)
        made = torch.zeros(len(recipes), 3, self.size, self.size, dtype=torch.uint8)
        with torch.random.fork_rng(devices=[]):
            for place in own_share(len(recipes)):
                torch.default_generator.manual_seed(seeds[place])
                anchor, other = recipes[place]
                if other is None:
                    made[place] = self._bytes(self._augmented(original(anchor)))
                else:
                    made[place] = self.query(original(anchor), other).mul_(255).round_()
        support, query = made.unflatten(0, (count, length)).split([ways * shots, queries], dim=1)
        return TaskBatch(support, grouped_labels(count, ways, shots), query, query_labels)

    def plain(self, image: Image.Image) -> Tensor:
        return self._bytes(image).float().div_(255)

    def _augmented(self, image: Image.Image) -> Image.Image:
        for choice in torch.randperm(len(self.augmentations))[: self.per_view].tolist():
            image = self.augmentations[choice](image)
        return image if image.mode == "RGB" else image.convert("RGB")

    def _bytes(self, image: Image.Image) -> Tensor:
        from fsbench.methods.toolkit.tasks.augmentations import squashed

        resizing = resizing_of(self.images)
        if resizing == SQUASHING and min(image.size) > self.size:
            return squashed(image, self.size).contiguous()
        return torch.tensor(resizing(image, self.size))


@dataclass(frozen=True)
class MixedBank:
    """The same tasks, drawn from views and queries that were embedded once: what a CPU can afford."""

    views: Tensor  # [anchors,V,D]
    queries: Tensor  # [anchors,M,D]
    balanced: bool = False

    @classmethod
    def embed(
        cls, tasks: MixedTasks, embed: Embed, anchors: int, views: int, queries: int, seed: int, key: str | None
    ) -> Self:
        """`key` names `embed` by content. The bank is cached in chunks, so an interruption loses little."""

        @lru_cache(1)
        def pixels_of(chunk: tuple[int, ...]) -> Tensor:
            """[anchors,V+M,3,H,H]."""
            made = []
            with seeded(seed, "bank", chunk[0]):
                for anchor in chunk:
                    image = tasks.images.open(anchor)
                    pixels = [tasks.view(image) for _ in range(views)]
                    pixels += [tasks.query(image, other) for other in tasks.others([anchor], queries)]
                    made.append(torch.stack(pixels))
            return torch.stack(made)

        def features_of(chunk: tuple[int, ...], kind: slice, *depends_on: object) -> Tensor:
            def compute() -> Tensor:
                return embed_in_batches(embed, pixels_of(chunk)[:, kind].flatten(0, 1)).unflatten(0, (len(chunk), -1))

            name = digest(key, tasks.images.digest, tasks.per_view, views, queries, seed, chunk, *depends_on)
            return cached_tensor("banks", name, compute) if key else compute().cpu()

        with seeded(seed, "anchors"):
            chosen = torch.randperm(len(tasks.images))[:anchors]
        view_parts, query_parts = [], []
        with progress(None, "Embedding views", "images", total=len(chosen)) as bar:
            for chunk in (tuple(part.tolist()) for part in chosen.split(_BANK_CHUNK)):
                # A share takes one random number whatever its distribution, so such banks have the same views.
                view_parts.append(features_of(chunk, slice(views), "views", tasks.mixer.how))
                query_parts.append(features_of(chunk, slice(views, None), "queries", astuple(tasks.mixer)))
                bar.update(len(chunk))
        return cls(torch.cat(view_parts), torch.cat(query_parts), tasks.balanced)

    @property
    def features(self) -> Tensor:
        """[anchors,V+M,D]."""
        return torch.cat([self.views, self.queries], dim=1)

    def draw(self, count: int, ways: int, shots: int, queries: int) -> TaskBatch:
        anchors = distinct_rows(count, ways, len(self.views))
        picks = distinct_rows(count * ways, shots, self.views.shape[1]).view(count, ways, shots)
        query_labels = _query_labels(count, ways, queries, self.balanced)
        mixtures = torch.randint(self.queries.shape[1], (count, queries))
        return TaskBatch(
            self.views[anchors[..., None], picks].flatten(1, 2),
            grouped_labels(count, ways, shots),
            self.queries[anchors.gather(1, query_labels), mixtures],
            query_labels,
        )
