"""From options to everything that a run will score: its models and its sets of episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from fsbench.config import AZS_2, STANDARD, EpisodeSources, ModelChoices, ModelSources
from fsbench.core.errors import InputError, no_effect
from fsbench.core.log import logger, warning_once
from fsbench.core.names import canonical, choose, group_by, suggestion
from fsbench.datasets.dataset import Dataset, DatasetSource
from fsbench.datasets.episodes import Listed
from fsbench.datasets.fixed_set import NOISE, is_noise
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.resizing import NATIVE
from fsbench.datasets.samplers import SAMPLERS
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.methods.api import registry
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.registry import MethodSpec
from fsbench.methods.api.settings import MethodSettings, setting_names
from fsbench.methods.backbones.hub import asking_once
from fsbench.methods.backbones.objects import PRECOMPUTED
from fsbench.options import EpisodeOptions, ModelOptions, Options, flag
from fsbench.plan.applicability import require_applicable
from fsbench.plan.episodes import EpisodeSet, asked_episodes, under_protocols
from fsbench.plan.model import Model
from fsbench.plan.resolving import open_model
from fsbench.plan.revisions import revised
from fsbench.plan.training_data import TrainingData, declared_sources
from fsbench.storage.checkpoints import read_header
from fsbench.storage.results import ResultStore

VAL = "val"


def plan_run(
    options: Options,
    loader: DatasetLoader | None = None,
    *,
    refuse_empty: bool = True,
    is_part: bool = False,
    tunes: bool = False,
) -> tuple[list[Model], list[EpisodeSet]]:
    """`refuse_empty` makes it an error that no cell is applicable.

    If it `is_part` of a larger command, an option may be for the other parts. If it `tunes`, the val split stands for
    the classes on which each dataset's settings are chosen.
    """
    specs, loader = resolve_methods(options.method), loader or options.loader()
    datasets = _open(loader, options.dataset)
    if options.tune_on and not tunes:
        raise no_effect("--tune-on", "outside `fsbench tune`")
    if not is_part:
        options.require_sampler_effect()
    on_val_classes = tunes and options.split == VAL and options.sampler != AllWaySampler.name
    scored = [validation_for(one, options, loader) for one in datasets] if on_val_classes else datasets
    drawn = {dataset: asked_episodes(dataset, options) for dataset in dict.fromkeys(scored)}
    first = drawn[scored[0]][0].sampler
    ways = partial(ways_to_build, sampler=first) if first.takes_all_classes else options.ways_to_build
    models = resolve_models(specs, options, ways, loader, datasets, is_part=is_part, tunes=tunes)
    shots = [count for sampler in options.samplers if (count := sampler.describe().get("shots"))]
    for model in models:
        model.check(shots)

    stripped_set = next((model.built_in_set for model in models if model.built_in_set), None)
    protocols = options.protocol or (AZS_2 if stripped_set else STANDARD,)
    if options.fixed_from and AZS_2 not in protocols and not is_part:
        raise no_effect("--fixed-from", f"without --protocol {AZS_2}")
    if (options.fixed_size or options.fixed_seeds) and set(protocols) == {STANDARD} and not is_part:
        raise no_effect("--fixed-size" if options.fixed_size else "--fixed-seeds", "without an AZS --protocol")
    if options.fixed_from or options.fixed_size or options.fixed_seeds or AZS_2 not in protocols:
        stripped_set = None
    fixed_from = fixed_sources(models, datasets[0], loader, options) if AZS_2 in protocols and not stripped_set else ()
    episode_sets = []
    for dataset, episodes in ((one, episodes) for one in drawn for episodes in drawn[one]):
        sources = EpisodeSources(
            dataset=dataset.source,
            episode_file=options.episodes_from,
            sampler={} if options.episodes_from else dict(vars(episodes.sampler)),
            protocols=protocols,
            fixed_from=fixed_from,
            stripped_set=stripped_set,
            fixed_draws=() if set(protocols) == {STANDARD} else options.fixed_draws,
        )
        episode_sets += under_protocols(options.split, episodes, sources, loader)
    if refuse_empty:
        require_applicable(list(product(models, episode_sets)))
        require_settings_used([] if is_part else models)
    return models + ([] if options.no_control else _controls(models, loader)), episode_sets


def ways_to_build(spec: MethodSpec, sampler: Sampler) -> int:
    """A model that serves any number of ways trains on the usual few, however many it is tested on."""
    shape = sampler.shape
    if sampler.takes_all_classes and spec.trains and not spec.declared.fixed_ways:
        return FixedSampler.ways
    return shape.ways or (shape.most_ways if isinstance(sampler, Listed) else FixedSampler.ways)


def plan_models(options: Options, loader: DatasetLoader | None = None, read: Sequence[Dataset] = ()) -> list[Model]:
    """For a command that needs no episodes. `read` are the datasets that the models get; by default the first one."""
    specs, loader = resolve_methods(options.method), loader or options.loader()
    read = read or [loader.open(options.dataset[0])]
    models = resolve_models(specs, options, options.ways_to_build, loader, read)
    require_settings_used(models)
    for model in models:
        model.check([])
    return models


def plan_training(options: Options, loader: DatasetLoader | None = None) -> Model:
    spec = one_method(options.method)
    if not (spec.trains and spec.stores):
        raise InputError(f"{spec.name} has no weights to train and store. Score it with `fsbench run`.")
    loader = loader or options.loader()
    return plan_models(options.changed(method=(spec,)), loader, _open(loader, options.train_on))[0]


def resolve_methods(named: Sequence[Any]) -> list[MethodSpec]:
    by_name: dict[str, MethodSpec] = {}
    for spec in (spec for item in named for spec in registry.resolve(item)):
        earlier = by_name.setdefault(spec.name, spec)
        if earlier.declared is not spec.declared and earlier.version != spec.version:
            raise InputError(f"Two methods are both named '{spec.name}'. Give one another `name`.")
    if not by_name:
        raise InputError("Name a method with --method.")
    return list(by_name.values())


def one_method(named: Sequence[Any]) -> MethodSpec:
    spec, *others = resolve_methods(named)
    if others:
        raise InputError("This command takes one method.")
    return spec


@warning_once()
@asking_once()
def resolve_models(
    specs: Sequence[MethodSpec],
    options: Options,
    ways: int | Callable[[MethodSpec], int],
    loader: DatasetLoader,
    tested: Sequence[Dataset],
    *,
    is_part: bool = False,
    tunes: bool = False,
) -> list[Model]:
    """The first of the `tested` datasets is the default for training."""
    overrides, store = share_overrides(options.set, specs), ResultStore(options.results)
    mean, std = _normalisation(options)
    specs = [revised(spec, store) for spec in specs]
    owners = [spec for spec in specs if spec.trains] or specs  # of a checkpoint
    if options.checkpoint and len(owners) > 1:
        raise InputError(f"--checkpoint belongs to one method, not {', '.join(owner.name for owner in owners)}.")
    named = _open(loader, options.train_on)
    training = TrainingData.choose(named, tested[0]) if owners[0].trains and not options.checkpoint else None
    variants = [spec.variant(_stored_settings(options, spec) | overrides[spec.name]) for spec in specs]
    has_features = _holds_features(options, variants, tested, training.datasets if training else named)
    sources = ModelSources(
        backbone=PRECOMPUTED if has_features and options.backbone is None else options.backbone,
        **declared_options(options, loader),
    )

    models = []
    for spec in specs:
        own = replace(
            sources,
            checkpoint=options.checkpoint if spec in owners else None,
            train_on=tuple(one.source for one in (training.datasets if training and spec.trains else named)),
        )
        asked = ModelChoices(
            preset=options.preset or "",
            settings=overrides[spec.name],
            image_size=options.image_size or 0,
            preprocess=options.preprocess or "",
            pixel_mean=mean,
            pixel_std=std,
            weights_key=options.weights_key or "",
            precision=options.run_precision,
            named=(*overrides[spec.name], *(["image_size"] if options.image_size else [])),
            sources=own,
        )
        models.append(
            model := open_model(spec, asked, ways(spec) if callable(ways) else ways, loader, tested, options.seeds)
        )
        if model.training:
            model.training.view(model.spec, model.traits)
            if model.traits.validates:
                model.training.validation(model.traits)

    _require_effect(options, models, is_part, tunes)
    loader.require_options_used()
    for split in training.splits if training else ():
        split.warn_of_omissions()
    if models[0].declarations.by_role:
        models[0].declarations.require_use([model.known_lineage() for model in models])
    return models


def _normalisation(options: ModelOptions) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """For each of the three channels, or empty."""
    mean, std = options.pixel_mean, options.pixel_std
    if bool(mean) != bool(std):
        raise InputError("--pixel-mean and --pixel-std go together. Give both.")
    for option, values in (("--pixel-mean", mean), ("--pixel-std", std)):
        if len(values) not in (0, 1, 3) or not all(map(math.isfinite, values)):
            raise InputError(f"{option} takes one finite number, or three: for red, green and blue.")
    if not all(0 <= value <= 1 for value in mean) or not all(0 < value <= 1 for value in std):
        raise InputError(
            "--pixel-mean is from 0 to 1, and --pixel-std above 0 and at most 1, since pixels are in 0..1. Divide "
            "values for pixels in 0..255 by 255."
        )
    mean, std = (tuple(value + 0.0 for value in (values * 3)[:3]) for values in (mean, std))  # -0.0 would hash apart
    return mean, std


def declared_options(options: Options, loader: DatasetLoader) -> dict[str, Any]:
    """As fields of `ModelSources`."""
    return {
        key: declared_sources(getattr(options, key), loader) for key in ("backbone_trained_on", "checkpoint_trained_on")
    }


def _stored_settings(options: ModelOptions, spec: MethodSpec) -> dict[str, Any]:
    """Those of a `--checkpoint` of this method, if they can choose a variant of it."""
    path = options.checkpoint
    info = read_header(path) if spec.variants and path and path.is_file() else None
    return dict(info.model.settings) if info and info.model.method == spec.name else {}


def share_overrides(given: Mapping[str, Any], methods: Sequence[MethodSpec]) -> dict[str, dict[str, Any]]:
    """`key` goes to every method that has it; `method.key` goes to that method, and wins."""
    shared: dict[str, dict[str, Any]] = {method.name: {} for method in methods}
    for typed in sorted(given, key=lambda key: "." in key):
        scope, _, key = typed.rpartition(".")
        names = [choose("method in --set or --grid", scope, shared)] if scope else list(shared)
        candidates = [method for method in methods if method.name in names]
        known = [(method.name, name) for method in candidates for name in setting_names(method.declared.Settings)]
        takers = [(method, name) for method, name in known if canonical(name) == canonical(key)]
        if not takers and canonical(key) in map(canonical, Options.model_fields):
            raise InputError(
                f"'{key}' is an option, not a setting of {', '.join(names)}. Write {flag(key)}, or in a study file "
                "put it above [set] and [grid]."
            )
        if not takers:
            keys = list(dict.fromkeys(name for _, name in known))
            offer = f"Choose from: {', '.join(keys)}." if keys else "There are none to set."
            raise InputError(f"Unknown setting '{key}' for {', '.join(names)}.{suggestion(key, keys)} {offer}")
        for method, name in takers:
            shared[method][name] = given[typed]
    return shared


def _holds_features(
    options: ModelOptions, specs: Sequence[MethodSpec], tested: Sequence[Dataset], trained_on: Sequence[Dataset]
) -> bool:
    """Whether a dataset holds features, and not images. Raises if the run cannot take them."""
    datasets = [*tested, *trained_on]
    first = next((dataset for dataset in datasets if dataset.feature_width), None)
    if first is None:
        return False
    if others := [spec.name for spec in specs if not spec.declared.frozen_backbone]:
        raise InputError(
            f"{first.name} holds features, and {', '.join(others)} must see images. Features serve the methods "
            "with frozen_backbone, such as simpleshot, ridge, tim, caml and camelu."
        )
    if len({bool(dataset.feature_width) for dataset in trained_on}) > 1:
        raise InputError("--train-on takes features or images, but not both.")
    for dataset in datasets:
        if dataset.feature_width not in (0, first.feature_width):
            raise InputError(
                f"{first.name} has {first.feature_width} features a row, and {dataset.name} has "
                f"{dataset.feature_width}. One run takes the features of one extractor."
            )
    if options.backbone is not None:
        logger.warning(
            f"The features in {first.name} are taken to be those of --backbone. Only their width is checked."
        )
        return True
    if images := next((dataset for dataset in datasets if not dataset.feature_width), None):
        raise InputError(
            f"{first.name} holds features, and {images.name} images. Name the features' extractor with --backbone, so "
            "that the images get it too, or run them apart."
        )
    if other := next((dataset for dataset in datasets if trained_on and dataset is not trained_on[0]), None):
        logger.warning(
            f"{trained_on[0].name} and {other.name} are taken to be of one extractor. Only their width is checked."
        )
    if (
        options.image_size
        or options.preprocess
        or options.pixel_mean
        or (options.weights_key and not options.checkpoint)
    ):
        raise InputError(
            f"{first.name} holds features, so --image-size, --preprocess, --pixel-mean, --pixel-std and --weights-key "
            "have no effect."
        )
    return True


def _require_effect(asked: Options, models: Sequence[Model], is_part: bool, tunes: bool) -> None:
    """An option that has no effect on any of a run's cells is refused."""
    names = ", ".join(model.name for model in models)
    if asked.backbone is not None and not any(model.backbone for model in models):
        raise no_effect("--backbone", f"on {names}")
    if asked.weights_key and not any(model.backbone or model.checkpoint_network for model in models):
        raise no_effect("--weights-key", "without a --backbone or --checkpoint file from other code")
    if is_part:
        return
    is_told = any(one.backbone or (one.checkpoint_layout and one.checkpoint_layout.normalisations) for one in models)
    if asked.pixel_mean and not is_told:
        raise no_effect("--pixel-mean", f"on {names}, without a backbone")
    if asked.preprocess == NATIVE and all(model.preprocess != NATIVE for model in models):
        raise no_effect("--preprocess native", f"on {names}, whose images are squashed")
    if asked.precision and all(model.precision != asked.precision for model in models):
        raise no_effect("--precision", f"on {names}, whose networks stay in float32")
    if asked.train_on and not (tunes or any(model.training or model.centring for model in models)):
        raise no_effect("--train-on", f"on {names}, which {'do' if len(models) > 1 else 'does'} not train")


