"""Table 6: the parameters and the time of each part of CNAPs, whole and stripped."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fsbench.analyses.subjects import Subject, subjects
from fsbench.core.device import clock_on, describe_hardware
from fsbench.evaluation import adapt_to, evaluate
from fsbench.options.groups import Options
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial
from fsbench.report.grid import Grid

_PARTS = ("set encoder", "generators", "backbone", "classifier")


def cost(options: Options, forms: Sequence[str] = ("whole", "stripped")) -> Grid:
    records = []
    for subject in subjects(options, _objection):
        whole: Any = subject.model.method
        assert subject.trial.fixed is not None
        stripped = copy.copy(whole)
        stripped._strip(adapt_to(whole, subject.trial.fixed, subject.seed))
        for form in forms:
            method = whole if form == "whole" else stripped
            names = {"method": subject.title, "dataset": subject.trial.split.dataset, "model": form}
            for part, (parameters, seconds) in _measure(subject, method).items():
                saved = 100 * (1 - parameters / _count(whole.network)) if part == "all" else None
                records.append(
                    {**names, "part": part, "parameters": parameters, "seconds": seconds, "parameters saved (%)": saved}
                )
    notes = [
        f"Seconds for {subject.trial.episodes.count} episodes on {describe_hardware(whole.device)}.",
        "The row named all includes decoding the images.",
        "whole adapts to each task's support. stripped holds 7,680 FiLM values, and embeds each distinct image once; "
        "no stored features are used.",
    ]
    return Grid(records, notes)


def _objection(recipe: Recipe, trial: Trial) -> str | None:
    if not (recipe.configuration.method.cls._overrides("_strip") and recipe.configuration.adapts):
        return "it has no FiLM generators; use cnaps or cnap-cmf, with FiLM on"
    if recipe.built_in_set:
        return "it is stripped already; pass the whole model"
    return None if trial.fixed else "stripping needs a fixed set; use --protocol azs-1 or azs-2"


def _measure(subject: Subject, method: Any) -> dict[str, tuple[int, float]]:
    parts = {name: method.network.parts().get(name, []) for name in _PARTS}
    started = time.perf_counter()
    with _timed(parts, method.device) as seconds:
        evaluate(method, subject.trial.episodes, subject.seed, None, f"Timing {subject.title}")
    total = time.perf_counter() - started
    measured = {name: (_count(nn.ModuleList(modules)), seconds[name]) for name, modules in parts.items()}
    return measured | {"all": (_count(method.network), total)}


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def _timed(parts: dict[str, list[nn.Module]], device: torch.device) -> Iterator[dict[str, float]]:
    seconds = dict.fromkeys(parts, 0.0)

    def clock(part: str, sign: int, *_: Any) -> None:
        seconds[part] += sign * clock_on(device)

    with ExitStack() as hooks:
        for part, modules in parts.items():
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(clock, part, -1)))
                hooks.enter_context(module.register_forward_hook(partial(clock, part, 1)))
        yield seconds
