import math
from pathlib import Path

import pytest
import torch
from torch import nn

import fsbench
from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api import registry
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.toolkit import training
from helpers import (
    cli,
    context_in,
    fit_on,
    images_of,
    instance_of,
    on_tiny_backbone,
    picture,
    same_weights,
    snapshot,
    sweep,
    trained,
)

LOOP_USERS = [name for name in registry.BUILT_IN if registry.find(name).trains]


def test_the_rate_warms_up_then_follows_torchs_cosine():
    settings = TrainingSettings(steps=111, learning_rate=1e-5, warmup_steps=10, final_rate=0.1)
    optimiser = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1e-5)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=100, eta_min=1e-6)
    expected = [1e-6 * step for step in range(1, 11)]
    for _ in range(101):
        expected += cosine.get_last_lr()
        optimiser.step()
        cosine.step()
    assert [1e-5 * settings.rate_share(step) for step in range(111)] == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", sweep(LOOP_USERS, but=["psco"], slow=["cnap-cmf", "cactus-maml", "camelu-maml", "swav"])
)
def test_interrupted_training_resumes_to_the_same_weights(name, request, monkeypatch):
    unbroken = snapshot(trained(name, **on_tiny_backbone(name)))
    request.getfixturevalue("empty_cache")
    monkeypatch.setattr(training, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(training, "_SNAPSHOT_TIME_SHARE", math.inf)
    save, saved_steps = training._save, []

    def save_then_die(path, step, *state):
        saved_steps.append((path.name, step))
        if step in (3, 7) or path.stem != training.LAST_STAGE:
            save(path, step, *state)
        if step in (3, 7):
            raise KeyboardInterrupt
        return 0.0

    monkeypatch.setattr(training, "_save", save_then_die)
    for _ in range(4):
        try:
            resumed = trained(name, **on_tiny_backbone(name))
            break
        except KeyboardInterrupt:
            continue
    assert len(saved_steps) == len(set(saved_steps)), "a finished step ran again"
    assert same_weights(snapshot(resumed), unbroken)


@pytest.mark.parametrize("name", ["camelu", "umtra", "beclr"])
def test_divergence_fails_the_run_and_stores_nothing_of_that_method(name, empty_cache):
    result = cli("run", "--method", name, "--preset", "smoke", "--set", "learning_rate=1e30", "--episodes", 2)
    assert result.exit_code == 2 and "NaN" in result.stderr and "learning_rate" in result.stderr
    stored = {path.name.partition("_")[0] for path in Path("results").glob("*.json")}
    assert stored == ({"simpleshot"} if name == "camelu" else set())  # the control is a cell of its own
    assert not list(empty_cache.glob("checkpoints/*.safetensors"))


def test_keep_best_ends_on_the_best_validated_weights(tmp_path):
    network, accuracies, weights = nn.Linear(1, 1), iter([50.0, 70.0, 60.0]), []

    def validate():
        weights.append(snapshot(network))
        return next(accuracies)

    context = context_in(tmp_path, validate=validate)
    settings = TrainingSettings(steps=3, validate_every=1, keep_best=True)
    context.train(network, lambda step: network(torch.ones(1)).sum(), settings=settings)
    assert same_weights(snapshot(network), weights[1]) and not same_weights(weights[1], weights[2])
    assert context.curve == [(1, 50), (2, 70), (3, 60)]


@pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this CPU cannot flush denormal numbers")
def test_denormal_numbers_are_flushed_in_a_step_and_nowhere_else(tmp_path):
    network, halves = nn.Linear(1, 1), []

    def loss(step):
        halves.append((torch.tensor(torch.finfo().tiny) / 2).item())
        return network(torch.ones(1)).sum()

    context_in(tmp_path).train(network, loss, settings=TrainingSettings(steps=1))
    loss(1)
    assert halves == [0, torch.finfo().tiny / 2]


def test_selection_is_recorded_and_monitoring_changes_nothing():
    options = {"dataset": "glyphs", "split": "val", "preset": "smoke", "shots": 1, "episodes": 5}
    watched = fsbench.run("protonet", set={"validate_every": 4}, **options).iloc[0]
    selected = fsbench.run("protonet", set={"validate_every": 4, "keep_best": True}, **options).iloc[0]
    assert (watched.selected_on, watched.leakage) == ("", "clean")
    assert (selected.selected_on, selected.leakage) == ("glyphs:val", "leaked")
    assert same_weights(snapshot(trained("protonet", set={"validate_every": 4})), snapshot(trained("protonet")))


SHORT_STAGES = {
    "cactus-maml": {"embedding_steps": 1, "partitions": 1, "usable_share": 0.0, "tasks_per_step": 1},
    "cactus-protonet": {"embedding_steps": 1, "partitions": 1, "usable_share": 0.0, "train_ways": 5},
    "meta-gmvae": {"simclr_steps": 1, "validate_every": 0, "keep_best": False, "sets_per_step": 1, "samples": 2},
    "protonet": {"train_ways": 5, "train_queries": 2},
    "matchingnet": {"train_limits": (5, 10, 2)},
    "camelu-ridge": {"bank_images": 2, "most_train_ways": 2, "bank_views": 2, "bank_queries": 1},
    "camelu-maml": {"tasks_per_step": 1, "train_queries": 1},
    "umtra": {"tasks_per_step": 1},
    "maml": {"tasks_per_step": 1, "train_queries": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LOOP_USERS if name not in ("camelu", "caml", "cnaps", "cnap-cmf")])
@pytest.mark.parametrize("kind", ["characters", "photos"])
def test_the_paper_presets_take_real_steps(name, kind, folder, tmp_path):
    """Their own networks, losses and optimisers, on fewer images a step."""
    settings = {"steps": 2} | SHORT_STAGES.get(name, {})
    if name.startswith("cactus"):
        settings |= {"train_queries": 1, "train_ways": 5, "embedding_batch_size": 4}
    elif name == "meta-gmvae":
        settings["simclr_batch_size"] = 4
    elif "batch_size" in vars(registry.find(name).declared.Settings()):
        settings["batch_size"] = 2
    instance = instance_of(name, preset="paper", set=settings, train_on=folder if kind == "photos" else "glyphs")
    method = instance.method
    # Classes that look alike: on easy ones ProtoNet's softmax saturates, and its gradient is exactly zero.
    noise = images_of([picture(0, number) for number in range(96)])
    data, before = LabelledImages.group(noise, [str(number % 6) for number in range(96)]), snapshot(method)
    fit_on(instance, data if method.supervised else data.images, tmp_path / "run")
    changed = [key for key, value in method.network.named_parameters() if not torch.equal(value, before[key])]
    assert len(changed) > 0.8 * len(list(method.network.parameters()))