def require_settings_used(models: Sequence[Model]) -> None:
    """By some model of each method, which may have several in a grid."""
    for alike in group_by(models, lambda model: model.name).values():
        unused = [model.settings.unused() if isinstance(model.settings, MethodSettings) else {} for model in alike]
        for key in sorted({key for model in alike for key in model.changed if key in model.asked.named}):
            if all(key in one for one in unused):
                raise no_effect(f"--set {key}", unused[0][key])


def _open(loader: DatasetLoader, named: Sequence[Any]) -> list[Dataset]:
    return list(dict.fromkeys(map(loader.open, named)))


def _controls(models: Sequence[Model], loader: DatasetLoader) -> list[Model]:
    """A control for each distinct frozen backbone that has none yet."""
    first_users: dict[str, tuple[Model, Backbone]] = {}
    for model in sorted(models, key=lambda model: model.name != registry.CONTROL):
        if model.backbone and (model.spec.runs_on_backbone or model.traits.adapts_backbone):
            first_users.setdefault(model.backbone.features_key, (model, model.backbone))
    control, controls = registry.find(registry.CONTROL), []
    for user, backbone in first_users.values():
        if user.name != control.name:
            sources = replace(user.asked.sources, checkpoint=None, train_on=())
            asked = replace(
                user.asked, preset=user.preset, settings={}, named=(), precision=user.precision, sources=sources
            )
            if backbone.source is None:  # it is part of a checkpoint
                backbone = replace(backbone, source=str(backbone.weights))
            controls.append(
                replace(open_model(control, asked, user.ways, loader, (), user.seeds, backbone), is_control=True)
            )
    return controls


