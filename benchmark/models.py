"""Getting a recipe's model: by training, from the checkpoint cache, or from the user's file."""

import shutil
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from statistics import fmean

import torch

from fsbench.core import distributed
from fsbench.core.cache import cache_path, digest, file_digest, lock
from fsbench.core.device import describe_hardware
from fsbench.core.errors import InputError, TrainingDivergedError
from fsbench.core.lineage import Lineage
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.split import for_storing
from fsbench.evaluation import adapt_to, evaluate
from fsbench.methods.base import FitContext, Method
from fsbench.methods.checkpoint import CheckpointInfo, TrainingReport, read_info, write_checkpoint
from fsbench.methods.configuration import Configuration
from fsbench.methods.families.trainable import NetworkMethod
from fsbench.methods.runtime.seeding import seeded
from fsbench.methods.settings import settings_to_json
from fsbench.methods.weights import read_weights, under
from fsbench.plan.checkpoints import checkpoint_error
from fsbench.plan.recipe import UNDECLARED, GivenCheckpoint, Recipe
from fsbench.plan.training_data import TrainingData


@dataclass(frozen=True)
class ReadyModel:
    method: Method
    features_key: str | None
    report: TrainingReport | None = None
    file: Path | None = None


def obtain(recipe: Recipe, seed: int, device: torch.device) -> ReadyModel:
    configuration = recipe.configuration
    if recipe.checkpoint:
        return _load(configuration, recipe.checkpoint, seed, device)
    if recipe.training is None:
        method = configuration.build(device, seed)
        return ReadyModel(method, features_key(configuration, f"seed {seed}"))

    info, unstored = _train_once(recipe, seed, device)
    if unstored is not None:
        return ReadyModel(unstored, features_key(configuration, None), info.report)
    # Loaded even straight after training, so that a first run scores exactly what later runs will.
    return _load(configuration, GivenCheckpoint(recipe.cached_checkpoint(seed), info=info), seed, device)


def train_distributed(models: Sequence[tuple[Recipe, int]], needed: Sequence[bool], device: torch.device) -> None:
    """Under torchrun, every process calls this with the same recipes and seeds. The leader says which are `needed`."""
    with distributed.process_group(device.type):
        for recipe, seed in compress(models, distributed.broadcast(needed)):
            method = recipe.configuration.method
            if issubclass(method.cls, NetworkMethod):
                _train_once(recipe, seed, device)
            elif not recipe.cached_checkpoint(seed).exists():
                logger.warning(f"{method.name} has a training loop of its own, so one process will train it.")


def _train_once(recipe: Recipe, seed: int, device: torch.device) -> tuple[CheckpointInfo, Method | None]:
    """Also the trained method itself, if it has no state for the cache."""
    assert recipe.training is not None
    path, name = recipe.cached_checkpoint(seed), recipe.configuration.method.name
    with lock(path, f"training {name} (seed {seed})") if distributed.rank() == 0 else nullcontext():
        if info := distributed.broadcast(_cached_info(path) if distributed.rank() == 0 else None):
            return info, None
        folder = cache_path("training", path.stem)
        method, info = _train(recipe.configuration, recipe.training, seed, device, folder)
        state = method.state_dict()
        distributed.barrier()
        if distributed.rank() == 0:
            if state is not None:
                write_checkpoint(path, state, info)
            shutil.rmtree(folder, ignore_errors=True)
    return info, method if state is None else None


def write_stripped(recipe: Recipe, fixed: FixedSet, device: torch.device, path: Path) -> None:
    seed = recipe.seeds[0]
    model = obtain(recipe, seed, device)
    info = read_info(model.file) if model.file else None
    if info is None:
        report = TrainingReport(0, "", selected_on=UNDECLARED)
        info = _describe(recipe.configuration, seed, (UNDECLARED,), report, recipe.known_lineage())
    model.method._strip(adapt_to(model.method, fixed, seed))
    write_checkpoint(path, model.method.state_dict() or {}, replace(info, fixed_set=fixed.info))


def _cached_info(path: Path) -> CheckpointInfo | None:
    try:
        return read_info(path) if path.exists() else None
    except InputError as error:
        logger.warning(f"{error} Training again.")
        return None


