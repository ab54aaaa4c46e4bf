"""Accepting today's results as the new baseline."""

from collections.abc import Sequence

from fsbench.gate.verdicts import Outcome
from fsbench.results.record import Result
from fsbench.results.store import ResultStore


def update_baseline(store: ResultStore, outcomes: Sequence[Outcome]) -> int:
    """Returns how many cells changed. A missing cell is kept, and a new file is written before its old one goes."""
    changed = [
        (outcome.baseline.runs, outcome.current.runs)
        for outcome in outcomes
        if outcome.current and not all(map(_is_same, outcome.baseline.runs, outcome.current.runs))
    ]
    outdated = [run for old, _ in changed for run in old]
    old_files = {one.file for one in store.read_all() if one.file and any(_is_same(one, run) for run in outdated)}
    new_files = {store.add(run) for _, new in changed for run in new}
    for path in old_files - new_files:
        path.unlink()
    return len(changed)


def _is_same(first: Result, second: Result) -> bool:
    """But for the provenance and the confidences, whose dates and rounding would rewrite every file."""
    facts = [(run.model, run.test, run.seed, run.leakage, run.leakage_reason) for run in (first, second)]
    return facts[0] == facts[1] and first.answers_as(second)
