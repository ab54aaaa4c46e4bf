"""The gate's outcome as a table and as JUnit XML."""

from collections.abc import Sequence
from xml.etree import ElementTree

from fsbench.core.device import MIXED_PRECISION
from fsbench.core.names import by_fact, some
from fsbench.regression.verdicts import CellCheck
from fsbench.report.escaping import one_line
from fsbench.report.labels import cell_labels
from fsbench.report.writing import RecordTable

_RULE = (
    "A cell fails if its drop is significantly beyond its tolerance (one-sided, 5%, with Holm's correction over the "
    "cells), if it is missing or crashes, or if its episodes changed or its leakage grew worse. detectable is the "
    "smallest drop that this test would catch 4 times in 5."
)


def outcome_table(outcomes: Sequence[CellCheck]) -> RecordTable:
    records = [
        {
            "method": label,
            "dataset": outcome.baseline.test.dataset,
            "task": outcome.baseline.test.task,
            "baseline": outcome.baseline.accuracy if outcome.baseline.applicable else None,
            "now": outcome.current.accuracy if outcome.current and outcome.current.applicable else None,
            "change": outcome.change.mean if outcome.change else None,
            "ci95": outcome.change.ci95 if outcome.change else None,
            "tolerance": outcome.tolerance,
            "outcome": f"FAIL: {'; '.join(outcome.failures)}" if outcome.failures else "pass",
            "detectable": outcome.detectable,
        }
        for outcome, label in zip(outcomes, cell_labels([outcome.baseline for outcome in outcomes]), strict=True)
    ]
    failed = [
        (f"{one['method']} on {one['dataset']} {one['task']}", str(one["outcome"]))
        for one in records
        if one["outcome"] != "pass"
    ]
    summary = f"{len(failed)} of {len(outcomes)} cells failed." if failed else f"All {len(outcomes)} cells passed."
    return RecordTable(records, [summary, *by_fact(failed, "{fact} ({names})"), *weakness_warning(outcomes), _RULE])


def weakness_warning(outcomes: Sequence[CellCheck]) -> list[str]:
    weak = [
        f"{outcome.baseline.model.method} on {outcome.baseline.test.dataset} {outcome.baseline.test.task}"
        + (f" in {MIXED_PRECISION} (" if outcome.baseline.model.precision == MIXED_PRECISION else " (")
        + ("any drop" if outcome.detectable is None else f"up to {outcome.detectable:.1f} points")
        + f", against a tolerance of {outcome.tolerance:g})"
        for outcome in outcomes
        if outcome.is_weak
    ]
    warning = (
        f"A drop far beyond the tolerance could pass unseen in {some(weak)}. Make the baseline with more episodes, or "
        "with more seeds if training varies."
    )
    return [warning] if weak else []


def as_junit(grid: RecordTable) -> str:
    failed = [record for record in grid.records if record["outcome"] != "pass"]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="fsbench check", tests=str(len(grid.records)), failures=str(len(failed))
    )
    for record in grid.records:
        names = {"classname": record["method"], "name": f"{record['dataset']} {record['task']}"}
        case = ElementTree.SubElement(suite, "testcase", {key: one_line(name) for key, name in names.items()})
        if record["outcome"] != "pass":
            ElementTree.SubElement(case, "failure", message=one_line(record["outcome"].removeprefix("FAIL: ")))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"
