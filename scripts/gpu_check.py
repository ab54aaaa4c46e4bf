"""Hold every method on a GPU against its CPU result, and time its `paper` steps. scripts/gpu-check runs this.

The images are made up and the backbones random, so nothing is downloaded, and no accuracy means anything.
"""

import argparse
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from loky import ProcessPoolExecutor
from PIL import Image
from safetensors.torch import save_file
from tabulate import tabulate
from torch import Tensor

from fsbench.checks.checker import change
from fsbench.core.cache import empty_cache
from fsbench.core.device import FULL_PRECISION, clock_on, describe_hardware, precision_on, select_device
from fsbench.core.errors import FsbenchError, first_line
from fsbench.evaluate import check_scores, configure, score_from_pixels
from fsbench.loaded import LoadedModel
from fsbench.methods.api import registry
from fsbench.methods.api.context import LAST_STAGE
from fsbench.methods.api.settings import setting_names
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options import Options
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.training import TrainingContext, fit

TOLERANCE = 0.02  # of a loss, and of the scores' spread
CLASSES, IMAGES_PER_CLASS, PHOTO_SIZE = 64, 32, (500, 375)
MOST_TIMED_STEPS, LEAST_SECONDS = 30, 5
# Stages before the last are cut short, and nothing is validated.
SHORT_START = {"embedding_steps": 1, "simclr_steps": 1, "partitions": 1, "validate_every": 0, "keep_best": False}
SHORT_TRAINING = {"steps": 2, "bank_images": 16}

Row = dict[str, Any]


class EnoughStepsError(Exception):
    pass


