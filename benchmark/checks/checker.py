"""The checker: experiments on a run's own episodes, which every method passes before its score is believed.

A fault is whatever would make the number wrong. docs/adding-a-method.md lists the experiments.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from fsbench.core.cache import cache_path, digest
from fsbench.core.device import deterministic_kernels
from fsbench.core.errors import MethodFaultError
from fsbench.core.files import write_text
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.evaluate import adapt_to, answer, by_class, check_scores, scoring_function
from fsbench.loaded import LoadedModel
from fsbench.methods.api.snapshot import Snapshot
from fsbench.methods.toolkit.features import embed_in_batches
from fsbench.methods.toolkit.seeding import GeneratorStates, seeded
from fsbench.storage.predictions import Answers

FAULT, PASS = "FAULT", "pass"
ROUNDING = 1e-3  # a relative change below this is put down to the order of sums
MIXED_ROUNDING = 0.05  # likewise in bfloat16, between batches of other sizes
NOISE_MARGIN = 2.5  # times the change that a method shows by itself
_UNRELATED = 1.0  # unrelated scores differ by √2
_TINY = 1e-20
_IMAGES = 6
_MOST_CLASSES = 50
_SATURATED_SHARE = 0.02
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)

# Each property, and the cause and remedy of its fault.
_STATE = "no state between episodes"
_OTHER_EPISODES = "independent of other episodes"
_OTHER_QUERIES = "independent of other queries"
_ORDER = "independent of query order"
_NUMBERING = "independent of class numbering"
_RANDOM_EMBED = "embed is not random"
_BATCH_EMBED = "embed is independent of its batch"
_DROPOUT = "dropout is off"
_TIES = "scores do not tie"
_FAULTS = {
    _STATE: "its answers depend on earlier episodes, or do not repeat ({}). Start each episode from the same state: "
    "work on a copy.deepcopy of whatever it tunes or accumulates. Draw random numbers from the global generators, "
    "which fsbench seeds, or from one that build makes",
    _OTHER_EPISODES: "its classify lets an episode's scores depend on the others in the batch ({}). Treat each "
    "episode alone and from the same state, or define predict instead",
    _OTHER_QUERIES: "a query's scores depend on the other queries ({}). If that is deliberate, declare "
    "`transductive = True`. Otherwise look for a statistic of the queries, or batch norm without .eval()",
    _ORDER: "its rows of scores do not follow the queries ({}). The queries come in random order; return a row for "
    "each, in that order",
    _NUMBERING: "its scores do not follow the support's labels ({}). The support comes in any order, and column n is "
    "for label n. If it has trained weights for each label, declare `fixed_ways = True`",
    _RANDOM_EMBED: "its embed is random, as when dropout is left on ({}). Call .eval() on its networks. If that is "
    "deliberate, declare `random_features = True`",
    _DROPOUT: "it scores with dropout left on ({}). Call .eval() on its networks. If that is deliberate, declare "
    "`random_features = True`",
    _BATCH_EMBED: "its embed depends on the other images of a batch, as batch norm does in training mode ({}). Call "
    ".eval() on its networks. To use an episode's statistics, do so in predict and declare `transductive = True`",
    _TIES: "its best scores are ties, which would go to the lowest label ({}). If they underflow or saturate, return "
    "their logarithms. If they are votes, add a small term that breaks ties",
}


@dataclass(frozen=True)
class Observation:
    outcome: str  # PASS, FAULT, or the declaration that allows the change
    evidence: str


class Checker:
    """`evaluate` raises MethodFaultError at the first fault. `findings`, by property, go up to that one."""

    def __init__(self, instance: LoadedModel, episodes: Episodes, label: str, fixed: FixedSet | None = None) -> None:
        self._instance, self._episodes, self._label, self._fixed = instance, episodes, label, fixed
        shown, spec = episodes.samples(2), instance.model.spec
        if not (spec.origin or spec.declared.fixed_ways):  # a dozen experiments on a thousand classes would take long
            shown = [_with_few_classes(episode, episodes.data) for episode in shown]
        self._pair = shown[0], shown[-1]
        self._rounding, self._snapshot = ROUNDING, Snapshot(None)
        self.findings: dict[str, Observation] = {}

    def evaluate(self, snapshot: Path | None = None) -> Answers:
        """As `evaluate.answer`, with experiments before and after. A built-in model has them only once."""
        instance, model, self._unfinished = self._instance, self._instance.model, snapshot
        choices = model.training_choices, model.values, model.ways, instance.weights, instance.device.type
        passed = cache_path("checks", digest(*choices, bool(self._fixed))) if model.spec.origin is None else None
        with model.running():
            if passed and passed.exists():
                self._score, batch_size = scoring_function(instance, self._episodes, self._fixed)
                return self._answer(batch_size)
            answers = self._experiment()
        if passed:
            write_text(passed, "")
        return answers

    def _experiment(self) -> Answers:
        instance, episodes = self._instance, self._episodes
        self._snapshot = Snapshot(instance.method)
        with deterministic_kernels(instance.device):
            features = self._check_embed() if instance.embeds_its_own_way else None
        self._snapshot.rewind()
        self._score, batch_size = scoring_function(instance, episodes, self._fixed)
        if instance.adapts and not self._fixed:
            self._snapshot.restore()
        elif features is not None:  # classify may need what embed has set up
            self._snapshot = Snapshot(instance.method)
        with deterministic_kernels(instance.device):
            scores = self._check_state()
            self._check_other_episodes(next(episodes.batches(min(2, batch_size))))
            self._check_other_queries(scores)
            self._check_symmetries(scores[0])
            if instance.model.spec.origin:
                self._check_dropout()
        self._snapshot.rewind()

        answers = self._answer(batch_size)

        with deterministic_kernels(instance.device):  # state may build up slowly, or count only later
            moved = change(scores[0], self._scores(self._pair[0]))
            if features is not None:
                moved = max(moved, change(features, self._features(self._images[0]), centre=False))
        self._judge(_STATE, moved, self._rounding, "scoring all the episodes first")
        self._snapshot.rewind()
        return answers

    def _judge(self, name: str, moved: float, limit: float, experiment: str, declared: str = "") -> None:
        evidence = f"{f'a change of {moved:.1%}' if moved > ROUNDING else 'no change'} from {experiment}"
        evidence += ", which is within its limit" if ROUNDING < moved <= limit else ""
        self._record(name, PASS if moved <= limit else f"declared: {declared}" if declared else FAULT, evidence)

    def _record(self, name: str, outcome: str, evidence: str) -> None:
        self.findings[name] = Observation(outcome, evidence)
        if outcome == FAULT:
            self._snapshot.restore()  # or a global that is set only once would pass the next time
            raise MethodFaultError(f"{self._instance.model.name} is refused: {_FAULTS[name].format(evidence)}.")

    def _features(self, images: Tensor, *other_seed: int) -> Tensor:
        """[D,B], so that `change` goes by the spread between images."""
        instance, state = self._instance, None
        self._snapshot.rewind()
        if instance.adapts and self._fixed:
            state = adapt_to(instance, self._fixed)
        elif instance.adapts:
            with seeded(instance.seed, "adapt"):
                state = instance.adapt(instance.pixels(self._episodes.data.images, self._pair[0].support[0]))
        with seeded(instance.seed, "embed", *other_seed):
            return embed_in_batches(partial(instance.embed, state), images.clone()).reshape(len(images), -1).T

    def _scores(self, batch: EpisodeBatch) -> Tensor:
        """[E,Q,N]."""
        self._snapshot.rewind()
        with seeded(self._instance.seed, "check"):
            scores = self._score(batch).cpu()
            self._draws = GeneratorStates.now()
        return scores

    def _check_embed(self) -> Tensor:
        instance, episode = self._instance, self._pair[0]
        positions = np.resize(np.append(episode.query, episode.support), (2, _IMAGES))
        self._images = images, others = [instance.pixels(self._episodes.data.images, row) for row in positions]
        self._features(others)
        later = self._features(images)
        self._snapshot.restore()
        first = self._features(images)
        self._judge(_STATE, change(first, later, centre=False), ROUNDING, "embedding other images first")

        declared = "random_features" if instance.model.traits.random_features else ""
        moved = change(first, self._features(images, 1), centre=False)
        self._judge(_RANDOM_EMBED, moved, ROUNDING, "another seed", declared)

        company = images.clone()
        company[1::2] = others[1::2]
        moved = change(first[:, ::2], self._features(company)[:, ::2], centre=False)
        self._judge(_BATCH_EMBED, moved, ROUNDING, "replacing the other images")
        return first

    def _check_state(self) -> list[Tensor]:
        """Returns each episode's scores."""
        first, second = self._pair
        alone = self._scores(second)
        check_scores(alone, [*second.query.shape, second.ways], self._label)
        self._snapshot.restore()
        if self._instance.device.type != "cpu":  # where some operations have no deterministic kernel
            self._rounding = max(ROUNDING, NOISE_MARGIN * change(alone, self._scores(second)))
            self._snapshot.restore()
        scores = self._scores(first)
        check_scores(scores, [*first.query.shape, first.ways], self._label)
        self._judge(_STATE, change(alone, self._scores(second)), self._rounding, "scoring another episode first")
        return [scores, alone]

    def _check_other_episodes(self, batch: EpisodeBatch) -> None:
        if len(batch) > 1:
            scores, draws = self._scores(batch), self._draws
            moved = change(scores[1:], self._scores(batch.select([1, 1]))[1:])
            # How many random numbers the first episode takes may depend on its images.
            limit = self._rounding if draws == self._draws else max(self._rounding, self._noise(batch, scores))
            self._judge(_OTHER_EPISODES, moved, limit, "replacing another episode of the batch")

    def _check_other_queries(self, scores: list[Tensor]) -> None:
        """Half the queries give way to images of few classes, which moves any statistic of the queries."""
        roles = ("query", "support") if self._instance.model.traits.reads_support else ("query",)
        labels, used, moved = self._episodes.data.labels, self._episodes.images_as(*roles), 0.0
        for start, (episode, before) in enumerate(zip(self._pair, scores, strict=True)):
            query = episode.query.copy()
            if query.size > 1:
                kept, replaced = slice(start, None, 2), slice(1 - start, None, 2)
                is_taken = np.isin(used, episode.support) + 2 * np.isin(used, query)
                spare = used[np.lexsort((labels[used], labels[used] != labels[query[0, start]], is_taken))]
                query[0, replaced] = spare[: query[0, replaced].size]
                after = self._scores(replace(episode, query=query))
                moved = max(moved, change(_standardised(before[:, kept]), _standardised(after[:, kept])))
        declared = "transductive" if self._instance.model.traits.transductive else ""
        self._judge(_OTHER_QUERIES, moved, self._rounding, "replacing the other queries", declared)

    def _check_dropout(self) -> None:
        with _DropoutWatch() as watch, register_module_forward_pre_hook(watch.see_module):
            self._scores(self._pair[0])
        declared = "declared: random_features" if self._instance.model.traits.random_features else FAULT
        evidence = f"{'a' if watch.is_left_on else 'no'} Dropout in training mode, other than for a gradient step"
        self._record(_DROPOUT, declared if watch.is_left_on else PASS, evidence)

    def _check_symmetries(self, scores: Tensor) -> None:
        """Scores that are computed from the images must go to the right rows and columns.

        A slight dependence on order or numbering is part of a method's true score, as when it seeds its own sampling.
        So is chance, for a baseline that ignores the images.
        """
        episode = self._pair[0]
        order = np.random.default_rng(0).permutation(episode.query.size)
        reordered = self._scores(episode.with_queries(order[None]))
        by_order = change(scores[:, order], reordered) if change(scores, reordered) > self._rounding else 0

        renumbered = self._scores(replace(episode, support_labels=(episode.support_labels + 1) % episode.ways))
        by_number = change(_less_bias(scores).roll(1, 2), _less_bias(renumbered))
        if by_number > _UNRELATED:
            other_support = self._scores(replace(episode, support=np.roll(episode.support, 1)))
            by_number = by_number if change(scores, other_support) > self._rounding else 0

        limit = max(_UNRELATED, self._noise(episode, scores) if max(by_order, by_number) > _UNRELATED else 0)
        self._judge(_ORDER, by_order, limit, "reordering the queries")
        declared = "fixed_ways" if self._instance.model.spec.declared.fixed_ways else ""
        self._judge(_NUMBERING, by_number, limit, "renumbering the classes", declared)

    def _noise(self, batch: EpisodeBatch, scores: Tensor) -> float:
        """The most that its own sampling may change the scores."""
        with seeded(self._instance.seed, "noise"):
            self._score(batch)  # its own generators move on too
            return NOISE_MARGIN * change(scores, self._score(batch))

    def _answer(self, batch_size: int) -> Answers:
        ties = _Ties()

        def counted(batch: EpisodeBatch) -> Tensor:
            scores = self._score(batch)
            check_scores(scores, [*batch.query.shape, batch.ways], self._label)
            for part in by_class(scores.cpu()):
                ties.add(part)
            return scores

        answers = answer(self._episodes, counted, batch_size, self._instance.seed, self._label, self._unfinished)
        evidence = f"{ties.count} of {len(answers.true)} queries have tied best scores"
        self._record(_TIES, FAULT if ties.are_a_fault(len(answers.true)) else PASS, evidence)
        return answers


