"""CAMeLU (Vettoruzzo et al., 2025): pseudo-tasks of unlabelled images, and a transformer that learns in context.

The tasks come first, then the network, the settings and the training. What a CPU or a published file needs is last.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, Self

import torch
from PIL import Image
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.cache import digest
from fsbench.core.device import in_mixed_precision
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.images import Images, resizing_of
from fsbench.datasets.resizing import SQUASHING
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import FitContext, TaskBatch, TaskMaker
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.settings import Depth, Fraction, Traits, Width
from fsbench.methods.api.weights import ForeignLayout
from fsbench.methods.toolkit.features import Embed, backbone_features, cached_tensor, embed_in_batches, key_on
from fsbench.methods.toolkit.heads import Head, in_pieces
from fsbench.methods.toolkit.parallel import divided, own_share
from fsbench.methods.toolkit.seeding import distinct_rows, seeded
from fsbench.methods.toolkit.settings import SPARE_IMAGES_FACTOR, Each, LoopSettings, MixSettings, scaled_down
from fsbench.methods.toolkit.tasks.combining import by_dataset, embedded_afresh, grouped_labels
from fsbench.methods.toolkit.tasks.drawn import clustered_tasks, partition
from fsbench.methods.toolkit.transformer import Block, SequenceEncoder

MAX_MIX = 0.5
_BANK_CHUNK = 32
_BANK_VERSION = 2
_TOKEN_VALUES_PER_PASS = 2**21
# The original CAML's sizes have these heads, by the width of their MLP.
_CAML_HEADS = {1024: 8, 3072: 12, 4096: 16, 5120: 16}
# Its published files' extractors, by their width. Its code takes OpenAI's weights as timm runs them, with GELU.
_CAML_EXTRACTORS = {768: "vit_base_patch16_clip_224.openai+gelu", 1280: "vit_huge_patch14_clip_224.laion2b"}
_PRESETS_WIDTH = 512  # of the features on which the scaled-down presets were chosen
_HIGHEST_RATE = 4e-3  # above it, training is unstable
BACKBONE_DEPARTURE = (
    "The paper's extractor is a ResNet-50 trained on ImageNet-964, which no model hub has. "
    "The presets' extractors were trained on ImageNet-1k; pass the paper's with --backbone."
)
CPU_DEPARTURE = (
    "Scaled-down presets centre and rescale the features, start attention as feature similarity and start the "
    "label codes large (standardise_features, attention_gain, label_gain). The paper does none of these. "
    "On features narrower than 512, both gains and the learning rate are scaled to the width. "
    "learn_attention=true starts attention at random as the paper does, and adds PCA and dropout to learn in time."
)


def paper_augmentations(size: int) -> list[Callable[[Image.Image], Image.Image]]:
    """The paper's Table 4."""
    from torchvision import transforms  # slow to import, and scoring does not need it

    from fsbench.methods.toolkit.pil_ops import blurred, jittered

    return [
        transforms.RandomResizedCrop(size, scale=(0.2, 0.8), ratio=(0.75, 1.33)),
        transforms.RandomRotation(60),
        transforms.RandomHorizontalFlip(p=1.0),
        lambda image: image.convert("L"),  # the later ones then have one channel to change
        jittered,
        lambda image: blurred(image, transforms.GaussianBlur.get_params(0.1, 2.0)),
        transforms.RandomAffine(degrees=0, shear=[-45, 45, -45, 45]),
    ]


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
    """A class is one image. Its augmented views are the support, and its mixtures with other images the queries."""

    images: Images
    size: int
    augmentations: Sequence[Callable[[Image.Image], Image.Image]]
    per_view: int
    mixer: Mixer = field(default_factory=Mixer)
    balanced: bool = False  # whether every class has equally many queries; the paper draws their classes at random

    @classmethod
    def of(cls, images: Images, size: int, settings: MixSettings, balanced: bool = False) -> Self:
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
        from fsbench.methods.toolkit.pil_ops import squashed

        resizing = resizing_of(self.images)
        if resizing == SQUASHING and min(image.size) > self.size:
            return squashed(image, self.size).contiguous()
        return torch.tensor(resizing(image, self.size))


