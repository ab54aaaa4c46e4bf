"""What the methods that train an image encoder from scratch share."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsbench.core.errors import InputError
from fsbench.datasets.images import Images
from fsbench.datasets.resizing import centre_crop
from fsbench.methods.api.context import LAST_STAGE, FitContext
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.weights import ForeignLayout, under
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.backbones.files import resnet_name, resnet_prefixes
from fsbench.methods.backbones.networks import unaccounted
from fsbench.methods.toolkit.parallel import divided
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.settings import TwoViewSettings


class DividedEncoder(Encoder):
    """Under torchrun, each process takes a share of a training batch."""

    def forward(self, images: Tensor) -> Tensor:
        return divided(super().forward, images, batch_norm=True)


class EncoderMethod(NetworkMethod):
    """`network["encoder"]` gives the features. Parts that only training needs are not stored."""

    pretrained_on = ()
    networks_in = staticmethod(resnet_prefixes)
    authors_crop: ClassVar[bool] = False  # whether its published ResNets are tested on a centre crop

    def build(self) -> None:
        self.encoder = DividedEncoder(self.settings.network, self.image_size)
        self.network = nn.ModuleDict({"encoder": self.encoder})

    def embed(self, images: Tensor, state: Any) -> Tensor:
        return self.encoder(images)

    def pixels(self, images: Images) -> PixelSource:
        return PixelSource.for_training(images, self.image_size, self.device)

    @classmethod
    def authors_layout(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        """A ResNet under any prefix, as SimCLR, SwAV and BECLR weights are published."""
        prefix = next(iter(resnet_prefixes(shapes)), "")
        resnet = resnet_name(shapes, prefix)
        if resnet is None:
            raise InputError("it is neither an fsbench checkpoint nor a standard ResNet's state dict")
        own, stages = under(prefix, shapes), ("conv1.", "bn1.", "layer1.", "layer2.", "layer3.", "layer4.")
        heads = tuple(key for key in own if not key.startswith(stages))
        return ForeignLayout(
            prefix,
            "encoder.body.",
            {"network": resnet},
            image_size=224,
            ignored=heads,
            unaccounted=tuple(unaccounted(heads, own.keys() - heads)),
            resizing=centre_crop(0.875, "bilinear"),
            is_native=cls.authors_crop,
        )


def fit_on_batches(
    learner: nn.Module, pixels: PixelSource, settings: TwoViewSettings, context: FitContext, stage: str = LAST_STAGE
) -> None:
    """`learner(images, step)` gives the loss."""
    size = min(settings.batch_size, len(pixels))
    context.train(learner, lambda step: learner(pixels.random_batch(size), step), settings=settings, stage=stage)


def mlp_head(*widths: int, last_norm: bool = False, last_affine: bool = True) -> nn.Sequential:
    """Bias-free linear layers, with batch norm and a ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=False))
    if last_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=last_affine))
    return nn.Sequential(*layers)


def frozen_copy(network: nn.Module) -> nn.Module:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(slow: nn.Module, online: nn.Module, momentum: float) -> None:
    """slow ← momentum·slow + (1-momentum)·online. Batch-norm statistics are copied."""
    for kept, new in zip(slow.parameters(), online.parameters(), strict=True):
        kept.lerp_(new, 1 - momentum)
    for kept_buffer, new_buffer in zip(slow.buffers(), online.buffers(), strict=True):
        kept_buffer.copy_(new_buffer)


def pushed(queue: Tensor, rows: Tensor) -> Tensor:
    """The queue with `rows` in front and as many of its oldest gone. A new tensor: a loss may hold the old."""
    return torch.cat([rows.detach(), queue])[: len(queue)]


@torch.no_grad()
def sinkhorn(scores: Tensor, epsilon: float, rounds: int, tolerance: float = 0.0) -> Tensor:
    """scores [...,R,C] -> a plan ∝ exp(scores/epsilon) whose rows sum to 1 and whose columns approach R/C.

    With a tolerance, it stops once every column's share of the total is that close to 1/C.
    """
    rows, columns = scores.shape[-2:]
    # Columns are scaled first, so shifting each changes nothing but keeps it from underflowing.
    kernel = ((scores - scores.amax(dim=-2, keepdim=True)) / epsilon).exp()
    kernel.clamp_(min=torch.finfo(kernel.dtype).tiny ** 0.5)
    row_scale = torch.ones_like(scores[..., :1])
    for _ in range(rounds):
        column_scale = (rows / columns) / (kernel.mT @ row_scale)
        row_scale = 1 / (kernel @ column_scale)
        if tolerance and ((kernel.mT @ row_scale) * column_scale / rows - 1 / columns).abs().max() < tolerance:
            break
    return row_scale * kernel * column_scale.mT
