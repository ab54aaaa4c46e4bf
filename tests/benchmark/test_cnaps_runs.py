"""CNAPs through the commands: protocols, stripping, the authors' files, and training on several datasets."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchvision.models import resnet18

import fsbench
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.evaluate import adapt_to
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.builtin.cnaps import CNAPs
from fsbench.methods.toolkit.tasks.drawn import VariableTasks
from fsbench.training import load
from helpers import (
    CPU,
    built,
    cli,
    cli_rows,
    context_in,
    fit_on,
    instance_of,
    model_of,
    same_weights,
    snapshot,
    split_of,
    trained,
    write_folder,
)

SMOKE = ["--preset", "smoke", "--shots", 1, "--episodes", 4]


def logits(method, state, labels, seed=0):
    images = torch.rand(len(labels) + 3, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    features = method.embed(images, state)[None]
    return method.classify(features[:, :-3], torch.tensor([labels]), features[:, -3:])[0]


def test_both_methods_run_under_all_protocols_on_the_same_episodes():
    rows = cli_rows("run", "--method", "cnaps,cnap-cmf", "--protocol", "standard,azs-1,azs-2", *SMOKE)
    assert len(rows) == 3 * 3 * 2 and all(row["accuracy"] for row in rows)
    assert len({(row["dataset"], row["fingerprint"]) for row in rows}) == 2
    assert {(row["method"], row["image_size"]) for row in rows} == {
        ("cnaps", "32"),
        ("cnap-cmf", "32"),
        ("simpleshot", "32"),
    }
    assert {row["fixed_from"] for row in rows if row["protocol"] == "azs-2"} == {"glyphs"}


def test_film_is_one_for_a_dataset_under_azs_1_and_one_for_all_under_azs_2(monkeypatch):
    trained("cnaps")
    embed, films = CNAPs.embed, set()

    def watched(self, images, state):
        films.add(torch.cat(state.film, dim=-1).numpy().tobytes())
        return embed(self, images, state)

    monkeypatch.setattr(CNAPs, "embed", watched)
    # Fixed seeds that no other test uses, so that no features come from the cache.
    for protocol, seed, distinct in (("standard", None, 6), ("azs-1", 71, 2), ("azs-2", 72, 1)):
        films.clear()
        fsbench.run("cnaps", preset="smoke", shots=1, episodes=3, protocol=protocol, fixed_seeds=seed, no_control=True)
        assert len(films) == distinct


@pytest.mark.parametrize(("name", "settings"), [("cnap-cmf", {}), ("cnaps", {"autoregressive": True, "steps": 1})])
def test_the_stripped_model_gives_the_same_logits(name, settings):
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    assert (
        cli("strip", "--method", name, "--preset", "smoke", *sets, "--fixed-seed", 3, "--output", "s.st").exit_code == 0
    )
    assert {key.split(".")[0] for key in load_file("s.st")} == {"backbone", "classifier", "film"}
    instance = load(model_of(name, set=settings), 0, CPU)
    whole, stripped = instance.method, trained(name, checkpoint="s.st")
    state = adapt_to(instance, FixedSet.draw(DatasetLoader().open("glyphs"), 25, 3))
    expected = logits(whole, state, [0, 1, 2, 0])
    assert torch.equal(logits(stripped, None, [0, 1, 2, 0]), expected)
    assert not torch.allclose(logits(whole, None, [0, 1, 2, 0]), expected)
    assert torch.allclose(logits(stripped, None, [1, 2, 0, 1]), expected.roll(1, dims=1), atol=1e-4)


def test_a_stripped_model_is_scored_as_azs_2_through_the_cache_and_refuses_the_rest(monkeypatch):
    cli("strip", "--method", "cnaps", "--preset", "smoke", "--fixed-from", "digits", "--output", "s.st")
    run = ["run", "--method", "cnaps", "--dataset", "digits", *SMOKE, "--queries", 30, "--no-control"]
    (whole,) = cli_rows(*run, "--protocol", "azs-2", "--fixed-from", "digits", "--train-on", "glyphs")
    (stripped,) = cli_rows(*run, "--checkpoint", "s.st")
    same = ("accuracy", "protocol", "fixed_from", "unscored_queries", "leakage", "backbone")
    assert [stripped[key] for key in same] == [whole[key] for key in same] and whole["unscored_queries"] != "0"
    monkeypatch.setattr(CNAPs, "embed", None)
    assert cli_rows(*run, "--checkpoint", "s.st", "--results", "again")[0]["accuracy"] == whole["accuracy"]
    for change, message in (
        (["--protocol", "standard"], "it is stripped"),
        (["--fixed-from", "noise"], "it is stripped"),
        (["--fixed-seeds", 4], "it is stripped"),
        (["--set", "film=false"], "cannot change"),
    ):
        result = cli(*run, "--checkpoint", "s.st", *change)
        assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["strip", "--method", "protonet", "--output", "s.st"], "no FiLM generators"),
        (["strip", "--method", "cnaps", "--set", "norm=task-norm", "--output", "s.st"], "TaskNorm"),
        (["run", "--method", "cnaps", "--set", "norm=task-norm", "--protocol", "azs-2"], "TaskNorm"),
        (["run", "--method", "cnaps", "--preset", "paper"], "on no model hub"),
        (["run", "--method", "cnaps", "--backbone", "resnet50.a1_in1k"], "adapts a ResNet-18"),
        (["run", "--method", "cnaps", "--image-size", 28], "--image-size 32"),
        (["run", "--method", "cnaps", "--set", "train_limits=3,50,5"], "between 5 and"),
    ],
)
def test_what_cannot_work_is_refused_before_training(arguments, message):
    result = cli(*arguments)
    assert result.exit_code == 2 and message in result.stderr and "Training" not in result.stderr


def test_switching_film_off_scores_the_same_weights_on_the_plain_backbone():
    on, off = trained("cnaps"), trained("cnaps", set={"film": False})
    assert same_weights(snapshot(on), snapshot(off))
    images = torch.rand(3, 3, 32, 32)
    assert torch.allclose(off.embed(images, off.adapt(images)), built("centroid").embed(images, None), atol=1e-4)


def authors_backbone():
    resnet = resnet18()
    resnet.conv1, resnet.maxpool, resnet.fc = nn.Conv2d(3, 64, 5, 2, 1, bias=False), nn.Identity(), nn.Identity()
    return resnet.eval()


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["cnaps", "cnap-cmf"])
def test_the_paper_preset_takes_the_authors_backbone_and_real_steps(name, tmp_path):
    resnet, images = authors_backbone(), torch.rand(2, 3, 84, 84)
    torch.save({"state_dict": resnet.state_dict()}, "pretrained_resnet.pt.tar")
    settings = {"steps": 2, "tasks_per_step": 2, "train_limits": "5,5,1", "validate_every": 0, "keep_best": False}
    instance = instance_of(name, preset="paper", backbone="pretrained_resnet.pt.tar", set=settings)
    method = instance.method
    assert (
        sum(value.numel() for value in method.network.parameters())
        == {"cnaps": 20_559_493, "cnap-cmf": 20_567_365}[name]
    )
    assert torch.allclose(method.embed(images, None), resnet(2 * images - 1), atol=1e-4)
    before = snapshot(method)
    fit_on(instance, split_of("digits").data, tmp_path / "run")
    changed = {key.split(".")[0] for key, value in snapshot(method).items() if not torch.equal(value, before[key])}
    assert changed == {"set_encoder", "generators", "classifier"}


def authors_state(autoregressive, task_norm):
    """Random tensors under the published key names, written out apart from fsbench's own modules."""
    state = {f"feature_extractor.{key}": value for key, value in authors_backbone().state_dict().items()}

    def linear(key, inputs, outputs):
        state.update({f"{key}.{name}": value for name, value in nn.Linear(inputs, outputs).state_dict().items()})

    for layer in range(1, 6):
        block = nn.Sequential(nn.Conv2d(3 if layer == 1 else 64, 64, 3), nn.BatchNorm2d(64))
        state |= {f"set_encoder.pre_pooling_fn.layer{layer}.{key}": value for key, value in block.state_dict().items()}
    for norm in [key.removesuffix("running_var") for key in state if key.endswith("running_var")] * task_norm:
        state |= {norm + key: torch.rand(1) for key in ("a", "b", "batch_mean", "batch_var", "context_size")}
    if autoregressive:
        state |= {f"feature_adaptation_network.{key}": value for key, value in state.items() if key.startswith("feat")}
    for stage, (inputs, width) in enumerate(zip((64, 64, 128, 256), (64, 128, 256, 512), strict=True)):
        prefix = f"feature_adaptation_network.layers.{stage}"
        heads = [
            f"{prefix}.{name}_processors.{block}" for name in ("gamma1", "beta1", "gamma2", "beta2") for block in (0, 1)
        ]
        linear(f"{prefix}.shared_layer.0", inputs if autoregressive else 64, width)
        for head in heads:
            state[head.replace("processors", "regularizers")] = 0.1 * torch.randn(width)
        for mlp in heads + [f"{prefix}.shared_layer"] * autoregressive:
            for index in (2, 4, 6) if autoregressive else (0, 2, 4):
                linear(f"{mlp}.{index}.linear", width, width)
        if autoregressive:
            linear(f"{prefix}.shared_layer_post.0", width, width)
            for head in heads:
                linear(f"{head}.0", width + 64, width)
    for kind, width in (("weight", 512), ("bias", 1)):
        for index, inputs in enumerate((512, width, width), 1):
            linear(f"classifier_adaptation_network.{kind}_means_processor.linear{index}", inputs, width)
    return state


