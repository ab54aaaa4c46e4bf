"""CNAPs' parts put together, and what remains of them in a stripped model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsbench.methods.networks.cnaps_classifiers import AdaptedLinear, Mahalanobis
from fsbench.methods.networks.film_generators import (
    FILM_SHAPE,
    AutoRegressiveGenerator,
    PlainGenerator,
    identity_film,
)
from fsbench.methods.networks.film_resnet import NO_MOMENTS, STAGE_INPUTS, STAGE_WIDTHS, BlockMoments, FilmResNet
from fsbench.methods.networks.recompute import recomputed
from fsbench.methods.networks.set_encoder import SetEncoder

_UNITS = 9  # the stem and eight blocks


@dataclass(frozen=True)
class Adaptation:
    """All that the backbone takes from a support set."""

    film: Sequence[Tensor]  # for each stage, [2,2,2,C]
    moments: Sequence[BlockMoments] = (NO_MOMENTS,) * _UNITS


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
    def __init__(
        self,
        *,
        cnaps_stem: bool,
        task_norm: bool,
        autoregressive: bool,
        mahalanobis: bool,
        scale_std: float,
        gate: str | None,
    ) -> None:
        classifier = Mahalanobis() if mahalanobis else AdaptedLinear(STAGE_WIDTHS[-1])
        super().__init__(FilmResNet(cnaps_stem, task_norm), classifier)
        generator = AutoRegressiveGenerator if autoregressive else PlainGenerator
        self.generators = nn.ModuleList(
            generator(inputs, width, scale_std) for inputs, width in zip(STAGE_INPUTS, STAGE_WIDTHS, strict=True)
        )
        self.set_encoder = SetEncoder(task_norm, gate)
        self.task_norm, self.autoregressive = task_norm, autoregressive

    def adapt(self, support: Tensor, film: bool = True) -> Adaptation:
        if not film:
            plain = [identity_film(width, support.device) for width in STAGE_WIDTHS]
            return self._pass(support, lambda stage, maps: plain[stage], Adaptation.moments)[0]
        if self.task_norm or self.autoregressive:
            return self.read_support(support)[0]
        summary = self.set_encoder(support)
        return Adaptation([generator(summary, None) for generator in self.generators])

    def read_support(self, support: Tensor) -> tuple[Adaptation, Tensor]:
        """The adaptation, and the support's features [S,512] under it, in one pass."""
        summary = self.set_encoder(support)
        return self._pass(support, lambda stage, maps: self.generators[stage](summary, maps), Adaptation.moments)

    def default_adaptation(self) -> Adaptation:
        return Adaptation([identity_film(width, self.backbone.conv1.weight.device) for width in STAGE_WIDTHS])

    def penalty(self) -> Tensor:
        return torch.stack([generator.penalty() for generator in self.generators]).sum()  # type: ignore[operator]

    def parts(self) -> dict[str, list[nn.Module]]:
        return {"set encoder": [self.set_encoder], "generators": list(self.generators), **super().parts()}


class StrippedNetwork(FilmNetwork):
    """Stored FiLM values in place of the set encoder and the generators."""

    film: Tensor

    def __init__(self, full: FilmNetwork, adaptation: Adaptation) -> None:
        super().__init__(full.backbone, full.classifier)
        self.register_buffer("film", torch.cat(list(adaptation.film), dim=len(FILM_SHAPE)))

    def default_adaptation(self) -> Adaptation:
        return Adaptation(self.film.split(list(STAGE_WIDTHS), dim=len(FILM_SHAPE)))