def _query_labels(count: int, ways: int, queries: int, balanced: bool) -> Tensor:
    return torch.rand(count, queries).argsort(dim=1) % ways if balanced else torch.randint(ways, (count, queries))


class ContextTransformer(nn.Module):
    """Classifies each query from its own sequence: the query and the labelled support, without positions."""

    feature_mean: Tensor | None
    principal_axes: Tensor | None

    def __init__(self, settings: "InContextSettings", ways: int, feature_width: int) -> None:
        super().__init__()
        label_width, elmes = settings.label_width, settings.class_table == "elmes"
        self.label_first = settings.label_first
        backbone_width, feature_width = feature_width, settings.reduced_width(feature_width)
        codes = nn.init.kaiming_uniform_(torch.empty(ways + 1, label_width), a=math.sqrt(5))
        if elmes:
            codes[:ways] = elmes_table(ways, label_width)
        if settings.label_gain:
            codes = functional.normalize(codes, dim=1) * settings.label_gain * math.sqrt(label_width)
        self.label_elmes = nn.Parameter(codes[:ways].clone(), requires_grad=not elmes)
        self.elmes_scale = nn.Parameter(torch.ones(1))
        self.unk_emb = nn.Parameter(codes[ways].view(1, 1, -1).clone())
        self.encoder = SequenceEncoder(settings.layers, feature_width + label_width, settings.heads, settings.mlp_width)
        self.output_proj = nn.Linear(feature_width + label_width, ways, bias=False)
        self.register_buffer("feature_mean", torch.zeros(backbone_width) if settings.standardise_features else None)
        self.register_buffer(
            "principal_axes", torch.eye(backbone_width, feature_width) if settings.components else None
        )
        if settings.attention_gain and not settings.learn_attention:
            features = slice(label_width, None) if self.label_first else slice(feature_width)
            for block in self.modules():
                if isinstance(block, Block):
                    block.start_as_similarity(features, settings.attention_gain)

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Features of the support [E,S,D], its labels [E,S] and the queries [E,Q,D] -> logits [E,Q,N]."""
        return self.from_reduced(self.reduced(support), labels, self.reduced(query))

    def reduced(self, features: Tensor) -> Tensor:
        """[...,D] -> centred and on the principal axes, where the settings ask for those."""
        centred = features if self.feature_mean is None else features - self.feature_mean
        return centred if self.principal_axes is None else centred @ self.principal_axes

    def from_reduced(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return self.output_proj(in_mixed_precision(self.encoder, *self.tokens(support, labels, query)))

    def tokens(self, support: Tensor, labels: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Reduced features -> the queries' tokens [E,Q,W] and the support's [E,S,W]."""
        support_tokens = self._tokens(support, functional.embedding(labels, self.label_elmes) * self.elmes_scale)
        return self._tokens(query, self.unk_emb.expand(*query.shape[:2], -1)), support_tokens

    def _tokens(self, features: Tensor, codes: Tensor) -> Tensor:
        if self.feature_mean is not None:
            features = functional.normalize(features, dim=-1) * math.sqrt(features.shape[-1])
        return torch.cat([codes, features] if self.label_first else [features, codes], dim=-1)


def elmes_table(ways: int, width: int) -> Tensor:
    """[ways,width]: unit vectors in a random orientation, every pair with cosine -1/(ways-1)."""
    basis = torch.linalg.qr(torch.randn(width, ways)).Q
    return (basis @ (torch.eye(ways) - 1 / ways)).T.contiguous() * math.sqrt(ways / (ways - 1))


