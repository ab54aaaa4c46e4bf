"""Which methods can take which trials."""

from collections.abc import Sequence
from math import inf

from fsbench.datasets.class_names import are_numbered
from fsbench.plan.model import Model
from fsbench.plan.trials import Trial
from fsbench.results.record import AZS_2


def why_not_applicable(model: Model, trial: Trial) -> str | None:
    """Why the cell is not applicable, as a clause about the method."""
    unreadable = why_no_names(model, trial.split.data.class_names)
    return unreadable or _sampler_reason(model, trial) or _protocol_reason(model, trial)


def why_no_names(model: Model, class_names: Sequence[str]) -> str | None:
    if model.traits.needs_text_tower and not (model.backbone and model.backbone.load_text_tower):
        return "it needs a CLIP's text tower, such as that of --backbone open_clip:ViT-B-16-quickgelu/openai"
    if model.traits.reads_class_names and are_numbered(class_names):
        return f"it reads class names, and these classes are numbered, like '{min(class_names)}'"
    return None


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
