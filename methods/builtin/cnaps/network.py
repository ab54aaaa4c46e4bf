"""CNAPs' classifiers, its parts put together, and what remains of them in a stripped model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsbench.methods.builtin.cnaps.generators import FILM_SHAPE, AutoRegressiveGenerator, PlainGenerator, identity_film
from fsbench.methods.builtin.cnaps.recompute import recomputed
from fsbench.methods.builtin.cnaps.resnet import NO_MOMENTS, STAGE_INPUTS, STAGE_WIDTHS, BlockMoments, FilmResNet
from fsbench.methods.builtin.cnaps.set_encoder import ConstantEmbedding, SetEncoder
from fsbench.methods.builtin.cnaps.spec import CNAPsSettings
from fsbench.methods.toolkit.heads import class_means

_STEM_AND_BLOCKS = 9


@dataclass(frozen=True)
class Adaptation:
    """All that the backbone takes from a support set."""

    film: Sequence[Tensor]  # for each stage, [2,2,2,C]
    moments: Sequence[BlockMoments] = (NO_MOMENTS,) * _STEM_AND_BLOCKS


class AdaptedLinear(nn.Module):
    """A linear classifier whose weights and biases are made from the class means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights, self.biases = _three_layers(width, width), _three_layers(width, 1)

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        means = class_means(support, labels)
        return query @ (means + self.weights(means)).mT + self.biases(means).mT


class Mahalanobis(nn.Module):
    """Simple CNAPS (Bateni et al., 2020): each class's covariance is shrunk towards the task's.

    heads/mahalanobis.py gives the same distances faster, but its QR step has no usable gradient.
    """

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return torch.stack([self._episode(*episode) for episode in zip(support, labels, query, strict=True)])

    def _episode(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        task, identity = _covariance(support), torch.eye(support.shape[1], device=support.device)
        logits = []
        for label in labels.unique():
            members = support[labels == label]
            shrunk = torch.lerp(task, _covariance(members), len(members) / (len(members) + 1)) + identity
            offsets = (query - members.mean(dim=0)).T
            whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), offsets, upper=False)
            logits.append(-whitened.square().sum(dim=0))
        return torch.stack(logits, dim=1)


def _covariance(rows: Tensor) -> Tensor:
    """Unbiased, and zero for a single row."""
    return torch.cov(rows.T, correction=int(len(rows) > 1))


def _three_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ELU(), nn.Linear(width, width), nn.ELU(), nn.Linear(width, width))


class FilmNetwork(nn.Module):
    """The backbone and the classifier."""

    def __init__(self, backbone: FilmResNet, classifier: nn.Module) -> None:
        super().__init__()
        self.backbone, self.classifier = backbone, classifier

    def features(self, images: Tensor, adaptation: Adaptation) -> Tensor:
        """images [B,3,H,W] -> [B,512], each from its own image alone."""
        return self._pass(images, lambda stage, maps: adaptation.film[stage], adaptation.moments)[1]

    def parts(self) -> dict[str, list[nn.Module]]:
        """The modules that are called, by the part that they belong to."""
        blocks = [block for stage in self.backbone.stages for block in stage]
        return {"backbone": [self.backbone, *blocks], "classifier": [self.classifier]}

    def _pass(
        self, images: Tensor, film_of: Callable[[int, Tensor], Tensor], moments: Sequence[BlockMoments]
    ) -> tuple[Adaptation, Tensor]:
        maps, stem_moments = recomputed(self.backbone, images, images, moments[0])
        films, found = [], [stem_moments]
        for stage, blocks in enumerate(self.backbone.stages):
            films.append(film_of(stage, maps))
            for block, film in zip(blocks, films[-1], strict=True):
                maps, block_moments = recomputed(block, images, maps, film, moments[len(found)])
                found.append(block_moments)
        return Adaptation(films, found), maps.mean(dim=(2, 3))


class CNAPsNetwork(FilmNetwork):
    def __init__(self, settings: CNAPsSettings) -> None:
        task_norm, autoregressive = settings.norm == "task-norm", settings.autoregressive
        classifier = Mahalanobis() if settings.head == "mahalanobis" else AdaptedLinear(STAGE_WIDTHS[-1])
        super().__init__(FilmResNet(settings.stem, task_norm), classifier)
        generator = AutoRegressiveGenerator if autoregressive else PlainGenerator
        self.generators = nn.ModuleList(
            generator(inputs, width, settings.scale_std)
            for inputs, width in zip(STAGE_INPUTS, STAGE_WIDTHS, strict=True)
        )
        gate = getattr(settings, "gate", None)
        self.set_encoder = ConstantEmbedding() if settings.constant_embedding else SetEncoder(task_norm, gate)
        self.task_norm, self.autoregressive = task_norm, autoregressive
        self.has_constant_film = settings.constant_embedding and settings.film

    def adapt(self, support: Tensor, film: bool = True) -> Adaptation:
        if not film:
            plain = [identity_film(width, support.device) for width in STAGE_WIDTHS]
            return self._pass(support, lambda stage, maps: plain[stage], Adaptation.moments)[0]
        if self.task_norm or self.autoregressive:
            return self.read_support(support)[0]
        return self._from_summary(self.set_encoder(support))

    def read_support(self, support: Tensor) -> tuple[Adaptation, Tensor]:
        """The adaptation, and the support's features [S,512] under it, in one pass."""
        summary = self.set_encoder(support)
        return self._pass(support, lambda stage, maps: self.generators[stage](summary, maps), Adaptation.moments)

    def default_adaptation(self) -> Adaptation:
        if self.has_constant_film:
            return self._from_summary(self.set_encoder())
        return Adaptation([identity_film(width, self.backbone.conv1.weight.device) for width in STAGE_WIDTHS])

    def penalty(self) -> Tensor:
        return torch.stack([generator.penalty() for generator in self.generators]).sum()  # type: ignore[operator]

    def parts(self) -> dict[str, list[nn.Module]]:
        return {"set encoder": [self.set_encoder], "generators": list(self.generators), **super().parts()}

    def _from_summary(self, summary: Tensor) -> Adaptation:
        return Adaptation([generator(summary, None) for generator in self.generators])


class StrippedNetwork(FilmNetwork):
    """Stored FiLM values in place of the set encoder and the generators."""

    film: Tensor

    def __init__(self, full: FilmNetwork, adaptation: Adaptation) -> None:
        super().__init__(full.backbone, full.classifier)
        self.register_buffer("film", torch.cat(list(adaptation.film), dim=len(FILM_SHAPE)))

    def default_adaptation(self) -> Adaptation:
        return Adaptation(self.film.split(list(STAGE_WIDTHS), dim=len(FILM_SHAPE)))
