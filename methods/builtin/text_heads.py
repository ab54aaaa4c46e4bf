"""Heads on a CLIP that read the classes' names: zero-shot, and those that correct it with the support.

As in their papers, N classes have text vectors T [N,D], the support's rows X [n,D] have one-hot labels Y [n,N], and
q is a query. All these vectors have unit length.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.datasets.prompts import PLAIN_PROMPT, USUAL, usual_prompts
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import MethodSettings, Traits
from fsbench.methods.builtin.heads import FrozenHead
from fsbench.methods.toolkit.features import cached_tensor
from fsbench.methods.toolkit.heads import as_float64, by_rows, class_sums

NAME, BETWEEN_PROMPTS = "{}", "|"
Views = Annotated[int, Field(ge=0, le=100)]
Rows = tuple[Tensor, Tensor]  # unit vectors [n,D] and their labels [n]

_TEXT_WEIGHT = 100  # CLIP's logit scale, as Tip-Adapter and GDA write it out
_BATCH = 256
_WITHOUT_VIEWS = {preset: {"views": 0} for preset in ("smoke", "quick", "small")}
_FEW_VALIDATION_IMAGES = "It searches on the draw's few validation images, where the authors take the whole val split."


def _as_one_text(given: Any) -> Any:
    """--grid takes a value with commas in brackets, and Python and study files take lists."""
    if isinstance(given, str) and given.startswith("[") and given.endswith("]"):
        return given[1:-1]
    return BETWEEN_PROMPTS.join(map(str, given)) if isinstance(given, list | tuple) else given


@dataclass(frozen=True)
class PromptSettings(MethodSettings):
    prompt: Annotated[str, BeforeValidator(_as_one_text)] = USUAL  # several are averaged

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        for prompt in self.prompts(""):
            if NAME not in prompt:
                raise InputError(f"A prompt needs {NAME} for the class's name, as in '{PLAIN_PROMPT}', not '{prompt}'")

    def prompts(self, benchmark: str) -> tuple[str, ...]:
        own = tuple(prompt.strip() for prompt in self.prompt.split(BETWEEN_PROMPTS))
        return usual_prompts(benchmark) if self.prompt == USUAL else own


@dataclass(frozen=True)
class ViewSettings(PromptSettings):
    views: Views = 10  # random crops of each support image, which take its place

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, views=self.views)


class TextHead(FrozenHead):
    """`logits` gets unit vectors in the space that images and texts share."""

    reads_class_names = needs_text_tower = True
    prediction_settings: ClassVar = {"views": 0}
    settings: PromptSettings

    def build(self) -> None:
        self.tower = self.backbone.text_tower()
        self._embedded: dict[tuple[str, ...], Tensor] = {}

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """It reads class names, so there is one episode."""
        return self.logits(support[0], labels[0], self.tower.embed_features(query[0]))[None]

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """The backbone's support [S,width], labels [S] and q [Q,D] -> [Q,N]."""
        raise NotImplementedError

    def raw_texts(self) -> Tensor:
        """[N,prompts,D]. A class at a time, so that its vectors do not depend on the episode that has it first."""
        prompts = self.settings.prompts(self.benchmark)
        wanted = [tuple(prompt.replace(NAME, name) for prompt in prompts) for name in self.class_names]
        for texts in progress(set(wanted) - self._embedded.keys(), "Embedding the prompts", "classes"):
            embed = partial(self.tower.embed_texts, texts, unit=False)
            self._embedded[texts] = cached_tensor("texts", digest(self.backbone.digest, texts), embed)
        return torch.stack([self._embedded[texts] for texts in wanted]).to(self.device)

    def texts(self) -> Tensor:
        """T: the mean of each class's prompts at unit length, scaled again."""
        return _unit(_unit(self.raw_texts()).mean(dim=1))

    def rows(self, support: Tensor, labels: Tensor) -> Rows:
        """X, with a row for each view if there are any."""
        if self.views is None:
            return self.tower.embed_features(support), labels
        return self.tower.embed_features(self.views.flatten(0, 1)), labels.repeat_interleave(self.views.shape[1])

    def validation_rows(self) -> Rows | None:
        return self.validation and (self.tower.embed_features(self.validation[0]), self.validation[1])


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def _right(logits: Tensor, labels: Tensor) -> Tensor:
    """logits [...,V,N] -> how many of the V images they get right [...]."""
    own = logits.gather(-1, labels[:, None].expand(*logits.shape[:-1], 1))
    return (own[..., 0] >= logits.amax(dim=-1)).sum(dim=-1)