@dataclass(frozen=True)
class InContextSettings(LoopSettings):
    steps: NonNegativeInt = 50_000
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: NonNegativeInt = 1500
    final_rate: Fraction = 0.1
    clip_norm: NonNegativeFloat = 1.0  # 0 for no clipping
    tasks_per_step: PositiveInt = 1
    queries_per_task: PositiveInt = 25
    train_shots: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5,)  # steps take these in turn
    layers: Depth = 8
    heads: Width = 8
    mlp_width: Width = 3072
    label_width: Width = 256
    class_table: Literal["learned", "elmes"] = "learned"
    label_first: bool = True  # the token's layout; the authors' code has the features first
    standardise_features: bool = False  # centre on the training mean, and scale to length √width
    centre: Literal["training", "support", "shrunk"] = "training"  # that mean in testing; shrunk lies between
    attention_gain: NonNegativeFloat = 0.0  # above 0, queries and keys start as this × the image features
    label_gain: NonNegativeFloat = 0.0  # above 0, label codes start with entries of this size
    learn_attention: bool = False  # attention starts at random, as in the paper; presets then have other values
    components: NonNegativeInt = 0  # keep this many principal components of the bank's features; 0 for no PCA
    feature_dropout: Annotated[float, Field(ge=0, le=0.9)] = 0.0  # the share that a training task loses

    def reduced_width(self, feature_width: int) -> int:
        return min(self.components or feature_width, feature_width)

    def images_per_class(self, ways: int) -> int:
        return max(self.train_shots) + math.ceil(self.queries_per_task / ways)

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(super().traits(declared, ways), draws_by_dataset=True)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if (self.components or self.feature_dropout) and not self.standardise_features:
            raise InputError("components and feature_dropout need standardise_features=true. Add it with --set.")
        if self.class_table == "elmes" and self.label_width < ways:
            raise InputError(f"An ELMES table for {ways} ways needs label_width={ways} or more.")

    def derived(self, preset: Mapping[str, Any], backbone: Backbone | None) -> Mapping[str, Any]:
        """Narrow features keep their share of a token, attention its sharpness, and a step its effect."""
        if not (backbone and preset.get("attention_gain") and self.standardise_features):
            return {}
        ratio = _PRESETS_WIDTH / self.reduced_width(backbone.width)
        scaled = {
            "label_gain": preset["label_gain"] / math.sqrt(ratio),
            "attention_gain": preset["attention_gain"] * ratio**0.2,
            "learning_rate": min(preset["learning_rate"] * ratio, _HIGHEST_RATE),
        }
        return {key: float(f"{value:.3g}") for key, value in scaled.items() if ratio > 1}

    def unused(self) -> Mapping[str, str]:
        return {} if self.standardise_features else {"centre": "while standardise_features is off"}


@dataclass(frozen=True)
class CAMeLUSettings(MixSettings, InContextSettings):
    tasks: Literal["views", "kmeans"] = "views"  # a class is one image's views, or a cluster of features
    clusters: PositiveInt = 500
    bank_images: NonNegativeInt = 0  # anchors whose views are embedded once; 0 makes every task afresh
    bank_views: PositiveInt = 6  # support views of each anchor
    bank_queries: PositiveInt = 4  # mixed queries of each anchor
    balanced_queries: bool = True  # as many in each class, as in the authors' code; otherwise drawn at random

    def fewest_to_cluster(self, ways: int) -> int:
        return ways * SPARE_IMAGES_FACTOR * self.images_per_class(ways)

    def traits(self, declared: Traits, ways: int) -> Traits:
        traits = super().traits(declared, ways)
        if self.tasks == "kmeans":
            return replace(traits, least_images=self.fewest_to_cluster(ways), needed_for="clusters that fill a task")
        return replace(
            traits, makes_views=True, least_images=ways + 1, needed_for=f"{ways} anchors and one image to mix in"
        )

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        super().check(ways, image_size, backbone)
        if self.tasks == "kmeans":
            if self.clusters < ways:
                raise InputError(f"Its training tasks need clusters={ways} or more.")
        elif not self.bank_images:
            if self.standardise_features:
                raise InputError("standardise_features takes its mean from the bank. Turn it off, or set bank_images.")
        elif self.bank_images < ways or self.bank_views < max(self.train_shots):
            raise InputError(
                f"The bank is too small for its tasks: set bank_images={ways} or more, and "
                f"bank_views={max(self.train_shots)} or more."
            )


