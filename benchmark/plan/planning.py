"""Everything that a run will score: its recipes and its episode sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.progress import warn
from fsbench.datasets.dataset import Dataset, Split
from fsbench.datasets.loading import Library
from fsbench.datasets.sampler import Episodes, FixedSampler
from fsbench.methods import registry
from fsbench.methods.registry import NamedMethod
from fsbench.plan.checkpoints import recipe_from_checkpoint
from fsbench.plan.options import Options
from fsbench.plan.overrides import share_overrides
from fsbench.plan.recipe import Recipe, configure
from fsbench.plan.training_data import TrainingData
from fsbench.results.record import Test

DEFAULT_PRESET = "quick"


@dataclass(frozen=True)
class Trial:
    split: Split
    episodes: Episodes

    def describe(self) -> Test:
        split, sampler = self.split, self.episodes.sampler
        return Test(
            dataset=split.dataset,
            dataset_digest=split.digest,
            variant=split.variant,
            split=split.name,
            subset=split.subset,
            sampler="fixed",
            protocol="standard",
            fixed_from="",
            ways=sampler.ways,
            shots=sampler.shots,
            queries=sampler.queries,
            episodes=self.episodes.count,
            episode_seed=sampler.seed,
            fingerprint=self.episodes.fingerprint,
        )


def plan_run(options: Options) -> tuple[list[Recipe], list[Trial]]:
    methods = _methods(options.methods)
    library = Library(options.data)
    datasets = _open(library, options.datasets)
    trials = [trial for dataset in datasets for trial in _trials(dataset.split(options.split), options)]
    recipes = _recipes(methods, options, library, datasets[0])
    if options.control:
        recipes += _controls(recipes, options)
    for recipe in recipes:
        recipe.configuration.check(list(options.shots))
    return recipes, trials


def plan_training(options: Options) -> Recipe:
    methods = _methods(options.methods)
    if len(methods) > 1:
        raise InputError("`fsbench train` takes one method.")
    if not (methods[0].cls._overrides("fit") and methods[0].cls._overrides("state_dict")):
        raise InputError(f"{methods[0].name} has no weights to train and store. Score it with `fsbench run`.")
    library = Library(options.data)
    (recipe,) = _recipes(methods, options, library, library.open(options.datasets[0]))
    recipe.configuration.check([])
    return recipe


def _methods(specs: Sequence[Any]) -> list[NamedMethod]:
    by_name: dict[str, NamedMethod] = {}
    for method in (method for spec in specs for method in registry.resolve(spec)):
        earlier = by_name.setdefault(method.name, method)
        if earlier.cls is not method.cls and earlier.version != method.version:
            raise InputError(f"Two methods are both named '{method.name}'. Give one another `name`.")
    return list(by_name.values())


def _open(library: Library, specs: Sequence[Any]) -> list[Dataset]:
    return list(dict.fromkeys(library.open(spec) for spec in specs))


def _trials(split: Split, options: Options) -> list[Trial]:
    if split.duplicates_left_out:
        warn(f"Leaving out {split.duplicates_left_out} files of {split}: they are exact copies of others.")
    samplers = [FixedSampler(options.ways, shots, options.queries, options.episode_seed) for shots in options.shots]
    max(samplers, key=lambda sampler: sampler.shots).check(split.data, str(split))
    return [Trial(split, Episodes(split.data, sampler, options.episodes)) for sampler in samplers]


def _recipes(methods: Sequence[NamedMethod], options: Options, library: Library, first: Dataset) -> list[Recipe]:
    overrides = share_overrides(options.settings, methods)
    trained = [method for method in methods if method.cls._overrides("fit")]
    named = _open(library, options.train_on)
    training = TrainingData.choose(named, first) if trained and not options.checkpoint else None
    kind = training.kind if training else first.kind
    owners = trained or methods
    if options.checkpoint and len(owners) > 1:
        raise InputError(f"--checkpoint belongs to one method, not {', '.join(owner.name for owner in owners)}.")

    recipes = []
    for method in methods:
        if options.checkpoint and method in owners:
            recipes.append(recipe_from_checkpoint(options.checkpoint, method, options, kind, overrides[method.name]))
            continue
        configuration = configure(method, options, options.preset or DEFAULT_PRESET, kind, overrides[method.name])
        recipes.append(Recipe(configuration, options.seeds or (0,), training if method in trained else None))
        if training and method in trained:
            training.view(configuration)
            if getattr(configuration.settings, "validate_every", 0):
                training.validation(configuration)

    if options.backbone and not any(recipe.configuration.backbone for recipe in recipes):
        raise InputError(f"--backbone has no effect on {', '.join(method.name for method in methods)}. Leave it out.")
    if options.train_on and not trained:
        warn("--train-on has no effect: none of these methods trains.")
    return recipes


def _controls(recipes: Sequence[Recipe], options: Options) -> list[Recipe]:
    """A control for each distinct frozen backbone that has none yet."""
    frozen = [recipe for recipe in recipes if recipe.configuration.method.cls.frozen_backbone]
    frozen.sort(key=lambda recipe: recipe.configuration.method.name != registry.CONTROL)
    first_users: dict[str, Recipe] = {}
    for recipe in frozen:
        first_users.setdefault(recipe.describe().backbone_digest, recipe)
    control = registry.find(registry.CONTROL)
    return [
        Recipe(
            configure(control, options, user.configuration.preset, "photos", {}, user.configuration.backbone),
            user.seeds,
        )
        for user in first_users.values()
        if user.configuration.method.name != registry.CONTROL
    ]
