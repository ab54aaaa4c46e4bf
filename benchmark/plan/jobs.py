"""A job: one model, with one training seed, on one trial. Each gives one result file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fsbench.datasets.loading import Library
from fsbench.options.groups import Options
from fsbench.plan.applicability import obstacle
from fsbench.plan.planning import plan_run
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial
from fsbench.results.record import Result
from fsbench.results.store import ResultStore, read_result


@dataclass(frozen=True, eq=False)
class Job:
    recipe: Recipe
    seed: int
    trial: Trial
    options: Options  # of the run that planned it

    @cached_property
    def path(self) -> Path:
        return ResultStore(self.options.execution.results).path(
            self.recipe.describe(), self.trial.describe(), self.seed
        )

    def stored(self) -> Result | None:
        return read_result(self.path) if self.path.exists() else None

    @property
    def obstacle(self) -> str | None:
        return obstacle(self.recipe, self.trial)

    @property
    def checkpoint(self) -> Path | None:
        """Where the cache keeps the model that has to be trained for it, if there is one to keep."""
        is_kept = self.recipe.training and self.recipe.configuration.method.cls._overrides("state_dict")
        return self.recipe.cached_checkpoint(self.seed) if is_kept and not self.obstacle else None

    @property
    def model_label(self) -> str:
        return f"{self.recipe.configuration.method.name} (seed {self.seed})"

    @property
    def label(self) -> str:
        test = self.trial.describe()
        return f"{self.model_label} on {test.dataset} {test.task}" + f" {test.protocol}" * bool(self.trial.fixed)


def plan_jobs(options: Options, library: Library | None = None) -> list[Job]:
    """Jobs of one model lie together, so that it is loaded once."""
    recipes, trials = plan_run(options, library)
    return [Job(recipe, seed, trial, options) for recipe in recipes for seed in recipe.seeds for trial in trials]