@pytest.mark.parametrize(("autoregressive", "task_norm"), [(False, False), (True, True)])
def test_the_authors_checkpoints_load_with_each_tensor_in_its_role(autoregressive, task_norm):
    state = authors_state(autoregressive, task_norm)
    prefix = "feature_adaptation_network.layers.2."
    for key in state:
        if re.fullmatch(rf"{re.escape(prefix)}\w+_regularizers\.\d", key) and not key.endswith("beta1_regularizers.1"):
            state[key].zero_()
    torch.save(state, "model.pt")
    method = trained("cnaps", preset=None, checkpoint="model.pt")
    settings = method.settings
    assert (settings.autoregressive, settings.norm == "task-norm", method.image_size) == (autoregressive, task_norm, 84)
    changes = method.adapt(torch.rand(2, 3, 84, 84)).film[2] - torch.tensor([[1.0], [0.0]])
    assert changes.abs().sum(-1).nonzero().tolist() == [[1, 0, 1]], "only block 1's first β may move"
    assert torch.equal(
        method.network.generators[2].heads[5][2].linear.bias, state[f"{prefix}beta1_processors.1.2.linear.bias"]
    )

    del state["set_encoder.pre_pooling_fn.layer3.0.bias"]
    torch.save(state, "model.pt")
    result = cli("run", "--method", "cnaps", "--checkpoint", "model.pt")
    assert result.exit_code == 2 and "lacks the key" in result.stderr


