"""Whether a method's scores repeat: from its stored state after training, and before a stored result is served."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fsbench.checks.checker import MIXED_ROUNDING, NOISE_MARGIN, ROUNDING, change, finite
from fsbench.core.device import FULL_PRECISION, deterministic_kernels
from fsbench.core.errors import FullDiskError, InputError, MethodFaultError, NoMemoryError, first_line
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.datasets.split import Split
from fsbench.evaluate import configure, first_scores
from fsbench.loaded import LoadedModel
from fsbench.methods.api.snapshot import Snapshot

_EPISODES, _PROJECTIONS = 4, 8


def require_own_weights(trained: LoadedModel, untrained: Snapshot) -> None:
    """`untrained` is of its class, before `fit`."""
    if untrained.has_tuned_parameter():
        with trained.model.running():
            untrained.restore()
        raise MethodFaultError(
            f"{trained.model.name} is refused: its fit trains weights that belong to its class or to a global, so the "
            "next seed or setting would start from them. Create the network in build, or copy.deepcopy it there."
        )


def require_restored(
    trained: LoadedModel, state: dict[str, Tensor], untrained: Snapshot, tested: tuple[Split, Episodes] | None
) -> None:
    """A new instance with `state` must score as `trained` does, on the `tested` episodes or else on made-up ones.

    `untrained` is of its class, before `fit`: a later run would not see what that left in an attribute or a global.
    """
    model = trained.model
    with model.running():
        after = Snapshot(type(trained.method))
        split, episodes = tested or _made_up(trained)

        def scores(instance: LoadedModel) -> Tensor:
            # A network that is left in training mode is another fault, which `Checker` names.
            for value in vars(instance.method).values():
                if isinstance(value, nn.Module):
                    value.eval()
            configure(instance, split)
            with deterministic_kernels(instance.device):
                return first_scores(instance, episodes, 1)

        expected = scores(trained)
        untrained.restore()
        try:
            fresh = LoadedModel.build(model, trained.seed, trained.device)
            fresh.restore(copy.deepcopy(state))
            moved = change(expected, scores(fresh))
            after.restore()
            # Scores that do not repeat are another fault too.
            if moved <= ROUNDING or moved <= NOISE_MARGIN * change(expected, scores(trained)):
                return
            cause = "scores differently"
        except (NoMemoryError, FullDiskError):  # no fault of the method's, so its training stays to be resumed
            raise
        except Exception as error:
            cause = f"fails ({type(error).__name__}: {first_line(error)})"
        untrained.restore()
    raise MethodFaultError(
        f"{model.name} is refused: its state_dict does not restore what fit learned. After build and load_state_dict, "
        f"a new instance {cause}. Keep all that fit learns in the instance, and store it in state_dict."
    )


def _made_up(instance: LoadedModel) -> tuple[Split, Episodes]:
    """An episode of training images, with the first number of shots that the method takes."""
    model, spec = instance.model, instance.model.spec
    assert model.training
    split, failure = model.training.splits[0], ""
    for shots in dict.fromkeys(
        min(max(count, spec.declared.min_shots), spec.declared.max_shots or count) for count in (2, 1, 5)
    ):
        positions = np.linspace(0, len(split.data) - 1, model.ways * (shots + 3)).astype(np.int64)
        labels, order = np.arange(len(positions)) % model.ways, np.random.default_rng(0).permutation(positions)
        (support, query), (known, true) = (np.split(part[None], [model.ways * shots], 1) for part in (order, labels))
        episodes = Episodes.listed(split.data, [EpisodeBatch(model.ways, support, known, query, true)])
        try:
            configure(instance, split)
            first_scores(instance, episodes, 1)
        except Exception as error:
            failure = failure or f"with {shots} shots ({type(error).__name__}: {first_line(error)})"
        else:
            return split, episodes
    raise InputError(
        f"{model.name} fails on an episode {failure}, so its state_dict cannot be checked. If it takes only some "
        "numbers of shots, declare min_shots and max_shots."
    )


@dataclass(frozen=True)
class Replay:
    """The scores of a result's first episodes, in brief. Other weights, or another kind of device, give others."""

    device: str
    weights: str | None
    projections: Sequence[float]  # on fixed random directions, which keep distances

    @classmethod
    def of(cls, instance: LoadedModel, episodes: Episodes, fixed: FixedSet | None) -> "Replay":
        with instance.model.running(), deterministic_kernels(instance.device):
            snapshot = Snapshot(instance.method)
            scores = finite(first_scores(instance, episodes, 1 if instance.method.tunes_backbone else _EPISODES, fixed))
            snapshot.rewind()
        centred = (scores - scores.mean(dim=-1, keepdim=True)).flatten()
        directions = torch.from_numpy(np.random.RandomState(0).randn(_PROJECTIONS, len(centred)))
        return cls(instance.device.type, instance.weights, [float(f"{value:.6g}") for value in directions @ centred])

    def agrees_with(self, other: "Replay", precision: str) -> bool:
        distance = np.linalg.norm(np.subtract(self.projections, other.projections))
        rounding = ROUNDING if precision == FULL_PRECISION else MIXED_ROUNDING
        return bool(distance <= rounding * np.linalg.norm(self.projections))