def _shuffled_batches(count: int, device: torch.device) -> Iterator[Tensor]:
    return iter(torch.randperm(count).to(device).split(_BATCH))


class ZeroShot(TextHead):
    """The class whose name, in a prompt, is nearest under CLIP's text tower. It ignores the support."""

    title = "Zero-shot"
    citation = (
        "Radford et al., Learning Transferable Visual Models From Natural Language Supervision (2021), "
        "https://arxiv.org/abs/2103.00020"
    )
    departures = ("Its usual prompts are those of the few-shot papers, and fewer than CLIP's own for each dataset.",)
    Settings = PromptSettings
    prediction_settings: ClassVar = {}
    reads_support = False

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return query @ (self.tower.scale * self.texts()).T


# Tip-Adapter

# The authors' α to start from, and the ends of their search for β and for α. Other data gets their widest search.
_TIP_VALUES = {
    "imagenet": (1.17, 7, 3),
    "caltech": (3, 12, 5),
    "pets": (1.17, 7, 3),
    "cars": (3, 20, 10),
    "flowers": (10, 50, 50),
    "food": (1.17, 10, 10),
    "aircraft": (5, 30, 30),
    "sun": (1.17, 12, 10),
    "dtd": (2, 13, 13),
    "eurosat": (2, 12, 10),
    "ucf": (3, 7, 3),
    "": (1, 50, 50),
}
_BETA_STEPS, _ALPHA_STEPS, _SEARCH_START = 200, 20, 0.1


@dataclass(frozen=True)
class TipAdapterSettings(ViewSettings):
    alpha: NonNegativeFloat | None = None  # the cache's weight; by default searched for, like the next
    beta: PositiveFloat | None = None  # the sharpness of its affinities
    train_keys: bool = False  # which makes it Tip-Adapter-F
    epochs: Annotated[int, Field(ge=1, le=1000)] = 20
    learning_rate: PositiveFloat = 1e-3

    def traits(self, declared: Traits, ways: int) -> Traits:
        fresh = self.epochs if self.train_keys and self.views else 0
        return replace(declared, views=self.views + fresh, reads_validation=None in (self.alpha, self.beta))

    def unused(self) -> dict[str, str]:
        return {} if self.train_keys else dict.fromkeys(("epochs", "learning_rate"), "without train_keys=true")


class TipAdapter(TextHead):
    """Zero-shot logits, plus each class's affinities to its support images: 100·qTᵀ + α·exp(−β(1 − qXᵀ))·Y."""

    title = "Tip-Adapter"
    citation = "Zhang et al., Tip-Adapter (2022), https://arxiv.org/abs/2207.09519"
    departures = (
        _FEW_VALIDATION_IMAGES,
        "Without validation images, α and β keep the values from which the authors start.",
        "With train_keys it keeps the last epoch, where the authors keep the one that is best on the test images. "
        "They train for 100 epochs on EuroSAT.",
    )
    Settings = TipAdapterSettings
    presets = _WITHOUT_VIEWS
    setting_variants: ClassVar = {"train_keys": lambda: TipAdapterF}
    reads_validation = True
    settings: TipAdapterSettings

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        settings, texts = self.settings, _TEXT_WEIGHT * self.texts()
        start, most_beta, most_alpha = _TIP_VALUES[self.benchmark]
        alpha, beta = start if settings.alpha is None else settings.alpha, settings.beta or 1.0
        views = support[:, None] if self.views is None else self.views
        keys = _unit(self.tower.embed_features(views[:, : settings.views or 1], unit=False).mean(dim=1))
        if settings.train_keys:
            keys = self._trained(
                keys, self.tower.embed_features(views[:, settings.views :]), labels, texts, alpha, beta
            )
        cache = Cache(keys, labels)
        if validation := self.validation_rows():
            betas = _steps(most_beta, _BETA_STEPS) if settings.beta is None else [beta]
            alphas = _steps(most_alpha, _ALPHA_STEPS) if settings.alpha is None else [alpha]
            beta, alpha = cache.search(validation, texts, betas, alphas)

        def score(rows: Tensor) -> Tensor:
            return cache.votes(cache.distances(rows).mul_(beta)).addmm_(rows, texts.T, beta=alpha)

        return by_rows(score, query, len(cache.keys))

    def _trained(self, keys: Tensor, fresh: Tensor, labels: Tensor, texts: Tensor, alpha: float, beta: float) -> Tensor:
        """Each epoch takes its own of the `fresh` views [S,V,D]. The keys are not scaled again."""
        epochs, keys = self.settings.epochs, keys.clone().requires_grad_()
        optimiser = torch.optim.AdamW([keys], self.settings.learning_rate, eps=1e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * math.ceil(len(keys) / _BATCH))
        with torch.enable_grad():
            for epoch in range(epochs):
                for batch in _shuffled_batches(len(keys), keys.device):
                    rows = fresh[batch, epoch % fresh.shape[1]]
                    votes = class_sums((beta * (keys @ rows.T - 1)).exp(), labels, len(texts)).T
                    optimiser.zero_grad()
                    functional.cross_entropy(rows @ texts.T + alpha * votes, labels[batch]).backward()
                    optimiser.step()
                    schedule.step()
        return keys.detach()


