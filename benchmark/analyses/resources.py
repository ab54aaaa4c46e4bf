"""The CAMeLU paper's Table 11: time and memory, in training and in testing."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from fsbench.analyses.subjects import untrained_with_data
from fsbench.core.device import clock_on, describe_hardware, select_device
from fsbench.core.errors import InputError
from fsbench.core.memory import reuse_freed_memory
from fsbench.core.processes import in_new_process
from fsbench.datasets.images import Images
from fsbench.options.groups import Options
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.report.record_table import RecordTable
from fsbench.scoring.briefing import brief
from fsbench.scoring.evaluation import score_from_pixels
from fsbench.scoring.instance import Instance
from fsbench.scoring.training import fit

_STEPS_IN_AN_EPOCH = 500
_TIMED_STEPS = 10
_TIMED_TASKS = 5
_NOTES = [
    f"An epoch is {_STEPS_IN_AN_EPOCH} steps, timed from {_TIMED_STEPS}. Work done once, such as a bank, is left out.",
    "Task construction makes the augmented images of one task, or the two views of one batch.",
    "Inference starts from decoded pixels, with nothing cached. Memory is the peak of a process of its own.",
]


@runtime_checkable
class MakesStepImages(Protocol):
    def step_image_maker(self, data: Images) -> Callable[[], object]:
        """A function that makes the augmented images of one training task, so that it can be timed."""


def resources(options: Options) -> RecordTable:
    records = []
    for place, (model, _) in enumerate(untrained_with_data(options)):
        if not issubclass(model.spec.load(), MakesStepImages):
            raise InputError(f"{model.name} makes no tasks of augmented images to time. Use camelu or psco.")
        training, testing = (in_new_process(stage, options, place) for stage in (_training, _inference))
        hardware = describe_hardware(select_device(options.execution.device))
        records.append({"method": model.spec.title, **training, **testing, "hardware": hardware})
    return RecordTable(records, _NOTES)


def _training(options: Options, place: int) -> dict[str, float | None]:
    model, data = untrained_with_data(options)[place]
    settings = replace(model.settings, steps=_TIMED_STEPS + 1, validate_every=1, keep_best=False)
    instance, ends = _build(replace(model, settings=settings), options.execution.device), []
    method: Any = instance.method

    def note_the_time(step: int, selects: bool) -> list[float]:
        ends.append(clock_on(instance.device))
        return []

    with tempfile.TemporaryDirectory() as folder:
        fit(instance, Path(folder), note_the_time)
    construction = _seconds_each(method.step_image_maker(data), instance.device)
    epoch = (ends[-1] - ends[0]) / _TIMED_STEPS * _STEPS_IN_AN_EPOCH
    return {
        "task construction (ms)": 1000 * construction,
        "training (ms/epoch)": 1000 * epoch,
        **_peaks("training", method.device),
    }


def _inference(options: Options, place: int) -> dict[str, float | None]:
    """The time does not depend on the weights' values, so they are left untrained."""
    models, trials = plan_run(options.changed(episodes=1))
    instance = _build(models[place], options.execution.device)
    brief(instance, None)
    (episode,) = trials[0].episodes.batches()
    pixels = instance.pixel_source(trials[0].split.data.images)
    seconds = _seconds_each(lambda: score_from_pixels(instance, pixels, episode), instance.device)
    return {"inference (ms/task)": 1000 * seconds, **_peaks("inference", instance.device)}


def _build(model: Model, device: str) -> Instance:
    reuse_freed_memory()
    return Instance.build(model, 0, select_device(device))


def _seconds_each(work: Callable[[], object], device: torch.device) -> float:
    work()
    started = clock_on(device)
    for _ in range(_TIMED_TASKS):
        work()
    return (clock_on(device) - started) / _TIMED_TASKS


def _peaks(stage: str, device: torch.device) -> dict[str, float | None]:
    gpu = torch.cuda.max_memory_allocated(device) / 2**20 if device.type == "cuda" else None
    return {f"GPU {stage} (MiB)": gpu, f"CPU {stage} (MiB)": _peak_mebibytes()}


def _peak_mebibytes() -> float | None:
    """Linux's `ru_maxrss` starts at the parent's, so its own counter is read instead."""
    if sys.platform == "linux":
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None
