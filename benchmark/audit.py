"""Finding out by experiment whether a method is what it declares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsbench.core.cache import empty_cache
from fsbench.core.device import deterministic_kernels, select_device
from fsbench.core.errors import InputError, first_line
from fsbench.core.processes import in_new_process
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options.groups import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.plan.trials import Trial
from fsbench.report.record_table import RecordTable
from fsbench.scoring.briefing import brief
from fsbench.scoring.evaluation import Inputs, check_scores, score_from_pixels
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load
from fsbench.scoring.spot_check import FINDINGS, NOISE_MARGIN, ROUNDING, TIES, change, embed_faults, share_of_ties

FAULT = "FAULT"
_EPISODES = 4
_JITTER = 1e-5

Scores = Tensor  # [E,Q,N]
Finding = tuple[str, str, str]  # the property, the outcome and the evidence


def audit(options: Options) -> RecordTable:
    models, trials = _plan(options)
    records = [
        {"method": model.name, "property": name, "outcome": outcome, "evidence": evidence}
        for place, model in enumerate(models)
        for name, outcome, evidence in _repeatable_findings(options, place, model, trials[0])
    ]
    note = (
        f"Changes are in the scores of {_EPISODES} episodes, as a share of their spread. A pass is evidence, not proof."
    )
    return RecordTable(records, [note])


def _plan(options: Options) -> tuple[list[Model], list[Trial]]:
    models, trials = plan_run(options.changed(episodes=2 * _EPISODES))
    if len(trials) > 1:
        raise InputError("An audit takes one dataset and one number of shots.")
    if trials[0].episodes.sampler.shape.ways is None:
        raise InputError("An audit takes episodes of one shape. Leave out --sampler.")
    return models, trials


@dataclass(frozen=True)
class _Probe:
    """A model, trained from an empty cache, and the means to score any episodes with it."""

    instance: Instance
    pixels: Inputs
    data: LabelledImages

    @classmethod
    def make(cls, model: Model, trial: Trial, device: str) -> "_Probe":
        with empty_cache():
            instance = load(model, model.seeds[0], select_device(device))
        brief(instance, trial.split)
        return cls(instance, instance.pixel_source(trial.split.data.images), trial.split.data)

    def together(self, batch: EpisodeBatch, seed: int = 0) -> Scores:
        with seeded(seed, "audit"):
            scores = score_from_pixels(self.instance, self.pixels, batch, self.data)
        check_scores(scores, [*batch.query.shape, batch.ways], self.instance.model.name)
        return scores.cpu()

    def each(self, batch: EpisodeBatch, seed: int = 0) -> Scores:
        return torch.cat([self.together(batch.select([place]), seed) for place in range(len(batch))])


def _repeatable_findings(options: Options, place: int, model: Model, trial: Trial) -> list[Finding]:
    """With deterministic kernels, so that a GPU's randomness is not blamed on the method."""
    if reason := why_not_applicable(model, trial):
        return [("every property", "not tested", reason)]
    try:
        with deterministic_kernels(select_device(options.execution.device)):
            return list(_findings(options, place, model, trial))
    except RuntimeError as error:
        if "deterministic implementation" not in str(error):
            raise
        operation = first_line(error).partition(" ")[0]
        return [("every property", "not tested", f"{operation} has no deterministic kernel; audit with --device cpu")]


def _findings(options: Options, place: int, model: Model, trial: Trial) -> Iterator[Finding]:
    (drawn,) = trial.episodes.batches()
    batch, others = drawn.select(range(_EPISODES)), drawn.select(range(_EPISODES, 2 * _EPISODES))
    probe, twin = (_Probe.make(model, trial, options.execution.device) for _ in range(2))
    first = probe.each(batch)
    repeated = change(first, twin.each(batch))
    for name in embed_faults(twin.instance, trial.episodes) + ([TIES] if share_of_ties(first) > 0.5 else []):
        yield "spot check", FAULT, FINDINGS[name]
    # State kept in a class or a module also changes a repeat. Two new processes tell that from randomness.
    unstable = (
        repeated > ROUNDING and change(*(in_new_process(_first_scores, options, place) for _ in range(2))) > ROUNDING
    )
    yield _finding(
        "deterministic", repeated if unstable else 0, ROUNDING, "training and scoring again with the same seed"
    )

    probe.each(others)
    swapped = drawn.select([_EPISODES, *range(1, _EPISODES)])
    carried = max(
        repeated,
        change(first, probe.each(batch.select(range(_EPISODES)[::-1])).flip(0)),
        change(probe.together(batch)[1:], probe.together(swapped)[1:]),
    )
    later = ["independent of other queries", "independent of query order", "independent of class numbering"]
    if unstable:
        yield from ((name, "not tested", "the scores do not repeat") for name in ("no state between episodes", *later))
        return
    yield _finding("no state between episodes", carried, ROUNDING, "other episodes before or beside it")
    if carried > ROUNDING:
        yield from ((name, "not tested", "the scores depend on other episodes") for name in later)
        return

    kept = batch.query.shape[1] // 2
    company = replace(batch, query=np.hstack([batch.query[:, :kept], others.query[:, kept:]]))
    mirrored = replace(batch, query=np.hstack([others.query[:, :kept], batch.query[:, kept:]]))
    moved = max(
        change(first[:, :kept], probe.each(company)[:, :kept]),
        change(first[:, kept:], probe.each(mirrored)[:, kept:]),
    )
    declared = "transductive" if model.traits.transductive else ""
    yield _finding(later[0], moved, ROUNDING, "replacing the other queries", declared)

    # At another position a method draws other random numbers and rounds otherwise, so its own noise is allowed for.
    jittered = replace(probe, pixels=lambda positions: _jitter(probe.pixels(positions)))
    limit = max(ROUNDING, NOISE_MARGIN * change(first, jittered.each(batch, seed=1)))
    shifted = probe.each(replace(batch, query=np.roll(batch.query, 1, axis=1)[:, ::-1]))
    yield _finding(later[1], change(first, shifted.flip(1).roll(-1, 1)), limit, "reordering the queries")
    renumbered = probe.each(replace(batch, support_labels=(batch.support_labels + 1) % batch.ways))
    declared = "fixed_ways" if model.spec.fixed_ways else ""
    yield _finding(later[2], change(first, renumbered.roll(-1, 2)), limit, "renumbering the classes", declared)


def _finding(name: str, moved: float, limit: float, experiment: str, declaration: str = "") -> Finding:
    if moved <= limit:
        return name, "pass", f"no change from {experiment}" + (" beyond its own noise" if moved > ROUNDING else "")
    return name, f"declared: {declaration}" if declaration else FAULT, f"a change of {moved:.1%} from {experiment}"


def _jitter(images: Tensor) -> Tensor:
    return images + _JITTER * torch.randn_like(images)


def _first_scores(options: Options, place: int) -> Scores:
    models, (trial,) = _plan(options)
    (drawn,) = trial.episodes.batches()
    with deterministic_kernels(select_device(options.execution.device)):
        return _Probe.make(models[place], trial, options.execution.device).each(drawn.select(range(_EPISODES)))
