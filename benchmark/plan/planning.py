"""Everything that a run will score: its models and its trials."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from fsbench.core.errors import InputError, no_effect
from fsbench.core.log import warning_once
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import Library
from fsbench.methods.api import registry
from fsbench.methods.api.checkpoint import read_info
from fsbench.methods.api.spec import MethodSpec
from fsbench.options.groups import ModelOptions, Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.centring import Centring
from fsbench.plan.checkpoints import model_from_checkpoint
from fsbench.plan.declarations import Declarations
from fsbench.plan.fixed_sets import shared_fixed_sets
from fsbench.plan.model import Model
from fsbench.plan.overrides import share_overrides
from fsbench.plan.precomputed import for_features
from fsbench.plan.revisions import revised
from fsbench.plan.training_data import TrainingData
from fsbench.plan.trials import Trial, episode_sets, trials_on
from fsbench.plan.unused import require_effect
from fsbench.plan.validation import VAL, validation_for
from fsbench.results.record import AZS_2, STANDARD


def plan_run(
    options: Options, library: Library | None = None, *, refuse_empty: bool = True
) -> tuple[list[Model], list[Trial]]:
    """`refuse_empty` makes it an error that no cell is applicable."""
    specs, tested = resolve_methods(options.model.method), options.episodes
    library = library or options.library()
    datasets = _open(library, tested.dataset)
    if not options.is_part:
        tested.require_effect()
    is_choosing = options.tunes and tested.split == VAL
    scored = [validation_for(dataset, options, library) for dataset in datasets] if is_choosing else datasets
    sets = {dataset: episode_sets(dataset, tested) for dataset in dict.fromkeys(scored)}
    models = resolve_models(specs, options, tested.model_ways, library, datasets)
    shots = [count for sampler in tested.samplers if (count := sampler.describe().get("shots"))]
    for model in models:
        model.check(shots)

    protocols = tested.protocol or (AZS_2 if any(model.built_in_set for model in models) else STANDARD,)
    shared = shared_fixed_sets(models, datasets[0], library, tested) if AZS_2 in protocols else []
    if tested.fixed_from and AZS_2 not in protocols and not options.is_part:
        raise no_effect("--fixed-from", f"without --protocol {AZS_2}")
    if (tested.fixed_size or tested.fixed_seeds) and set(protocols) == {STANDARD} and not options.is_part:
        raise no_effect("--fixed-size" if tested.fixed_size else "--fixed-seeds", "without an AZS --protocol")
    trials = [trial for dataset in sets for trial in trials_on(dataset, sets[dataset], protocols, shared, tested)]
    if refuse_empty:
        require_applicable(list(product(models, trials)))
    return models + ([] if options.model.no_control else _controls(models, options.model)), trials


def require_applicable(cells: Sequence[tuple[Model, Trial]]) -> None:
    if all(why_not_applicable(*cell) for cell in cells):
        firsts = {model.name: (model, trial) for model, trial in reversed(cells)}
        reasons = [
            f"{name}: {why_not_applicable(*firsts[name])}" for name in dict.fromkeys(one.name for one, _ in cells)
        ]
        raise InputError(f"No cell is applicable. {'; '.join(reasons)}. Change the method, or what it is given.")


def plan_models(options: Options, library: Library | None = None, read: Sequence[Dataset] = ()) -> list[Model]:
    """For a command that needs no episodes. `read` are the datasets that the models get; by default the first one."""
    specs, library = resolve_methods(options.model.method), library or options.library()
    read = read or [library.open(options.episodes.dataset[0])]
    models = resolve_models(specs, options, options.episodes.model_ways, library, read)
    for model in models:
        model.check([])
    return models


def plan_training(options: Options, library: Library | None = None) -> Model:
    spec = one_method(options.model.method)
    if not (spec.trains and spec.stores):
        raise InputError(f"{spec.name} has no weights to train and store. Score it with `fsbench run`.")
    library = library or options.library()
    return plan_models(options.changed(method=(spec,)), library, _open(library, options.model.train_on))[0]


def resolve_methods(named: Sequence[Any]) -> list[MethodSpec]:
    by_name: dict[str, MethodSpec] = {}
    for spec in (spec for item in named for spec in registry.resolve(item)):
        earlier = by_name.setdefault(spec.name, spec)
        if earlier.implementation is not spec.implementation and earlier.version != spec.version:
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
def resolve_models(
    specs: Sequence[MethodSpec], run: Options, ways: int, library: Library, tested: Sequence[Dataset]
) -> list[Model]:
    """The first of the `tested` datasets is the default for training."""
    first, options = tested[0], run.with_precision().model
    declarations = Declarations.read(options.backbone_trained_on, options.checkpoint_trained_on, library)
    overrides = share_overrides(options.set, specs)
    specs = [revised(spec, run.execution.results) for spec in specs]
    specs = [spec.variant(_stored_settings(options, spec) | overrides[spec.name]) for spec in specs]
    trained = [spec for spec in specs if spec.trains]
    named = _open(library, options.train_on)
    training = TrainingData.choose(named, first) if trained and not options.checkpoint else None
    kind = training.kind if training else first.kind
    options = for_features(options, specs, tested, training.datasets if training else named)
    owners = trained or specs
    if options.checkpoint and len(owners) > 1:
        raise InputError(f"--checkpoint belongs to one method, not {', '.join(owner.name for owner in owners)}.")

    models = []
    for spec in specs:
        if options.checkpoint and spec in owners:
            model = model_from_checkpoint(options.checkpoint, spec, options, ways, kind, overrides[spec.name])
        else:
            model = Model.resolve(spec, options, ways, kind, overrides[spec.name])
        if training and spec.trains:
            training.view(spec, model.traits)
            if model.traits.validates:
                training.validation(model.traits)
        if model.traits.reads_training_mean:
            splits = TrainingData.choose(named, first).splits if named else ()
            model = replace(model, centring=Centring(tuple(named), splits) if named else Centring.on_their_own(tested))
        model = replace(model, asked_precision=options.precision, declarations=declarations)
        models.append(replace(model, training=training if spec.trains else None, named=tuple(overrides[spec.name])))

    require_effect(run, models)
    library.require_options_used()
    for split in training.splits if training else ():
        split.warn_of_omissions()
    if declarations.by_role:
        declarations.require_use([model.known_lineage() for model in models])
    return models


def _stored_settings(options: ModelOptions, spec: MethodSpec) -> dict[str, Any]:
    """Those of a `--checkpoint` of this method, if they can choose a variant of it."""
    path = options.checkpoint
    info = read_info(path) if spec.variants and path and path.is_file() else None
    return dict(info.settings) if info and info.method == spec.name else {}


def _open(library: Library, named: Sequence[Any]) -> list[Dataset]:
    return list(dict.fromkeys(map(library.open, named)))


def _controls(models: Sequence[Model], options: ModelOptions) -> list[Model]:
    """A control for each distinct frozen backbone that has none yet."""
    first_users: dict[str, Model] = {}
    for model in sorted(models, key=lambda model: model.name != registry.CONTROL):
        if model.backbone and (model.spec.frozen_backbone or model.traits.adapts_backbone):
            first_users.setdefault(model.backbone.features_key, model)
    control, controls = registry.find(registry.CONTROL), []
    for user in first_users.values():
        if user.name != control.name:
            own = replace(options, preset=user.preset, seeds=user.seeds)
            model = Model.resolve(control, own, user.ways, "photos", {}, user.backbone)
            controls.append(
                replace(model, declarations=user.declarations, asked_precision=user.precision, is_control=True)
            )
    return controls
