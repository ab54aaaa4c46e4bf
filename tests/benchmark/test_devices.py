"""Every method, and the commands that compute, on a simulated device."""

import runpy
from random import SystemRandom

import numpy as np
import pytest
import torch

import fsbench
from fake_device import fake_device, on_device
from fsbench.audit import audit
from fsbench.methods.api import registry
from fsbench.methods.api.settings import setting_names
from fsbench.options import Options
from helpers import ON_ANY_BACKBONE, REPOSITORY, TINY_BACKBONE, Pixels, cli, on_tiny_backbone, sweep, write_folder

FEW_STEPS = {"steps": 2, "embedding_steps": 1, "simclr_steps": 1, "tuning_steps": 2, "tasks_per_step": 1}
FEW_IMAGES = {"partitions": 1, "bank_images": 6, "batch_size": 8, "embedding_batch_size": 8, "simclr_batch_size": 8}
OWN = {
    "beclr": {"steps": 3, "memory_size": 16, "clusters": 2},  # its memory fills, so that it clusters and enhances
    "psco": {"adaptation": "always", "adaptation_steps": 2},
    "cnaps": {"steps": 1, "head": "mahalanobis"},
    "cnap-cmf": {"steps": 1},
    "pt-map": {"rounds": 1, "sharpness": 1},  # at which Sinkhorn ends soon
    "camelu-ridge": {"most_train_ways": 5},
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("devices") / "shapes"
    for place, split in enumerate(("train", "val", "test")):
        write_folder(root / split, classes=20 if split == "train" else 5, per_class=8, first_label=100 * place)
    return root


@pytest.mark.parametrize("method", sweep(ON_ANY_BACKBONE, but=["centroid", "protonet"]))
def test_a_method_trains_and_scores_on_each_device_as_on_the_cpu(method, shapes, monkeypatch):
    known = setting_names(registry.find(method).declared.Settings)
    settings = {key: value for key, value in (FEW_STEPS | FEW_IMAGES).items() if key in known} | OWN.get(method, {})

    def confidences(device):
        monkeypatch.setenv("FSBENCH_CACHE", str(shapes.parent / device))
        options = {"dataset": shapes, "preset": "smoke", "shots": 1, "queries": 2, "episodes": 1} | on_tiny_backbone(
            method
        )
        fsbench.run(method, set=settings, device=device, results=device, no_control=True, **options)
        return fsbench.load_results(device, level="query").confidence

    expected = confidences("cpu")
    with fake_device("mps") as device:
        found = confidences("mps")
    # torchvision rounds UMTRA's bytes otherwise on a GPU, so that it trains on slightly different images.
    assert device.counts["calls"] and (np.allclose(found, expected, atol=0.02) or method == "umtra")
    with fake_device("cuda") as device:  # in bfloat16
        assert np.isfinite(confidences("cuda")).all() and device.counts["calls"]


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("cuda", lambda there: there + torch.ones(2)),
        ("cuda", lambda there: there.numpy()),
        ("cuda", lambda there: torch.ones(2)[there.long()]),
        ("mps", lambda there: there.double()),
    ],
)
def test_the_simulation_fails_where_a_device_would(kind, mistake):
    with fake_device(kind), pytest.raises((RuntimeError, TypeError), match=r"device|float64"):
        mistake(torch.ones(2, device=kind))


MODEL = "--preset smoke --set steps=1"
EPISODES = "--dataset shapes --shots 1 --queries 1 --episodes 2"
CMF = f"--method cnap-cmf --train-on shapes {MODEL}"
COMMANDS = [
    f"train --method protonet {MODEL} --set validate_every=1 --set keep_best=true",
    f"run {CMF} --protocol azs-1,azs-2 --fixed-from noise --fixed-size 4 {EPISODES}",
    f"strip {CMF} --output s; run --method cnap-cmf --checkpoint s {EPISODES}",
    f"run --method simpleshot --backbone {TINY_BACKBONE} {EPISODES}; check --baseline results",
    f"audit --method protonet {MODEL} --shots 1",
    f"predict few few {CMF} --save c; predict --classifier c few --reject 0.2",
    *(f"analyse {name} {CMF} {EPISODES}" for name in ("cost", "distances --components 2", "spread --sets 2")),
    *(f"plot {name} {CMF} {EPISODES} --output p.png" for name in ("features", "set-embeddings")),
    f"plot curves --method protonet {MODEL} --set steps=4 --points 2 {EPISODES} --output p.png",
    f"plot tsne --method camelu --backbone {TINY_BACKBONE} {MODEL} --set bank_images=6 {EPISODES} --output p.png",
]


# MPS is the stricter of the two, and CUDA adds bfloat16.
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("commands", "kind"),
    [*((commands, "mps") for commands in COMMANDS), *((commands, "cuda") for commands in COMMANDS[:3])],
    ids=lambda text: " ".join(text.split()[:3]),
)
def test_a_command_runs_on_a_device(commands, kind, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("FSBENCH_CACHE", str(shapes.parent / "commands"))
    (tmp_path / "shapes").symlink_to(shapes)
    write_folder(tmp_path / "few", classes=2, per_class=2)
    with fake_device(kind) as device:
        for command in commands.split("; "):
            result = cli(*command.split(), "--device", kind)
            assert result.exit_code == 0, result.stderr
    assert device.counts["calls"]


class AddsInAnyOrder(Pixels):
    """As a GPU does, unless it is asked not to."""

    def predict(self, support, labels, query):
        scores = super().predict(support, labels, query)
        return scores if torch.are_deterministic_algorithms_enabled() else scores * (1 + SystemRandom().random())


class HasNoDeterministicKernel(Pixels):
    def predict(self, support, labels, query):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        scores = super().predict(support, labels, query)
        return scores + 0.01 * torch.tensor(np.random.default_rng().normal(size=scores.shape)).to(scores)


@pytest.mark.parametrize("method", [AddsInAnyOrder, HasNoDeterministicKernel])
def test_the_checker_does_not_blame_a_method_for_its_devices_kernels(method):
    with fake_device("cuda"):
        table = audit(Options.parse(method=method, dataset="digits", shots=1, device="cuda"))
    *checked, _ = table.records
    assert {row["outcome"] for row in checked} == {"pass"} and not torch.are_deterministic_algorithms_enabled()


def test_the_gpu_check_passes_a_sound_device_and_fails_one_that_computes_otherwise(tmp_path, monkeypatch):
    check = runpy.run_path(str(REPOSITORY / "scripts" / "gpu_check.py"))
    with fake_device("mps"):
        assert check["compare"]("protonet", tmp_path, "mps", 1)["outcome"] == "pass"
        pool = torch.nn.MaxPool2d.forward
        monkeypatch.setattr(
            torch.nn.MaxPool2d, "forward", lambda self, maps: pool(self, -maps if on_device(maps) else maps)
        )
        assert check["compare"]("protonet", tmp_path, "mps", 1)["outcome"] == "DIFFERS"