def _with_few_classes(episode: EpisodeBatch, data: LabelledImages) -> EpisodeBatch:
    """Its queries may then be of other classes, which no experiment minds."""
    kept = episode.support_labels[0] < _MOST_CLASSES
    support, labels, validation = episode.support[:, kept], episode.support_labels[:, kept], episode.validation
    if validation is not None:
        validation = validation[:, np.isin(data.labels[validation[0]], data.labels[support])]
    ways = min(episode.ways, _MOST_CLASSES)
    return replace(episode, ways=ways, support=support, support_labels=labels, validation=validation)


@dataclass
class _Ties:
    count: int = 0
    highest: float = -math.inf
    at_highest: int = 0  # votes tie too, but only saturated scores tie there
    has_zeros: bool = False  # whether a query's scores are all zero
    has_tiny: bool = False  # or nearly, which shows that those have underflowed

    def add(self, scores: Tensor) -> None:
        """[E,N,Q]."""
        best, largest = scores.amax(dim=1), scores.abs().amax(dim=1)
        tied = (scores == best[:, None]).sum(dim=1) > 1
        if float(best.max()) > self.highest:
            self.highest, self.at_highest = float(best.max()), 0
        self.count += int(tied.sum())
        self.at_highest += int((tied & (best == self.highest)).sum())
        self.has_zeros |= bool((largest == 0).any())
        self.has_tiny |= bool(((largest > 0) & (largest < _TINY)).any())

    def are_a_fault(self, queries: int) -> bool:
        saturates = self.at_highest > _SATURATED_SHARE * queries
        return saturates or (self.has_zeros and self.has_tiny) or self.count > queries / 2