def test_a_task_comes_from_one_dataset_and_each_dataset_is_as_likely():
    parts = [split_of("glyphs", "train").data, split_of("digits").data.with_at_least(180)]
    data = LabelledImages.join(parts)
    tasks = VariableTasks(data, MetaDatasetSampler(6, 12, 2), torch.from_numpy)
    torch.manual_seed(0)
    shares = []
    for _ in range(300):
        task = tasks.draw()
        images, labels = (
            torch.cat([task.support, task.query], 1)[0],
            torch.cat([task.support_labels, task.query_labels], 1)[0],
        )
        assert len(set(zip(data.labels[images], labels.tolist(), strict=True))) == len(labels.unique())
        shares.append(float((images < len(parts[0])).float().mean()))
    assert set(shares) == {0, 1} and np.mean(shares) == pytest.approx(0.5, abs=0.1)


def test_weights_are_kept_when_more_than_half_of_the_datasets_improve(tmp_path):
    # The best mean is the fourth's, but only two of its four datasets improve on the second.
    votes = iter([[50, 50, 50, 50], [51, 51, 51, 0], [99, 99, 0, 0], [99, 99, 51, 0]])
    network, weights = nn.Linear(1, 1), []

    def validate():
        weights.append(snapshot(network))
        return next(votes)

    settings = TrainingSettings(steps=4, validate_every=1, keep_best=True)
    context_in(tmp_path, validate=validate).train(network, lambda step: network(torch.ones(1)).sum(), settings=settings)
    assert same_weights(snapshot(network), weights[1])


def test_only_datasets_with_enough_val_classes_vote(tmp_path):
    for name, val_classes in (("many", 5), ("few", 1)):
        write_folder(tmp_path / name / "train", per_class=4, first_label=10 * val_classes)
        write_folder(tmp_path / name / "val", classes=val_classes, per_class=4, first_label=100 * val_classes)
    settings = {"steps": 2, "validate_every": 2, "keep_best": True, "validation_episodes": 2}
    options = {"dataset": "digits", "preset": "smoke", "shots": 1, "episodes": 2, "set": settings}
    assert fsbench.run("matchingnet", train_on="glyphs,few,many", **options).selected_on[0] == "glyphs:val,many:val"
    with pytest.raises(fsbench.FsbenchError, match="need 5 classes, but val's test split has 1"):
        fsbench.run("matchingnet", train_on=["glyphs", Path("few/val")], **options)
