"""Which methods can take which trials."""

from math import inf

from fsbench.plan.model import Model
from fsbench.plan.trials import Trial
from fsbench.results.record import AZS_2


def why_not_applicable(model: Model, trial: Trial) -> str | None:
    """Why the cell is not applicable, as a clause about the method."""
    return _sampler_reason(model, trial) or _protocol_reason(model, trial)


def _sampler_reason(model: Model, trial: Trial) -> str | None:
    spec, sampler = model.spec, trial.episodes.sampler
    shape = sampler.shape
    if spec.fixed_ways and not shape.ways:
        return f"a trained model serves a fixed number of ways, and {sampler.title} varies them"
    if shape.most_ways > (spec.max_ways or inf):
        return f"it takes at most {spec.max_ways} ways, and {sampler.title} has up to {shape.most_ways}"
    if shape.fewest_shots < spec.min_shots or shape.most_shots > (spec.max_shots or inf):
        return f"it limits the shots, and {sampler.title} has from {shape.fewest_shots} to {shape.most_shots}"
    return None


def _protocol_reason(model: Model, trial: Trial) -> str | None:
    traits, fixed, built_in = model.traits, trial.fixed, model.built_in_set
    if built_in:
        if trial.protocol == AZS_2 and fixed and fixed.info == built_in:
            return None
        return f"it is stripped, and serves only {AZS_2} with its own fixed set, from {built_in.source}"
    if fixed is None:
        return None
    if traits.adapts and not fixed.is_at_hand:
        return "the stripped model's fixed images are not at hand; name their source with --fixed-from"
    return f"{traits.why_no_fixed_set}, so a fixed set cannot drive it" if traits.why_no_fixed_set else None
