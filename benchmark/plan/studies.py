"""The jobs of all the points of a study."""

from collections.abc import Iterable, Sequence
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical
from fsbench.datasets.loading import Library
from fsbench.options.study import Study
from fsbench.plan.jobs import Job, plan_jobs
from fsbench.plan.model import Model
from fsbench.plan.planning import require_applicable


def plan_points(study: Study, library: Library) -> list[list[Job]]:
    """The jobs of each point. Points share the jobs of a method that their choices do not touch."""
    planned = []
    for point in study.points():
        try:
            planned.append(plan_jobs(point.options, library, refuse_empty=False))
        except InputError as error:
            if planned:  # what the first point meets may have nothing to do with its choices
                raise InputError(f"With {point.choices}: {error}") from error
            raise
    asked = [job for jobs in planned for job in jobs if not job.model.is_control]
    require_applicable([(job.model, job.trial) for job in asked])
    by_method = [[job.model for job in asked if job.model.name == name] for name in {job.model.name for job in asked}]
    varied = {canonical(key) for models in by_method for key in varied_settings(study, models)}
    for key, values in study.grid.items():
        if len(values) > 1 and canonical(key.rpartition(".")[2]) not in varied:
            raise InputError(f"--grid {key} changes nothing: its values are equal, or another --set or --grid wins.")
    return planned


def distinct(jobs: Iterable[Job]) -> list[Job]:
    firsts: dict[str, Job] = {}
    for job in jobs:
        firsts.setdefault(job.path.name, job)
    return list(firsts.values())


def varied_settings(study: Study, models: Sequence[Model]) -> dict[str, list[Any]]:
    """The values of each of the grid's settings that has several among one method's `models`."""
    keys = {canonical(key.rpartition(".")[2]) for key in study.grid}
    taken = {
        name: list({repr(model.values[name]): model.values[name] for model in models}.values())
        for name in models[0].values
        if canonical(name) in keys
    }
    return {name: values for name, values in taken.items() if len(values) > 1}
