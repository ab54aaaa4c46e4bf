"""A job: the unit of work. It is one model, with one training seed, on one trial, and gives one result file."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fsbench.core.device import FULL_PRECISION
from fsbench.datasets.loading import Library
from fsbench.options.groups import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.plan.trials import Trial
from fsbench.results.record import FORMAT_VERSION, ModelInfo, Result
from fsbench.results.store import ResultStore, read_result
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
        """Its result file. A bfloat16 result that release 1 stored under float32's name is renamed first."""
        model, test = self.describe_model(), self.trial.describe()
        store = ResultStore(self.options.execution.results)
        store.rename_if_mixed(store.path(replace(model, precision=FULL_PRECISION), test, self.seed))
        return store.path(model, test, self.seed)

    def stored(self) -> Result | None:
        return read_result(self.path) if self.path.exists() else None

    @property
    def is_due(self) -> bool:
        """Whether it has no result yet, or one that `--rescore` replaces."""
        stored = self.stored() if self.options.execution.rescore else None
        return not self.path.exists() or bool(
            stored and (stored.version < FORMAT_VERSION or self.skipped_check(stored))
        )

    def skipped_check(self, result: Result) -> bool:
        """Release 1 scored outside methods without a spot check."""
        return bool(self.model.spec.origin and result.predictions) and "spot_check" not in result.provenance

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
