"""Getting a model into memory, by training it or from a file, and the context that `fit` gets."""

import copy
import gc
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsbench.checks.repeating import require_own_weights, require_restored
from fsbench.config import ModelSources
from fsbench.core import distributed
from fsbench.core.cache import file_digest, lock
from fsbench.core.device import describe_hardware
from fsbench.core.errors import InputError, MethodFaultError, NoMemoryError, TrainingDivergedError
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.split import for_storing
from fsbench.evaluate import evaluate
from fsbench.loaded import LoadedModel
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.context import LAST_STAGE, FitContext, TaskMaker, Tasks
from fsbench.methods.api.method import NetworkMethod
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.api.snapshot import Snapshot
from fsbench.methods.api.weights import read_weights
from fsbench.methods.builtin.camelu import MixedTasks
from fsbench.methods.toolkit import training
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.settings import MixSettings
from fsbench.methods.toolkit.tasks.combining import MadeAhead, Shuffled, by_dataset, embedded_afresh
from fsbench.methods.toolkit.tasks.drawn import LabelledTasks
from fsbench.methods.toolkit.training import Validate
from fsbench.methods.toolkit.workers import worker_count
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model
from fsbench.plan.resolving import checkpoint_error
from fsbench.storage.checkpoints import (
    CheckpointHeader,
    TrainingReport,
    read_verified_header,
    training_folder,
    write_checkpoint,
)

# The images in the bank of pseudo-tasks that `context.tasks` makes. With 0, every task is embedded afresh.
_BANK_IMAGES = {"smoke": 48, "quick": 2000, "small": 2000, "paper": 0}
_FEWEST_BANK_VIEWS, _BANK_QUERIES = 3, 4


def load(
    model: Model, seed: int, device: torch.device, workers: int | None = None, episode_set: EpisodeSet | None = None
) -> LoadedModel:
    """`episode_set` has the episodes on which a newly trained model is checked."""
    if model.checkpoint:
        return _read(model, model.checkpoint, model.checkpoint_header, seed, device)
    if model.training is None:
        return LoadedModel.build(model, seed, device)
    info, unstored = _train_once(model, seed, device, workers, episode_set)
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
    model: Model, seed: int, device: torch.device, workers: int | None, episode_set: EpisodeSet | None = None
) -> tuple[CheckpointHeader, LoadedModel | None]:
    """Also the trained instance itself, if it has no state for the cache."""
    path, is_first = model.cached_checkpoint(seed), distributed.rank() == 0
    with lock(path, f"training {model.name} (seed {seed})") if is_first else nullcontext():
        if info := distributed.broadcast(_cached_info(path) if is_first else None):
            return info, None
        folder = training_folder(path)
        with model.running():
            untrained = Snapshot(model.spec.load())
        trained, info = _train_within_memory(model.for_training(), seed, device, folder, workers)
        state = trained.state()
        try:
            require_own_weights(trained, untrained)
            if state is not None:
                require_restored(
                    trained, state, untrained, (episode_set.split, episode_set.episodes) if episode_set else None
                )
        except MethodFaultError:
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run would skip the steps that showed it
            raise
        distributed.barrier()
        if is_first:
            if state is not None:
                write_checkpoint(path, state, info)
            shutil.rmtree(folder, ignore_errors=True)
    return info, trained if state is None else None


def _train_within_memory(
    model: Model, seed: int, device: torch.device, folder: Path, workers: int | None
) -> tuple[LoadedModel, CheckpointHeader]:
    """A smaller training batch would give another model. So a full GPU hands the activations to the host instead."""
    try:
        return train(model, seed, device, folder, workers)
    except NoMemoryError as error:
        if device.type != "cuda" or distributed.world_size() > 1:
            raise
        refusal = str(error)
    gc.collect()  # the failed attempt's tensors
    logger.info("The GPU's memory ran out. Going on from the last snapshot, with the activations in main memory.")
    try:
        with torch.autograd.graph.save_on_cpu():
            return train(model, seed, device, folder, workers)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # which torch.func, and so MAML, cannot have
            raise
        raise NoMemoryError(refusal) from error


def _cached_info(path: Path) -> CheckpointHeader | None:
    try:
        return read_verified_header(path) if path.exists() else None
    except InputError as error:
        logger.warning(f"{error} Training again.")
        return None


def _read(model: Model, path: Path, info: CheckpointHeader | None, seed: int, device: torch.device) -> LoadedModel:
    layout, network = model.checkpoint_layout, model.checkpoint_network
    state = read_weights(path, network.wrapper if network else "")
    try:
        instance = LoadedModel.build(model, seed, device)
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


def train(
    model: Model, seed: int, device: torch.device, folder: Path, workers: int | None
) -> tuple[LoadedModel, CheckpointHeader]:
    training, traits = model.training, model.traits
    assert training is not None
    training.require_readable(traits)
    instance = LoadedModel.build(model, seed, device)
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


