"""From a user's choices, or from a stored record, to a model. A complete record gives the model that it describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fsbench.config import ModelChoices, ModelConfig
from fsbench.core.errors import InputError, no_effect
from fsbench.core.log import logger
from fsbench.datasets.catalogue import Kind
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.resizing import NATIVE, SQUASH, SQUASHING, Lookup
from fsbench.methods.api.backbone import Backbone, Normalisation, unknown_normalisation
from fsbench.methods.api.registry import MethodSpec
from fsbench.methods.api.settings import MethodSettings
from fsbench.methods.api.weights import ForeignLayout, wrappers
from fsbench.methods.backbones.files import backbone_in_file
from fsbench.methods.backbones.loading import WITH_GELU
from fsbench.methods.backbones.networks import Choice, choose_network, standing_alone, whole, why_unused
from fsbench.methods.backbones.objects import PRECOMPUTED, precomputed
from fsbench.methods.backbones.recorded import find_again
from fsbench.methods.backbones.sources import RESNET_18, as_chosen, find_backbone, settled
from fsbench.options import DEFAULT_PRESET
from fsbench.plan.model import Model
from fsbench.plan.training_data import Centring, Declarations, TrainingData
from fsbench.storage.checkpoints import CheckpointHeader, read_header


@runtime_checkable
class ReadsAuthorsCheckpoints(Protocol):
    """It may also have `networks_in(shapes)`, for the prefixes of the networks among which a file leaves a choice."""

    @classmethod
    def authors_layout(cls, shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
        """How to read a state dict with these keys and shapes. Raises InputError if it is not the method's."""


def open_model(
    spec: MethodSpec,
    asked: ModelChoices,
    ways: int,
    loader: DatasetLoader,
    tested: Sequence[Dataset] = (),
    seeds: tuple[int, ...] = (),
    backbone: Backbone | None = None,
) -> Model:
    """`tested` are the datasets that it will read. A control is given the `backbone` of its method."""
    named = [loader.open(source) for source in asked.sources.train_on]
    path = Path(asked.sources.checkpoint).expanduser() if asked.sources.checkpoint else None
    training = TrainingData.choose(named, named[0]) if spec.trains and not path else None
    kind = training.kind if training else tested[0].kind if tested else "photos"
    if asked.sources.backbone == PRECOMPUTED and tested and tested[0].feature_width:
        asked = _with_backbone(asked, precomputed(tested[0].feature_width))
    if path:
        model = _from_checkpoint(path, spec, asked, ways, kind, seeds)
    else:
        model = _resolved(spec, asked, ways, kind, seeds, backbone)
    if model.backbone and isinstance(model.backbone.resizing, Lookup):
        _require_own_paths(model, [*tested, *named])
    centring = None
    if model.traits.reads_training_mean:
        splits = TrainingData.choose(named, named[0]).splits if named else ()
        centring = Centring(tuple(named), splits) if named else Centring.on_their_own(tested)
    sources = model.asked.sources if training or centring else replace(model.asked.sources, train_on=())
    return replace(
        model,
        asked=replace(model.asked, sources=sources),
        training=training,
        centring=centring,
        declarations=Declarations.read(sources, loader),
    )


def _require_own_paths(model: Model, datasets: Sequence[Dataset]) -> None:
    """Of a model whose features are looked up by path."""
    assert model.backbone
    name, traits, seen = model.backbone.name, model.traits, dict[str, tuple[int, str]]()
    if not model.spec.declared.frozen_backbone or traits.views or (traits.makes_views and not model.checkpoint):
        remedy = " Add --set tasks=kmeans." if hasattr(model.settings, "tasks") else ""
        raise InputError(f"{name} holds features, and {model.name} must run its backbone on images.{remedy}")
    if model.image_size:
        raise no_effect("--image-size", f"on {name}, which holds features")
    for dataset in dict.fromkeys(datasets) if len(set(datasets)) > 1 else ():
        images = dataset.listing.images
        for path, content in zip(images.names(range(len(images))), images.ids.tolist(), strict=True):
            if (first := seen.setdefault(path, (content, dataset.name)))[0] != content:
                raise InputError(
                    f"{first[1]} and {dataset.name} both have an image '{path}', so {name} cannot serve both. Run "
                    "them apart, each with its own file."
                )


