"""The CAMeLU paper's Table 9, of what a mixed query keeps, and Table 11, of time and memory."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from fsbench.core.device import clock_on, describe_hardware, select_device
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.core.processes import in_new_process, reuse_freed_memory
from fsbench.datasets.images import Images
from fsbench.evaluate import configure, score_from_pixels
from fsbench.loaded import LoadedModel
from fsbench.methods.builtin.camelu import MixedTasks
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.settings import MixSettings
from fsbench.options import Options
from fsbench.papers.subjects import untrained_with_data
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.report.writing import RecordTable
from fsbench.training import fit

_RADIUS = 5
_C1, _C2 = 0.01**2, 0.03**2
_STEPS_IN_AN_EPOCH = 500
_TIMED_STEPS = 10
_TIMED_TASKS = 5
_NOTES = [
    f"An epoch is {_STEPS_IN_AN_EPOCH} steps, timed from {_TIMED_STEPS}. Work done once, such as a bank, is left out.",
    "Task construction makes the augmented images of one task, or the two views of one batch.",
    "Inference starts from decoded pixels, with nothing cached. Memory is the peak of a process of its own.",
]


def ssim(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    """Wang et al.'s index of two images [3,H,W] in 0..1, with their 11-pixel Gaussian window."""

    def local_mean(values: NDArray[np.floating]) -> NDArray[np.float64]:
        smooth = gaussian_filter(values.astype(np.float64), 1.5, radius=_RADIUS, axes=(1, 2))
        return np.asarray(smooth[:, _RADIUS:-_RADIUS, _RADIUS:-_RADIUS])

    one, other = local_mean(first), local_mean(second)
    variances = local_mean(first**2 + second**2) - one**2 - other**2
    covariance = local_mean(first * second) - one * other
    return float(
        np.mean((2 * one * other + _C1) * (2 * covariance + _C2) / ((one**2 + other**2 + _C1) * (variances + _C2)))
    )


def mssim(options: Options, shares: Sequence[float]) -> RecordTable:
    """Over `options.episode_count` queries made from the training images, the same ones for every share."""
    records = []
    for model, data in untrained_with_data(options):
        settings: Any = model.settings
        if not isinstance(settings, MixSettings) or settings.mix == "none" or model.image_size <= 2 * _RADIUS:
            raise InputError(f"{model.name} mixes no queries of more than 10 pixels. Use camelu.")
        tasks = MixedTasks.of(data, model.image_size, settings)
        values = np.empty((options.episode_count, len(shares)))
        for number in progress(range(options.episode_count), "Mixing", "queries"):
            with seeded(model.seeds[0], "mSSIM", number):
                anchor = int(torch.randint(len(data), ()))
                view, other = tasks.view(data.open(anchor)), tasks.plain(data.open(tasks.others([anchor], 1)[0]))
                for place, share in enumerate(shares):
                    query = tasks.mixer.mix(view, other, torch.tensor(share)).numpy()
                    values[number, place] = (ssim(view.numpy(), query) + ssim(other.numpy(), query)) / 2
        names = {"method": model.spec.title, "mix": settings.mix}
        records += [
            names | {"λ": share, "mSSIM": mean}
            for share, mean in zip(shares, values.mean(axis=0).tolist(), strict=True)
        ]
    return RecordTable(
        records,
        [f"The mean SSIM of a query with each of the two images that it mixes, over {options.episode_count} queries."],
    )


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
        hardware = describe_hardware(select_device(options.device))
        records.append({"method": model.spec.title, **training, **testing, "hardware": hardware})
    return RecordTable(records, _NOTES)


def _training(options: Options, place: int) -> dict[str, float | None]:
    model, data = untrained_with_data(options)[place]
    settings = replace(model.settings, steps=_TIMED_STEPS + 1, validate_every=1, keep_best=False)
    instance, ends = _build(replace(model, settings=settings), options.device), []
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
    models, episode_sets = plan_run(options.changed(episodes=1))
    instance = _build(models[place], options.device)
    configure(instance, None)
    (episode,) = episode_sets[0].episodes.batches()
    pixels = instance.pixel_source(episode_sets[0].split.data.images)
    seconds = _seconds_each(lambda: score_from_pixels(instance, pixels, episode), instance.device)
    return {"inference (ms/task)": 1000 * seconds, **_peaks("inference", instance.device)}


def _build(model: Model, device: str) -> LoadedModel:
    reuse_freed_memory()
    return LoadedModel.build(model, 0, select_device(device))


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
