"""The CNAP-CMF paper's Table 6: the parameters and the time of each part of CNAPs, whole and stripped."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fsbench.analyses.subjects import subjects
from fsbench.core.device import clock_on, describe_hardware
from fsbench.options.groups import Options
from fsbench.plan.model import Model
from fsbench.plan.trials import Trial
from fsbench.report.record_table import RecordTable
from fsbench.scoring.evaluation import evaluate
from fsbench.scoring.instance import Instance
from fsbench.stripping import stripped, why_not_strippable

_PARTS = ("set encoder", "generators", "backbone", "classifier")


def cost(options: Options, forms: Sequence[str] = ("whole", "stripped")) -> RecordTable:
    records = []
    for instance, trial in subjects(options, _why_not):
        assert trial.fixed is not None
        whole: Any = instance.method
        for form in forms:
            measured = replace(instance, weights=None) if form == "whole" else stripped(instance, trial.fixed)
            names = {"method": instance.model.spec.title, "dataset": trial.split.dataset, "model": form}
            for part, (parameters, seconds) in _measure(measured, trial).items():
                saved = 100 * (1 - parameters / _count(whole.network)) if part == "all" else None
                records.append(
                    {**names, "part": part, "parameters": parameters, "seconds": seconds, "parameters saved (%)": saved}
                )
    notes = [
        f"Seconds for {trial.episodes.count} episodes on {describe_hardware(whole.device)}.",
        "The row named all includes decoding the images.",
        "whole adapts to each task's support. stripped holds 7,680 FiLM values, and embeds each distinct image once; "
        "no stored features are used.",
    ]
    return RecordTable(records, notes)


def _why_not(model: Model, trial: Trial) -> str | None:
    lacks_set = None if trial.fixed else "stripping needs a fixed set; use --protocol azs-1 or azs-2"
    return why_not_strippable(model) or lacks_set


def _measure(instance: Instance, trial: Trial) -> dict[str, tuple[int, float]]:
    method: Any = instance.method
    parts = {name: method.network.parts().get(name, []) for name in _PARTS}
    started = time.perf_counter()
    with _timed(parts, method.device) as seconds:
        evaluate(instance, trial.episodes, f"Timing {instance.model.spec.title}")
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
