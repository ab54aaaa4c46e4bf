"""Getting a model's instance: by training, from the checkpoint cache, or from the user's file."""

import copy
import shutil
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import torch

from fsbench.core import distributed
from fsbench.core.cache import cache_path, file_digest, lock
from fsbench.core.device import MIXED_PRECISION, PRECISIONS
from fsbench.core.errors import InputError, MethodFaultError
from fsbench.core.log import logger
from fsbench.methods.api.checkpoint import CheckpointInfo, read_info, read_verified_info, write_checkpoint
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.api.weights import read_weights
from fsbench.plan.checkpoints import checkpoint_error
from fsbench.plan.model import Model
from fsbench.plan.trials import Trial
from fsbench.scoring.instance import Instance
from fsbench.scoring.snapshot import Snapshot
from fsbench.scoring.trained_state import require_own_weights, require_restored
from fsbench.scoring.training import train


def load(
    model: Model, seed: int, device: torch.device, workers: int | None = None, trial: Trial | None = None
) -> Instance:
    """`trial` has the episodes on which a newly trained model is checked."""
    if model.checkpoint:
        return _read(model, model.checkpoint, model.checkpoint_info, seed, device)
    if model.training is None:
        return Instance.build(model, seed, device)
    info, unstored = _train_once(model, seed, device, workers, trial)
    if unstored:
        if unstored.model is not model:  # it was trained with the preset's test settings
            unstored.method.settings = copy.deepcopy(model.settings)
        return replace(unstored, model=model, report=info.report)
    # Read even straight after training, so that a first run scores exactly what later runs will.
    return _read(model, model.cached_checkpoint(seed), info, seed, device)


def train_distributed(
    models: Sequence[tuple[Model, int]], needed: Sequence[bool], device: torch.device, workers: int | None
) -> None:
    """Under torchrun, every process calls this with the same models and seeds. Rank 0 says which are `needed`."""
    with distributed.process_group(device.type):
        for model, seed in compress(models, distributed.broadcast(needed)):
            if isinstance(model.settings, TrainingSettings):
                _train_once(model, seed, device, workers)
            elif not model.cached_checkpoint(seed).exists():
                logger.warning(f"{model.name} has a training loop of its own, so one process will train it.")


def _train_once(
    model: Model, seed: int, device: torch.device, workers: int | None, trial: Trial | None = None
) -> tuple[CheckpointInfo, Instance | None]:
    """Also the trained instance itself, if it has no state for the cache."""
    path, is_first = model.cached_checkpoint(seed), distributed.rank() == 0
    if is_first:
        _rename_if_mixed(model, seed)
    with lock(path, f"training {model.name} (seed {seed})") if is_first else nullcontext():
        if info := distributed.broadcast(_cached_info(path) if is_first else None):
            return info, None
        folder = cache_path("training", path.stem)
        with model.running():
            untrained = Snapshot(model.spec.load())
        trained, info = train(model.for_training(), seed, device, folder, workers)
        state = trained.state()
        try:
            require_own_weights(trained, untrained)
            if state is not None:
                require_restored(trained, state, untrained, (trial.split, trial.episodes) if trial else None)
        except MethodFaultError:
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run would skip the steps that showed it
            raise
        distributed.barrier()
        if is_first:
            if state is not None:
                write_checkpoint(path, state, info)
            shutil.rmtree(folder, ignore_errors=True)
    return info, trained if state is None else None


def _rename_if_mixed(model: Model, seed: int) -> None:
    """Release 1 cached a model under float32's key, whatever it was trained in."""
    full, mixed = (replace(model, asked_precision=name).cached_checkpoint(seed) for name in PRECISIONS)
    with suppress(InputError, FileNotFoundError):
        if full != mixed and full.exists() and (info := read_info(full)) and info.report.precision == MIXED_PRECISION:
            full.replace(mixed)


def _cached_info(path: Path) -> CheckpointInfo | None:
    try:
        return read_verified_info(path) if path.exists() else None
    except InputError as error:
        logger.warning(f"{error} Training again.")
        return None


def _read(model: Model, path: Path, info: CheckpointInfo | None, seed: int, device: torch.device) -> Instance:
    layout, network = model.checkpoint_layout, model.checkpoint_network
    state = read_weights(path, network.wrapper if network else "")
    try:
        instance = Instance.build(model, seed, device)
        if layout:
            built = (instance.state() or {}) if layout.absent else {}
            # Parts that the file lacks keep their initial weights.
            initial = {key: value for key, value in built.items() if key.startswith(layout.absent)}
            state = initial | layout.own_state(state)
        instance.restore(state)
    except (InputError, KeyError, RuntimeError) as error:
        raise checkpoint_error(path, f"it lacks the key {error}" if isinstance(error, KeyError) else error) from error
    return replace(
        instance, weights=model.checkpoint_digest or file_digest(path), report=info.report if info else None, file=path
    )
