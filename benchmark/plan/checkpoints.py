"""The model that a `--checkpoint` file stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fsbench.core.errors import InputError
from fsbench.datasets.entry import Kind
from fsbench.methods.api.checkpoint import CheckpointInfo, ForeignLayout, read_info
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.weights import weight_shapes
from fsbench.methods.backbones.files import backbone_in_file
from fsbench.methods.backbones.sources import find_backbone
from fsbench.options.groups import ModelOptions
from fsbench.plan.model import Model


@runtime_checkable
class ReadsAuthorsCheckpoints(Protocol):
    @classmethod
    def authors_layout(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        """How to read a state dict with these keys and shapes. Raises InputError if it is not the method's."""


def model_from_checkpoint(
    path: Path, spec: MethodSpec, options: ModelOptions, ways: int, kind: Kind, overrides: Mapping[str, Any]
) -> Model:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist.")
    if not spec.stores:
        raise InputError(f"{spec.name} has no weights to load. For a feature extractor, use --backbone.")
    if options.train_on or len(options.seeds) > 1:
        raise InputError("--checkpoint is one trained model, so it goes with neither --train-on nor several --seeds.")
    info = read_info(path)
    shapes = {} if info else weight_shapes(path)
    try:
        if info:
            return replace(_own(info, spec, options, ways, overrides), checkpoint=path, checkpoint_info=info)
        method = spec.load()
        layout = method.authors_layout(shapes) if issubclass(method, ReadsAuthorsCheckpoints) else ForeignLayout()
        _check_ways(layout.ways, ways)
        backbone = None
        if spec.frozen_backbone and not options.backbone:
            if not layout.backbone_prefix:
                raise InputError("it holds no feature extractor. Name the one it was trained with: --backbone NAME")
            backbone = backbone_in_file(path, within=layout.backbone_prefix)
            backbone = replace(backbone, image_size=options.image_size or backbone.image_size)
        options = replace(options, preset=options.preset or "paper", image_size=options.image_size or layout.image_size)
        values = {**layout.settings, **overrides}
        model = Model.resolve(spec, options, ways, kind, values, backbone, holds_backbone=layout.is_whole_model)
        return replace(model, checkpoint=path, checkpoint_layout=layout)
    except InputError as error:
        raise checkpoint_error(path, error) from error


def checkpoint_error(path: Path, cause: object) -> InputError:
    return InputError(f"Cannot use the checkpoint {path}: {str(cause).removesuffix('.')}.")


def _own(
    info: CheckpointInfo, spec: MethodSpec, options: ModelOptions, ways: int, overrides: Mapping[str, Any]
) -> Model:
    if info.method != spec.name:
        raise InputError(f"it is a {info.method} model, not {spec.name}")
    _check_ways(info.ways, ways)
    for option, given, stored in (
        ("--preset", options.preset, info.preset),
        ("--image-size", options.image_size, info.image_size),
        ("--seeds", options.seeds[0] if options.seeds else None, info.seed),
    ):
        if given not in (None, stored):
            raise InputError(f"it was trained with {option} {stored}, not {given}")

    settings = spec.settings(info.settings | dict(overrides))
    replaced, trained = dict(info.replaced), spec.to_json(spec.settings(info.settings))
    for key in overrides:
        if spec.to_json(settings)[key] != trained[key]:
            if key not in spec.test_settings or info.fixed_set:
                raise InputError(f"it was trained with {key}={trained[key]}, which --set cannot change")
            replaced[key] = trained[key]

    backbone = None
    if spec.frozen_backbone:
        try:
            backbone = find_backbone(options.backbone or info.backbone, info.preset, info.image_size)
        except InputError as error:
            raise InputError(f"it needs the backbone {info.backbone}; pass it with --backbone. {error}") from error
        if backbone.digest != info.backbone_digest:
            raise InputError(
                f"it was trained on the features of {info.backbone}, and {backbone.name} has other weights"
            )
    return Model(spec, info.preset, settings, replaced, ways, info.image_size, backbone, (info.seed,))


def _check_ways(trained: int | None, asked: int) -> None:
    if trained not in (None, asked):
        raise InputError(f"it is a {trained}-way model, but --ways is {asked}. Use --ways {trained}")
