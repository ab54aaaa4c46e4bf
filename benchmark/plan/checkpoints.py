"""The model that a `--checkpoint` file stands for."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fsbench.core.errors import InputError
from fsbench.core.log import log_level, logger
from fsbench.datasets.entry import Kind
from fsbench.datasets.resizing import NATIVE
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.checkpoint import CheckpointInfo, ForeignLayout, read_info
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.api.weights import wrappers
from fsbench.methods.backbones.choice import Choice
from fsbench.methods.backbones.files import backbone_in_file
from fsbench.methods.backbones.networks import choose_network, whole
from fsbench.methods.backbones.objects import PRECOMPUTED
from fsbench.methods.backbones.sources import find_backbone
from fsbench.options.groups import ModelOptions
from fsbench.plan.model import Model


@runtime_checkable
class ReadsAuthorsCheckpoints(Protocol):
    """It may also have `networks_in(shapes)`, for the prefixes of the networks among which a file leaves a choice."""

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
    if not info:
        wrappers(path)  # an unreadable file has a message of its own
    try:
        if info:
            model = replace(_own(info, spec, options, ways, overrides), checkpoint_info=info)
        else:
            model = _foreign(path, spec, options, ways, kind, overrides)
    except InputError as error:
        raise checkpoint_error(path, error) from error
    return replace(model, checkpoint=path)


def _foreign(
    path: Path, spec: MethodSpec, options: ModelOptions, ways: int, kind: Kind, overrides: Mapping[str, Any]
) -> Model:
    """`--weights-key` is the checkpoint's, unless only a `--backbone` can use it."""
    method = spec.load()
    prefixes = getattr(method, "networks_in", whole) if issubclass(method, ReadsAuthorsCheckpoints) else whole
    key = options.weights_key if options.backbone is None or len(wrappers(path)) > 1 else None
    network = choose_network(path, key, prefixes) or choose_network(path, key)
    assert network
    rivals = tuple(set(prefixes(network.shapes)) - {network.prefix})
    shapes = {
        name: shape
        for name, shape in network.shapes.items()
        if name.startswith(network.prefix) or not name.startswith(rivals)
    }
    layout = method.authors_layout(shapes) if issubclass(method, ReadsAuthorsCheckpoints) else ForeignLayout()
    _check_ways(layout.ways, ways)
    options = replace(
        options,
        preset=options.preset or "paper",
        image_size=options.image_size or layout.image_size,
        preprocess=options.preprocess
        or (NATIVE if layout.is_native and not isinstance(options.backbone, Backbone) else None),
        weights_key=None if key else options.weights_key,
    )
    backbone = None
    if spec.frozen_backbone and options.backbone is None:
        if layout.backbone:
            logger.warning(
                f"{path} holds no extractor. Taking {layout.backbone}, as published; --backbone takes another."
            )
            options = replace(options, backbone=layout.backbone)
        elif layout.backbone_prefix:
            choice = replace(options.backbone_choice, weights_key=network.key)
            backbone = backbone_in_file(path, choice, within=layout.backbone_prefix)
            size, preprocess = options.image_size or backbone.image_size, options.preprocess or backbone.preprocess
            backbone = replace(backbone, image_size=size, preprocess=preprocess)
        else:
            raise InputError("it holds no feature extractor. Name the one it was trained with: --backbone NAME")
    values = {**layout.settings, **overrides}
    model = Model.resolve(spec, options, ways, kind, values, backbone, holds_backbone=layout.is_whole_model)
    return replace(model, checkpoint_layout=layout, checkpoint_network=network)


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

    spec = spec.variant(info.settings)
    settings = spec.settings(info.settings | dict(overrides))
    replaced, trained = dict(info.replaced), spec.to_json(spec.settings(info.settings))
    for key in overrides:
        if spec.to_json(settings)[key] != trained[key]:
            if key not in spec.test_settings or info.fixed_set:
                raise InputError(f"it was trained with {key}={trained[key]}, which --set cannot change")
            replaced[key] = trained[key]

    backbone = _frozen_backbone(info, options) if spec.frozen_backbone else None
    model = Model(spec, info.preset, settings, replaced, ways, info.image_size, backbone, (info.seed,))
    return replace(model, asked_preprocess=options.preprocess)


def _frozen_backbone(info: CheckpointInfo, options: ModelOptions) -> Backbone:
    if options.preprocess not in (None, info.preprocess):
        raise InputError(f"it was trained with --preprocess {info.preprocess}, not {options.preprocess}")
    named = info.backbone if options.backbone is None else options.backbone
    if named == PRECOMPUTED:
        raise InputError(f"it was trained on {PRECOMPUTED}, so it serves only a dataset of such features")
    choice = Choice(named, info.preprocess, options.weights_key or info.weights_key)
    try:
        # Release 1 took another network from some files, or another normalisation, and the weights are used to that.
        if not info.weights_key:  # that release stored none
            with suppress(InputError), log_level(logging.ERROR):
                backbone = find_backbone(replace(choice, as_release_1=True), info.preset, info.image_size)
                if backbone.digest == info.backbone_digest:
                    return backbone
        backbone = find_backbone(choice, info.preset, info.image_size)
    except InputError as error:
        raise InputError(f"it needs the backbone {info.backbone}; pass it with --backbone. {error}") from error
    if backbone.name == PRECOMPUTED and info.backbone != PRECOMPUTED:
        raise InputError(f"it was trained on {info.backbone}. If the features are from that, say so with --backbone")
    if backbone.digest != info.backbone_digest:
        stored, given = (f" ({key})" if key else "" for key in (info.weights_key, backbone.weights_key))
        raise InputError(
            f"it was trained on the features of {info.backbone}{stored}, and {backbone.name}{given} has other weights"
        )
    return backbone


def _check_ways(trained: int | None, asked: int) -> None:
    if trained not in (None, asked):
        raise InputError(f"it is a {trained}-way model, but --ways is {asked}. Use --ways {trained}")
