"""What stored AZS results say: the CNAP-CMF paper's source-by-target matrix (Table C.8), and paired losses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fsbench.config import AZS_1, AZS_2, STANDARD, EpisodeConfig
from fsbench.core.errors import InputError
from fsbench.core.names import group_by
from fsbench.report.labels import distinguish, episode_details, model_facts
from fsbench.report.marks import leakage_mark, legend_of
from fsbench.report.writing import RecordTable
from fsbench.stats.cells import Cell, common_scores
from fsbench.stats.intervals import IMAGES, Scores, difference
from fsbench.stats.jackknife import variances
from fsbench.storage.results import FIXED_FEATURES

_SAME_QUERIES = "A query counts in a row only if it is scored in all the results behind that row."
_SIZES = "Brackets give the images in a fixed set."


class _Condition(NamedTuple):
    scores: Scores  # [sets,E]
    hits: NDArray[np.float64]  # [total], averaged over the fixed sets


def source_matrix(cells: Sequence[Cell]) -> RecordTable:
    families = _families([cell for cell in cells if cell.test.protocol == AZS_2])
    if not families:
        raise InputError(
            f"No {AZS_2} result of an adapting method is stored. Run with --protocol {AZS_2} --fixed-from A,B."
        )
    sources = sorted({_source(cell) for _, family in families for cell in family})
    records = []
    for names, family in families:
        means = {name: float(found.scores.mean()) for name, found in _conditions(family, _source).items()}
        records.append(names | {f"from {name}": means.get(name) for name in sources})
    note = f"Accuracy (%) under {AZS_2} by the source of the fixed set, averaged over the stored fixed sets."
    return RecordTable(records, [note, _SAME_QUERIES, _SIZES, *legend_of([*map(leakage_mark, cells)])])


def protocol_losses(cells: Sequence[Cell]) -> RecordTable:
    records = []
    for names, family in _families(cells):
        scores = _conditions(family, _condition)
        own_size = {_condition(cell): cell.test.fixed_size for cell in family}
        pairs = [(STANDARD, name) for name in scores if name != STANDARD and STANDARD in scores]
        pairs += [
            (own, name)
            for own in scores
            for name in scores
            if own.startswith(AZS_1) and name.startswith(AZS_2) and own_size[own] == own_size[name]
        ]
        for first, second in pairs:
            records.append(names | {"from": first, "to": second} | _loss(scores[first], scores[second], family))
    if not records:
        raise InputError(
            "No adapting method has results under two protocols. Run with --protocol standard,azs-1,azs-2."
        )
    note = (
        "loss is the paired drop in accuracy, in points. ci95 is its interval over episodes and fixed sets, and "
        "ci95_images also over new images. With one fixed set, they are for that set only."
    )
    return RecordTable(records, [note, _SAME_QUERIES, _SIZES, *legend_of([*map(leakage_mark, cells)])])


def _loss(first: _Condition, second: _Condition, family: Sequence[Cell]) -> dict[str, Any]:
    found, over_images = difference(first.scores, second.scores), None
    if found.parts and (draws := next((cell.draws for cell in family if cell.draws), None)):
        scored = np.all([cell.scored for cell in family], axis=0)
        over_images = found.over(IMAGES, variances(draws, first.hits - second.hits, scored)).ci95
    means = {"before": float(first.scores.mean()), "after": float(second.scores.mean())}
    return {"sets": len(second.scores), **means, "loss": found.mean, "ci95": found.ci95, "ci95_images": over_images}


def _source(cell: Cell) -> str:
    return f"{cell.test.fixed_from} ({cell.test.fixed_size})"


def _condition(cell: Cell) -> str:
    test = cell.test
    return {STANDARD: STANDARD, AZS_1: f"{AZS_1} ({test.fixed_size})"}.get(test.protocol, f"{AZS_2} {_source(cell)}")


def _families(cells: Sequence[Cell]) -> list[tuple[dict[str, Any], list[Cell]]]:
    """The cells of one adapting model on one set of episodes, with the columns that name them."""
    scored = [cell for cell in cells if cell.applicable and FIXED_FEATURES not in cell.runs[0].note]
    groups = group_by(
        scored, lambda cell: (repr(cell.model), _episodes(cell.test), tuple(run.seed for run in cell.runs))
    )
    families = [family for family in groups.values() if any(cell.test.protocol != STANDARD for cell in family)]
    # As standard cells, so that their labels do not speak of protocols.
    plain = [Cell((replace(family[0].runs[0], test=_episodes(family[0].test)),)) for family in families]
    named, told = [], episode_details((cell.test for cell in plain), lambda test: (test.dataset, test.task))
    for cell, family in zip(plain, families, strict=True):
        peers = [other for other in plain if other.model.title == cell.model.title]
        details = distinguish([model_facts(other) for other in peers])[peers.index(cell)]
        names = {
            "method": ", ".join([cell.model.title, *details]),
            "dataset": cell.test.dataset + leakage_mark(cell),
            "episodes": ", ".join([cell.test.task, *told[cell.test]]),
        }
        named.append((names, family))
    return named


def _episodes(test: EpisodeConfig) -> EpisodeConfig:
    unfixed: dict[str, Any] = {"fixed_from": "", "fixed_seed": None, "fixed_size": None, "fixed_digest": ""}
    return replace(test, protocol=STANDARD, unscored_queries=0, unscored_digest="", **unfixed)


def _conditions(family: Sequence[Cell], name_of: Callable[[Cell], str]) -> dict[str, _Condition]:
    """Results that differ only in their unscored queries count once."""
    by_name: dict[str, dict[str, tuple[NDArray[np.float64], NDArray[np.float64]]]] = {}
    for cell, scores in zip(family, common_scores(*family), strict=True):
        by_name.setdefault(name_of(cell), {})[cell.test.fixed_digest] = scores.mean(axis=0), cell.hits
    return {
        name: _Condition(
            np.stack([scores for scores, _ in sets.values()]), np.mean([hits for _, hits in sets.values()], axis=0)
        )
        for name, sets in by_name.items()
    }
