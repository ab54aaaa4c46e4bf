"""Cells: the results of one model on one set of episodes, over its training seeds."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.config import EpisodeConfig, ModelConfig, cell_key
from fsbench.core.device import MIXED_PRECISION
from fsbench.core.errors import InputError
from fsbench.stats.intervals import CLASSES, EPISODES, IMAGES, Difference, difference, episode_interval, interval
from fsbench.stats.jackknife import Variances, variances
from fsbench.storage.predictions import Predictions, episode_means
from fsbench.storage.results import Result, damaged
from fsbench.storage.sampling import Draws, redraw
from fsbench.storage.side_files import read_listed

ASKED = ".asked"  # beside a result: when a run last asked for it, if a newer one was hiding it


@dataclass(frozen=True)
class Cell:
    runs: tuple[Result, ...]

    @property
    def model(self) -> ModelConfig:
        return self.runs[0].model

    @property
    def test(self) -> EpisodeConfig:
        return self.runs[0].test

    @property
    def applicable(self) -> bool:
        return self.runs[0].predictions is not None

    @property
    def in_domain(self) -> bool:
        return self.runs[0].in_domain

    @property
    def named_settings(self) -> set[str]:
        """Those that the user gave, even at the preset's value."""
        return {key for run in self.runs for key in run.model.named}

    @property
    def tuned_keys(self) -> list[str]:
        """Those of the grid that `tune` chose it from."""
        return sorted(json.loads(self.model.grid or "{}"))

    @cached_property
    def scores(self) -> NDArray[np.float64]:
        """[seeds,E], in percent."""
        return np.stack([run.episode_accuracies for run in self.runs])

    @cached_property
    def scored(self) -> NDArray[np.bool_]:
        """[total]: whether each query counts."""
        return self._predictions.scored(self.runs[0].total)

    def scores_on(self, scored: NDArray[np.bool_]) -> NDArray[np.float64]:
        """[seeds,E], over the `scored` queries [total] alone. Both sides of a comparison take the same ones."""
        counts = self._predictions.counts(self.test.episodes)
        try:
            return np.stack([episode_means(run.hits, counts, scored) for run in self.runs])
        except ValueError as error:
            raise InputError(f"On {self.test.dataset}, {error} that all the compared results share.") from error

    @property
    def hits(self) -> NDArray[np.float64]:
        """[total]: the percentage of the seeds that answer each query right."""
        return np.stack([run.hits for run in self.runs]).sum(axis=0, dtype=np.uint16) * (100 / len(self.runs))

    @property
    def _predictions(self) -> Predictions:
        assert self.runs[0].predictions
        return self.runs[0].predictions

    @cached_property
    def draws(self) -> Draws | None:
        """None if its images are unknown, as when the episodes were listed and their side file is absent."""
        if not all(run.sampling for run in self.runs):
            return None
        return next(filter(None, map(_draws_of, self.runs)), None)

    @cached_property
    def shaped_test(self) -> EpisodeConfig:
        """For headings and axes: with the ways and shots of an episode file in which only the queries vary."""
        test = self.test
        if test.ways or not (test.sources.episode_file and self.applicable and self.draws):
            return test
        ways, shots = np.unique(self.draws.ways), np.unique(self.draws.slot_shots)
        return replace(test, ways=int(ways[0]), shots=int(shots[0])) if len(ways) == len(shots) == 1 else test

    @cached_property
    def accuracy(self) -> float:
        return float(self.scores.mean())

    @cached_property
    def ci95(self) -> float | None:
        """The 95% half-width over episodes, each averaged over the seeds."""
        return episode_interval(self.scores.mean(axis=0)) if self.applicable else None

    @cached_property
    def normalised(self) -> tuple[float | None, float | None]:
        """Meta-Album's score in percent, 0 at chance whatever the ways, and its interval over episodes."""
        if not (self.applicable and self.draws):
            return None, None
        chance = 1 / self.draws.ways
        scores = (self.draws.mean_recalls(self.hits, self.scored) - 100 * chance) / (1 - chance)
        return float(scores.mean()), episode_interval(scores)

    def interval(self, scope: str) -> float | None:
        """The 95% half-width in that scope. Like `ci95`, it leaves out the variation between training runs."""
        if scope == EPISODES or self.ci95 is None:
            return self.ci95
        return interval(self._variances, scope) if self._variances else self.own_intervals.get(scope)

    def spread(self, scope: str) -> Difference:
        """The accuracy with the parts of that interval, which a mean over datasets adds up."""
        found = difference(self.scores.mean(axis=0, keepdims=True), np.zeros_like(self.scores[:1]))
        if scope == EPISODES or not found.parts:
            return found
        return found.over(scope, self._variances) if self._variances else Difference(found.mean, ())

    @property
    def own_intervals(self) -> dict[str, float | None]:
        """What a single result on listed episodes records, for when it is copied without its side file."""
        sampling = self.runs[0].sampling
        return sampling.intervals if sampling and len(self.runs) == 1 else {}

    @cached_property
    def _variances(self) -> Variances | None:
        return variances(self.draws, self.hits, self.scored) if self.draws else None

    @property
    def std(self) -> float | None:
        """Equal scores must not differ by rounding."""
        return round(float(self.scores.mean(axis=1).std(ddof=1)), 9) if len(self.runs) > 1 and self.applicable else None

    @property
    def precision(self) -> str:
        """Mixed if it was scored so, or if its checkpoint was trained so."""
        trained = [(run.provenance.get("training") or {}).get("precision") for run in self.runs]
        return MIXED_PRECISION if MIXED_PRECISION in trained else self.model.precision

    @cached_property
    def age(self) -> tuple[str, int]:
        """Greater for a newer cell. A copy changes a file's time, so that only decides within one second."""
        dates = [(str(run.provenance.get("created", "")), run.file) for run in self.runs]
        marks = [file.with_suffix(ASKED) for _, file in dates if file]
        dates += [(mark.read_text(encoding="ascii", errors="replace"), mark) for mark in marks if mark.exists()]
        return max((date, file.stat().st_mtime_ns if file else 0) for date, file in dates)

    def row(self) -> dict[str, Any]:
        """The columns of `fsbench table --format csv`. Outside scripts rely on these names."""
        model, test, first = self.model, self.test, self.runs[0]
        normalisation = first.provenance.get("preprocessing") or {}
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
            "ci95_images": self.interval(IMAGES),
            "ci95_classes": self.interval(CLASSES),
            "preprocess": model.preprocess if model.image_size else "",
            "pixel_mean": ",".join(map(str, normalisation.get("mean") or ())),
            "pixel_std": ",".join(map(str, normalisation.get("std") or ())),
            "weights_key": model.weights_key,
            "normalised_accuracy": self.normalised[0],
            "normalised_ci95": self.normalised[1],
            "redraws": test.redraws,
            "centred_on": model.centred_on,
            "reads_class_names": model.reads_class_names,
            "grid": model.grid,
            "labels_seen": first.labels_seen,
            "imported": model.is_imported,
        }


def _draws_of(result: Result) -> Draws | None:
    assert result.sampling and result.predictions
    try:
        if result.sampling.listed_images:
            draws = read_listed(result)
        else:
            draws = redraw(result.sampling, result.test.sampler, result.test.episodes)
        if draws and (draws.checksum, len(draws.query)) != (result.sampling.checksum, result.total):
            raise ValueError("its episodes cannot be drawn again as they were")
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise error if isinstance(error, InputError) else damaged(result.file, error) from error
    return draws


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
        earlier = runs.setdefault(result.seed, result)
        if earlier is not result and not earlier.answers_as(result):
            raise InputError(
                f"Two files hold different predictions for {result.model.method} on {result.test.dataset}, "
                f"{result.test.task}, seed {result.seed}, under the same conditions. Keep one"
                + (f" of {earlier.file} and {result.file}." if earlier.file and result.file else ".")
            )
        runs[result.seed] = max(earlier, result, key=lambda run: bool(run.sampling))
    return [Cell(tuple(runs[seed] for seed in sorted(runs))) for runs in by_cell.values()]
