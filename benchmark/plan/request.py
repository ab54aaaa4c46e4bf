"""The keywords of `fsbench.run` that give one cell again. Results record them for `fsbench check`."""

import os
from typing import Any

from fsbench.datasets.resizing import NATIVE
from fsbench.methods.backbones.objects import PRECOMPUTED
from fsbench.methods.backbones.pretraining import ROLE
from fsbench.options.groups import Options, keywords_of
from fsbench.plan.model import Model
from fsbench.plan.training_data import TRAINING_ROLE
from fsbench.plan.trials import Trial


def request_for(model: Model, trial: Trial, options: Options) -> dict[str, Any] | None:
    """Paths are as they were typed. None if a Python object was among the input."""
    roles = model.declarations.roles_in(model.known_lineage()) if model.declarations.by_role else []
    training = model.training.datasets if model.training else model.centring.named if model.centring else ()
    keywords = keywords_of(options.data) | keywords_of(options.episodes) | keywords_of(options.model)
    # These are left out, or narrowed from the whole run to this cell.
    keywords |= dict.fromkeys(["data", "seeds", "no_control", "ways", "shots", "queries", "episodes"])
    keywords |= {
        "method": model.spec.origin or model.name,
        "dataset": [trial.dataset.spec],
        "train_on": [dataset.spec for dataset in training],
        "preset": model.preset,
        "set": {key: model.values[key] for key in model.replaced},
        "checkpoint": model.checkpoint,
        "precision": model.precision,
        "backbone": options.model.backbone if model.backbone else None,
        "weights_key": options.model.weights_key if model.backbone or model.checkpoint else None,
        "backbone_trained_on": options.model.backbone_trained_on if ROLE in roles else None,
        "checkpoint_trained_on": options.model.checkpoint_trained_on if TRAINING_ROLE in roles else None,
    }
    if not options.episodes.episodes_from:
        keywords |= {key: value for key, value in vars(trial.episodes.sampler).items() if key in keywords}
        keywords["episodes"] = trial.episodes.count
    # A control follows another method's backbone, not its own preset's.
    if model.is_control and model.backbone and model.backbone.name != PRECOMPUTED:
        keywords["backbone"] = model.backbone.name if options.model.backbone is None else options.model.backbone
        keywords |= {"image_size": model.image_size, "weights_key": model.backbone.weights_key or None}
        keywords["preprocess"] = options.model.preprocess or (NATIVE if model.preprocess == NATIVE else None)
    # All of the run's protocols and fixed sets stay, because together they decide which queries are scored.
    keywords["fixed_from"] = options.episodes.fixed_from or [dataset.spec for dataset in trial.sources]
    if keywords["fixed_from"] or options.episodes.fixed_size or options.episodes.fixed_seeds:
        sizes, seeds = zip(*options.episodes.fixed_draws, strict=True)  # spelled out, in case a default changes
        keywords |= {"fixed_size": sizes[0], "fixed_seeds": seeds}
    keywords["skip_unreadable"] = options.data.skip_unreadable or None
    if not any(dataset.class_split for dataset in (trial.dataset, *training, *trial.sources)):
        keywords |= dict.fromkeys(["class_split", "class_split_seed"])
    keywords |= dict.fromkeys(options.data.hints.given())
    for dataset in (trial.dataset, *training, *trial.sources):
        tables = tuple(dict.fromkeys([*(keywords["labels"] or ()), *dataset.hints.get("labels", ())]))
        keywords |= dataset.hints | {"labels": tables}
    try:
        return {key: _plain(value) for key, value in keywords.items() if value not in (None, (), [], {})}
    except TypeError:
        return None


def _plain(value: Any) -> Any:
    """Raises TypeError for a dataset that is a Python object."""
    if isinstance(value, list | tuple):
        return [item if isinstance(item, int | float) else os.fspath(item) for item in value]
    return value if isinstance(value, int | float | dict) else os.fspath(value)
