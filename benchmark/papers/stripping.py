"""`fsbench strip`: storing a model with one adaptation in place of the parts that make it."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fsbench.core.cache import cache_root
from fsbench.core.device import select_device
from fsbench.core.errors import InputError
from fsbench.core.files import require_free, require_writable
from fsbench.datasets.fixed_set import FixedSet
from fsbench.evaluate import adapt_to
from fsbench.loaded import LoadedModel
from fsbench.options import Options
from fsbench.plan.episodes import draw_fixed_sets
from fsbench.plan.model import UNDECLARED, Model
from fsbench.plan.planning import fixed_sources, plan_training
from fsbench.storage.checkpoints import TrainingReport, read_header, write_checkpoint
from fsbench.training import describe_checkpoint, load


@runtime_checkable
class Strippable(Protocol):
    def strip_to(self, state: Any) -> None:
        """Build in the state from `adapt`, and drop the parts that made it."""


def why_not_strippable(model: Model) -> str | None:
    if model.built_in_set:
        return "it is stripped already"
    if not (issubclass(model.spec.load(), Strippable) and model.traits.adapts):
        return "it has no FiLM generators that read a set; use cnaps or cnap-cmf, with FiLM on"
    return model.traits.why_no_fixed_set or None


def stripped(whole: LoadedModel, fixed: FixedSet) -> LoadedModel:
    """`whole` stays as it is."""
    method: Any = copy.copy(whole.method)
    with whole.model.running():
        method.strip_to(adapt_to(whole, fixed))
    info = read_header(whole.file) if whole.file else None
    info = info or describe_checkpoint(whole.model, whole.seed, TrainingReport(0, "", selected_on=UNDECLARED))
    model = replace(whole.model, checkpoint_header=replace(info, fixed_set=fixed.info))
    return replace(whole, model=model, method=method, weights=None)


def strip(options: Options, output: Path, overwrite: bool) -> None:
    require_writable(cache_root(), "FSBENCH_CACHE")
    loader = options.loader()
    model = plan_training(options, loader)
    if reason := why_not_strippable(model):
        raise InputError(f"{model.name} cannot be stripped: {reason}.")
    fixed, *others = draw_fixed_sets(
        fixed_sources([model], loader.open(options.dataset[0]), loader, options), options.fixed_draws, loader
    )
    if others:
        raise InputError("A stripped model has one fixed set, so --fixed-from takes one name.")
    require_free(output, overwrite)
    result = stripped(load(model, model.seeds[0], select_device(options.device)), fixed)
    assert result.model.checkpoint_header is not None
    write_checkpoint(output, result.method.state_dict() or {}, result.model.checkpoint_header)