class TipAdapterF(TipAdapter):
    """Tip-Adapter, with its keys trained on the support."""

    title = "Tip-Adapter-F"


def _steps(end: float, count: int) -> list[float]:
    return [_SEARCH_START + step * (end - _SEARCH_START) / count for step in range(count)]


class Cache:
    """The keys, laid out as [most shots,N], so that a sum over the shots does the work of the product with Y."""

    def __init__(self, keys: Tensor, labels: Tensor) -> None:
        order, sizes = labels.argsort(stable=True), labels.bincount()
        ranks = torch.arange(len(labels), device=labels.device) - (sizes.cumsum(0) - sizes)[labels[order]]
        self._ways, places = len(sizes), ranks * len(sizes) + labels[order]
        self.keys = keys.new_zeros(int(sizes.max()) * len(sizes), keys.shape[1]).index_copy_(0, places, keys[order])
        # A place that a smaller class leaves empty is infinitely far from every image.
        self._ones = keys.new_full((len(self.keys),), math.inf).index_fill_(0, places, 1)

    def distances(self, rows: Tensor) -> Tensor:
        """qXᵀ − 1."""
        return (rows @ self.keys.T).sub_(self._ones)

    def votes(self, exponents: Tensor) -> Tensor:
        """[Q,keys], which it overwrites -> [Q,N]."""
        return exponents.exp_().unflatten(1, (-1, self._ways)).sum(dim=1)

    def search(self, validation: Rows, texts: Tensor, betas: list[float], alphas: list[float]) -> tuple[float, float]:
        """The first of the best (β, α). The products with X and T are made once for the whole grid."""
        weights, right = texts.new_tensor(alphas)[:, None, None], texts.new_zeros(len(betas), len(alphas))
        step = max(1, 2**19 // max(len(self.keys), len(alphas) * self._ways))  # so that they stay in the CPU's cache
        for rows, labels in zip(*(part.split(step) for part in validation), strict=True):
            distances, zero_shot = self.distances(rows), rows @ texts.T
            for place, beta in enumerate(betas):
                right[place] += _right(torch.addcmul(zero_shot, weights, self.votes(beta * distances)), labels)
        best_beta, best_alpha = divmod(int(right.cpu().argmax()), len(alphas))
        return betas[best_beta], alphas[best_alpha]


# ProKeR

_PROKER_VALUES = {1: (3.0, 0.05), 2: (2.6, 0.05), 4: (1.5, 0.05), 8: (1.66, 0.07), 16: (1.7, 0.1)}  # β, λ by shots


@dataclass(frozen=True)
class ProKeRSettings(ViewSettings):
    beta: PositiveFloat | None = None  # the kernel's sharpness; by default the authors' for these shots, like the next
    penalty: Annotated[float, Field(ge=1e-3)] | None = None  # λ; less would drown in the kernel's rounding

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, views=self.views, most_support_rows=2**16)  # their kernel then takes 17 GB


