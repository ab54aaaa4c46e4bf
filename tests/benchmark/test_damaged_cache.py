"""Damage to any cached file changes no score."""

import shutil
from pathlib import Path

import pytest
import torch

import fsbench
from fsbench.core.cache import cached_json
from fsbench.methods.toolkit import training
from helpers import cli, context_in


def zero_the_middle(path):
    stored = bytearray(path.read_bytes())
    start, end = len(stored) * 6 // 10, len(stored) * 9 // 10
    stored[start:end] = bytes(end - start)
    path.write_bytes(stored)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("method", "kinds"),
    [
        ("simpleshot", ["features"]),
        ("simpleshot", ["parquet", "digests", "backbones", "copies"]),
        ("protonet", ["checkpoints"]),
        ("protonet", ["pixels"]),
        ("camelu", ["banks"]),
    ],
)
def test_zeroed_bytes_are_noticed_and_computed_again(method, kinds, new_cache):
    def answers(results):
        fsbench.run(method, dataset="glyphs", preset="smoke", shots=1, episodes=4, no_control=True, results=results)
        return fsbench.load_results(results, level="query")[["predicted", "confidence"]]

    before = answers("before")
    damaged = [path for kind in kinds for path in (new_cache / kind).rglob("[!.]*.*")]
    for path in damaged:
        zero_the_middle(path)
    spoiled = [path.read_bytes() for path in damaged]
    for made_from_them in {"checkpoints", "features"} - set(kinds):
        shutil.rmtree(new_cache / made_from_them, ignore_errors=True)
    assert answers("after").equals(before)
    assert damaged and all(path.read_bytes() != stored for path, stored in zip(damaged, spoiled, strict=True))


def test_a_changed_digit_is_noticed(empty_cache):
    cached_json("sides", "key", lambda: 500)
    path = empty_cache / "sides" / "key.json"
    path.write_bytes(path.read_bytes()[:-3] + b"900")
    assert cached_json("sides", "key", lambda: 500) == 500


def test_training_does_not_resume_from_a_damaged_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SNAPSHOT_SECONDS", 0)

    def train():
        torch.manual_seed(0)
        network = torch.nn.Linear(200, 200)
        context = context_in(tmp_path / "run", settings=fsbench.TrainingSettings(steps=3))
        context.train(network, lambda step: network(torch.ones(200)).square().mean())
        return network.weight

    unbroken = train()
    (snapshot,) = (tmp_path / "run").glob("*.pt")
    zero_the_middle(snapshot)
    assert torch.equal(train(), unbroken)


@pytest.mark.parametrize("use", [["protonet", "--checkpoint"], ["simpleshot", "--backbone"]])
def test_a_users_damaged_checkpoint_is_refused(use):
    cli("train", "--method", "protonet", "--preset", "smoke", "--output", "model.safetensors")
    run = ["run", "--dataset", "digits", "--shots", 1, "--episodes", 2, "--method", *use, "model.safetensors"]
    assert cli(*run).exit_code == 0
    with Path("model.safetensors").open("r+b") as file:
        file.seek(-70_000, 2)
        file.write(bytes(64_000))
    result = cli(*run)
    assert result.exit_code == 2 and "does not match its checksum" in result.stderr
