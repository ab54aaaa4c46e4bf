"""Which methods can take which sets of episodes."""

from collections.abc import Sequence
from math import inf

from fsbench.config import AZS_2
from fsbench.core.errors import InputError
from fsbench.datasets.class_names import are_numbered, words_of_classes
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model


def why_not_applicable(model: Model, episode_set: EpisodeSet) -> str | None:
    """Why the cell is not applicable, as a clause about the method."""
    unreadable = why_no_names(model, words_of_classes(episode_set.split.data))
    return unreadable or _sampler_reason(model, episode_set) or _protocol_reason(model, episode_set)


def why_no_names(model: Model, class_names: Sequence[str]) -> str | None:
    if model.traits.needs_text_tower and not (model.backbone and model.backbone.load_text_tower):
        return "it needs a CLIP's text tower, such as that of --backbone open_clip:ViT-B-16-quickgelu/openai"
    if model.traits.reads_class_names and are_numbered(class_names):
        return f"it reads class names, and these classes are numbered, like '{min(class_names)}'"
    return None


def _sampler_reason(model: Model, episode_set: EpisodeSet) -> str | None:
    spec, sampler = model.spec, episode_set.episodes.sampler
    shape = sampler.shape
    if spec.declared.fixed_ways and not shape.ways:
        return f"a trained model serves a fixed number of ways, and {sampler.title} varies them"
    if spec.declared.fixed_ways and shape.ways != model.ways:
        return f"it is built for the first dataset's {model.ways} ways; give this dataset a run of its own"
    if shape.most_ways > (spec.declared.max_ways or inf):
        return f"it takes at most {spec.declared.max_ways} ways, and {sampler.title} has up to {shape.most_ways}"
    if shape.fewest_shots < spec.declared.min_shots or shape.most_shots > (spec.declared.max_shots or inf):
        return f"it limits the shots, and {sampler.title} has from {shape.fewest_shots} to {shape.most_shots}"
    if model.traits.views and episode_set.dataset.feature_width:
        return "its views need images, and the dataset holds features; add --set views=0"
    rows, most = (shape.ways or 0) * shape.fewest_shots * max(1, model.traits.views), model.traits.most_support_rows
    if rows > (most or inf):
        return f"it takes at most {most:,} support images or views of them, and this has {rows:,}"
    if model.traits.why_not_one_shot and shape.fewest_shots == 1:
        is_one_shot = any(batch.support.shape[1] == batch.ways for batch in episode_set.episodes.batches())
        return model.traits.why_not_one_shot if is_one_shot else None
    return None


def _protocol_reason(model: Model, episode_set: EpisodeSet) -> str | None:
    traits, fixed, built_in = model.traits, episode_set.fixed, model.built_in_set
    if built_in:
        if episode_set.protocol == AZS_2 and fixed and fixed.info == built_in:
            return None
        return f"it is stripped, and serves only {AZS_2} with its own fixed set, from {built_in.source}"
    if fixed is None:
        return None
    if traits.adapts and not fixed.is_at_hand:
        return "the stripped model's fixed images are not at hand; name their source with --fixed-from"
    return f"{traits.why_no_fixed_set}, so a fixed set cannot drive it" if traits.why_no_fixed_set else None


def require_applicable(cells: Sequence[tuple[Model, EpisodeSet]]) -> None:
    if all(why_not_applicable(*cell) for cell in cells):
        firsts = {model.name: (model, episode_set) for model, episode_set in reversed(cells)}
        reasons = [
            f"{name}: {why_not_applicable(*firsts[name])}" for name in dict.fromkeys(one.name for one, _ in cells)
        ]
        raise InputError(f"No cell is applicable. {'; '.join(reasons)}. Change the method, or what it is given.")
