"""What a GPU run does differently, as far as a CPU can show it."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fsbench
from fake_device import fake_device
from fsbench.core.cache import digest
from fsbench.methods.api.extractor import folded
from fsbench.methods.toolkit.features import one_ahead
from fsbench.options import Options
from fsbench.plan.jobs import plan_jobs
from fsbench.regression.baseline import rerun
from fsbench.stats.selection import stored_cells
from helpers import built, cli, cli_rows, python


@pytest.mark.parametrize("name", ["simpleshot", "protonet", "cnaps"])
def test_mixed_precision_gives_float32_features_near_the_full_ones(name, monkeypatch):
    method, images = built(name), torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    full = method.embed(images, method.adapt(images))
    monkeypatch.setenv("FSBENCH_PRECISION", "bfloat16")
    mixed = method.embed(images, method.adapt(images))
    assert mixed.dtype == torch.float32 and 1e-4 < (mixed - full).norm() / full.norm() < 0.1


RUN = ["run", "--method", "caml,maml", "--preset", "smoke", "--dataset", "glyphs", "--shots", 1, "--episodes", 3]
RUN += ["--set", "steps=2", "--set", "bank_images=32"]
SIMPLESHOT = {"preset": "smoke", "dataset": "digits", "shots": 1, "episodes": 3}


@pytest.mark.sweep
def test_each_precision_has_its_own_results_weights_and_features(empty_cache, monkeypatch):
    mixed = cli(*RUN, "--precision", "bfloat16")
    assert "CAML, SimpleShot: backbone resnet18, bfloat16." in " ".join(mixed.stdout.split())
    assert mixed.stdout.count("bfloat16") == 1
    assert [row["precision"] for row in cli_rows(*RUN)] == ["float32"] * 3
    assert len(fsbench.load_results()) == 5 and "SimpleShot (bfloat16)" in cli("table").stdout
    assert len([folder for folder in (empty_cache / "features").iterdir() if folder.is_dir()]) == 2
    assert len(list((empty_cache / "checkpoints").glob("*.safetensors"))) == 3
    queries = fsbench.load_results(level="query").query("method == 'simpleshot'")
    assert not np.array_equal(*(cell.confidence for _, cell in queries.groupby("cell")))

    monkeypatch.setenv("FSBENCH_PRECISION", "bfloat16")
    assert [row["precision"] for row in cli_rows(*RUN)] == ["bfloat16", "float32", "bfloat16"]
    assert cli_rows(*RUN, "--precision", "float32")[0]["precision"] == "float32" and len(fsbench.load_results()) == 5


@pytest.mark.parametrize(("baseline", "environment"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_check_reruns_at_its_baselines_precision(baseline, environment, monkeypatch):
    fsbench.run("simpleshot", precision=baseline, results="baseline", **SIMPLESHOT)
    monkeypatch.setenv("FSBENCH_PRECISION", environment)
    (old,) = stored_cells(Path("baseline"))
    (new,) = rerun([old], None, "cpu", Path("scratch"))
    assert new.model == old.model and new.runs[0].predictions == old.runs[0].predictions


def test_check_takes_no_result_of_the_other_precision_for_a_missing_one():
    for precision in ("float32", "bfloat16"):
        fsbench.run("simpleshot", precision=precision, results=precision, **SIMPLESHOT)
    checked = cli("check", "--baseline", "bfloat16", "--results", "float32")
    assert checked.exit_code == 1 and "no such result in bfloat16" in checked.stdout


def test_what_release_1_stored_in_bfloat16_serves_that_precision_alone(empty_cache):
    options = SIMPLESHOT | {"train_on": "glyphs", "set": {"steps": 1, "train_queries": 1}}
    jobs = {}
    for precision in ("float32", "bfloat16"):
        (jobs[precision],) = plan_jobs(Options.parse(method="protonet", precision=precision, **options))
    fsbench.run("protonet", precision="bfloat16", **options)
    # Release 1 hashed no precision, and recorded it only in the provenance and the training report.
    model, (stored,) = jobs["bfloat16"].model, Path("results").glob("*.json")
    choices = {key: value for key, value in model.training_choices.items() if key != "precision"}
    cached = (
        empty_cache / "checkpoints" / f"{digest(choices, model.training.names, model.training.digest, 0)}.safetensors"
    )
    jobs["bfloat16"].checkpoint.replace(cached)
    document = json.loads(stored.read_text()) | {"version": 2}
    del document["model"]["precision"], document["model"]["sources"]
    stored.unlink()
    Path("results/old.json").write_text(json.dumps(document))

    for precision, is_served in (("float32", False), ("bfloat16", True)):
        (job,) = plan_jobs(Options.parse(method="protonet", precision=precision, **options))
        assert (not job.is_pending, job.checkpoint == cached) == (is_served, is_served)
    assert list(fsbench.load_results().precision) == ["bfloat16"]


@pytest.mark.parametrize(
    ("capability", "options", "expected"),
    [
        ((9, 0), {}, "bfloat16"),
        ((7, 0), {"device": "cuda"}, "float32"),
        ((9, 0), {"device": "cpu"}, "float32"),
        ((9, 0), {"launcher": "slurm"}, "float32"),
        (None, {"launcher": "slurm", "device": "cuda"}, "bfloat16"),
    ],
)
def test_the_default_precision_is_that_of_the_device_that_will_run(capability, options, expected):
    with fake_device("cuda", capability, gpus=int(bool(capability))):
        assert Options.parse(**options).run_precision == expected


class Branching(nn.Module):
    """Its convolution's maps are read twice, so its batch norm cannot be folded."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.norm.running_mean += 1

    def forward(self, images):
        maps = self.convolution(images)
        return (self.norm(maps) + maps).mean(dim=(2, 3))


def test_batch_norms_are_folded_only_where_the_features_stay_the_same():
    images, resnet = torch.rand(4, 3, 32, 32), built("simpleshot").backbone.extractor()
    for network, norms in ((resnet, 0), (Branching().eval(), 1)):
        faster = folded(network, 32)
        assert sum(isinstance(module, nn.BatchNorm2d) for module in faster.modules()) == norms
        torch.testing.assert_close(faster(images), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.sweep
def test_cached_features_need_neither_timm_nor_the_backbone():
    options = SIMPLESHOT | {"train_on": "glyphs", "preprocess": "native", "image_size": 32, "set": {"steps": 1}}
    first = fsbench.run("camelu", **options)
    again = python(f"""
        import sys, fsbench
        table = fsbench.run("camelu", results="again", **{options})
        print(table.accuracy.tolist(), table.pixel_mean[0], {{"timm", "torchvision"}} & set(sys.modules))
        """)
    assert again.strip() == f"{first.accuracy.tolist()} 0.485,0.456,0.406 set()"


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