def _resolved(
    spec: MethodSpec,
    asked: ModelChoices,
    ways: int,
    kind: Kind,
    seeds: tuple[int, ...],
    backbone: Backbone | None,
    *,
    holds_backbone: bool = False,
) -> Model:
    """`kind` is the training data's. `holds_backbone` says that a checkpoint has the backbone's weights."""
    spec, preset = spec.variant(asked.settings), asked.preset or DEFAULT_PRESET
    values, preset_size = spec.preset_values(preset, kind)
    settings, image_size = spec.settings(values | asked.settings), asked.image_size or preset_size
    traits, is_frozen = spec.traits(settings, ways), spec.runs_on_backbone
    if traits.adapts_backbone and not holds_backbone:
        named = _with_backbone(asked, RESNET_18) if asked.sources.backbone is None else asked
        backbone = _backbone(named, preset, image_size)
        if backbone.native != SQUASHING:  # its checkpoints hold the backbone, and would not know the resizing
            backbone = replace(backbone, preprocess=SQUASH)
    elif backbone is None and traits.needs_backbone:
        backbone = _backbone(asked, preset, asked.image_size if is_frozen else None)
    if backbone and is_frozen:
        image_size = backbone.image_size
    if isinstance(settings, MethodSettings) and (derived := settings.derived(values, backbone)):
        values |= derived
        settings = spec.settings(values | asked.settings)
    chosen, unchanged = spec.to_json(settings), spec.to_json(spec.settings(values)) if asked.settings else {}
    changed = tuple(sorted(key for key, value in unchanged.items() if value != chosen[key]))
    at_test = {key: unchanged[key] for key in changed if key in spec.declared.test_settings}
    model = Model(spec, asked, preset, settings, changed, ways, image_size, backbone, seeds or (0,))
    return replace(model, training_settings=spec.settings(chosen | at_test)) if at_test else model


def _choice(asked: ModelChoices) -> Choice:
    revision = asked.backbone_revision if isinstance(asked, ModelConfig) else ""
    return Choice(asked.sources.backbone, asked.preprocess or None, asked.weights_key or None, _told(asked), revision)


def _told(asked: ModelChoices) -> Normalisation | None:
    return Normalisation(asked.pixel_mean, asked.pixel_std) if asked.pixel_mean else None


def _with_backbone(asked: ModelChoices, backbone: Any) -> ModelChoices:
    return replace(asked, sources=replace(asked.sources, backbone=backbone))


def _backbone(asked: ModelChoices, preset: str, image_size: int | None) -> Backbone:
    if isinstance(asked, ModelConfig) and asked.backbone_digest:
        return find_again(_choice(asked), preset, image_size, asked.backbone_digest)
    return find_backbone(_choice(asked), preset, image_size)


def _from_checkpoint(
    path: Path, spec: MethodSpec, asked: ModelChoices, ways: int, kind: Kind, seeds: tuple[int, ...]
) -> Model:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist.")
    if not spec.stores:
        raise InputError(f"{spec.name} has no weights to load. For a feature extractor, use --backbone.")
    if asked.sources.train_on or len(seeds) > 1:
        raise InputError("--checkpoint is one trained model, so it goes with neither --train-on nor several --seeds.")
    header = read_header(path)
    if not header:
        wrappers(path)  # an unreadable file has a message of its own
    try:
        return _own(header, spec, asked, ways, seeds) if header else _foreign(path, spec, asked, ways, kind, seeds)
    except InputError as error:
        raise checkpoint_error(path, error) from error


def checkpoint_error(path: Path, cause: object) -> InputError:
    return InputError(f"Cannot use the checkpoint {path}: {str(cause).removesuffix('.')}.")


def _own(header: CheckpointHeader, spec: MethodSpec, asked: ModelChoices, ways: int, seeds: tuple[int, ...]) -> Model:
    stored = header.model
    if stored.method != spec.name:
        raise InputError(f"it is a {stored.method} model, not {spec.name}")
    _check_ways(header.ways, ways)
    for option, given, own in (
        ("--preset", asked.preset or None, stored.preset),
        ("--image-size", asked.image_size or None, stored.image_size),
        ("--seeds", seeds[0] if seeds else None, header.seed),
    ):
        if given not in (None, own):
            raise InputError(f"it was trained with {option} {own}, not {given}")

    spec = spec.variant(stored.settings)
    settings, trained = spec.settings(stored.settings | asked.settings), spec.to_json(spec.settings(stored.settings))
    changed = [key for key, value in spec.to_json(settings).items() if key in asked.settings and value != trained[key]]
    for key in changed:
        if key not in spec.declared.test_settings or header.fixed_set:
            raise InputError(f"it was trained with {key}={trained[key]}, which --set cannot change")
    backbone = _frozen_backbone(header, asked) if spec.runs_on_backbone else None
    every = tuple(sorted({*stored.changed, *changed}))
    model = Model(spec, asked, stored.preset, settings, every, ways, stored.image_size, backbone, (header.seed,))
    return replace(model, checkpoint_header=header)


