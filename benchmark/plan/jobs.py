"""A job: the unit of work. It is one model, with one training seed, on one trial, and gives one result file."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fsbench.core.device import FULL_PRECISION
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.loading import Library
from fsbench.options.groups import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.plan.trials import Trial
from fsbench.results.record import FORMAT_VERSION, ModelInfo, Result
from fsbench.results.store import ResultStore, holds_mixed, read_result
from fsbench.results.tuning import Tuning


@dataclass(frozen=True, eq=False)
class Job:
    model: Model
    seed: int
    trial: Trial
    options: Options  # of the run that planned it
    tuning: Tuning | None = None  # if `tune` chose its settings

    def describe_model(self) -> ModelInfo:
        described = self.model.describe(self.trial.split)
        return self.tuning.mark(described) if self.tuning else described

    @cached_property
    def path(self) -> Path:
        return self._path_in(self.model.precision)

    @cached_property
    def _float32_path(self) -> Path:
        return self.path if self.model.precision == FULL_PRECISION else self._path_in(FULL_PRECISION)

    def _path_in(self, precision: str) -> Path:
        model = replace(self.describe_model(), precision=precision)
        return ResultStore(self.options.execution.results).path(model, self.trial.describe(), self.seed)

    def free_path(self) -> None:
        """Before a run. A dry run leaves files where they are."""
        if holds_mixed(self._float32_path):
            ResultStore(self.options.execution.results).rename_mixed(self._float32_path)

    @property
    def _stored_at(self) -> Path | None:
        if not holds_mixed(self._float32_path):
            return self.path if self.path.exists() else None
        return None if self.path == self._float32_path else self.path if self.path.exists() else self._float32_path

    def stored(self) -> Result | None:
        return read_result(path) if (path := self._stored_at) else None

    @property
    def is_due(self) -> bool:
        """Whether it has no result yet, or one that `--rescore` replaces."""
        stored = self.stored() if self.options.execution.rescore else None
        return not self._stored_at or bool(stored and stored.version < FORMAT_VERSION)

    @property
    def fixed(self) -> FixedSet | None:
        """The trial's fixed set, if the model adapts to one."""
        return self.trial.fixed if self.model.traits.adapts else None

    @property
    def why_not_applicable(self) -> str | None:
        return why_not_applicable(self.model, self.trial)

    @property
    def checkpoint(self) -> Path | None:
        """Where the cache keeps the model that has to be trained for it, if there is one to keep."""
        is_kept = self.model.training and self.model.spec.stores
        return self.model.cached_checkpoint(self.seed) if is_kept and not self.why_not_applicable else None

    @property
    def model_label(self) -> str:
        return f"{self.model.name} ({', '.join([*self.model.named_values, f'seed {self.seed}'])})"

    @property
    def label(self) -> str:
        test = self.trial.describe()
        return f"{self.model_label} on {test.dataset} {test.task}" + (f" {test.protocol}" if self.trial.fixed else "")


def plan_jobs(options: Options, library: Library | None = None, *, refuse_empty: bool = True) -> list[Job]:
    """Jobs of one model lie together, so that it is loaded once."""
    models, trials = plan_run(options, library, refuse_empty=refuse_empty)
    options = options.with_precision()
    return [Job(model, seed, trial, options) for model in models for seed in model.seeds for trial in trials]
