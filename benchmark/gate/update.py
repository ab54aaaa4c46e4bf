"""Accepting today's results as the new baseline."""

from collections.abc import Sequence

from fsbench.gate.verdicts import Outcome
from fsbench.results.record import Result
from fsbench.results.store import ResultStore


def update_baseline(store: ResultStore, outcomes: Sequence[Outcome]) -> int:
    """Returns how many cells changed. A missing cell is kept, and a new file is written before its old one goes."""
    changed = [
        (outcome.baseline, outcome.current)
        for outcome in outcomes
        if outcome.current and list(map(_content, outcome.current.runs)) != list(map(_content, outcome.baseline.runs))
    ]
    outdated = [_content(run) for old, _ in changed for run in old.runs]
    old_files = {path for path, result in store.read_files() if _content(result) in outdated}
    new_files = {store.add(run) for _, new in changed for run in new.runs}
    for path in old_files - new_files:
        path.unlink()
    return len(changed)


def _content(result: Result) -> tuple[object, ...]:
    """All but the provenance, whose date and time would rewrite every file."""
    return result.model, result.test, result.seed, result.leakage, result.leakage_reason, result.predictions