def _frozen_backbone(header: CheckpointHeader, asked: ModelChoices) -> Backbone:
    stored = header.model
    if asked.preprocess not in ("", stored.preprocess):
        raise InputError(f"it was trained with --preprocess {stored.preprocess}, not {asked.preprocess}")
    named = stored.backbone if asked.sources.backbone is None else asked.sources.backbone
    if named == PRECOMPUTED:
        raise InputError(f"it was trained on {PRECOMPUTED}, so it serves only a dataset of such features")
    choice = Choice(named, stored.preprocess, asked.weights_key or stored.weights_key, _told(stored))
    choice = replace(choice, revision=stored.backbone_revision)
    try:
        backbone = find_again(choice, stored.preset, stored.image_size, header.backbone_weights)
    except InputError as error:
        raise InputError(f"it needs the backbone {stored.backbone}; pass it with --backbone. {error}") from error
    if backbone.name == PRECOMPUTED and stored.backbone != PRECOMPUTED:
        raise InputError(f"it was trained on {stored.backbone}. If the features are from that, say so with --backbone")
    if backbone.digest != header.backbone_weights:
        own, given = (f" ({key})" if key else "" for key in (stored.weights_key, backbone.weights_key))
        raise InputError(
            f"it was trained on the features of {stored.backbone}{own}, and {backbone.name}{given} has other weights"
        )
    if (told := _told(asked)) and not told.is_close(backbone.normalisation):
        raise InputError(f"it was trained with {backbone.normalisation}, not {told}")
    return backbone


def _foreign(path: Path, spec: MethodSpec, asked: ModelChoices, ways: int, kind: Kind, seeds: tuple[int, ...]) -> Model:
    """`--weights-key` is the checkpoint's, unless only a `--backbone` can use it."""
    spec, named = spec.variant(asked.settings), asked.sources.backbone
    method = spec.load()
    prefixes = getattr(method, "networks_in", whole) if issubclass(method, ReadsAuthorsCheckpoints) else whole
    key = asked.weights_key if named is None or len(wrappers(path)) > 1 else ""
    network = choose_network(path, key, prefixes) or choose_network(path, key)
    assert network
    is_recorded = isinstance(asked, ModelConfig)
    network = standing_alone(path, network, key, prefixes, refuses=not is_recorded)
    others = tuple(set(prefixes(network.shapes)) - {network.prefix})
    shapes = {
        name: shape
        for name, shape in network.shapes.items()
        if name.startswith(network.prefix) or not name.startswith(others)
    }
    layout = method.authors_layout(shapes) if issubclass(method, ReadsAuthorsCheckpoints) else ForeignLayout()
    if layout.unaccounted and not is_recorded:
        raise InputError(why_unused(layout.unaccounted))
    for unknown in (key for key in layout.unknown if key not in asked.settings):
        raise InputError(f"its weights do not show its {unknown}. Give that with --set {unknown}=N")
    _check_ways(layout.ways, ways)
    asked = replace(
        asked,
        preset=asked.preset or "paper",
        settings={**layout.settings, **_as_told(layout, asked), **asked.settings},
        image_size=asked.image_size or layout.image_size or 0,
        preprocess=asked.preprocess or (NATIVE if layout.is_native and not isinstance(named, Backbone) else ""),
        weights_key="" if key else asked.weights_key,
    )
    backbone = None
    if layout.backbone and layout.backbone.removesuffix(WITH_GELU) == named:
        asked = _with_backbone(asked, layout.backbone)  # with the activation that the checkpoint was trained on
    if spec.runs_on_backbone and named is None:
        if layout.backbone:
            logger.info(f"{path} holds no extractor. Taking {layout.backbone}, as published; --backbone takes another.")
            asked = _with_backbone(asked, layout.backbone)
        elif layout.backbone_prefix:
            choice = replace(_choice(asked), weights_key=network.key, is_recorded=is_recorded)
            choice = replace(choice, preprocess=choice.preprocess or SQUASH)
            found = backbone_in_file(path, choice, within=layout.backbone_prefix)
            backbone = settled(as_chosen(found, choice, asked.preset, asked.image_size))
        else:
            raise InputError("it holds no feature extractor. Name the one it was trained with: --backbone NAME")
    model = _resolved(spec, asked, ways, kind, seeds, backbone, holds_backbone=layout.is_whole_model)
    return replace(model, checkpoint_layout=layout, checkpoint_network=network)


def _as_told(layout: ForeignLayout, asked: ModelChoices) -> Mapping[str, Any]:
    """The settings for a normalisation that the file leaves open. The user gives either."""
    readings, told = layout.normalisations, _told(asked)
    if not readings:
        return {}
    keys = next(iter(readings.values())).keys()
    given = {key: asked.settings[key] for key in keys if key in asked.settings}
    if given and not told:
        return given
    if told not in readings:
        raise InputError(unknown_normalisation("it", readings))
    assert told
    if given and given != readings[told]:
        raise InputError(f"{told} contradicts --set {', '.join(f'{key}={given[key]}' for key in given)}")
    return readings[told]


def _check_ways(trained: int | None, asked: int) -> None:
    if trained not in (None, asked):
        raise InputError(f"it is a {trained}-way model, but --ways is {asked}. Use --ways {trained}")
