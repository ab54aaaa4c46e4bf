"""What every registered method must do. Installed packages' methods are enrolled too."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from fsbench.checks.checker import Checker
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.evaluate import configure
from fsbench.methods.api import registry
from fsbench.methods.api.method import Method
from fsbench.methods.api.settings import PRESETS, MethodSettings
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options import Options
from fsbench.plan.planning import plan_run
from fsbench.training import load
from helpers import (
    CPU,
    FEW_ROUNDS,
    built,
    on_tiny_backbone,
    same_weights,
    snapshot,
    split_of,
    sweep,
    trained,
    write_folder,
)

# Those that need a CLIP have their own tests.
METHODS = [name for name in registry.method_names() if not registry.find(name).declared.needs_text_tower]
TRAINED = [name for name in METHODS if registry.find(name).stores]
UNSUPERVISED = [name for name in TRAINED if not registry.find(name).declared.supervised]


@cache
def glyphs():
    return split_of("glyphs").data


def episode(method):
    data = glyphs()
    batch = FixedSampler(5, 2, 2).draw(data.sizes, 0, 1)
    pixels = PixelSource(data.images, method.image_size, CPU)
    return pixels(batch.support[0]), torch.from_numpy(batch.support_labels[0]), pixels(batch.query[0])


def scores(method, support, labels, query):
    with seeded(0):
        state = method.adapt(support)
        with torch.no_grad():
            support, query = method.embed(support, state), method.embed(query, state)
        return method.classify(support[None], labels[None], query[None])[0].detach().float()


@pytest.mark.parametrize("name", sweep(METHODS, but=["camelu", "ridge", "tim", "protonet"]))
def test_it_passes_the_checker_and_needs_what_it_declares(name, monkeypatch, tmp_path):
    options = {"dataset": "glyphs", "preset": "smoke", "shots": 2, "queries": 2, "episodes": 2, "no_control": True}
    if name != "alpha-tim":  # whose few rounds move no answer on random features
        options |= on_tiny_backbone(name)
    (model,), (episode_set,) = plan_run(Options.parse(method=name, set=FEW_ROUNDS.get(name), **options))
    instance = load(model, 0, CPU)
    configure(instance, episode_set.split)
    monkeypatch.setenv("FSBENCH_CACHE", str(tmp_path))  # which does not know that it has passed
    checker = Checker(instance, episode_set.episodes, name)
    checker.evaluate()
    outcome = checker.findings["independent of other queries"].outcome
    assert outcome == ("declared: transductive" if model.traits.transductive else "pass")


@pytest.mark.parametrize("name", [name for name in METHODS if not registry.find(name).declared.fixed_ways])
def test_it_takes_any_number_of_ways_with_unequal_shots(name):
    method, labels = (
        trained(name, set=FEW_ROUNDS.get(name), **on_tiny_backbone(name)),
        torch.tensor([0, 1, 2, 3, 4, 5, 6, 0, 0, 3]),
    )
    support, _, query = episode(method)
    found = scores(method, support, labels, query)
    assert found.shape == (10, 7) and found.isfinite().all()


@pytest.mark.parametrize("name", METHODS)
def test_it_uses_the_support_labels_but_not_their_order(name):
    # Meta-GMVAE's scores are averages of samples, so they agree only as the samples grow many.
    sampled = name == "meta-gmvae"
    # Each place in finetune-backbone's support gets its own random augmentation.
    settings = {"meta-gmvae": {"test_samples": 20_000}, "finetune-backbone": {"learning_rate": 1e-6}} | FEW_ROUNDS
    method = trained(name, set=settings.get(name), **on_tiny_backbone(name))
    support, labels, query = episode(method)
    original = scores(method, support, labels, query)
    reordered = scores(method, support.flip(0), labels.flip(0), query)
    relabelled = scores(method, support, labels.roll(1), query)
    assert (reordered - original).abs().max() < (0.5 if sampled else 0.01) * (relabelled - original).abs().max()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("kind", ["characters", "photos"])
def test_every_preset_is_valid(name, preset, kind):
    spec = registry.find(name)
    values, image_size = spec.preset_values(preset, kind)
    settings = spec.settings(values)
    if isinstance(settings, MethodSettings):
        settings.check(5, image_size, None)
    assert spec.settings(spec.to_json(settings)) == settings
    assert {*spec.declared.presets, *spec.declared.character_presets} <= set(PRESETS), "a misspelt one would be ignored"
    assert (preset, kind) != ("paper", "photos") or not values, "the defaults are the paper's"


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_a_built_in_methods_outline_is_as_its_class(name):
    for spec in (registry.find(name), *registry.find(name).variants.values()):
        real = replace(spec, declared=spec.load())
        plain = [
            key
            for key in Method.__annotations__
            if hasattr(Method, key) and key not in ("Settings", "setting_variants")
        ]
        assert real.declared is not spec.declared and real.declared.pretrained_on == ()
        assert [getattr(real.declared, key) for key in plain] == [getattr(spec.declared, key) for key in plain]
        assert (real.trains, real.stores, real.paper_traits()) == (spec.trains, spec.stores, spec.paper_traits())
        assert real.to_json(real.settings({})) == spec.to_json(spec.settings({}))


@pytest.mark.parametrize("name", sweep(TRAINED, but=["protonet"]))
def test_training_changes_the_weights_and_the_seed_decides_them(name):
    first = trained(name, **on_tiny_backbone(name)).state_dict()
    assert not same_weights(first, built(name, **on_tiny_backbone(name)).state_dict())
    assert not same_weights(first, trained(name, seed=1, **on_tiny_backbone(name)).state_dict())


@pytest.mark.parametrize("name", sweep(UNSUPERVISED, but=["camelu"]))
def test_scrambling_the_training_labels_changes_no_weight(name, tmp_path):
    true = write_folder(tmp_path / "true", classes=8, per_class=10)
    files = sorted(true.glob("*/*.png"))
    for number, label in enumerate(np.random.default_rng(0).integers(5, size=len(files))):
        target = tmp_path / "scrambled" / f"{label}" / f"{number}.png"
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(files[number].read_bytes())
    models = [
        trained(name, train_on=folder, set={"steps": 3}, **on_tiny_backbone(name))
        for folder in (true, tmp_path / "scrambled")
    ]
    assert same_weights(*(snapshot(model) for model in models))
