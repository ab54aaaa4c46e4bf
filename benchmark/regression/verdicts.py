"""Judging each baseline cell against today's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsbench.core.names import group_by
from fsbench.leakage import SEVERITY
from fsbench.plan.jobs import Failure
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import Facet, most_like
from fsbench.stats.intervals import ALPHA, Difference, holm, matched_difference

# Among today's cells of one identity, the match is the one most like the baseline's, in this order.
_LIKENESS: tuple[Facet, ...] = (
    lambda cell: cell.test.fingerprint,
    lambda cell: cell.test.unscored_digest,
    lambda cell: cell.model.image_size,
    lambda cell: cell.model.declared,
    lambda cell: (cell.model.preprocess, cell.model.weights_key),
)


@dataclass(frozen=True)
class CellCheck:
    baseline: Cell
    current: Cell | None
    tolerance: float
    change: Difference | None = None
    failures: tuple[str, ...] = ()
    detectable: float | None = None  # the smallest drop that the test would probably have caught

    @property
    def is_weak(self) -> bool:
        """Whether a drop far beyond the tolerance could pass."""
        least = max(2 * self.tolerance, self.tolerance + 1)
        return self.change is not None and not self.failures and (self.detectable is None or self.detectable > least)


def identity(cell: Cell) -> tuple[Any, ...]:
    """What was asked for. Versions, hashes and a preset's own values are left out, since those are being checked."""
    model, test = cell.model, cell.test
    changed = sorted((key, repr(model.settings.get(key))) for key in cell.model.changed)
    asked = model.method, model.preset, *changed, model.backbone, model.checkpoint, model.train_on, model.centred_on
    tried = test.dataset, test.split, test.task, test.protocol, test.fixed_from, test.fixed_seed, test.fixed_size
    return *asked, model.grid, model.tuned_on, *tried


def judge_cells(
    baseline: Sequence[Cell], current: Sequence[Cell | Failure], tolerances: Mapping[str, float]
) -> list[CellCheck]:
    """`current` has each cell's match, or the reason that there is none. The default tolerance is under ""."""
    outcomes = [
        _judge(old, new, tolerances.get(old.model.method, tolerances[""]))
        for old, new in zip(baseline, current, strict=True)
    ]
    tested = {place: outcome.change for place, outcome in enumerate(outcomes) if outcome.change}
    p_values = [change.p_below(-outcomes[place].tolerance) for place, change in tested.items()]
    for (place, change), p_value in zip(tested.items(), holm(p_values), strict=True):
        outcome = outcomes[place]
        queries = len(outcome.baseline.runs) * int(outcome.baseline.scored.sum())
        # A lone drop meets the strictest of Holm's levels.
        outcomes[place] = replace(
            outcome, detectable=change.detectable_drop(outcome.tolerance, ALPHA / len(tested), queries)
        )
        if p_value < ALPHA:
            drop = f"dropped {-change.mean:.2f} points (p = {p_value:.2g})"
            outcomes[place] = replace(outcomes[place], failures=(drop, *outcomes[place].failures))
    return outcomes


def match_cells(baseline: Sequence[Cell], stored: Sequence[Cell]) -> list[Cell | Failure]:
    """For each baseline cell, the stored one that answers it: the newest, if older code left others."""
    by_identity = group_by(stored, identity)
    matches: list[Cell | Failure] = []
    for old in baseline:
        alike, precision = by_identity.get(identity(old), []), old.model.precision
        candidates = most_like(old, [cell for cell in alike if cell.model.precision == precision], _LIKENESS)
        # Within one second, a changed model is the later one.
        newest = max(candidates, key=lambda cell: (cell.age[0], cell.model != old.model), default=None)
        matches.append(
            newest or Failure(f"no such result in {precision}" if alike else "no such result", is_crash=False)
        )
    return matches


def _judge(old: Cell, new: Cell | Failure, tolerance: float) -> CellCheck:
    if isinstance(new, Failure):
        return CellCheck(old, None, tolerance, failures=(f"{'crashed' if new.is_crash else 'missing'}: {new.reason}",))
    if not old.applicable:
        return CellCheck(old, new, tolerance)
    if not new.applicable:
        return CellCheck(old, new, tolerance, failures=(f"missing: {new.runs[0].note}",))
    runs = {run.seed: run for run in new.runs}
    absent = [str(run.seed) for run in old.runs if run.seed not in runs]
    if absent:
        return CellCheck(old, None, tolerance, failures=(f"missing: seed {', '.join(absent)}",))

    failures, change = [], None
    new = Cell(tuple(runs[run.seed] for run in old.runs))
    before, after = ((cell.test.fingerprint, cell.test.unscored_digest, cell.test.fixed_digest) for cell in (old, new))
    if before == after:
        change = matched_difference(new.scores, old.scores)
    else:
        failures.append(f"episodes changed from {' '.join(before).strip()} to {' '.join(after).strip()}")
    statuses = [cell.runs[0].leakage or "clean" for cell in (old, new)]
    if SEVERITY.index(statuses[1]) > SEVERITY.index(statuses[0]):
        failures.append(f"leakage went from {statuses[0]} to {statuses[1]}: {new.runs[0].leakage_reason}")
    if new.model.transductive and not old.model.transductive:
        failures.append("became transductive")
    return CellCheck(old, new, tolerance, change, tuple(failures))
