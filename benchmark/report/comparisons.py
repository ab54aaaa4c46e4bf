"""The table of paired differences."""

from collections.abc import Sequence

from fsbench.report.grid import Grid
from fsbench.report.labels import cell_labels
from fsbench.report.notes import LEAKAGE_MARKS, NO_CLASS_INTERVAL, leakage_notes, over_episodes_note
from fsbench.results.cells import Cell
from fsbench.results.comparison import Pair
from fsbench.results.scopes import MEANINGS
from fsbench.results.statistics import CLASSES, EPISODES, IMAGES

_METHOD = (
    "difference is A less B, in points, on identical episodes. Its 95% half-width is ci95 over episodes, ci95_images "
    "for new images and ci95_classes for new classes. p has Holm's correction over these rows, and a verdict needs it "
    "below 0.05. No clear difference does not show that two methods are equal."
)


def comparison_grid(pairs: Sequence[Pair], unpaired: Sequence[Cell], over: str | None) -> Grid:
    cells = [cell for pair in pairs for cell in (pair.first, pair.second)]
    labels = cell_labels(cells)
    records = [
        {
            "dataset": pair.first.test.dataset,
            "task": pair.first.test.task,
            "A": first + LEAKAGE_MARKS[pair.first.runs[0].leakage],
            "B": second + LEAKAGE_MARKS[pair.second.runs[0].leakage],
            "seeds": f"{len(pair.first.runs)} and {len(pair.second.runs)}",
            "accuracy_a": pair.means[0],
            "accuracy_b": pair.means[1],
            "difference": pair.differences[EPISODES].mean,
            "ci95": _interval(pair, EPISODES),
            "p": None if _is_untestable(pair) else pair.p_value,
            "verdict": _verdict(pair),
            "scope": "methods" if pair.covers_training else "these checkpoints only",
            "over": pair.over,
            "ci95_images": _interval(pair, IMAGES),
            "ci95_classes": _interval(pair, CLASSES),
        }
        for pair, first, second in zip(pairs, labels[::2], labels[1::2], strict=True)
    ]
    notes = [_METHOD]
    notes += [f"A verdict over {scope} holds for {MEANINGS[scope]}." for scope in sorted({pair.over for pair in pairs})]
    if not over:
        notes += over_episodes_note([pair.first for pair in pairs if pair.over == EPISODES], "Verdicts")
    if any(map(_is_untestable, pairs)):
        notes.append(NO_CLASS_INTERVAL)
    if any(len(cell.runs) > 1 for cell in cells):
        notes.append("With several seeds, the interval includes the variation between training runs.")
    if not all(pair.covers_training for pair in pairs):
        notes.append(
            "Where a trained method has one seed, the verdict is for these checkpoints only: another training run may "
            "differ. Run with --seeds 0,1,2 to judge the methods."
        )
    if unpaired:
        names = dict.fromkeys(f"{cell.model.method} on {cell.test.dataset} {cell.test.task}" for cell in unpaired)
        notes.append(f"{len(unpaired)} cells have no partner and are left out, of: {', '.join(names)}.")
    return Grid(records, notes + leakage_notes(list(zip(labels, cells, strict=True))))


def _interval(pair: Pair, scope: str) -> float | None:
    return pair.differences[scope].ci95 if scope in pair.differences else None


def _is_untestable(pair: Pair) -> bool:
    return pair.over == CLASSES and _interval(pair, CLASSES) is None


def _verdict(pair: Pair) -> str:
    if not pair.is_significant:
        return "not testable" if _is_untestable(pair) else "no clear difference"
    return "A is better" if pair.differences[EPISODES].mean > 0 else "B is better"