class _DropoutWatch(TorchFunctionMode):
    """Dropout that a backward pass follows is part of tuning."""

    is_left_on = False

    def see_module(self, module: nn.Module, inputs: object) -> None:
        self.is_left_on |= isinstance(module, _DROPOUTS) and module.training and module.p > 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.is_left_on &= function not in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        return function(*arguments, **keywords or {})


def change(first: Tensor, second: Tensor, *, centre: bool = True) -> float:
    """The root mean square difference, over the spread within rows. With `centre`, shifting a row changes nothing."""
    both = finite(torch.stack([first.cpu(), second.cpu()]))
    centred = both - both.mean(dim=-1, keepdim=True)
    difference = (centred if centre else both).diff(dim=0)
    return float(difference.square().mean().sqrt() / (centred.square().flatten(1).mean(1).sqrt().max() or 1))


def finite(values: Tensor) -> Tensor:
    """In float64, with the smallest and largest finite values in place of the others."""
    values = values.double()
    kept = values[values.isfinite()]
    low, high = (float(kept.min()), float(kept.max())) if len(kept) else (0, 0)
    return values.nan_to_num(low, high, low)


def _less_bias(scores: Tensor) -> Tensor:
    """[E,Q,N], without what each label adds to all the queries."""
    scores = finite(scores)
    return scores - scores.mean(dim=1, keepdim=True)


def _standardised(scores: Tensor) -> Tensor:
    """A common scale changes no answer, though it may come from all the queries."""
    scores = finite(scores)
    centred = scores - scores.mean(dim=-1, keepdim=True)
    return centred / (centred.square().mean().sqrt() or 1)
