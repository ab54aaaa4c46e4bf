"""The table of paired differences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from fsbench.core.names import group_by, some
from fsbench.report.labels import DisplayNames, cell_labels
from fsbench.report.marks import explained, leakage_mark
from fsbench.report.notes import details, leakage_notes, untestable_notes
from fsbench.report.sheet import Field, Heading, Line, Notes, Sheet, verdict_fields
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.writing import advise, write_records, write_sheet
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import MEANINGS, Pair, Verdict, overall
from fsbench.stats.intervals import CLASSES, EPISODES, IMAGES

_METHOD = (
    "The episodes are identical on both sides. Each interval is as wide as Holm's procedure needs at that row's step, "
    "so it excludes 0 exactly where there is a verdict. No clear difference does not show that two methods are equal."
)
_OVERALL = "Mean: one test of the mean over these cells, which holds for these datasets and tasks only."
_ONE_SEED = "With one training run, a verdict holds for these checkpoints only."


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
                "verdict": str(pair.verdict),
                "scope": "methods" if pair.covers_training else "these checkpoints only",
                "over": pair.over,
                "ci95_images": _interval(pair, IMAGES),
                "ci95_classes": _interval(pair, CLASSES),
                **self._overall[shown],
                "ci_corrected": pair.verdict.half_width,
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
        return {
            labels: {
                "overall_cells": len(couples[labels]),
                "overall_difference": mean.mean,
                "overall_ci95": mean.ci95,
                "overall_p": verdict.p_value,
                "overall_verdict": str(verdict),
                "overall_ci_corrected": verdict.half_width,
            }
            for (labels, mean), verdict in zip(means.items(), Verdict.of_each([*means.values()]), strict=True)
        }

    @property
    def cautions(self) -> list[str]:
        """For output that has no notes."""
        return [*self._untestable, *self.advice]

    def render(self, format_name: str) -> str:
        if format_name in FOR_PROGRAMS:
            advise(self.cautions)
            return write_records(self.records, format_name, self.style)
        return write_sheet(self._sheet(format_name), format_name, self.style)

    def _sheet(self, format_name: str) -> Sheet:
        """The two models head their rows, which keeps the table narrow."""
        groups: dict[str, list[Line]] = {}
        summaries: dict[tuple[str, str], Line] = {}
        for pair, record, (first, second) in zip(self.pairs, self.records, self.labels, strict=True):
            seeds = "1 seed each" if record["seeds"] == "1 and 1" else f"{record['seeds']} seeds"
            group = f"A: {first}. B: {second}. {seeds}" + ("." if pair.covers_training else f", {record['scope']}.")
            sides = zip((pair.first, pair.second), pair.means, strict=True)
            fields = [
                Field(self.names.split_of(pair.first.test)),
                Field(record["task"]),
                *(replace(self._number(mean), marks=leakage_mark(cell), cells=(cell,)) for cell, mean in sides),
                *verdict_fields(pair.verdict, self.style),
            ]
            groups.setdefault(group, []).append(Line(fields, group))
            if record["overall_cells"] > 1:
                summaries[first, second] = Line(self._summary(first, second), group)
        for line in summaries.values():
            groups[line.group].append(line)
        headings = [
            Heading(name, lowest_first=name == "p") for name in ("Dataset", "Task", "A", "B", "A − B", "p", "Verdict")
        ]
        lines, legend = explained([line for group in groups.values() for line in group], format_name)
        notes = self._notes() + Notes(legend=legend, variants=self.names.notes)
        labels = dict(zip(map(id, self.cells), self.names.labels, strict=True))

        def explain(cell: Cell) -> list[str]:
            return details([(labels[id(cell)], cell)], self.names)

        return Sheet(headings, lines, notes, 2, "Paired differences", explain)

    def _summary(self, *labels: str) -> list[Field]:
        own = [record for record, both in zip(self.records, self.labels, strict=True) if both == labels]
        means = (self._number(fmean(one[key] for one in own)) for key in ("accuracy_a", "accuracy_b"))
        verdict = Verdict(*(own[0][f"overall_{key}"] for key in ("difference", "p", "ci_corrected")))
        return [Field("Mean"), Field(f"{len(own)} cells"), *means, *verdict_fields(verdict, self.style)]

    def _number(self, value: float) -> Field:
        return Field(self.style.number(value), is_number=True, value=value)

    @property
    def _untestable(self) -> list[str]:
        return untestable_notes([(pair.first, pair.second) for pair in self.pairs if pair.p_value is None], "Verdicts")

    def _notes(self) -> Notes:
        pairs, cells, advice = self.pairs, self.cells, list(self.advice)
        over, is_averaged = pairs[0].over, any(record["overall_cells"] > 1 for record in self.records)
        opening = f"A − B in points ± its 95% interval over {over}; ± and p have Holm's correction."
        notes = [*self._untestable]
        general = [_METHOD, f"A verdict over {over} holds for {MEANINGS[over]}.", *[_OVERALL] * is_averaged]
        if any(len(cell.runs) > 1 for cell in cells):
            general.append("With several seeds, the interval includes the variation between training runs.")
        if not all(pair.covers_training for pair in pairs):
            general.append(_ONE_SEED)
            imported = ", or import further runs with --seed," * any(cell.model.is_imported for cell in cells)
            advice.append(f"Run with --seeds 0,1,2{imported} to judge the methods.")
        if self.unpaired:
            names = [f"{cell.model.method} on {cell.test.dataset} {cell.test.task}" for cell in self.unpaired]
            advice.append(
                f"{len(names)} cells have no partner and are left out, of: {some([*dict.fromkeys(names)], 4)}."
            )
        labelled = list(
            zip((label for both in self.labels for label in both), map(self.names.shown, cells), strict=True)
        )
        return Notes([opening], notes, notes + general, leakage_notes(labelled), advice=advice)


def _in_twos(labels: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(labels[::2], labels[1::2], strict=True))


def _interval(pair: Pair, scope: str) -> float | None:
    return pair.differences[scope].ci95