def fixed_sources(
    models: Sequence[Model], first: Dataset, loader: DatasetLoader, options: EpisodeOptions
) -> tuple[DatasetSource, ...]:
    """Of AZS-II's fixed sets: `--fixed-from`, or else the first training dataset, or the `first` tested."""
    named = dict.fromkeys(None if is_noise(one) else loader.open(one) for one in options.fixed_from)
    datasets = list(named) or [_first_training_dataset(models, loader) or first]
    return tuple(dataset.source if dataset else DatasetSource(NOISE, NOISE) for dataset in datasets)


def _first_training_dataset(models: Sequence[Model], loader: DatasetLoader) -> Dataset | None:
    for model in models:
        if model.training:
            return model.training.datasets[0]
        if model.checkpoint:
            name = model.train_on[0]
            with suppress(InputError):
                dataset = loader.open(name)
                if any(map(dataset.split(dataset.split_names[0]).is_domain_of, model.training_sources[:1])):
                    return dataset
            raise InputError(
                f"The fixed set comes from the checkpoint's first training dataset, {name}, which was not found. "
                f"Name a dataset, or {NOISE}, with --fixed-from."
            )
    return None


def validation_for(tested: Dataset, options: Options, loader: DatasetLoader) -> Dataset:
    """For `tune`: `--tune-on`, or else the first of the tested and the training datasets that has val classes."""
    named, is_all_way = _open(loader, options.tune_on), SAMPLERS[options.sampler].takes_all_classes
    if len(named) > 1:
        raise InputError("--tune-on takes one dataset.")
    if is_all_way:  # its draws have validation images of their own
        return named[0] if named else tested
    if named and named[0] is not tested and not named[0].has_own_split:
        reading = named[0].source.reading | {"class_split": (0.0, 1.0, 0.0), "class_split_seed": 0}
        return loader.open(replace(named[0].source, reading=reading))
    candidates = named or list(dict.fromkeys([tested, *map(loader.open, options.train_on or options.dataset[:1])]))
    for dataset in candidates:
        if VAL in dataset.split_names:
            return dataset
    raise InputError(
        f"tune chooses on validation classes, and there are none in {' or '.join(one.name for one in candidates)}. "
        + validation_advice(tested, options)
    )


def validation_advice(tested: Dataset, options: Options) -> str:
    """With a split of a folder's classes that fills the episodes of each part."""
    elsewhere = "Choose on other data with --tune-on DATASET, such as glyphs or another folder"
    if options.tune_on:
        return "Give --tune-on a dataset with more classes and images, or leave it out."
    if tested.has_own_split and not (tested.class_split or tested.divides_images):
        return f"{elsewhere}."
    count, ways = len(set(tested.listing.labels)), options.ways_to_build
    trains = not options.train_on and any(spec.trains for spec in resolve_methods(options.method))
    most = count // (2 + trains)
    if most < 2:
        return f"{elsewhere}."
    share = max(min(ways, most), count // 5)
    shares = f"{count - 2 * share},{share},{share}" if trains else f"0,{share},{count - share}"
    return f"{elsewhere}; or divide its {count} classes with --class-split {shares}" + (
        f" --ways {most}." if most < ways else "."
    )
