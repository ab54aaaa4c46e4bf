"""From a classifier's model to what its file says of it, and back."""

import hashlib
from pathlib import Path
from typing import Any

from fsbench.core.cache import cache_path
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path
from fsbench.core.log import warning_once
from fsbench.methods.api import registry
from fsbench.methods.api.spec import MethodSpec
from fsbench.options.groups import ModelOptions, Options
from fsbench.plan.checkpoints import model_from_checkpoint
from fsbench.plan.model import Model
from fsbench.plan.planning import one_method
from fsbench.prediction.storage import Recipe

_MODULE = "a torch.nn.Module"


def require_saveable(model: Model) -> None:
    if model.spec.trains and not model.spec.stores:
        raise InputError(f"{model.name} has no state_dict, so what it learns cannot be saved.")


def recipe_of(model: Model, options: ModelOptions) -> Recipe:
    """Defaults are spelled out, in case they change. A checkpoint of fsbench's has its own."""
    spec, backbone, has_weights = model.spec, model.backbone, bool(model.training or model.checkpoint)
    is_own = has_weights and not model.checkpoint_layout
    named = options.backbone if options.backbone is not None or has_weights else backbone and backbone.name
    return Recipe(
        method=spec.name,
        method_version=spec.version,
        origin="" if spec.name in registry.method_names() else str(getattr(spec.origin, "__qualname__", spec.origin)),
        preset=model.preset,
        settings={key: value for key, value in model.values.items() if not is_own or key in spec.test_settings},
        seed=model.seeds[0],
        backbone=None if named is None else _absolute(named) if isinstance(named, str) else _MODULE,
        backbone_digest=backbone.features_key if backbone and spec.frozen_backbone else "",
        weights_key=options.weights_key,
        preprocess=options.preprocess or (None if has_weights or not backbone else backbone.preprocess),
        image_size=options.image_size or (None if has_weights else model.image_size),
    )


@warning_once()
def model_of(recipe: Recipe, ways: int, weights: bytes | None, method: Any, backbone: Any) -> Model:
    """`method` and `backbone` are the user's, where the file cannot or must not find them itself."""
    spec = _method(recipe, method)
    if backbone is None and recipe.backbone == _MODULE:
        raise InputError(f"its backbone is {_MODULE}. Pass that again as `backbone`")
    chosen = {key: getattr(recipe, key) for key in ("preset", "weights_key", "preprocess", "image_size")}
    options = Options.parse(
        backbone=recipe.backbone if backbone is None else backbone, seeds=recipe.seed, **chosen
    ).model
    try:
        if weights is None:
            model = Model.resolve(spec, options, ways, "photos", recipe.settings)
        else:
            model = model_from_checkpoint(_as_file(weights), spec, options, ways, "photos", recipe.settings)
    except InputError as error:
        moved = " If its backbone has moved, name it with --backbone" if recipe.backbone and backbone is None else ""
        raise InputError(f"{error}{moved}") from error
    if recipe.backbone_digest and model.backbone and model.backbone.features_key != recipe.backbone_digest:
        raise InputError(
            f"{model.backbone.name} is not the backbone that embedded its examples. Name that with --backbone"
        )
    return model


def _method(recipe: Recipe, given: Any) -> MethodSpec:
    if given is None and recipe.method not in registry.method_names():
        # A file that is passed around as data must not choose what code is run.
        raise InputError(f"its method, {recipe.origin or recipe.method}, is not built in. Name it again with --method")
    spec = registry.find(recipe.method) if given is None else one_method([given])
    if spec.name != recipe.method:
        raise InputError(f"its method is {recipe.method}, not {spec.name}")
    return spec


def _absolute(backbone: str) -> str:
    """A local file, alone or as ARCHITECTURE:FILE, is found from any folder."""
    for architecture, name in (("", backbone), backbone.partition(":")[::2]):
        if name and Path(name).expanduser().exists():
            return f"{architecture and f'{architecture}:'}{Path(name).expanduser().absolute()}"
    return backbone


def _as_file(weights: bytes) -> Path:
    path = cache_path("checkpoints", f"{hashlib.sha256(weights).hexdigest()[:32]}.weights")
    if not path.is_file() or path.read_bytes() != weights:
        with atomic_path(path) as partial:
            partial.write_bytes(weights)
    return path
