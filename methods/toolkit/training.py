"""The one training loop.

Each step draws from generators seeded by (seed, step), and all other state lives in the network
and the optimiser. So a run that resumes from a snapshot ends with the weights of an unbroken one.
"""

import copy
import statistics
import time
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn

from fsbench.core import distributed
from fsbench.core.device import flushing_denormals
from fsbench.core.errors import TrainingDivergedError
from fsbench.core.files import atomic_path
from fsbench.core.log import logger, progress
from fsbench.methods.api.context import LAST_STAGE, FitContext
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.toolkit.parallel import shared_steps
from fsbench.methods.toolkit.settings import OptimiserSettings
from fsbench.methods.toolkit.workers import TaskLoader

# The step, and whether the result will choose the weights -> each validation set's accuracy.
Validate = Callable[[int, bool], list[float]]

SNAPSHOT_SECONDS = 30.0
_SNAPSHOT_TIME_SHARE = 0.05


def optimiser_for(network: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    chosen = settings if isinstance(settings, OptimiserSettings) else OptimiserSettings()
    parameters, rate, decay = _trainable(network), settings.learning_rate, chosen.weight_decay
    if chosen.optimiser == "adam":
        return torch.optim.Adam(parameters, rate, weight_decay=decay, fused=True)
    return torch.optim.SGD(parameters, rate, momentum=chosen.momentum, weight_decay=decay)


def train(
    network: nn.Module,
    loss_at: Callable[[int], Tensor],
    optimiser: torch.optim.Optimizer,
    clip: Callable[[list[nn.Parameter]], Any] | None,
    settings: TrainingSettings,
    stage: str,
    context: FitContext,
    validate: Validate,
    workers: int,
) -> list[tuple[int, float]]:
    """Returns the validation curve. Stages of one `fit` need different names."""
    snapshot, peaks = context.folder / f"{quote(stage, safe=' ')}.pt", [group["lr"] for group in optimiser.param_groups]
    masks = {name for name, buffer in network.named_buffers() if buffer.isinf().any()}  # infinite on purpose
    first_step, history = _resume(snapshot, network, optimiser)
    next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
    loss_at = shared_steps(network, loss_at)
    steps = range(first_step, settings.steps)
    bar = progress(steps, stage, "steps", initial=first_step, total=settings.steps)
    with closing(TaskLoader(context.seed, stage, steps, workers)) as task_loader:
        for step in bar:
            network.train()
            for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                group["lr"] = peak * settings.rate_share(step)
            with flushing_denormals():
                with task_loader.step(step):
                    loss = loss_at(step)
                    _require_finite(loss.detach(), "The loss", step)
                    loss.backward()
                if clip:
                    clip(_trainable(network))
                optimiser.step()
            optimiser.zero_grad()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

            done = step + 1
            if settings.validate_every and (done % settings.validate_every == 0 or done == settings.steps):
                network.eval()
                _record(validate(done, settings.keep_best), network, done, history, settings.keep_best)
            is_due = time.monotonic() >= next_snapshot or (done == settings.steps and stage != LAST_STAGE)
            if is_due and distributed.rank() == 0:
                seconds = _save(snapshot, done, history, network, optimiser)
                next_snapshot = time.monotonic() + max(SNAPSHOT_SECONDS, seconds / _SNAPSHOT_TIME_SHARE)

    if history["best"] is not None:
        network.load_state_dict(history["best"])
    for name, weights in (*network.named_parameters(), *network.named_buffers()):
        if name not in masks:
            _require_finite(weights, "A weight", settings.steps - 1)
    network.eval()
    return list(history["curve"])


def _trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _require_finite(values: Tensor, what: str, step: int) -> None:
    if not torch.isfinite(values).all():
        raise TrainingDivergedError(
            f"{what} became NaN or infinite at step {step + 1}, so no model or result was stored. "
            "Try a lower rate with --set learning_rate=..."
        )


def _record(accuracies: list[float], network: nn.Module, step: int, history: dict[str, Any], keep_best: bool) -> None:
    if not accuracies:  # an analysis that only times the steps
        return
    accuracy = statistics.fmean(accuracies)
    logger.info(f"Step {step}: validation accuracy {accuracy:.2f}")
    if keep_best and (history["best"] is None or _wins_vote(accuracies, history["best_accuracies"])):
        history["best"], history["best_accuracies"] = copy.deepcopy(network.state_dict()), accuracies
    history["curve"].append((step, accuracy))


def _wins_vote(accuracies: list[float], kept: list[float]) -> bool:
    """Whether more than half of the validation sets improve on the weights kept so far."""
    return 2 * sum(new > old for new, old in zip(accuracies, kept, strict=True)) > len(kept)


def _save(
    path: Path, step: int, history: dict[str, Any], network: nn.Module, optimiser: torch.optim.Optimizer
) -> float:
    started = time.monotonic()
    state = {"step": step, "history": history, "network": network.state_dict(), "optimiser": optimiser.state_dict()}
    # Given a path, torch would not say why a write failed.
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(state, file)
    return time.monotonic() - started


def _resume(path: Path, network: nn.Module, optimiser: torch.optim.Optimizer) -> tuple[int, dict[str, Any]]:
    state = distributed.broadcast(_read_snapshot(path) if distributed.rank() == 0 else None)
    if state is None:
        return 0, {"curve": [], "best": None}
    network.load_state_dict(state["network"])
    optimiser.load_state_dict(state["optimiser"])
    logger.info(f"Resuming from step {state['step']}.")
    return state["step"], state["history"]


def _read_snapshot(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    # The unpickler can raise nearly anything on a damaged file.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:  # torch writes checksums, and does not read them
            return torch.load(path, "cpu", weights_only=True)
    logger.warning(f"The training snapshot {path} is damaged; starting again.")
    return None
