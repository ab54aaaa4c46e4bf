"""Everything that a run will score: its recipes and its episode sets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.loading import Library
from fsbench.methods import registry
from fsbench.methods.registry import NamedMethod
from fsbench.options.groups import DEFAULT_PRESET, Options
from fsbench.plan.applicability import obstacle
from fsbench.plan.checkpoints import recipe_from_checkpoint
from fsbench.plan.declarations import Declarations
from fsbench.plan.fixed_sets import shared_fixed_sets
from fsbench.plan.overrides import share_overrides
from fsbench.plan.recipe import Recipe, configure
from fsbench.plan.training_data import TrainingData
from fsbench.plan.trials import Trial, episode_sets, trials_on
from fsbench.results.record import AZS_2, STANDARD


def plan_run(
    options: Options, library: Library | None = None, *, refuse_empty: bool = True
) -> tuple[list[Recipe], list[Trial]]:
    """`refuse_empty` makes it an error that no cell is applicable."""
    methods = named_methods(options.model.method)
    library = library or options.data.library()
    datasets = _open(library, options.episodes.dataset)
    sets = {dataset: episode_sets(dataset, options.episodes) for dataset in datasets}
    recipes = recipes_for(methods, options, library, datasets[0])

    shots = [count for sampler in options.episodes.samplers if (count := sampler.describe().get("shots"))]
    for recipe in recipes:
        recipe.configuration.check(shots or None)

    protocols = options.episodes.protocol or (AZS_2 if any(recipe.built_in_set for recipe in recipes) else STANDARD,)
    shared = shared_fixed_sets(recipes, datasets[0], library, options.episodes) if AZS_2 in protocols else []
    if options.episodes.fixed_from and not shared:
        logger.warning(f"--fixed-from has no effect without --protocol {AZS_2}.")
    trials = [
        trial
        for dataset in datasets
        for trial in trials_on(dataset, sets[dataset], protocols, shared, options.episodes)
    ]
    if refuse_empty and all(obstacle(recipe, trial) for recipe in recipes for trial in trials):
        reasons = [f"{recipe.configuration.method.name}: {obstacle(recipe, trials[0])}" for recipe in recipes]
        raise InputError(f"No cell is applicable. {'; '.join(reasons)}. Change --method, --sampler or --protocol.")

    if not options.model.no_control:
        recipes += _controls(recipes, options)
    return recipes, trials


def plan_training(options: Options) -> Recipe:
    return _one_model(options, options.data.library())


def plan_stripping(options: Options) -> tuple[Recipe, FixedSet]:
    library = options.data.library()
    recipe = _one_model(options, library)
    configuration = recipe.configuration
    name, cls = configuration.method.name, configuration.method.cls
    if recipe.built_in_set:
        raise InputError(f"{options.model.checkpoint} is stripped already.")
    if not (cls._overrides("_strip") and configuration.adapts):
        raise InputError(f"{name} has no FiLM generators to strip. Use cnaps or cnap-cmf, with FiLM on.")
    if reason := cls._why_no_fixed_set(configuration.settings):
        raise InputError(f"{name} cannot be stripped: {reason}.")
    fixed_sets = shared_fixed_sets([recipe], library.open(options.episodes.dataset[0]), library, options.episodes)
    if len(fixed_sets) > 1:
        raise InputError("A stripped model has one fixed set, so --fixed-from takes one name.")
    return recipe, fixed_sets[0]


def _one_model(options: Options, library: Library) -> Recipe:
    methods = named_methods(options.model.method)
    if len(methods) > 1:
        raise InputError("This command takes one method.")
    if not (methods[0].cls._overrides("fit") and methods[0].cls._overrides("state_dict")):
        raise InputError(f"{methods[0].name} has no weights to train and store. Score it with `fsbench run`.")
    (recipe,) = recipes_for(methods, options, library, library.open(options.episodes.dataset[0]))
    recipe.configuration.check([])
    return recipe


def named_methods(specs: Sequence[Any]) -> list[NamedMethod]:
    by_name: dict[str, NamedMethod] = {}
    for method in (method for spec in specs for method in registry.resolve(spec)):
        earlier = by_name.setdefault(method.name, method)
        if earlier.cls is not method.cls and earlier.version != method.version:
            raise InputError(f"Two methods are both named '{method.name}'. Give one another `name`.")
    if not by_name:
        raise InputError("Name a method with --method.")
    return list(by_name.values())


def _open(library: Library, specs: Sequence[Any]) -> list[Dataset]:
    return list(dict.fromkeys(library.open(spec) for spec in specs))


def recipes_for(methods: Sequence[NamedMethod], options: Options, library: Library, first: Dataset) -> list[Recipe]:
    declarations = Declarations.read(options.model.backbone_trained_on, options.model.checkpoint_trained_on, library)
    overrides = share_overrides(options.model.set, methods)
    trained = [method for method in methods if method.cls._overrides("fit")]
    named = _open(library, options.model.train_on)
    training = TrainingData.choose(named, first) if trained and not options.model.checkpoint else None
    kind = training.kind if training else first.kind
    owners = trained or methods
    if options.model.checkpoint and len(owners) > 1:
        raise InputError(f"--checkpoint belongs to one method, not {', '.join(owner.name for owner in owners)}.")

    recipes = []
    for method in methods:
        if options.model.checkpoint and method in owners:
            recipes.append(
                recipe_from_checkpoint(options.model.checkpoint, method, options, kind, overrides[method.name])
            )
            continue
        configuration = configure(method, options, options.model.preset or DEFAULT_PRESET, kind, overrides[method.name])
        recipes.append(Recipe(configuration, options.model.seeds or (0,), training if method in trained else None))
        if training and method in trained:
            training.view(configuration)
            if getattr(configuration.settings, "validate_every", 0):
                training.validation(configuration)

    if options.model.backbone and not any(recipe.configuration.backbone for recipe in recipes):
        raise InputError(f"--backbone has no effect on {', '.join(method.name for method in methods)}. Leave it out.")
    if options.model.train_on and not trained:
        logger.warning("--train-on has no effect: none of these methods trains.")
    if options.data.class_split and not any(dataset.class_split for dataset in library.opened.values()):
        raise InputError("--class-split is for class folders that have no split, and none is named. Leave it out.")
    for split in training.splits if training else ():
        split.warn_of_omissions()
    if declarations.by_role:
        declarations.require_use([recipe.known_lineage() for recipe in recipes])
    return [replace(recipe, declarations=declarations) for recipe in recipes]


def _controls(recipes: Sequence[Recipe], options: Options) -> list[Recipe]:
    """A control for each distinct frozen backbone that has none yet."""
    frozen = [recipe for recipe in recipes if recipe.configuration.has_control]
    frozen.sort(key=lambda recipe: recipe.configuration.method.name != registry.CONTROL)
    first_users: dict[str, Recipe] = {}
    for recipe in frozen:
        first_users.setdefault(recipe.describe().backbone_digest, recipe)
    control = registry.find(registry.CONTROL)
    return [
        Recipe(
            configure(control, options, user.configuration.preset, "photos", {}, user.configuration.backbone),
            user.seeds,
            declarations=user.declarations,
            is_control=True,
        )
        for user in first_users.values()
        if user.configuration.method.name != registry.CONTROL
    ]
