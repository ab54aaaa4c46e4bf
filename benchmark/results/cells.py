"""Cells: the results of one model on one set of episodes, over its training seeds."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.results.record import Model, Result, Test, cell_key

_Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Cell:
    runs: tuple[Result, ...]

    @property
    def model(self) -> Model:
        return self.runs[0].model

    @property
    def test(self) -> Test:
        return self.runs[0].test

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        """[seeds,E], in percent."""
        return np.stack([run.episode_accuracies for run in self.runs])

    @cached_property
    def accuracy(self) -> float:
        return float(self.scores.mean())

    @cached_property
    def ci95(self) -> float | None:
        """The normal interval's half-width over episodes, each averaged over the seeds."""
        count = self.test.episodes
        return _Z_95 * float(self.scores.mean(axis=0).std(ddof=1)) / math.sqrt(count) if count > 1 else None

    @property
    def std(self) -> float | None:
        return float(self.scores.mean(axis=1).std(ddof=1)) if len(self.runs) > 1 else None

    def row(self) -> dict[str, Any]:
        """The columns of `fsbench table --format csv`. Outside scripts rely on these names."""
        model, test, first = self.model, self.test, self.runs[0]
        return {
            "method": model.method,
            "dataset": test.dataset,
            "split": test.split,
            "subset": test.subset,
            "sampler": test.sampler,
            "protocol": test.protocol,
            "fixed_from": test.fixed_from,
            "ways": test.ways,
            "shots": test.shots,
            "queries": test.queries,
            "episodes": test.episodes,
            "seeds": len(self.runs),
            "preset": model.preset,
            "settings": json.dumps(model.settings, sort_keys=True, ensure_ascii=False),
            "backbone": model.backbone,
            "image_size": model.image_size,
            "train_on": ",".join(model.train_on),
            "selected_on": first.selected_on,
            "accuracy": self.accuracy,
            "ci95": self.ci95,
            "std": self.std,
            "leakage": first.leakage,
            "transductive": model.transductive,
            "fingerprint": test.fingerprint,
            "leakage_reason": first.leakage_reason,
            "variant": test.variant,
            "episode_seed": test.episode_seed,
            "checkpoint": model.checkpoint,
            "method_version": model.method_version,
        }


def gather(results: Iterable[Result]) -> list[Cell]:
    """Cells in order of first appearance. A copied file counts once, not as another seed."""
    by_cell: dict[tuple[str, str, str], dict[int, Result]] = {}
    for result in results:
        runs = by_cell.setdefault((cell_key(result.model, result.test), result.selected_on, result.leakage), {})
        if runs.setdefault(result.seed, result).predictions != result.predictions:
            raise InputError(
                f"Two files hold different predictions for {result.model.method} on {result.test.dataset}, "
                f"{result.test.shots}-shot, seed {result.seed}, under the same conditions. Keep one."
            )
    return [Cell(tuple(runs[seed] for seed in sorted(runs))) for runs in by_cell.values()]
