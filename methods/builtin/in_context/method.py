"""A transformer reads the support set and names the query's class."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.checkpoint import ForeignLayout
from fsbench.methods.api.context import FitContext, TaskBatch, TaskMaker
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.in_context import spec
from fsbench.methods.builtin.in_context.transformer import ContextTransformer
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.heads import Head, in_pieces
from fsbench.methods.toolkit.parallel import divided
from fsbench.methods.toolkit.task_settings import SPARE_IMAGES_FACTOR
from fsbench.methods.toolkit.tasks.clustered import clustered_tasks, partition
from fsbench.methods.toolkit.tasks.combining import by_dataset, embedded_afresh
from fsbench.methods.toolkit.tasks.labelled import LabelledTasks
from fsbench.methods.toolkit.tasks.mixed import MixedTasks

_TOKEN_VALUES_PER_PASS = 2**21
# Of the original CAML's published files, by the width of their features.
_CAML_EXTRACTORS = {768: "vit_base_patch16_clip_224.openai", 1280: "vit_huge_patch14_clip_224.laion2b"}


class InContextMethod(NetworkMethod):
    settings: spec.InContextSettings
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
        """CAMeLU's files hold the extractor too; the original CAML's prefix their keys and have 16 heads."""
        original_caml = any(key.startswith("transformer_encoder.") for key in shapes)
        prefix = "transformer_encoder." if original_caml else ""
        table, mlp = f"{prefix}label_elmes", f"{prefix}encoder.layers.encoder_layer_0.mlp.0.weight"
        for key in (table, mlp):
            if len(shapes.get(key, ())) != 2:
                raise InputError(f"it lacks the key {key}")
        layers = [int(match[1]) for key in shapes if (match := re.search(r"\.encoder_layer_(\d+)\.", key))]
        settings = {
            "layers": max(layers) + 1,
            "heads": 16 if original_caml else 8,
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
        )


@implements(spec.CAMELU)
class CAMeLU(InContextMethod):
    settings: spec.CAMeLUSettings

    def fit(self, data: Images, context: FitContext) -> None:
        settings = self.settings
        if settings.tasks == "views" and not settings.bank_images:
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


@implements(spec.CAML)
class CAML(InContextMethod):
    settings: spec.CAMLSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        settings, banks, makers = self.settings, [], []
        for part in data.parts:
            share = settings.bank_images // len(data.parts) // len(part.sizes) if settings.bank_images else len(part)
            sizes = np.minimum(part.sizes, max(share, settings.images_per_class(self.ways)))
            # A class's images are in hash order, so its first ones are a fair sample.
            firsts = [start + np.arange(size) for start, size in zip(part.starts, sizes, strict=True)]
            banks.append(backbone_features(self.backbone, part.images.select(np.concatenate(firsts))))
            makers.append(LabelledTasks(sizes, banks[-1].__getitem__))
        self.fit_on(by_dataset(makers), banks, context)


def principal_axes(banks: Sequence[Tensor], mean: Tensor, count: int) -> Tensor:
    """[D,count], of the features' directions from `mean`, the strongest first. Each dataset counts alike."""
    directions = (functional.normalize(bank.flatten(0, -2) - mean, dim=1).double() for bank in banks)
    moments = torch.stack([rows.T @ rows / len(rows) for rows in directions]).mean(dim=0)
    axes = torch.linalg.eigh(moments).eigenvectors.flip(1)[:, :count]
    # An eigenvector's sign is the library's choice.
    return axes * axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()


def _divided_logits(network: Head, batch: TaskBatch) -> Tensor:
    """[E,Q,N]. Each query is a sequence of its own, so processes can divide the tasks or their queries."""
    if len(batch.query) >= batch.query.shape[1]:
        return divided(network, batch.support, batch.support_labels, batch.query)

    def by_query(query: Tensor) -> Tensor:
        return network(batch.support, batch.support_labels, query.transpose(0, 1)).transpose(0, 1)

    return divided(by_query, batch.query.transpose(0, 1)).transpose(0, 1)
