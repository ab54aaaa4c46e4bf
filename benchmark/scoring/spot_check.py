"""Testing an outside method's declarations on a few episodes, before its score is believed."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.images import Images, inputs_of
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.methods.api import registry
from fsbench.methods.toolkit.features import embed_in_batches
from fsbench.methods.toolkit.loading import to_unit_range
from fsbench.methods.toolkit.seeding import seeded
from fsbench.results.predictions import Answers
from fsbench.scoring.evaluation import (
    Score,
    adapt_to,
    answer,
    check_scores,
    score_from_pixels,
    scoring_function,
)
from fsbench.scoring.instance import Instance

ROUNDING = 1e-3  # a relative change below this is put down to the order of sums
NOISE_MARGIN = 2.5  # times the change that a method shows by itself

OTHER_QUERIES, RANDOM_EMBED, BATCH_EMBED, TIES = "other queries", "random embed", "batch-dependent embed", "ties"
FINDINGS = {
    OTHER_QUERIES: "Its scores depend on the other queries, so it is marked transductive, which it does not declare.",
    RANDOM_EMBED: "Its embed is random, as with dropout and a forgotten .eval().",
    BATCH_EMBED: "Its embed depends on the other images of a batch, as with batch norm and a forgotten .eval(), "
    "so it is marked transductive.",
    TIES: "Most of its best scores are ties, which go to the lowest class number.",
}

_EPISODES, _IMAGES = 4, 6


def evaluate_checked(
    instance: Instance, episodes: Episodes, label: str, fixed: FixedSet | None
) -> tuple[Answers, list[str]]:
    """As `evaluate`, with the keys of the `FINDINGS` that apply."""
    with instance.model.running():
        found = embed_faults(instance, episodes, fixed)
        if found:  # such features must not be cached
            instance = replace(instance, weights=None)
        score, batch_size = scoring_function(instance, episodes, fixed)
        ties, uses_others = [], False
        for batch in replace(episodes, count=min(episodes.count, _EPISODES)).batches(batch_size):
            scores = _seeded(partial(score, batch))
            check_scores(scores, [*batch.query.shape, batch.ways], label)
            ties.append(share_of_ties(scores))
            if not (uses_others or instance.model.traits.transductive or BATCH_EMBED in found):
                uses_others = _uses_other_queries(score, batch, scores, episodes)
        found += [name for name, applies in ((OTHER_QUERIES, uses_others), (TIES, np.mean(ties) > 0.5)) if applies]
        for name in found:
            logger.warning(f"{label}: {FINDINGS[name]}")
        return answer(episodes, score, batch_size, instance.seed, label), found


def embed_faults(instance: Instance, episodes: Episodes, fixed: FixedSet | None = None) -> list[str]:
    if not instance.has_features or instance.embeds_with_plain_backbone:
        return []
    pixels, episode = partial(_pixels, instance, episodes.data.images), next(episodes.batches(1))
    state = None
    if instance.adapts:
        state = adapt_to(instance, fixed) if fixed else _seeded(lambda: instance.adapt(pixels(episode.support[0])))
    own = pixels(np.resize(np.append(episode.query, episode.support), 2 * _IMAGES))
    images, company = own[:_IMAGES], own[:_IMAGES].clone()
    company[1::2] = own[_IMAGES + 1 :: 2]

    def embed(batch: Tensor, seed: int = 0) -> Tensor:
        features = _seeded(lambda: embed_in_batches(partial(instance.embed, state), batch.clone()), seed)
        return features.reshape(len(batch), -1).T  # so that `change` goes by the spread between images

    first = embed(images)
    is_random = change(first, embed(images, seed=1), centre=False) > ROUNDING
    noise = change(first, embed(images), centre=False) if is_random else 0
    moved = change(first[:, ::2], embed(company)[:, ::2], centre=False)
    is_mixed = moved > max(ROUNDING, NOISE_MARGIN * noise)
    return [name for name, applies in ((RANDOM_EMBED, is_random), (BATCH_EMBED, is_mixed)) if applies]


def require_restored(trained: Instance, state: dict[str, Tensor], images: Images, memory_changed: bool) -> None:
    """A new instance with `state` must score as `trained` does, on an episode made up of these training images.

    It must not see a class attribute or a global that `fit` changed, since a later run would not.
    """
    model, name = trained.model, trained.model.name
    spec = registry.read_again(model.spec)
    if memory_changed and spec is model.spec:
        logger.warning(
            f"The fit of {name} changed a class attribute or a global. Unless its state_dict holds that too, or no "
            "score depends on it, a later run from the stored weights will score differently."
        )
    fresh = Instance.build(replace(model, spec=spec), trained.seed, trained.device)
    try:
        fresh.restore(copy.deepcopy(state))
    except (InputError, KeyError, RuntimeError) as error:
        raise InputError(f"The load_state_dict of {name} refuses its own state_dict: {first_line(error)}") from error
    # A network that is left in training mode is another fault, which `embed_faults` finds.
    for value in (*vars(trained.method).values(), *vars(fresh.method).values()):
        if isinstance(value, torch.nn.Module):
            value.eval()

    def scores(instance: Instance, shots: int) -> Tensor:
        positions = np.linspace(0, len(images) - 1, model.ways * (shots + 3)).astype(np.int64)
        labels, order = np.arange(len(positions)) % model.ways, np.random.default_rng(0).permutation(positions)
        (support, query), (known, _) = (np.split(part[None], [model.ways * shots], axis=1) for part in (order, labels))
        episode = EpisodeBatch(model.ways, support, known, query, np.zeros_like(query))
        return _seeded(lambda: score_from_pixels(instance, partial(_pixels, instance, images), episode))

    for shots in (max(model.spec.min_shots, min(2, model.spec.max_shots or 2)), model.spec.min_shots):
        try:
            expected = scores(trained, shots)
        except Exception:  # it may take only the run's shots; if it takes none, scoring will say why
            continue
        try:
            moved = change(expected, scores(fresh, shots))
            if moved <= ROUNDING or moved <= NOISE_MARGIN * change(expected, scores(trained, shots)):
                return
            cause = "scores differently"
        except Exception as error:
            cause = f"fails ({type(error).__name__}: {first_line(error)})"
        raise InputError(
            f"The state_dict of {name} does not restore what fit learned: after build and load_state_dict, a new "
            f"instance {cause}. Store everything that fit sets or changes. No model or result was stored."
        )
    logger.warning(f"{name} failed on a made-up episode, so its state_dict could not be checked.")


def share_of_ties(scores: Tensor) -> float:
    return float(((scores == scores.amax(dim=-1, keepdim=True)).sum(dim=-1) > 1).float().mean())


def change(first: Tensor, second: Tensor, *, centre: bool = True) -> float:
    """The root mean square difference, over the spread within rows. With `centre`, shifting a row changes nothing."""
    both = torch.stack([first, second]).cpu().double()
    finite = both[both.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)
    both = both.nan_to_num(low, high, low)
    centred = both - both.mean(dim=-1, keepdim=True)
    difference = (centred if centre else both).diff(dim=0)
    return float(difference.square().mean().sqrt() / (centred.square().flatten(1).mean(1).sqrt().max() or 1))


def _uses_other_queries(score: Score, batch: EpisodeBatch, scores: Tensor, episodes: Episodes) -> bool:
    """Every second query gives way to an image of one class, which moves any statistic of the queries."""
    labels, query = episodes.data.labels, batch.query.copy()
    used = episodes.used_images  # only these have features
    for row in query:
        members = used[labels[used] == labels[row[0]]]
        row[1::2] = np.resize(members[::-1], len(row[1::2]))
    moved = change(scores[:, ::2], _seeded(partial(score, replace(batch, query=query)))[:, ::2])
    return moved > ROUNDING and moved > NOISE_MARGIN * change(scores, _seeded(partial(score, batch)))


def _pixels(instance: Instance, images: Images, positions: np.ndarray) -> Tensor:
    return to_unit_range(inputs_of(instance.view(images), positions, instance.method.image_size), instance.device)


def _seeded(work: Callable[[], Tensor], seed: int = 0) -> Tensor:
    with seeded(seed, "spot check"):
        return work()
