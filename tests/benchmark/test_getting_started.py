"""From an empty disk to a paper's table: the plan, the downloads, and the paper's own weights."""

import pickle
import re
import shlex
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torchvision import models

import layouts
from fsbench import timing
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.methods.backbones import hub
from fsbench.methods.builtin.camelu import CAMeLUSettings, ContextTransformer
from helpers import CPU, REPOSITORY, cli, cli_rows, model_of, picture, write_catalogue_folders

PAPER = ["--data", "data", "--preset", "paper"]


def said(*arguments):
    result = cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stdout.split())


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The address of the folder `mirror`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "mirror").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "mirror")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def classes(name, split="test"):
    return CATALOGUE[name].official["classes"][split][:5]


@pytest.mark.sweep
def test_the_readmes_commands_go_from_an_empty_folder_to_a_table(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "PER_CLASS", 10)
    for name, layout, archive in (
        ("cifar-fs", layouts.cifar, "cifar-100-python.tar.gz"),
        ("cub", layouts.cub, "CUB_200_2011.tgz"),
        ("aircraft", layouts.aircraft, "fgvc-aircraft-2013b.tar.gz"),
        ("meta-inat", lambda root, names: layouts.meta_inat(root / "meta_iNat", names), "meta_inat.tar"),
    ):
        layout(tmp_path / name, classes(name))
        layouts.packed(tmp_path / name, f"mirror/{archive}")
    for number, (file, split) in enumerate({"train": "train", "validation": "val", "test": "test"}.items()):
        pixels = np.stack([picture(100 + 5 * number + row // 30, row) for row in range(150)])
        rows = {name: list(range(30 * at, 30 * at + 30)) for at, name in enumerate(classes("mini-imagenet", split))}
        Path(f"mirror/mini-imagenet-cache-{file}.pkl").write_bytes(
            pickle.dumps({"image_data": pixels, "class_dict": rows})
        )
    lines = re.findall(r"^fsbench (.* camelu-2 .*)", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
    plan, get, run = (shlex.split(line.replace("~/data", "data"), comments=True) for line in lines)

    assert "30 gap. Those not stored take 3 trainings" in said(*plan) and not Path("data").exists()
    said(*get, "--mirror", mirror, "--skip-checksums")
    timed = said(*plan)
    assert "30 to run" in timed and "missing" not in timed and len(re.findall(r" 10 0 0 1 \d+ (s|min)", timed)) == 3
    assert "unofficial test images of mini-imagenet, cifar-fs, cub, aircraft, meta-inat;" in timed
    rows = cli_rows(*run, "--episodes", 2)
    assert [bool(row["measured"]) for row in rows] == [True] * 30
    assert all("unofficial training images of mini-imagenet" in row["differences"] for row in rows)


def test_the_plans_commands_can_be_copied():
    plan = cli("reproduce", "cmf-2", "--preset", "paper", "--data", "my data", "--dry-run").stdout
    commands = re.findall(r"`(.*?)`", plan)
    assert f"fsbench data get --for cmf-2 --preset paper --data '{Path.cwd()}/my data'" in commands
    assert any(re.fullmatch(r"hf download .* --local-dir '.*my data/imagenet-1k'", command) for command in commands)


def test_the_plan_names_all_that_is_missing_at_once():
    plan = said("reproduce", "cmf-2", *PAPER, "--dry-run")
    names = "omniglot-md aircraft-md cub dtd quickdraw vgg-flower traffic-sign mscoco mnist cifar10 cifar100"
    for name in [*names.split(), "weights/resnet18-cnaps.pth"]:
        assert re.search(rf"{name} [\d.]+ [MG]B download", plan), name
    assert "imagenet-md 148 GB by hand" in plan and "fungi 13 GB by hand" in plan and "hf download" in plan
    assert "take 2 trainings" in plan and "the first 5,000 drawings" in plan and "backbone" not in plan
    assert "take 84 trainings" in said("reproduce", "camelu-1", *PAPER, "--dry-run")  # 28 models, each with 3 seeds


def test_the_plan_downloads_no_backbone(monkeypatch):
    write_catalogue_folders("imagenet-964", classes=6, per_class=11)
    write_catalogue_folders("cub", classes=6, per_class=11)
    monkeypatch.setattr(hub, "is_downloaded", lambda repository: False)
    monkeypatch.setattr(hub, "download", None)
    plan = said("reproduce", "camelu-6", "--data", "data", "--dry-run")
    assert "vit_base_patch16_clip_224.openai+gelu 599 MB download" in plan and "4 to run" in plan


def test_under_paper_a_row_has_the_papers_backbone_or_a_marked_stand_in():
    write_catalogue_folders("mini-imagenet", classes=5, per_class=10)
    small = [f"--set=camelu.{one}" for one in ("steps=1", "layers=1", "mlp_width=8", "queries_per_task=1")]
    run = ["reproduce", "camelu-7", *PAPER, *small, "--seeds", 0, "--episodes", 2, "--image-size", 32]

    def proposed(*options):
        return cli_rows(*run, *options)[30]

    assert "weights/resnet50-imagenet-964.pth is missing" in proposed()["gap"]
    assert "add --stand-ins" in cli(*run, "--backbone", "resnet18.a1_in1k").stderr
    other = ["--stand-ins", "--backbone", "resnet18.a1_in1k"]
    assert "the backbone resnet18.a1_in1k" in proposed(*other)["differences"] and "with a stand-in" in said(
        *run, *other
    )
    assert "backbone resnet50.a1_in1k" in proposed("--stand-ins", "--dry-run")["differences"]
    Path("data/weights").mkdir()
    state = {f"m.{key}": value for key, value in models.resnet50(num_classes=964).state_dict().items()}
    torch.save(state, "data/weights/resnet50-imagenet-964.pth")
    assert "backbone" not in proposed()["differences"] and proposed()["leakage"] == "clean"


def lightning_checkpoint(path, monkeypatch):
    """As Lightning Bolts saved SimCLR."""
    kinds = []
    for module, name, base in (
        ("utilities.parsing", "AttributeDict", dict),
        ("callbacks.model_checkpoint", "ModelCheckpoint", object),
    ):
        for known in ("", f".{module.partition('.')[0]}", f".{module}"):
            monkeypatch.setitem(sys.modules, f"pytorch_lightning{known}", ModuleType(f"pytorch_lightning{known}"))
        kinds.append(type(name, (base,), {"__module__": f"pytorch_lightning.{module}"}))
        setattr(sys.modules[f"pytorch_lightning.{module}"], name, kinds[-1])
    state = {f"encoder.{key}": value for key, value in models.resnet50().state_dict().items()}
    state |= {
        "projection.model.0.weight": torch.zeros(8, 2048),
        "non_linear_evaluator.block_forward.2.weight": torch.zeros(8, 8),
    }
    torch.save({"state_dict": state, "hyper_parameters": kinds[0](lr=1), "callbacks": {kinds[1]: {"best": 1}}}, path)


@pytest.mark.sweep
def test_the_authors_weights_are_fetched_and_scored_in_place_of_training(mirror, monkeypatch):
    write_catalogue_folders("mini-imagenet", classes=5, per_class=10)
    extractor = {f"m.{key}": value for key, value in models.resnet50(num_classes=964).state_dict().items()}
    torch.save(extractor, "mirror/resnet50.pth")
    model = ContextTransformer(CAMeLUSettings(layers=1, mlp_width=8), 5, 2048).state_dict()
    torch.save(
        model | {f"extractor.{key}": extractor[key] for key in extractor if ".fc." not in key}, "mirror/best_model.pth"
    )
    lightning_checkpoint("mirror/simclr_imagenet.ckpt", monkeypatch)
    got = cli("data", "get", "--for", "camelu-3", *PAPER, "--mirror", mirror)
    assert got.exit_code == 2 and "swav_imagenet.pth.tar answered 404" in got.stderr
    assert len(got.stdout.split()) == 3 and "cannot download meta-inat" in got.stderr

    options = [*PAPER, "--authors-checkpoints", "--episodes", 2, "--image-size", 32]
    for rows in (cli_rows("reproduce", "camelu-3", *options), cli_rows("table", "--paper", "camelu-3")):
        measured = {row["row"]: row for row in rows if row["measured"]}
        assert {name: row["leakage"] for name, row in measured.items()} == {"SimCLR": "leaked", "CAMeLU": "clean"}
        assert "the authors' one trained model" in measured["CAMeLU"]["differences"]
    assert "no effect" in cli("reproduce", "camelu-2", *options).stderr


def test_a_trainings_time_is_its_steps_and_its_images_once(monkeypatch):
    """On a clock that a step advances by 2 s, and the embedding of an image by 1 s."""
    now, model = [0.0], model_of("camelu", set={"steps": 1000, "bank_images": 200})
    monkeypatch.setattr(timing, "clock_on", lambda device: now[0])

    def ticking(owner, name, seconds):
        plain = getattr(owner, name)

        def timed(self, *arguments):
            now[0] += seconds(*arguments)
            return plain(self, *arguments)

        monkeypatch.setattr(owner, name, timed)

    ticking(ContextTransformer, "from_reduced", lambda *_: 2)
    ticking(type(model.backbone), "embed", len)
    assert timing._time(model, CPU, 0).seconds_for(model) == 2 * 1000 + 200 * (3 + 2)