def write_inputs(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for label in range(CLASSES):
        pattern, place = generator.integers(0, 160, (12, 16, 3)), folder / "photos" / f"class{label}"
        place.mkdir(parents=True)
        for number in range(IMAGES_PER_CLASS):
            coarse = Image.fromarray((pattern + generator.integers(0, 96, pattern.shape)).astype(np.uint8))
            coarse.resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(place / f"{number}.jpg", quality=95)
    for architecture in ("resnet18", "resnet18-cnaps", "resnet50"):
        write_backbone(folder, architecture)


def write_backbone(folder: Path, architecture: str) -> None:
    """Without true statistics in its batch norms, a random ResNet gives every image nearly the same features."""
    with seeded("backbone"), torch.no_grad():
        encoder = Encoder(architecture, 64)
        for module in encoder.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                module.weight.fill_(0.5)
        encoder(torch.nn.functional.interpolate(torch.rand(16, 3, 8, 8), 64))
    state = {key: value.contiguous() for key, value in encoder.body.state_dict().items()}
    save_file(state, folder / f"{architecture}.safetensors")


def plan(
    method: str, folder: Path, device: str, preset: str, data: Any, changes: dict[str, Any]
) -> tuple[Model, EpisodeSet]:
    """In the precision that a run on the device would take."""
    spec = registry.find(method)
    settings = {key: value for key, value in changes.items() if key in setting_names(spec.declared.Settings)}
    traits = spec.paper_traits()
    options = {"dataset": "glyphs", "train_on": data if spec.trains else None, "shots": 2, "episodes": 2}
    options["device"] = device
    if traits.needs_backbone or traits.adapts_backbone:
        at_scale = "resnet18-cnaps" if traits.adapts_backbone else "resnet50"
        options["backbone"] = folder / f"{at_scale if preset == 'paper' else 'resnet18'}.safetensors"
        options["image_size"] = 32 if preset == "smoke" else None
    (model,), (episode_set,) = plan_run(
        Options.parse(method=method, preset=preset, set=settings, no_control=True, **options)
    )
    return model, episode_set


@contextmanager
def watching(on_step: Callable[[str, Callable[[], Tensor]], Tensor]) -> Iterator[None]:
    """`on_step(stage, loss)` is called in the place of each step's loss."""
    train = TrainingContext.train

    def watched(context: TrainingContext, network: Any, loss: Callable[[int], Tensor], **options: Any) -> None:
        train(context, network, lambda step: on_step(options.get("stage", LAST_STAGE), lambda: loss(step)), **options)

    with mock.patch.object(TrainingContext, "train", watched):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN would otherwise round a convolution's inputs to TF32."""
    from torch.backends import cudnn  # as a global, it could not be sent to the worker

    with cudnn.flags(True, allow_tf32=False):
        yield


def noise_from_the_cpu() -> AbstractContextManager[Any]:
    """Meta-GMVAE samples on its device, whose generator gives other numbers."""
    return mock.patch.object(torch, "randn_like", lambda like: torch.randn(like.shape).to(like))


def trained(model: Model, device: torch.device) -> tuple[LoadedModel, list[float]]:
    losses = []

    def record(stage: str, loss_of: Callable[[], Tensor]) -> Tensor:
        loss = loss_of()
        losses.append(loss.item())
        return loss

    with empty_cache(), tempfile.TemporaryDirectory() as folder, watching(record):
        instance = LoadedModel.build(model, 0, device)
        if model.training:
            fit(instance, Path(folder), lambda step, selects: [], workers=0)
    return instance, losses


def scores(instance: LoadedModel, episode_set: EpisodeSet) -> Tensor:
    (batch,) = episode_set.episodes.batches()
    configure(instance, None)
    with seeded("check"):
        found = score_from_pixels(instance, instance.pixel_source(episode_set.split.data.images), batch)
    check_scores(found, [*batch.query.shape, batch.ways], instance.model.name)
    return found.cpu()


def compare(method: str, folder: Path, device_name: str, seconds: float) -> Row:
    """Training's first loss, and the scores of the CPU's trained weights. Later steps may drift apart in rounding."""
    device = select_device(device_name)
    usual, episode_set = plan(method, folder, device_name, "smoke", "glyphs", SHORT_START | SHORT_TRAINING)
    model = replace(usual, asked=replace(usual.asked, precision=FULL_PRECISION))
    with without_tf32(), noise_from_the_cpu():
        (here, expected_losses), (there, losses) = trained(model, torch.device("cpu")), trained(model, device)
        if state := here.state():
            there.restore(state)
        expected = scores(here, episode_set)
        moved = change(expected, scores(there, episode_set))
    loss_change = abs(losses[0] / expected_losses[0] - 1) if losses else 0.0
    row = {"first loss, change": loss_change, "scores, change": moved}
    if usual.precision != FULL_PRECISION:
        mixed, _ = trained(usual, device)  # raises if a loss or a weight is not finite
        if state:
            mixed.restore(state)
        row[f"scores in {usual.precision}, change"] = change(expected, scores(mixed, episode_set))
    return row | {"outcome": "pass" if max(loss_change, moved) <= TOLERANCE else "DIFFERS"}


def time_steps(method: str, folder: Path, device_name: str, seconds: float) -> Row:
    """The first step is not timed. The last is profiled, for the time that kernels take."""
    device, deadline = select_device(device_name), time.monotonic() + seconds
    model, _ = plan(method, folder, device_name, "paper", folder / "photos", SHORT_START)
    is_cuda, starts = device.type == "cuda", list[float]()
    profiler, is_profiling = (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if is_cuda else None,
        False,
    )

    def note_the_time(stage: str, loss_of: Callable[[], Tensor]) -> Tensor:
        nonlocal is_profiling
        if stage == LAST_STAGE:
            now = clock_on(device)
            if is_profiling:
                raise EnoughStepsError
            starts.append(now)
            if len(starts) > MOST_TIMED_STEPS + 1 or (len(starts) > 2 and time.monotonic() > deadline):
                if profiler is None:
                    raise EnoughStepsError
                profiler.start()
                is_profiling = True
        return loss_of()

    if is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with tempfile.TemporaryDirectory() as scratch, watching(note_the_time), suppress(EnoughStepsError):
        fit(LoadedModel.build(model, 0, device), Path(scratch), lambda step, selects: [])
    step_seconds = (starts[-1] - starts[1]) / (len(starts) - 2)
    row = {
        "steps timed": len(starts) - 2,
        "steps/s": 1 / step_seconds,
        "hours in all": model.settings.steps * step_seconds / 3600,
    }
    if profiler:
        profiler.stop()
        kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        busy = sum(event.time_range.elapsed_us() for event in kernels) / 1e6 / step_seconds
        row |= {"busy %": 100 * busy if kernels else None, "peak GB": torch.cuda.max_memory_allocated(device) / 1e9}
    return row | {"outcome": "pass"}


def each_method(work: Callable[..., Row], methods: list[str], folder: Path, device: str, deadline: float) -> list[Row]:
    """In another process, which is replaced after a failure, since a CUDA error spoils all that follows it."""
    rows, pool = [], None
    for place, method in enumerate(methods):
        left = deadline - time.monotonic()
        share = left / (len(methods) - place)
        try:
            if left < LEAST_SECONDS:
                raise TimeoutError
            pool = pool or ProcessPoolExecutor(1)
            row = pool.submit(work, method, folder, device, share / 3).result(min(left, max(4 * share, 60)))
        except Exception as error:
            is_late = isinstance(error, TimeoutError)
            if not is_late:
                traceback.print_exception(error)
            row = {"outcome": "OUT OF TIME" if is_late else f"FAILED: {first_line(error)[:80]}"}
            pool = pool and pool.shutdown(kill_workers=True)
        rows.append({"method": method, **row})
        print(f"{method}: {row['outcome']}", file=sys.stderr)
    if pool:
        pool.shutdown()
    return rows


def show(title: str, rows: list[Row]) -> None:
    columns = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: key == "outcome")
    cells = [[row.get(key) for key in columns] for row in rows]
    print(f"\n{title}\n\n{tabulate(cells, columns, tablefmt='github', floatfmt='.3g', missingval='-')}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or mps; cpu tries the check itself")
    methods = [name for name in registry.BUILT_IN if not registry.find(name).paper_traits().needs_text_tower]
    parser.add_argument("--method", default=",".join(methods), help="built-in methods, with commas")
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is reported as such")
    arguments = parser.parse_args()
    started, seconds = time.monotonic(), 60 * arguments.minutes
    try:
        device = select_device(Options.parse(device=arguments.device).device)
        methods = [spec.name for name in arguments.method.split(",") for spec in registry.resolve(name)]
    except FsbenchError as error:
        parser.error(str(error))
    print(f"{describe_hardware(device)}, {precision_on(device)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"FSBENCH_CACHE": str(folder / "cache"), "TQDM_DISABLE": "1"}
        write_inputs(folder)
        compared = each_method(compare, methods, folder, str(device), started + seconds / 2)
        show("Against the CPU, under `smoke` and in float32. Changes are relative.", compared)
        training = [method for method in methods if registry.find(method).trains]
        timed = each_method(time_steps, training, folder, str(device), started + seconds)
        show(f"Training under `paper`, on {CLASSES * IMAGES_PER_CLASS} photos of 500 × 375.", timed)
    print(f"\n{math.ceil(time.monotonic() - started)} s")
    return int(any(row["outcome"] != "pass" for row in compared + timed))


if __name__ == "__main__":
    sys.exit(main())
