"""Every method, and the commands that compute, on a simulated device."""

import runpy
import shutil
from random import SystemRandom

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fsbench
from fake_device import fake_device, on_device
from fsbench import runner
from fsbench.audit import audit
from fsbench.core.device import default_precision, devices_in_turn, select_device
from fsbench.methods.api import registry
from fsbench.methods.api.settings import setting_names
from fsbench.methods.builtin import maml
from fsbench.methods.toolkit import features
from fsbench.methods.toolkit import training as loop
from fsbench.options import Options
from helpers import (
    ON_ANY_BACKBONE,
    REPOSITORY,
    TINY_BACKBONE,
    Pixels,
    cli,
    on_tiny_backbone,
    same_weights,
    sweep,
    write_folder,
)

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


@pytest.mark.parametrize(
    "method",
    sweep(ON_ANY_BACKBONE, but=["centroid", "protonet"], slow=["cnaps", "cnap-cmf", "pt-map", "cactus-maml", "beclr"]),
)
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


@pytest.mark.parametrize(
    ("capability", "starts", "chosen"), [((7, 0), True, "cpu"), ((8, 6), True, "cuda"), ((8, 6), False, "cpu")]
)
def test_auto_takes_no_gpu_that_torch_cannot_run_on(capability, starts, chosen, monkeypatch):
    with fake_device("cuda", capability), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "compute_120"])
        patch.setattr(torch.cuda, "is_available", lambda: starts)
        assert {select_device(name).type for name in ["auto", *devices_in_turn("auto", 2)]} == {chosen}
        if chosen == "cpu":
            assert default_precision("auto") == "float32"
            with pytest.raises(fsbench.FsbenchError, match="cannot run on 'cuda'"):
                select_device("cuda")


def test_float32_switches_tf32_off_while_a_model_runs():
    class Looks(Pixels):
        def predict(self, support, labels, query):
            assert not torch.backends.cudnn.allow_tf32
            return super().predict(support, labels, query)

    fsbench.run(Looks, dataset="digits", shots=1, episodes=2)
    assert torch.backends.cudnn.allow_tf32


def test_a_full_gpu_lowers_the_batch_and_loses_no_feature(monkeypatch):
    monkeypatch.setattr(features, "_lowered", {})
    batches, images = [], torch.rand(50, 3, 4, 4)

    def embed(batch):
        batches.append(len(batch))
        if len(batch) > 15:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return batch.flatten(1)

    with fake_device("cuda"):
        found = [features.embed_in_batches(embed, images.to("cuda")).cpu() for _ in range(2)]
    assert all(one.equal(images.flatten(1)) for one in found) and batches == [50, 25, *[12, 12, 12, 12, 2] * 2]


def test_a_training_that_fills_the_gpu_goes_on_to_the_same_weights(new_cache, monkeypatch):
    options = Options.parse(method="protonet", preset="smoke", train_on="glyphs", device="cuda", set={"steps": 4})
    finite, offloaded = loop._require_finite, []

    def fails_at_first(values, what, step):
        if step == 2 and not torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        offloaded.append(step)
        finite(values, what, step)

    with fake_device("cuda"):
        undisturbed = load_file(runner.train(options, None, False))
        shutil.rmtree(new_cache / "checkpoints")
        monkeypatch.setattr(loop, "_require_finite", fails_at_first)
        monkeypatch.setattr(loop, "SNAPSHOT_SECONDS", 0)
        monkeypatch.setattr(loop, "_SNAPSHOT_TIME_SHARE", 1e9)
        assert same_weights(load_file(runner.train(options, None, False)), undisturbed)
    assert offloaded[:4] == [0, 1, 2, 3]


def test_maml_pools_alike_on_mps():
    maps = torch.randn(2, 3, 7, 7)
    with fake_device("mps"):
        assert maml._pool(maps.to("mps")).cpu().equal(torch.nn.functional.max_pool2d(maps, 2))
