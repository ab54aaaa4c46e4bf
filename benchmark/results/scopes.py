"""Choosing what a verdict holds for, and the paired difference in that scope."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical
from fsbench.results.cells import Cell, common_scores
from fsbench.results.jackknife import variances
from fsbench.results.statistics import CLASSES, EPISODES, IMAGES, Difference, difference

MEANINGS = {
    EPISODES: "more episodes of these same images",
    IMAGES: "new images of these classes",
    CLASSES: "new classes like these",
}


def scope_for(cells: Sequence[Cell], over: str | None) -> str:
    """For a test among `cells`. Raises if the user has chosen one that their results do not allow."""
    if over not in (None, EPISODES) and (lacking := next((cell for cell in cells if cell.draws is None), None)):
        raise refusal(lacking, f"--over {over}")
    return over or IMAGES


def require_intervals(cells: Sequence[Cell], over: str | None) -> None:
    """Raise if the user has chosen a scope in which one of `cells` has no interval of its own."""
    scope_for([cell for cell in cells if cell.applicable and over and over not in cell.own_intervals], over)


def paired_difference(first: Cell, second: Cell, scope: str) -> Difference:
    """`first` less `second`, on the queries that both score. It has no parts if it cannot be tested."""
    found = difference(*common_scores(first, second))
    if scope == EPISODES or not found.parts:
        return found
    if not (first.draws and second.draws):
        return Difference(found.mean, ())
    return found.over(scope, variances(first.draws, first.hits - second.hits, first.scored & second.scored))


def refusal(cell: Cell, wanted: str) -> InputError:
    """For a cell whose images are not known. It names the command that fixes that."""
    run = min(cell.runs, key=lambda run: run.version)
    cause = "lacks its side file, which was stored beside it"
    if run.version == 1:
        cause = "is in result format 1, which does not know its episodes' images"
    request, remedy = run.request, "repeat its fsbench.run call, with rescore=True."
    if request and run.file:
        keywords = request | {"seeds": [run.seed for run in cell.runs], "results": str(run.file.parent)}
        command = shlex.join(["fsbench", "run", *_arguments(keywords), "--no-control", "--rescore"])
        remedy = f"run this where it was first run, with any --data that it had:\n  {command}\n"
    return InputError(
        f"{wanted} cannot use {run.file}: it {cause}. To fix that, {remedy}"
        + ("" if remedy.endswith("\n") else " ")
        + "--rescore on the original command fixes all its results. If the code, weights or data have changed since, "
        "that gives a new result; move the old one away."
    )


def _arguments(keywords: dict[str, Any]) -> list[str]:
    arguments = []
    for keyword, value in keywords.items():
        flag, values = f"--{canonical(keyword)}", [_spelled(value)]
        if isinstance(value, dict):
            values = [f"{key}={_spelled(item)}" for key, item in value.items()]
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            values = value  # a path may hold a comma
        arguments += [flag] if value is True else [word for text in values for word in (flag, text)]
    return arguments


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_spelled, value))
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)
