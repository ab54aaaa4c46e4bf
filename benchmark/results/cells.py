"""Cells: the results of one model on one set of episodes, over its training seeds."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.device import FULL_PRECISION, MIXED_PRECISION
from fsbench.core.errors import InputError
from fsbench.results.record import ModelInfo, Predictions, Result, TrialInfo, cell_key

_Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Cell:
    runs: tuple[Result, ...]

    @property
    def model(self) -> ModelInfo:
        return self.runs[0].model

    @property
    def test(self) -> TrialInfo:
        return self.runs[0].test

    @property
    def applicable(self) -> bool:
        return self.runs[0].predictions is not None

    @property
    def in_domain(self) -> bool:
        return self.test.dataset in self.model.train_on if self.model.in_domain is None else self.model.in_domain

    @property
    def is_trained_on_its_dataset_alone(self) -> bool:
        return self.in_domain and len(self.model.train_on) == 1

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        """[seeds,E], in percent."""
        return np.stack([run.episode_accuracies for run in self.runs])

    @cached_property
    def scored(self) -> NDArray[np.bool_]:
        """[total]: whether each query counts."""
        return self._predictions[0].scored()

    def scores_on(self, scored: NDArray[np.bool_]) -> NDArray[np.float64]:
        """[seeds,E], over the `scored` queries [total] alone. Both sides of a comparison take the same ones."""
        try:
            return np.stack([predictions.episode_accuracies(scored) for predictions in self._predictions])
        except ValueError as error:
            raise InputError(f"On {self.test.dataset}, {error} that all the compared results share.") from error

    @property
    def _predictions(self) -> list[Predictions]:
        return [run.predictions for run in self.runs if run.predictions]

    @cached_property
    def accuracy(self) -> float:
        return float(self.scores.mean())

    @cached_property
    def ci95(self) -> float | None:
        """The normal interval's half-width over episodes, each averaged over the seeds."""
        count = self.test.episodes
        if count == 1 or not self.applicable:
            return None
        return _Z_95 * float(self.scores.mean(axis=0).std(ddof=1)) / math.sqrt(count)

    @property
    def std(self) -> float | None:
        return float(self.scores.mean(axis=1).std(ddof=1)) if len(self.runs) > 1 and self.applicable else None

    @property
    def precision(self) -> str:
        """Mixed if any seed was trained or scored so."""
        records = [record for run in self.runs for record in (run.provenance, run.provenance.get("training") or {})]
        is_mixed = any(record.get("precision") == MIXED_PRECISION for record in records)
        return MIXED_PRECISION if is_mixed else FULL_PRECISION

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
            "accuracy": self.accuracy if self.applicable else None,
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
            "limits": ",".join(map(str, test.limits)),
            "fixed_seed": test.fixed_seed,
            "fixed_size": test.fixed_size,
            "unscored_queries": test.unscored_queries,
            "note": first.note,
            "resized": test.resized is not None,
            "skipped": len(first.provenance.get("skipped", ())),
            "declared": model.declared,
            "precision": self.precision,
        }


def common_scores(*cells: Cell) -> list[NDArray[np.float64]]:
    """Each cell's scores [seeds,E], on the queries that all of them score."""
    if len({cell.test.unscored_digest for cell in cells}) == 1:
        return [cell.scores for cell in cells]
    scored = np.all([cell.scored for cell in cells], axis=0)
    return [cell.scores_on(scored) for cell in cells]


def gather(results: Iterable[Result]) -> list[Cell]:
    """Cells in order of first appearance. A copied file counts once, not as another seed."""
    by_cell: dict[tuple[str, str, str], dict[int, Result]] = {}
    for result in results:
        runs = by_cell.setdefault((cell_key(result.model, result.test), result.selected_on, result.leakage), {})
        if runs.setdefault(result.seed, result).predictions != result.predictions:
            raise InputError(
                f"Two files hold different predictions for {result.model.method} on {result.test.dataset}, "
                f"{result.test.task}, seed {result.seed}, under the same conditions. Keep one."
            )
    return [Cell(tuple(runs[seed] for seed in sorted(runs))) for runs in by_cell.values()]
