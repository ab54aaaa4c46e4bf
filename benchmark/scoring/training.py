"""Running a method's `fit`, and describing what it made."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fsbench.core import distributed
from fsbench.core.device import describe_hardware
from fsbench.core.errors import TrainingDivergedError
from fsbench.core.log import logger
from fsbench.datasets.resizing import SQUASH
from fsbench.datasets.split import for_storing
from fsbench.methods.api.checkpoint import CheckpointInfo, TrainingReport
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.toolkit.context import TrainingContext
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.training import Validate
from fsbench.methods.toolkit.workers import worker_count
from fsbench.plan.model import Model
from fsbench.scoring.evaluation import evaluate
from fsbench.scoring.instance import Instance


def train(
    model: Model, seed: int, device: torch.device, folder: Path, workers: int | None
) -> tuple[Instance, CheckpointInfo]:
    training, traits = model.training, model.traits
    assert training is not None
    training.require_readable(traits)
    instance = Instance.build(model, seed, device)
    folder.mkdir(parents=True, exist_ok=True)
    consulted = folder / "consulted-validation"  # a file, so that a resumed run remembers

    def validate_each(step: int, selects: bool) -> list[float]:
        if selects:
            consulted.touch()
        sets = training.validation(traits)
        with _network_mode(instance, training=False):
            return [evaluate(instance, episodes, f"Validating {model.name}").accuracy for _, episodes in sets]

    started = time.monotonic()
    try:
        context = fit(instance, folder, validate_each, workers)
    except TrainingDivergedError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise TrainingDivergedError(f"Training {model.name} failed. {error}") from error

    selection = training.selection(traits) if consulted.exists() else ()
    report = TrainingReport(
        seconds=round(time.monotonic() - started, 1),
        hardware=describe_hardware(device),
        selected_on=",".join(f"{source.dataset}:val" for source in selection),
        classes_left_out=tuple(sorted(context.classes_left_out)),
        curve=tuple(context.curve),
        precision=model.precision,
        processes=distributed.world_size(),
    )
    return instance, describe_checkpoint(model, seed, report)


def fit(instance: Instance, folder: Path, validate_each: Validate, workers: int | None = None) -> TrainingContext:
    model, seed = instance.model, instance.seed
    data, left_out = model.training_view()
    choices = ", ".join([model.preset, *model.named_values, f"seed {seed}"])
    logger.info(f"Training {model.name} ({choices}) on {len(data)} images of {', '.join(model.train_on)}.")
    context = TrainingContext(
        seed,
        instance.device,
        folder,
        data=data,
        settings=model.settings,
        preset=model.preset,
        ways=model.ways,
        image_size=model.image_size,
        frozen_backbone=instance.backbone if model.spec.frozen_backbone else None,
        draws_by_dataset=model.traits.draws_by_dataset,
        validate_each=validate_each,
        workers=worker_count(workers, instance.device),
    )
    context.leave_out(left_out)
    if not model.traits.skips_fit:
        with model.running(), seeded(seed, "fit"), _network_mode(instance, training=True), model.tracing():
            instance.method.fit(data, context)
    if isinstance(instance.method, NetworkMethod):
        instance.method.network.eval()  # `fit` may have added to it
    return context


def describe_checkpoint(model: Model, seed: int, report: TrainingReport) -> CheckpointInfo:
    backbone = model.backbone
    return CheckpointInfo(
        method=model.name,
        method_version=model.spec.version,
        preset=model.preset,
        settings=model.values,
        replaced=dict(model.replaced),
        ways=model.ways if model.spec.fixed_ways else None,
        image_size=model.image_size,
        seed=seed,
        train_on=model.train_on,
        report=report,
        lineage=for_storing(model.known_lineage(selected=bool(report.selected_on))),
        backbone=backbone.name if backbone else "",
        backbone_digest=backbone.digest if backbone else "",
        encoder=model.traits.encoder,
        preprocess=backbone.preprocess if backbone and model.spec.frozen_backbone else SQUASH,
        weights_key=backbone.weights_key if backbone and model.spec.frozen_backbone else "",
    )


@contextmanager
def _network_mode(instance: Instance, training: bool) -> Iterator[None]:
    """A `NetworkMethod` is in training mode during `fit` alone, and not while that validates."""
    network = instance.method.network if isinstance(instance.method, NetworkMethod) else torch.nn.Module()
    modes = {module: module.training for module in network.modules()}
    network.train(training)
    yield
    for module, mode in modes.items():
        module.training = mode
