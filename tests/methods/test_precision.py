"""What a GPU run does differently, as far as a CPU can show it."""

import threading

import pytest
import torch

import fsbench
from fsbench.methods.toolkit.loading import one_ahead
from helpers import built, cli, cli_rows


@pytest.mark.parametrize("name", ["simpleshot", "protonet", "cnaps"])
def test_mixed_precision_gives_float32_features_near_the_full_ones(name, monkeypatch):
    method, images = built(name), torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    full = method.embed(images, method.adapt(images))
    monkeypatch.setenv("FSBENCH_PRECISION", "bfloat16")
    mixed = method.embed(images, method.adapt(images))
    assert mixed.dtype == torch.float32 and 1e-4 < (mixed - full).norm() / full.norm() < 0.1


def test_results_record_the_precision_and_features_are_cached_apart(empty_cache, monkeypatch):
    run = ["run", "--method", "caml,maml", "--preset", "smoke", "--dataset", "glyphs", "--shots", 1, "--episodes", 3]
    run += ["--set", "steps=2", "--set", "bank_images=32"]
    monkeypatch.setenv("FSBENCH_PRECISION", "bfloat16")
    assert [row["precision"] for row in cli_rows(*run)] == ["bfloat16", "float32", "bfloat16"]
    assert cli("table").stdout.count("(bfloat16)") == 2

    monkeypatch.delenv("FSBENCH_PRECISION")
    cli(*run, "--results", "again")
    recorded = fsbench.load_results("again").set_index("method").precision
    assert (recorded["caml"], recorded["simpleshot"]) == ("bfloat16", "float32")  # CAML's weights are the same ones
    assert len([folder for folder in (empty_cache / "features").iterdir() if folder.is_dir()]) == 2


def test_a_misspelt_precision_is_refused(monkeypatch):
    monkeypatch.setenv("FSBENCH_PRECISION", "bfloat")
    result = cli("run", "--method", "simpleshot")
    assert result.exit_code == 2 and "Did you mean 'bfloat16'" in result.stderr


def test_the_loader_works_one_item_ahead_and_passes_errors_on():
    second_is_made = threading.Event()

    def items():
        yield 0
        second_is_made.set()
        yield None
        raise KeyError("unreadable")

    loaded = one_ahead(items())
    assert next(loaded) == 0 and second_is_made.wait(60) and next(loaded) is None
    with pytest.raises(KeyError, match="unreadable"):
        next(loaded)
