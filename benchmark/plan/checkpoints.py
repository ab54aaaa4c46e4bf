"""The recipe that a `--checkpoint` file stands for."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.datasets.entry import Kind
from fsbench.methods.backbones.finding import backbone_in_file, find_backbone
from fsbench.methods.base import ForeignLayout
from fsbench.methods.checkpoint import CheckpointInfo, read_info
from fsbench.methods.configuration import Configuration
from fsbench.methods.registry import NamedMethod
from fsbench.methods.settings import make_settings, settings_to_json
from fsbench.methods.weights import weight_shapes
from fsbench.options.groups import Options
from fsbench.plan.recipe import GivenCheckpoint, Recipe, configure


def recipe_from_checkpoint(
    path: Path, method: NamedMethod, options: Options, kind: Kind, overrides: Mapping[str, Any]
) -> Recipe:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist.")
    if not method.cls._overrides("load_state_dict"):
        raise InputError(f"{method.name} has no weights to load. For a feature extractor, use --backbone.")
    if options.model.train_on or len(options.model.seeds or ()) > 1:
        raise InputError("--checkpoint is one trained model, so it goes with neither --train-on nor several --seeds.")
    info = read_info(path)
    shapes = None if info else weight_shapes(path)
    try:
        if info:
            return _own(path, info, method, options, overrides)
        layout = method.cls._describe_foreign(shapes or {}) or ForeignLayout()
        return _foreign(path, layout, method, options, kind, overrides)
    except InputError as error:
        raise checkpoint_error(path, error) from error


def checkpoint_error(path: Path, cause: InputError) -> InputError:
    return InputError(f"Cannot use the checkpoint {path}: {str(cause).removesuffix('.')}.")


def _own(
    path: Path, info: CheckpointInfo, method: NamedMethod, options: Options, overrides: Mapping[str, Any]
) -> Recipe:
    if info.method != method.name:
        raise InputError(f"it is a {info.method} model, not {method.name}")
    _check_ways(info.ways, options.episodes.model_ways)
    for option, given, stored in (
        ("--preset", options.model.preset, info.preset),
        ("--image-size", options.model.image_size, info.image_size),
        ("--seeds", options.model.seeds and options.model.seeds[0], info.seed),
    ):
        if given not in (None, stored):
            raise InputError(f"it was trained with {option} {stored}, not {given}")

    settings = make_settings(method.cls, method.name, info.settings | dict(overrides))
    replaced = dict(info.replaced)
    for key in overrides:
        if settings_to_json(settings)[key] != info.settings.get(key):
            if key not in method.cls.test_settings or info.fixed_set:
                raise InputError(f"it was trained with {key}={info.settings.get(key)}, which --set cannot change")
            replaced[key] = info.settings.get(key)

    backbone = None
    if method.cls.frozen_backbone:
        try:
            backbone = find_backbone(options.model.backbone or info.backbone, info.preset, info.image_size)
        except InputError as error:
            raise InputError(f"it needs the backbone {info.backbone}; pass it with --backbone. {error}") from error
        if backbone.digest != info.backbone_digest:
            raise InputError(
                f"it was trained on the features of {info.backbone}, and {backbone.name} has other weights"
            )
    configuration = Configuration(
        method, info.preset, settings, info.image_size, options.episodes.model_ways, backbone, replaced
    )
    return Recipe(configuration, (info.seed,), checkpoint=GivenCheckpoint(path, info=info))


def _foreign(
    path: Path, layout: ForeignLayout, method: NamedMethod, options: Options, kind: Kind, overrides: Mapping[str, Any]
) -> Recipe:
    _check_ways(layout.ways, options.episodes.model_ways)
    backbone = None
    if method.cls.frozen_backbone and not options.model.backbone:
        if not layout.backbone_prefix:
            raise InputError("it holds no feature extractor. Name the one it was trained with: --backbone NAME")
        backbone = backbone_in_file(path, within=layout.backbone_prefix)
        backbone = replace(backbone, image_size=options.model.image_size or backbone.image_size)
    options = options.changed(image_size=options.model.image_size or layout.image_size)
    values = {**layout.settings, **overrides}
    configuration = configure(
        method, options, options.model.preset or "paper", kind, values, backbone, holds_backbone=layout.is_whole_model
    )
    return Recipe(configuration, options.model.seeds or (0,), checkpoint=GivenCheckpoint(path, layout=layout))


def _check_ways(trained: int | None, asked: int) -> None:
    if trained not in (None, asked):
        raise InputError(f"it is a {trained}-way model, but --ways is {asked}. Use --ways {trained}")