class ProKeR(TextHead):
    """Kernel ridge regression on what zero-shot gets wrong: qTᵀ + k(q, X)·(I + k(X, X)/λ)⁻¹(Y − XTᵀ)."""

    title = "ProKeR"
    citation = "Bendou et al., ProKeR (2025), https://arxiv.org/abs/2501.11175"
    departures = ("The authors give β and λ for 1, 2, 4, 8 and 16 shots. Other shots take those of the nearest.",)
    Settings = ProKeRSettings
    presets = _WITHOUT_VIEWS
    settings: ProKeRSettings

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        texts = self.texts()
        usual = _PROKER_VALUES[min(_PROKER_VALUES, key=lambda shots: abs(math.log(shots * len(texts) / len(labels))))]
        beta, penalty = self.settings.beta or usual[0], self.settings.penalty or usual[1]
        rows, labels = self.rows(support, labels)

        def kernel(others: Tensor) -> Tensor:
            return (others @ rows.T).sub_(1).mul_(beta).exp_()

        system = kernel(rows).div_(penalty)
        system.diagonal().add_(1)
        residuals = (-rows @ texts.T).scatter_add_(1, labels[:, None], rows.new_ones(len(rows), 1))
        root = torch.linalg.cholesky(system.T, out=system.T)  # in place, since it may take gigabytes
        halfway = torch.linalg.solve_triangular(root, residuals, upper=False)
        weights = torch.linalg.solve_triangular(root.T, halfway, upper=True)
        del system, root
        return by_rows(lambda piece: (kernel(piece) @ weights).addmm_(piece, texts.T), query, len(rows))


# GDA

_GDA_ALPHAS = [10.0**power for power in range(-4, 3)]


@dataclass(frozen=True)
class GDASettings(ViewSettings):
    alpha: NonNegativeFloat | None = None  # the discriminant's weight; by default searched for

    def traits(self, declared: Traits, ways: int) -> Traits:
        reason = (
            "" if self.views > 1 else "one image of each class has no covariance; give it more shots, or --set views=10"
        )
        return replace(declared, views=self.views, reads_validation=self.alpha is None, why_not_one_shot=reason)


class GDA(TextHead):
    """Zero-shot logits, plus α times a Gaussian discriminant whose classes share a shrunken covariance."""

    title = "GDA"
    citation = (
        "Wang et al., A Hard-to-Beat Baseline for Training-free CLIP-based Adaptation (2024), "
        "https://arxiv.org/abs/2402.04087"
    )
    departures = (_FEW_VALIDATION_IMAGES, "Without validation images, α is 1.")
    Settings = GDASettings
    presets = _WITHOUT_VIEWS
    reads_validation = True
    settings: GDASettings

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        texts, alpha = _TEXT_WEIGHT * self.texts(), 1.0 if self.settings.alpha is None else self.settings.alpha
        weights, biases = self._discriminant(*self.rows(support, labels), len(texts))
        if validation := self.validation_rows():
            rows, true = validation
            zero_shot, gaussian = rows @ texts.T, torch.addmm(biases, rows, weights.T)
            alpha = max(_GDA_ALPHAS, key=lambda alpha: int(_right(zero_shot.add(gaussian, alpha=alpha), true)))
        return torch.addmm(alpha * biases, query, (texts + alpha * weights).T)

    def _discriminant(self, rows: Tensor, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        """Weights Pμ [N,D] and biases [N], with P = D·((n − 1)Σ + tr(Σ)·I)⁺."""
        means = class_sums(rows, labels, ways) / labels.bincount()[:, None]
        deviations = rows - means[labels]
        scatter, exact = as_float64(deviations.T @ deviations), as_float64(means)
        scatter.diagonal().add_(scatter.trace() / (len(rows) - 1))
        weights = rows.shape[1] * exact @ torch.linalg.pinv(scatter, hermitian=True)
        biases = -(weights * exact).sum(dim=1) / 2 - math.log(ways)
        return weights.to(rows.dtype).to(rows.device), biases.to(rows.dtype).to(rows.device)


# CLAP


@dataclass(frozen=True)
class CLAPSettings(ViewSettings):
    views: Views = 20
    epochs: PositiveInt = 300
    learning_rate: PositiveFloat = 0.1

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, views=self.views, least_view_area=0.08)  # Dassl's default


