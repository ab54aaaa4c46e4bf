"""Pairing cells on identical episodes, and testing their difference in a scope."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fsbench.core.errors import InputError
from fsbench.core.names import group_by
from fsbench.stats.cells import Cell, common_scores
from fsbench.stats.intervals import (
    ALPHA,
    CLASSES,
    EPISODES,
    IMAGES,
    SCOPES,
    Difference,
    difference,
    holm,
    holm_levels,
    mean_difference,
)
from fsbench.stats.jackknife import variances

MEANINGS = {
    EPISODES: "more episodes of these same images",
    IMAGES: "new images of these classes",
    CLASSES: "new classes like these",
}
Facet = Callable[[Cell], Any]
# Where a cell has several possible partners, it takes those most like itself, in this order.
_LIKENESS: tuple[Facet, ...] = (
    lambda cell: cell.model.method,
    lambda cell: cell.model.backbone_digest,
    lambda cell: cell.model.precision,
    lambda cell: (cell.test.protocol, cell.test.fixed_digest),
    lambda cell: (cell.model.train_on, cell.model.centred_on),
    lambda cell: cell.model.preset,
    lambda cell: cell.model.settings,
    lambda cell: cell.test.unscored_digest,
    lambda cell: (cell.model.backbone, cell.model.checkpoint) if cell.model.weights_key else None,
)


def scope_for(cells: Sequence[Cell], over: str | None) -> str:
    """For a test among `cells`. Raises if the user has chosen one that their results do not allow."""
    if over not in (None, EPISODES) and (lacking := next((cell for cell in cells if cell.draws is None), None)):
        raise refusal(lacking, f"--over {over}")
    return over or IMAGES


def require_intervals(cells: Sequence[Cell], over: str | None) -> None:
    """Raise if the user has chosen a scope in which one of `cells` has no interval of its own."""
    scope_for([cell for cell in cells if cell.applicable and over and over not in cell.own_intervals], over)


def paired_difference(first: Cell, second: Cell, scope: str) -> Difference:
    """`first` less `second`, on the queries that both score. It has no parts if it cannot be tested."""
    found = difference(*common_scores(first, second))
    if scope == EPISODES or not found.parts:
        return found
    if not (first.draws and second.draws):
        return Difference(found.mean, ())
    return found.over(scope, variances(first.draws, first.hits - second.hits, first.scored & second.scored))


def refusal(cell: Cell, wanted: str) -> InputError:
    """For a cell whose images are not known."""
    run = min(cell.runs, key=lambda run: bool(run.sampling))
    return InputError(
        f"{wanted} cannot use {run.file}: it does not know its episodes' images. Add them with `fsbench upgrade "
        f"{shlex.quote(str(run.file.parent if run.file else 'DIR'))}`, where it was run, with the same --data."
    )


@dataclass(frozen=True)
class Verdict:
    """One of several tests, with Holm's correction over them. One that cannot be made has None for both."""

    mean: float
    p_value: float | None
    half_width: float | None

    @classmethod
    def of_each(cls, differences: Sequence[Difference]) -> list[Self]:
        raw = {place: one.p_value for place, one in enumerate(differences) if one.parts}
        p_values, levels = (dict(zip(raw, each([*raw.values()]), strict=True)) for each in (holm, holm_levels))
        return [
            cls(one.mean, p_values.get(place), one.half_width_at(levels[place]) if place in raw else None)
            for place, one in enumerate(differences)
        ]

    def __str__(self) -> str:
        if self.p_value is None or self.p_value >= ALPHA:
            return "not testable" if self.p_value is None else "no clear difference"
        return "A is better" if self.mean > 0 else "B is better"


@dataclass(frozen=True)
class Pair:
    first: Cell
    second: Cell
    over: str  # the scope of the verdict
    verdict: Verdict

    @property
    def p_value(self) -> float | None:
        return self.verdict.p_value

    @property
    def means(self) -> list[float]:
        """On the queries that both score."""
        return [float(scores.mean()) for scores in common_scores(self.first, self.second)]

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """By scope."""
        return {scope: paired_difference(self.first, self.second, scope) for scope in SCOPES}

    @property
    def covers_training(self) -> bool:
        """Whether the variation between training runs is known on each side that has any."""
        return all(
            len(cell.runs) > 1 or not (cell.model.train_on or cell.model.is_imported)
            for cell in (self.first, self.second)
        )


def overall(pairs: Sequence[Pair]) -> Difference:
    """The mean of the pairs' differences, in the scope of their verdicts."""
    by_dataset = group_by(pairs, lambda pair: pair.first.test.dataset).values()
    return mean_difference([[pair.differences[pair.over] for pair in alike] for alike in by_dataset])


def compare(firsts: Sequence[Cell], seconds: Sequence[Cell], over: str | None = None) -> tuple[list[Pair], list[Cell]]:
    """The pairs, and the cells whose dataset and task the other side lacks."""
    # A cell that both sides select stays with the side that has fewer, as in `camelu` against `camelu:mix=none`.
    narrower = min(firsts, seconds, key=len)
    taken = {id(cell) for cell in narrower}
    firsts, seconds = (
        [cell for cell in side if cell.applicable and (side is narrower or id(cell) not in taken)]
        for side in (firsts, seconds)
    )
    matches, alone = [], []
    for first in firsts:
        alike = [cell for cell in seconds if _task(cell) == _task(first)]
        same_episodes = [cell for cell in alike if cell.test.fingerprint == first.test.fingerprint]
        matches += [(first, second) for second in most_like(first, same_episodes, _LIKENESS)]
        if not same_episodes:
            alone.append((first, alike))
    paired_tasks = {_task(first) for first, _ in matches}
    for first, alike in alone:
        if alike and _task(first) not in paired_tasks:
            raise InputError(_refusal(first, alike[0]))
    if not matches:
        raise InputError("The two sides have no dataset and task in common, or are the same results.")

    pairs = tested_pairs(matches, scope_for([cell for match in matches for cell in match], over))
    used = {id(cell) for match in matches for cell in match}
    return pairs, [cell for cell in (*firsts, *seconds) if id(cell) not in used]


def tested_pairs(matches: Sequence[tuple[Cell, Cell]], scope: str) -> list[Pair]:
    verdicts = Verdict.of_each([paired_difference(*match, scope) for match in matches])
    return [Pair(*match, scope, verdict) for match, verdict in zip(matches, verdicts, strict=True)]


def most_like(cell: Cell, candidates: list[Cell], facets: Sequence[Facet]) -> list[Cell]:
    for facet in facets:
        candidates = [other for other in candidates if facet(other) == facet(cell)] or candidates
    return candidates


def _task(cell: Cell) -> tuple[str, ...]:
    return cell.test.dataset, cell.test.split, cell.test.task


def _refusal(first: Cell, second: Cell) -> str:
    options = {
        "episodes": "--episodes",
        "episode_seed": "--episode-seed",
        "queries": "--queries",
        "limits": "the limits",
    }
    causes = [option for key, option in options.items() if getattr(first.test, key) != getattr(second.test, key)]
    remedy = "Run both on the same episodes."
    if not (causes or (first.model.image_size and second.model.image_size)):
        remedy = "Two files of features count as other images. Score the images, with each file as the --backbone."
    return (
        f"{first.model.method} and {second.model.method} were scored on different episodes of {first.test.dataset}, "
        f"{first.test.task} (fingerprints {first.test.fingerprint} and {second.test.fingerprint}), so they cannot be "
        f"paired. They differ in {' and '.join(causes) or 'the images'}. {remedy}"
    )
