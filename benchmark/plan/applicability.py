"""Which methods can take which trials."""

from math import inf

from fsbench.datasets.episodes import Listed
from fsbench.datasets.sampler import MetaDatasetSampler
from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial
from fsbench.results.record import AZS_2


def obstacle(recipe: Recipe, trial: Trial) -> str | None:
    """Why the cell is not applicable, as a clause about the method."""
    return _sampler_obstacle(recipe, trial) or _protocol_obstacle(recipe, trial)


def _sampler_obstacle(recipe: Recipe, trial: Trial) -> str | None:
    cls, sampler = recipe.configuration.method.cls, trial.episodes.sampler
    if isinstance(sampler, Listed):
        ways, shots, _ = sampler.shape
        if cls.fixed_ways and len(ways) > 1:
            return "a trained model serves a fixed number of ways, and the episode file varies them"
        if max(ways) > (cls.max_ways or inf) or min(shots) < cls.min_shots or max(shots) > (cls.max_shots or inf):
            return "the episode file is beyond its limits on ways or shots"
    if not isinstance(sampler, MetaDatasetSampler):
        return None
    if cls.fixed_ways:
        return "a trained model serves a fixed number of ways, and the meta-dataset sampler varies them"
    if cls.max_ways is not None and cls.max_ways < sampler.max_ways:
        return f"it takes at most {cls.max_ways} ways, and --max-ways is {sampler.max_ways}"
    if cls.min_shots > 1 or cls.max_shots is not None:
        return "it limits the shots, and the meta-dataset sampler varies them"
    return None


def _protocol_obstacle(recipe: Recipe, trial: Trial) -> str | None:
    configuration, fixed, built_in = recipe.configuration, trial.fixed, recipe.built_in_set
    if built_in:
        if trial.protocol == AZS_2 and fixed and fixed.info == built_in:
            return None
        return f"it is stripped, and serves only {AZS_2} with its own fixed set, from {built_in.source}"
    if fixed is None:
        return None
    if configuration.adapts and not fixed.is_at_hand:
        return "the stripped model's fixed images are not at hand; name their source with --fixed-from"
    reason = configuration.method.cls._why_no_fixed_set(configuration.settings)
    return reason and f"{reason}, so a fixed set cannot drive it"