class CLAP(TextHead):
    """A cosine classifier that starts at the texts. It is held there most in the classes that zero-shot knows best."""

    title = "CLAP"
    citation = (
        "Silva-Rodríguez et al., A Closer Look at the Few-Shot Adaptation of Large Vision-Language Models (2024), "
        "https://arxiv.org/abs/2312.12730"
    )
    Settings = CLAPSettings
    presets = _WITHOUT_VIEWS
    settings: CLAPSettings

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        settings, scale, texts = self.settings, self.tower.scale, self.raw_texts().mean(dim=1)
        rows, labels = self.rows(support, labels)
        known = (scale * rows @ _unit(texts).T).softmax(dim=1).gather(1, labels[:, None])
        holds = class_sums(known, labels, len(texts))[:, 0] / labels.bincount()  # λ [N]
        weights = texts.clone().requires_grad_()
        optimiser = torch.optim.SGD([weights], momentum=0.9)
        with torch.enable_grad():
            for epoch in range(settings.epochs):
                decayed = settings.learning_rate * (1 + math.cos(math.pi * (epoch - 1) / settings.epochs)) / 2
                optimiser.param_groups[0]["lr"] = decayed if epoch else 1e-5  # one epoch of warm-up
                for batch in _shuffled_batches(len(rows), rows.device):
                    loss = functional.cross_entropy(scale * rows[batch] @ _unit(weights).T, labels[batch])
                    optimiser.zero_grad()
                    (loss + (holds * (weights - texts).square().sum(dim=1)).mean()).backward()
                    optimiser.step()
        return query @ (scale * _unit(weights.detach())).T


# LP++


@dataclass(frozen=True)
class LPPlusPlusSettings(ViewSettings):
    views: Views = 1
    steps: PositiveInt = 300


class LPPlusPlus(TextHead):
    """A linear probe, plus each class's cosine to its text at a learned weight. The data sets the step sizes."""

    title = "LP++"
    citation = (
        "Huang et al., LP++: A Surprisingly Strong Linear Probe for Few-Shot CLIP (2024), "
        "https://arxiv.org/abs/2404.02285"
    )
    departures = (
        "The biases start at zero and not at random, so scores depend on no seed.",
        "Without validation images, it keeps the last step.",
    )
    Settings = LPPlusPlusSettings
    presets = _WITHOUT_VIEWS
    reads_validation = True
    settings: LPPlusPlusSettings

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        texts, (rows, labels), validation = self.texts(), self.rows(support, labels), self.validation_rows()
        cosines, targets = rows @ texts.T, functional.one_hot(labels).to(rows.dtype)
        weights, biases = class_sums(rows, labels, len(texts)), rows.new_zeros(len(texts))
        alphas = 250 * ((cosines * targets).sum(dim=0) / targets.sum(dim=0)).mean().repeat(len(texts))
        rate = 4 * len(rows) / float(torch.linalg.eigvalsh((rows.T @ rows).cpu())[-1])
        alpha_rate = len(rows) / (4 * float(cosines.square().sum(dim=0).max()))
        optimiser = torch.optim.SGD([weights, biases], rate, momentum=0.9)
        slopes, most_right = torch.zeros_like(alphas), 0
        for step in range(1, self.settings.steps + 1):
            errors = (torch.addmm(biases, rows, weights.T).addcmul_(cosines, alphas).softmax(dim=1) - targets) / len(
                rows
            )
            weights.grad, biases.grad = errors.T @ rows, errors.sum(dim=0)
            optimiser.step()
            slopes += (errors * cosines).sum(dim=0)  # the authors never clear this gradient
            if step % 10 == 0:
                alphas -= alpha_rate * slopes
            head = weights + alphas[:, None] * texts
            right = int(_right(torch.addmm(biases, validation[0], head.T), validation[1])) if validation else 0
            if right >= most_right:
                most_right, kept = right, (head, biases.clone())
        return torch.addmm(kept[1], query, kept[0].T)
