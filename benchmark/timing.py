"""Estimating how long a training takes, from a few of its steps on a sample of its data."""

import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fsbench.core.device import clock_on, describe_hardware, select_device
from fsbench.core.errors import first_line
from fsbench.core.log import log_level, logger
from fsbench.core.processes import in_new_process, reuse_freed_memory
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.loaded import LoadedModel
from fsbench.options import Options
from fsbench.plan.jobs import Job, JobRecord, reopen_jobs
from fsbench.plan.model import Model
from fsbench.training import TrainingContext, fit

_MOST_STEPS, _ENOUGH_SECONDS = 20, 3
_SAMPLE, _SAMPLE_TO_EMBED = 1024, 32  # images; the first fills any preset's batch
_SAMPLE_CLASSES, _SAMPLE_OF_CLASS = 10, 12
_MEMORY_SHARE = 0.75


@dataclass(frozen=True)
class Timing:
    steps: float  # seconds, for all of them
    image: float  # seconds, for the work that is done once for each image, such as embedding it

    def seconds_for(self, model: Model) -> float:
        """Of the same recipe on this model's data."""
        count = len(model.training_view()[0])
        return self.steps + self.image * min(count, getattr(model.settings, "bank_images", 0) or count)


def time_trainings(jobs: Sequence[Job]) -> tuple[str, list[Timing | str]]:
    """The hardware, and each job's timing or why it has none. Nothing is stored."""
    logger.info(f"Timing a few steps of {len(jobs)} trainings.")
    try:  # a recipe for a GPU may not fit this machine
        return in_new_process(_time_all, [(job.record, job.options) for job in jobs])
    except BrokenExecutor:
        return "", ["Its process died, perhaps for want of memory."] * len(jobs)


def _time_all(work: Sequence[tuple[JobRecord, Options]]) -> tuple[str, list[Timing | str]]:
    device, timings = select_device(work[0][1].device), list[Timing | str]()
    reuse_freed_memory()
    if sys.platform == "linux" and device.type == "cpu":  # an error, and not a machine that starts to kill processes
        import resource

        most = int(_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    for library in ("torchvision", "sklearn.cluster", "scipy.special"):  # or loading it would count for each image
        import_module(library)
    for record, options in work:
        try:
            with log_level(logging.ERROR):
                timings.append(_time(reopen_jobs([record], options)[0].model, device, options.workers))
        except Exception as error:
            timings.append(first_line(error))
    return describe_hardware(device), timings


def _time(model: Model, device: torch.device, workers: int | None) -> Timing:
    instance, sample = LoadedModel.build(model, 0, device), _sample(model)
    if instance.backbone and model.traits.needs_backbone:
        size = instance.backbone.image_size
        with model.running(), torch.no_grad():
            instance.backbone.extractor()  # with a copy of its own, no cached feature answers
            instance.backbone.embed(torch.zeros(1, 3, size, size))
    started = clock_on(device)
    with tempfile.TemporaryDirectory() as folder:
        context = fit(instance, Path(folder), lambda *_: [], workers, sample=sample, context_class=_FewSteps)
    spent, estimated = np.reshape(cast(_FewSteps, context).seconds, (-1, 2)).sum(axis=0)
    images = min(len(sample), getattr(model.settings, "bank_images", 0) or len(sample))
    return Timing(float(estimated), float(clock_on(device) - started - spent) / images)


def _sample(model: Model) -> Images | LabelledImages:
    data, traits = model.training_view()[0], model.traits
    if isinstance(data, Images):  # in the order of their hashes
        wanted = max(_SAMPLE_TO_EMBED if model.spec.declared.frozen_backbone else _SAMPLE, traits.least_images)
        return data.select(range(min(wanted, len(data))))
    if not traits.needs_backbone:  # its tasks' sizes may depend on the classes, and it embeds nothing ahead
        return data
    places = np.arange(len(data)) - data.starts[data.labels]
    rows = np.flatnonzero((data.labels < max(_SAMPLE_CLASSES, model.ways)) & (places < _SAMPLE_OF_CLASS))
    return LabelledImages.group(data.images.select(rows), list(map(str, data.labels[rows])))


class _EnoughError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class _FewSteps(TrainingContext):
    seconds: list[tuple[float, float]] = field(default_factory=list)  # each stage's: spent, and estimated for it all

    def train(self, network: nn.Module, loss: Callable[[int], Tensor], *, settings: Any = None, **options: Any) -> None:
        settings, began, starts = settings or self.settings, clock_on(self.device), list[float]()

        def timed(step: int) -> Tensor:
            starts.append(clock_on(self.device))
            if step > 1 and (step > _MOST_STEPS or starts[-1] - starts[1] > _ENOUGH_SECONDS):
                raise _EnoughError
            return loss(step)

        each = math.nan
        try:
            super().train(network, timed, settings=replace(settings, validate_every=0, keep_best=False), **options)
        except _EnoughError:
            each = (starts[-1] - starts[1]) / (len(starts) - 2)  # the first step warms up
            network.eval()
        spent = clock_on(self.device) - began
        self.seconds.append((spent, spent if math.isnan(each) else each * settings.steps))