class InContextMethod(NetworkMethod):
    """The learner that CAMeLU and CAML share."""

    frozen_backbone = fixed_ways = True
    pretrained_on = ()
    settings: InContextSettings
    network: ContextTransformer

    def build(self) -> None:
        feature_width = self.settings.reduced_width(self.backbone.width)
        if (feature_width + self.settings.label_width) % self.settings.heads:
            raise InputError(
                f"heads={self.settings.heads} does not divide the token's width, {feature_width} features + "
                f"label_width={self.settings.label_width}. Change one of them with --set."
            )
        self.network = ContextTransformer(self.settings, self.ways, self.backbone.width)

    def fit_on(self, maker: TaskMaker, banks: list[Tensor], context: FitContext) -> None:
        """`maker` gives tasks in features. `banks` has the features [...,D] of each training dataset."""
        settings, network = self.settings, self.network
        if network.feature_mean is not None:
            mean = torch.stack([bank.mean(dim=tuple(range(bank.ndim - 1))) for bank in banks]).mean(dim=0)
            network.feature_mean.copy_(mean)
            if network.principal_axes is not None:
                network.principal_axes.copy_(principal_axes(banks, mean, network.principal_axes.shape[1]))
        tasks = [
            context.tasks(shots=shots, total_queries=settings.queries_per_task, maker=maker)
            for shots in settings.train_shots
        ]

        def loss(step: int) -> Tensor:
            batch = tasks[step % len(tasks)].draw(settings.tasks_per_step).changed(network.reduced)
            if settings.feature_dropout:  # a task's support and queries lose the same features
                kept = torch.rand(len(batch.query), 1, batch.query.shape[-1]) >= settings.feature_dropout
                batch = batch.changed(partial(torch.mul, kept.to(batch.query.device)))
            logits = _divided_logits(network.from_reduced, batch)
            return functional.cross_entropy(logits.flatten(0, 1), batch.query_labels.flatten())

        clip = partial(nn.utils.clip_grad_norm_, max_norm=settings.clip_norm) if settings.clip_norm else None
        context.train(network, loss, clip=clip)

    @torch.no_grad()
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Every query repeats its support set, so episodes go through a few at a time."""
        support, query = self._centred(support, query)
        per_episode = query.shape[1] * (support.shape[1] + 1) * self.network.output_proj.in_features
        step = max(1, _TOKEN_VALUES_PER_PASS // per_episode)
        return in_pieces(self.network, step, support, labels, query)

    def transformer_outputs(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """-> each query's sequence after the transformer [E,Q,1+S,W], the query first."""
        support, query = map(self.network.reduced, self._centred(support, query))
        return self.network.encoder.every_output(*self.network.tokens(support, labels, query))

    def _centred(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """The network subtracts the training mean, so the support's mean is moved there."""
        if self.settings.centre == "training" or self.network.feature_mean is None:
            return support, query
        shift = self.network.feature_mean - support.mean(dim=1, keepdim=True)
        if self.settings.centre == "shrunk":  # James and Stein's rule, since a few images' mean is mostly noise
            noise = support.var(dim=1, keepdim=True).sum(dim=-1, keepdim=True) / support.shape[1]
            shift = shift * (1 - noise / shift.square().sum(dim=-1, keepdim=True).clamp(min=1e-12)).clamp(min=0)
        return support + shift, query + shift

    @classmethod
    def authors_layout(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        return _authors_layout(shapes)


class CAMeLU(InContextMethod):
    """A transformer learns in-context classification from pseudo-tasks made of unlabelled images."""

    title = "CAMeLU"
    citation = (
        "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (ICLR 2025), "
        "https://arxiv.org/abs/2405.16124"
    )
    departures = (
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
        "In testing, `quick` moves the features' centre from the bank's mean towards each episode's support (centre).",
        "Scaled-down presets draw tasks from a bank of views and mixed queries that is embedded once (bank_images).",
        "A CLIP backbone gets the normalisation that it was trained with. The authors' code appears to give it "
        "ImageNet's, which is not reproduced, since every method and control here shares one backbone's features.",
        "Photos are turned upright by their EXIF tags, which the authors' code ignores.",
        "One model serves every number of shots, and its last weights are used.",
    )
    Settings = CAMeLUSettings
    test_settings = ("centre",)
    setting_variants = {"learn_attention": lambda: CAMeLUFromRandomStart}
    settings: CAMeLUSettings

    def fit(self, data: Images, context: FitContext) -> None:
        settings = self.settings
        if settings.tasks == "views" and not settings.bank_images:  # as in the paper
            self.fit_on(embedded_afresh(by_dataset([*map(self._tasks, data.parts)]), self.backbone), [], context)
            return
        make = self._clustered if settings.tasks == "kmeans" else self._banked
        made = [make(part, settings.bank_images // len(data.parts), context) for part in data.parts]
        self.fit_on(by_dataset([tasks for tasks, _ in made]), [bank for _, bank in made], context)

    def pseudo_task(self, data: Images, shots: int, queries: int) -> TaskBatch:
        if self.settings.tasks == "kmeans":
            raise InputError("k-means tasks are made of plain images, and there is nothing to draw.")
        return self._tasks(data).draw(1, self.ways, shots, queries).changed(lambda pixels: pixels / 255)

    def step_image_maker(self, data: Images) -> Callable[[], object]:
        return partial(self.pseudo_task, data, max(self.settings.train_shots), self.settings.queries_per_task)

    def _tasks(self, images: Images) -> MixedTasks:
        return MixedTasks.of(images, self.image_size, self.settings, self.settings.balanced_queries)

    # A CPU draws its tasks from a bank. Table 7's ablation draws them from clusters.

    def _banked(self, images: Images, bank_images: int, context: FitContext) -> tuple[TaskMaker, Tensor]:
        sizes = max(bank_images, self.ways), self.settings.bank_views, self.settings.bank_queries
        bank = self._tasks(images).banked(self.backbone, *sizes, context.seed)
        return bank, bank.features

    def _clustered(self, images: Images, bank_images: int, context: FitContext) -> tuple[TaskMaker, Tensor]:
        settings, needed = self.settings, self.settings.images_per_class(self.ways)
        # As many images as a mixed bank has views. They are in hash order, so the first ones are a fair sample.
        wanted = max(bank_images * (settings.bank_views + settings.bank_queries), settings.fewest_to_cluster(self.ways))
        features = backbone_features(
            self.backbone, images.select(range(min(wanted, len(images)))) if settings.bank_images else images
        )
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
        return clustered_tasks([labels], needed, features.__getitem__), features

    # With minutes of training the transformer cannot learn from scratch that similar images share a label, so
    # these presets start its attention there. The values were chosen on validation classes.
    presets = scaled_down(
        steps=Each(40, 300, 1500),
        learning_rate=Each(5e-4, 1.2e-4, 5e-5),
        warmup_steps=Each(4, 30, 30),
        final_rate=0.0,
        clip_norm=0.0,
        tasks_per_step=Each(16, 64, 64),
        queries_per_task=1,
        train_shots=Each((1, 1, 1, 3), (1, 1, 1, 3), (1, 5, 3, 5)),
        layers=2,
        heads=1,
        mlp_width=256,
        label_width=64,
        standardise_features=True,
        centre=Each("training", "shrunk", "training"),
        attention_gain=1.0,
        label_gain=Each(6.0, 6.0, 4.0),
        bank_images=Each(48, 640, 2000),
        bank_views=Each(3, 3, 8),
        bank_queries=Each(2, 2, 8),
        balanced_queries=False,
    )


def _divided_logits(network: Head, batch: TaskBatch) -> Tensor:
    """[E,Q,N]. Each query is a sequence of its own, so processes can divide the tasks or their queries."""
    if len(batch.query) >= batch.query.shape[1]:
        return divided(network, batch.support, batch.support_labels, batch.query)

    def by_query(query: Tensor) -> Tensor:
        return network(batch.support, batch.support_labels, query.transpose(0, 1)).transpose(0, 1)

    return divided(by_query, batch.query.transpose(0, 1)).transpose(0, 1)


class CAMeLUFromRandomStart(CAMeLU):
    """Under `learn_attention`, it must learn from its tasks that similar images share a label.

    Few features make that quick, and the dropout keeps it from memorising a small bank. The values were chosen on
    validation classes.
    """

    title = CAMeLU.title
    presets = scaled_down(
        steps=Each(40, 1200, 1200),
        learning_rate=1e-3,
        warmup_steps=Each(4, 30, 30),
        final_rate=0.0,
        clip_norm=0.0,
        tasks_per_step=Each(16, 128, 128),
        queries_per_task=1,
        train_shots=Each((1,), (1,), (1, 1, 1, 5)),
        layers=2,
        heads=4,
        mlp_width=256,
        label_width=32,
        standardise_features=True,
        centre="shrunk",
        label_gain=1.0,
        components=128,
        feature_dropout=0.7,
        bank_images=Each(48, 640, 2000),
        bank_views=Each(3, 3, 5),
        bank_queries=Each(2, 2, 3),
        balanced_queries=False,
    )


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
                # Only a patch takes further random numbers, so all other banks have the same views.
                view_parts.append(features_of(chunk, slice(views), "views", tasks.mixer.how == "patch"))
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


def principal_axes(banks: Sequence[Tensor], mean: Tensor, count: int) -> Tensor:
    """[D,count], of the features' directions from `mean`, the strongest first. Each dataset counts alike."""
    directions = (functional.normalize(bank.flatten(0, -2) - mean, dim=1).double() for bank in banks)
    moments = torch.stack([rows.T @ rows / len(rows) for rows in directions]).mean(dim=0)
    axes = torch.linalg.eigh(moments).eigenvectors.flip(1)[:, :count]
    # An eigenvector's sign is the library's choice.
    return axes * axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()


def _authors_layout(shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
    """CAMeLU's files hold the extractor too; the original CAML's prefix their keys."""
    original_caml = any(key.startswith("transformer_encoder.") for key in shapes)
    prefix = "transformer_encoder." if original_caml else ""
    table, mlp = f"{prefix}label_elmes", f"{prefix}encoder.layers.encoder_layer_0.mlp.0.weight"
    for key in (table, mlp):
        if len(shapes.get(key, ())) != 2:
            raise InputError(f"it lacks the key {key}")
    layers = [int(match[1]) for key in shapes if (match := re.search(r"\.encoder_layer_(\d+)\.", key))]
    heads = _CAML_HEADS.get(shapes[mlp][0]) if original_caml else 8
    settings = {
        "layers": max(layers) + 1,
        **({"heads": heads} if heads else {}),
        "mlp_width": shapes[mlp][0],
        "label_width": shapes[table][1],
        "class_table": "elmes" if original_caml else "learned",
        "label_first": False,
        "standardise_features": False,
    }
    has_extractor = any(key.startswith("extractor.") for key in shapes)
    return ForeignLayout(
        prefix=prefix,
        settings=settings,
        ways=shapes[table][0],
        backbone_prefix="extractor." if has_extractor else None,
        ignored=("extractor.",),
        backbone=_CAML_EXTRACTORS.get(shapes[mlp][1] - shapes[table][1]) if original_caml else None,
        is_native=original_caml,
        unknown=() if heads else ("heads",),
    )
