"""Replaying a few episodes before an outside method's stored result is served."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fsbench.core.device import FULL_PRECISION, deterministic_kernels
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.fixed_set import FixedSet
from fsbench.scoring.checker import MIXED_ROUNDING, ROUNDING, finite
from fsbench.scoring.evaluation import first_scores
from fsbench.scoring.instance import Instance
from fsbench.scoring.snapshot import Snapshot

_EPISODES, _PROJECTIONS = 4, 8


@dataclass(frozen=True)
class Replay:
    """The scores of a result's first episodes, in brief. Other weights, or another kind of device, give others."""

    device: str
    weights: str | None
    projections: Sequence[float]  # on fixed random directions, which keep distances

    @classmethod
    def of(cls, instance: Instance, episodes: Episodes, fixed: FixedSet | None) -> "Replay":
        with instance.model.running(), deterministic_kernels(instance.device):
            snapshot = Snapshot(instance.method)
            scores = finite(first_scores(instance, episodes, _EPISODES, fixed))
            snapshot.rewind()
        centred = (scores - scores.mean(dim=-1, keepdim=True)).flatten()
        directions = torch.from_numpy(np.random.RandomState(0).randn(_PROJECTIONS, len(centred)))
        return cls(instance.device.type, instance.weights, [float(f"{value:.6g}") for value in directions @ centred])

    def agrees_with(self, other: "Replay", precision: str) -> bool:
        distance = np.linalg.norm(np.subtract(self.projections, other.projections))
        rounding = ROUNDING if precision == FULL_PRECISION else MIXED_ROUNDING
        return bool(distance <= rounding * np.linalg.norm(self.projections))
