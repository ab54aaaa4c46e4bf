"""The table of paired differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from fsbench.core.names import group_by, some
from fsbench.report.labels import DisplayNames, cell_labels
from fsbench.report.notes import leakage_mark, leakage_notes, mark_legend, untestable_notes
from fsbench.report.sheet import Field, Heading, Line, Notes, Sheet
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.writing import advise, field_of, write_records, write_sheet
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import MEANINGS, Pair, overall
from fsbench.stats.intervals import ALPHA, CLASSES, EPISODES, IMAGES, holm

_METHOD = (
    "A − B is in points, on identical episodes, ± its 95% half-width. p has Holm's correction over these rows, and a "
    "verdict needs it below 0.05. No clear difference does not show that two methods are equal."
)
_OVERALL = "Mean: one test of the mean over these cells, which holds for these datasets and tasks only."
_ONE_SEED = (
    "Where a trained method has one seed, the verdict is for these checkpoints only: another training run may differ."
)


@dataclass(frozen=True)
class Comparison:
    pairs: Sequence[Pair]
    unpaired: Sequence[Cell]
    advice: Sequence[str] = ()
    style: Style = Style()

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for pair in self.pairs for cell in (pair.first, pair.second)]

    @cached_property
    def labels(self) -> list[tuple[str, str]]:
        return _in_twos(self.names.labels)

    @cached_property
    def names(self) -> DisplayNames:
        return DisplayNames.of(self.cells, self.style)

    @property
    def marks(self) -> list[str]:
        """Of either side, for each pair."""
        return ["".join(dict.fromkeys([leakage_mark(pair.first), leakage_mark(pair.second)])) for pair in self.pairs]

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "dataset": pair.first.test.dataset,
                "task": pair.first.test.task,
                "A": first + leakage_mark(pair.first),
                "B": second + leakage_mark(pair.second),
                "seeds": f"{len(pair.first.runs)} and {len(pair.second.runs)}",
                "accuracy_a": pair.means[0],
                "accuracy_b": pair.means[1],
                "difference": pair.differences[EPISODES].mean,
                "ci95": _interval(pair, EPISODES),
                "p": pair.p_value,
                "verdict": _verdict(pair.differences[EPISODES].mean, pair.p_value),
                "scope": "methods" if pair.covers_training else "these checkpoints only",
                "over": pair.over,
                "ci95_images": _interval(pair, IMAGES),
                "ci95_classes": _interval(pair, CLASSES),
                **self._overall[shown],
            }
            for pair, (first, second), shown in zip(
                self.pairs, _in_twos(cell_labels(self.cells)), self.labels, strict=True
            )
        ]

    @cached_property
    def _overall(self) -> dict[tuple[str, str], dict[str, Any]]:
        """For each two models, over all their cells. Holm's correction is over those couples."""
        couples = group_by(zip(self.labels, self.pairs, strict=True), lambda found: found[0])
        means = {labels: overall([pair for _, pair in own]) for labels, own in couples.items()}
        tested = {labels: mean.p_value for labels, mean in means.items() if mean.parts}
        p_values = dict(zip(tested, holm(list(tested.values())), strict=True))
        return {
            labels: {
                "overall_cells": len(couples[labels]),
                "overall_difference": mean.mean,
                "overall_ci95": mean.ci95,
                "overall_p": p_values.get(labels),
                "overall_verdict": _verdict(mean.mean, p_values.get(labels)),
            }
            for labels, mean in means.items()
        }

    @property
    def cautions(self) -> list[str]:
        """For output that has no notes."""
        return [*self._untestable, *self.advice]

    def render(self, format_name: str) -> str:
        if format_name in FOR_PROGRAMS:
            advise(self.cautions)
            return write_records(self.records, format_name, self.style)
        return write_sheet(self._sheet(), format_name, self.style)

    def _sheet(self) -> Sheet:
        """The two models head their rows, which keeps the table narrow."""
        groups: dict[str, list[Line]] = {}
        summaries: dict[tuple[str, str], Line] = {}
        for pair, record, (first, second) in zip(self.pairs, self.records, self.labels, strict=True):
            seeds = "1 seed each" if record["seeds"] == "1 and 1" else f"{record['seeds']} seeds"
            group = f"A: {first}. B: {second}. {seeds}" + ("." if pair.covers_training else f", {record['scope']}.")
            interval = _interval(pair, pair.over)
            fields = [
                Field(self.names.split_of(pair.first.test)),
                Field(record["task"]),
                Field(f"{record['accuracy_a']:.2f}", leakage_mark(pair.first), is_number=True),
                Field(f"{record['accuracy_b']:.2f}", leakage_mark(pair.second), is_number=True),
                _signed(record["difference"], interval),
                field_of("p", record["p"]),
                Field(record["verdict"]),
            ]
            groups.setdefault(group, []).append(Line(fields, group))
            if record["overall_cells"] > 1:
                summaries[first, second] = Line(self._summary(first, second), group)
        for line in summaries.values():
            groups[line.group].append(line)
        headings = ["Dataset", "Task", "A", "B", "A − B", "p", "Verdict"]
        lines = [line for group in groups.values() for line in group]
        return Sheet(list(map(Heading, headings)), lines, self._notes(), keys=2, title="Paired differences")

    def _summary(self, *labels: str) -> list[Field]:
        own = [record for record, both in zip(self.records, self.labels, strict=True) if both == labels]
        means = (Field(f"{fmean(one[key] for one in own):.2f}", is_number=True) for key in ("accuracy_a", "accuracy_b"))
        return [
            Field("Mean"),
            Field(f"{len(own)} cells"),
            *means,
            _signed(own[0]["overall_difference"], own[0]["overall_ci95"]),
            field_of("p", own[0]["overall_p"]),
            Field(own[0]["overall_verdict"]),
        ]

    @property
    def _untestable(self) -> list[str]:
        return untestable_notes([(pair.first, pair.second) for pair in self.pairs if pair.p_value is None], "Verdicts")

    def _notes(self) -> Notes:
        pairs, cells, advice = self.pairs, self.cells, list(self.advice)
        notes = [_METHOD, *self.names.notes]
        notes += [
            f"An interval or a verdict over {pairs[0].over} holds for {MEANINGS[pairs[0].over]}.",
            *self._untestable,
        ]
        if any(record["overall_cells"] > 1 for record in self.records):
            notes.append(_OVERALL)
        if any(len(cell.runs) > 1 for cell in cells):
            notes.append("With several seeds, the interval includes the variation between training runs.")
        if not all(pair.covers_training for pair in pairs):
            notes.append(_ONE_SEED)
            imported = ", or import further runs with --seed," * any(cell.model.is_imported for cell in cells)
            advice.append(f"Run with --seeds 0,1,2{imported} to judge the methods.")
        if self.unpaired:
            names = [f"{cell.model.method} on {cell.test.dataset} {cell.test.task}" for cell in self.unpaired]
            advice.append(
                f"{len(names)} cells have no partner and are left out, of: {some([*dict.fromkeys(names)], 4)}."
            )
        notes += mark_legend(cells, in_domain=False)
        labelled = list(
            zip((label for both in self.labels for label in both), map(self.names.shown, cells), strict=True)
        )
        return Notes(notes, notes + leakage_notes(labelled), advice)


def _in_twos(labels: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(labels[::2], labels[1::2], strict=True))


def _interval(pair: Pair, scope: str) -> float | None:
    return pair.differences[scope].ci95


def _signed(difference: float, interval: float | None) -> Field:
    return Field(f"{difference:+.2f}" + ("" if interval is None else f" ± {interval:.2f}"), is_number=True)


def _verdict(difference: float, p_value: float | None) -> str:
    if p_value is None or p_value >= ALPHA:
        return "not testable" if p_value is None else "no clear difference"
    return "A is better" if difference > 0 else "B is better"
