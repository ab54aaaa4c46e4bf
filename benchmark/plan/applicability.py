"""Which methods can take which trials."""

from math import inf

from fsbench.plan.recipe import Recipe
from fsbench.plan.trials import Trial
from fsbench.results.record import AZS_2


def obstacle(recipe: Recipe, trial: Trial) -> str | None:
    """Why the cell is not applicable, as a clause about the method."""
    return _sampler_obstacle(recipe, trial) or _protocol_obstacle(recipe, trial)


def _sampler_obstacle(recipe: Recipe, trial: Trial) -> str | None:
    cls, sampler = recipe.configuration.method.cls, trial.episodes.sampler
    shape = sampler.shape
    if cls.fixed_ways and not shape.ways:
        return f"a trained model serves a fixed number of ways, and {sampler.title} varies them"
    if shape.most_ways > (cls.max_ways or inf):
        return f"it takes at most {cls.max_ways} ways, and {sampler.title} has up to {shape.most_ways}"
    if shape.fewest_shots < cls.min_shots or shape.most_shots > (cls.max_shots or inf):
        return f"it limits the shots, and {sampler.title} has from {shape.fewest_shots} to {shape.most_shots}"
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