def fit(
    instance: LoadedModel,
    folder: Path,
    validate_each: Validate,
    workers: int | None = None,
    *,
    sample: Images | LabelledImages | None = None,
    context_class: "type[TrainingContext] | None" = None,
) -> "TrainingContext":
    """A `sample` takes the training data's place."""
    model, seed = instance.model, instance.seed
    data, left_out = (sample, ()) if sample else model.training_view()
    choices = ", ".join([model.preset, *model.named_values, f"seed {seed}"])
    logger.info(f"Training {model.name} ({choices}) on {len(data)} images of {', '.join(model.train_on)}.")
    context = (context_class or TrainingContext)(
        seed,
        instance.device,
        folder,
        data=data,
        settings=model.settings,
        preset=model.preset,
        ways=model.ways,
        image_size=model.image_size,
        frozen_backbone=instance.backbone if model.spec.declared.frozen_backbone else None,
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


@contextmanager
def _network_mode(instance: LoadedModel, training: bool) -> Iterator[None]:
    """A `NetworkMethod` is in training mode during `fit` alone, and not while that validates."""
    network = instance.method.network if isinstance(instance.method, NetworkMethod) else torch.nn.Module()
    modes = {module: module.training for module in network.modules()}
    network.train(training)
    yield
    for module, mode in modes.items():
        module.training = mode


def describe_checkpoint(model: Model, seed: int, report: TrainingReport) -> CheckpointHeader:
    return CheckpointHeader(
        model=replace(model.config(), sources=ModelSources(), named=()),
        ways=model.ways if model.spec.declared.fixed_ways else None,
        seed=seed,
        report=report,
        lineage=for_storing(model.known_lineage(selected=bool(report.selected_on))),
        backbone_weights=model.backbone.digest if model.backbone else "",
        encoder=model.traits.encoder,
    )


@dataclass(frozen=True, kw_only=True)
class TrainingContext(FitContext):
    data: Images | LabelledImages
    settings: Any
    preset: str
    ways: int
    image_size: int
    frozen_backbone: Backbone | None
    draws_by_dataset: bool
    validate_each: training.Validate
    workers: int = 0

    # What happened, for the training report.
    stages: list[str] = field(default_factory=list)
    curve: list[tuple[int, float]] = field(default_factory=list)
    classes_left_out: set[str] = field(default_factory=set)
    _makers: dict[tuple[int, int, int], TaskMaker] = field(default_factory=dict)

    def validate(self) -> float:
        return fmean(self.validate_each(0, True))

    def tasks(
        self,
        ways: int | None = None,
        shots: int = 1,
        queries: int = 5,
        *,
        total_queries: int | None = None,
        maker: TaskMaker | None = None,
    ) -> Tasks:
        ways = self.ways if ways is None else ways
        total = ways * queries if total_queries is None else total_queries
        if ways < 2 or shots < 1 or total < 1:
            raise InputError("context.tasks needs at least 2 ways, 1 shot and 1 query.")
        shape = ways, shots, math.ceil(total / ways)
        if maker is None and shape not in self._makers:
            self._makers[shape] = self._maker(*shape)
        return Tasks(maker or self._makers[shape], ways, shots, total, self.device)

    def train(
        self,
        network: nn.Module,
        loss: Callable[[int], Tensor],
        *,
        optimiser: torch.optim.Optimizer | None = None,
        clip: Callable[[list[nn.Parameter]], Any] | None = None,
        settings: TrainingSettings | None = None,
        stage: str = LAST_STAGE,
    ) -> None:
        settings = settings or self.settings
        if not isinstance(settings, TrainingSettings):
            raise InputError("context.train needs the method's Settings to extend fsbench.TrainingSettings.")
        self.stages.append(stage)
        if self.stages.count(stage) > 1:  # or it would resume from the earlier stage's snapshot
            stage = f"{stage} {self.stages.count(stage)}"
        optimiser = optimiser or training.optimiser_for(network.to(self.device), settings)
        earlier = self.curve[-1][0] if self.curve else 0

        def validate(step: int, selects: bool) -> list[float]:
            return self.validate_each(earlier + step, selects)

        curve = training.train(
            network.to(self.device), loss, optimiser, clip, settings, stage, self, validate, self.workers
        )
        self.curve.extend((earlier + step, accuracy) for step, accuracy in curve)

    def leave_out(self, classes: Sequence[str]) -> None:
        if new := sorted(set(classes) - self.classes_left_out):
            logger.warning(f"Leaving out {len(new)} training classes that are too small for a task: {some(new)}.")
            self.classes_left_out.update(new)

    def _maker(self, ways: int, shots: int, queries: int) -> TaskMaker:
        parts: Any = self.data.parts if self.draws_by_dataset else [self.data]
        is_labelled = isinstance(self.data, LabelledImages)
        maker = by_dataset(
            [(self._labelled if is_labelled else self._mixed)(part, ways, shots, queries) for part in parts]
        )
        if self.frozen_backbone is None:
            return MadeAhead(maker, self.device)
        return maker if is_labelled or _BANK_IMAGES[self.preset] else embedded_afresh(maker, self.frozen_backbone)

    def _labelled(self, data: Any, ways: int, shots: int, queries: int) -> TaskMaker:
        usable = data.with_at_least(shots + queries)
        if len(usable.sizes) < ways:
            raise InputError(
                f"The training data has {len(usable.sizes)} classes of {shots + queries} images or more, but {ways} "
                "are needed for a task. Ask context.tasks for less, or train on other data."
            )
        self.leave_out(np.array(data.class_names)[data.sizes < shots + queries].tolist())
        if self.frozen_backbone:
            return LabelledTasks(usable.sizes, backbone_features(self.frozen_backbone, usable.images).__getitem__)
        pixels = PixelSource.for_training(usable.images, self.image_size, self.device)
        return LabelledTasks(usable.sizes, pixels.read_share)

    def _mixed(self, data: Any, ways: int, shots: int, queries: int) -> TaskMaker:
        if len(data) <= ways:
            raise InputError(f"The training data has {len(data)} images, but {ways + 1} are needed for a pseudo-task.")
        tasks = MixedTasks.of(data, self.image_size, MixSettings(), balanced=True)
        if self.frozen_backbone is None or not _BANK_IMAGES[self.preset]:
            return Shuffled(tasks)
        anchors, views = max(_BANK_IMAGES[self.preset], ways), max(shots, _FEWEST_BANK_VIEWS)
        return Shuffled(tasks.banked(self.frozen_backbone, anchors, views, _BANK_QUERIES, self.seed))