def _load(configuration: Configuration, checkpoint: GivenCheckpoint, seed: int, device: torch.device) -> ReadyModel:
    state, info, layout = read_weights(checkpoint.path), checkpoint.info, checkpoint.layout
    if layout:
        own = under(layout.prefix, state).items()
        renamed = {
            layout.translate(layout.rename + key): value for key, value in own if not key.startswith(layout.ignored)
        }
        state = {key: value for key, value in renamed.items() if key}
    try:
        method = configuration.build(device, seed)
        method.load_state_dict({key: value.to(device) for key, value in state.items()})
    except (InputError, KeyError, RuntimeError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error)
        raise checkpoint_error(checkpoint.path, InputError(cause)) from error
    key = features_key(configuration, file_digest(checkpoint.path))
    return ReadyModel(method, key, info.report if info else None, checkpoint.path)


def features_key(configuration: Configuration, weights: str | None) -> str | None:
    """`weights` names the method's own state; with None, only a frozen backbone's features can be reused."""
    method, backbone = configuration.method, configuration.backbone
    if backbone and method.cls.frozen_backbone and not method.cls._overrides("embed"):
        return backbone.features_key
    if weights is None:
        return None
    return digest(configuration.training_recipe, settings_to_json(configuration.settings), configuration.ways, weights)


def _train(
    configuration: Configuration, training: TrainingData, seed: int, device: torch.device, folder: Path
) -> tuple[Method, CheckpointInfo]:
    name = configuration.method.name
    data, left_out = training.view(configuration)
    training.require_readable(configuration)
    logger.info(
        f"Training {name} ({configuration.preset}, seed {seed}) on {len(data)} images of {', '.join(training.names)}."
    )
    if left_out:
        logger.warning(f"Leaving out {len(left_out)} training classes that are too small for a task: {some(left_out)}.")
    # Runs that differ in test settings share this checkpoint, so training and validation get the preset's.
    configuration = configuration.with_preset_test_settings()
    method = configuration.build(device, seed)
    folder.mkdir(parents=True, exist_ok=True)
    consulted = folder / "consulted-validation"  # a file, so that a resumed run remembers

    def validate_each(selects: bool) -> list[float]:
        if selects:
            consulted.touch()
        key, label = features_key(configuration, None), f"Validating {name}"
        return [
            evaluate(method, episodes, seed, key, label).accuracy for _, episodes in training.validation(configuration)
        ]

    context = FitContext(seed, device, folder, lambda: fmean(validate_each(True)), validate_each)
    started = time.monotonic()
    try:
        with seeded(seed, "fit"):
            if not method._stays_untrained(configuration.settings):
                method.fit(data, context)
    except TrainingDivergedError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise TrainingDivergedError(f"Training {name} failed. {error}") from error

    selection = training.selection(configuration) if consulted.exists() else ()
    report = TrainingReport(
        seconds=round(time.monotonic() - started, 1),
        hardware=describe_hardware(device),
        selected_on=",".join(f"{source.dataset}:val" for source in selection),
        classes_left_out=left_out,
        curve=tuple(context._curve),
        precision=configuration.precision(device),
        processes=distributed.world_size(),
    )
    lineage = for_storing(configuration.lineage + training.lineage + selection)
    return method, _describe(configuration, seed, training.names, report, lineage)


def _describe(
    configuration: Configuration, seed: int, train_on: tuple[str, ...], report: TrainingReport, lineage: Lineage
) -> CheckpointInfo:
    method, backbone = configuration.method, configuration.backbone
    return CheckpointInfo(
        method=method.name,
        method_version=method.version,
        preset=configuration.preset,
        settings=settings_to_json(configuration.settings),
        replaced=dict(configuration.replaced),
        ways=configuration.ways if method.cls.fixed_ways else None,
        image_size=configuration.image_size,
        seed=seed,
        train_on=train_on,
        report=report,
        lineage=lineage,
        backbone=backbone.name if backbone else "",
        backbone_digest=backbone.digest if backbone else "",
        encoder=method.cls._encoder_architecture(configuration.settings),
    )
