import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import models

import fsbench
from fsbench.datasets import split
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.leakage import judge
from fsbench.methods.backbones.pretraining import declared_lineage, lineage_of_timm_model
from helpers import FIXTURES, SHARED_DATA, Pixels, cli, encode, needs_shared_data, split_of, write_folder
from layouts import photo, photo_folders, write


def official_classes(name, root):
    """The official test classes, with made-up images."""
    write_folder(
        root / name / (CATALOGUE[name].partition or ""),
        names=CATALOGUE[name].official["classes"]["test"][:20],
        per_class=1,
    )
    return split_of(name, data=root)


@pytest.mark.parametrize(
    ("trained_on", "tested_on", "status", "reason"),
    [
        ("imagenet-1k", "mini-imagenet", "leaked", "20 of the 20"),
        ("imagenet-1k", "cifar-fs", "overlap", "14 of the 20"),
        ("imagenet-1k", "cub", "overlap", "20 of the 20"),
        ("imagenet-1k", "dtd", "clean", "ImageNet-1k"),
        ("imagenet-964", "mini-imagenet", "clean", "imagenet-964"),
        ("imagenet-964", "tiny-imagenet", "leaked", "tested classes"),
        ("tiny-imagenet", "mini-imagenet", "leaked", "12 of the 20"),
        ("cifar-fs", "cifar-fs", "clean", "cifar-fs"),
        ("cifar-fs", "cifar100", "leaked", "tested classes"),
        ("cifar-fs", "mini-imagenet", "overlap", "n02129165"),
        ("omniglot", "omniglot-md", "leaked", "tested classes"),
        ("omniglot", "omniglot", "clean", "omniglot"),
        ("our private photos", "dtd", "unknown", "our private photos"),
    ],
)
def test_verdicts_between_public_datasets(trained_on, tested_on, status, reason, tmp_path):
    verdict = judge(declared_lineage([trained_on], "training"), official_classes(tested_on, tmp_path))
    assert verdict.status == status and reason in verdict.reason


def test_undeclared_data_hides_no_leak_and_is_never_clean(tmp_path):
    web = lineage_of_timm_model("vit_small_patch14_dinov2.lvd142m")
    statuses = [judge(web, official_classes(name, tmp_path)).status for name in ("mini-imagenet", "cifar-fs", "dtd")]
    assert statuses == ["leaked", "unknown", "unknown"]


def test_undeclared_weights_and_methods_are_unknown():
    class Silent(Pixels):
        pretrained_on = None

    torch.save(models.resnet18().state_dict(), "mine.pth")
    table = fsbench.run(
        [Pixels, Silent, "simpleshot"], backbone="mine.pth", image_size=32, dataset="digits", shots=1, episodes=2
    )
    assert table.leakage.tolist() == ["clean", "unknown", "unknown"]


def test_a_users_own_classes_are_not_assumed_unrelated_to_imagenet(folder):
    assert judge(declared_lineage(["imagenet-1k"], "training"), split_of(folder)).status == "unknown"


def test_two_folders_leak_through_class_names_but_not_through_numbers(tmp_path):
    def verdict(train_names, test_names):
        root = tmp_path / train_names[0]
        train = split_of(write_folder(root / "a", names=train_names))
        return judge(
            (train.as_source("training"),), split_of(write_folder(root / "b", names=test_names, first_label=9))
        )

    assert verdict(["Red_Fox", "owl"], ["red fox", "hen"]).status == "leaked"
    assert verdict(["wolf", "owl"], ["red fox", "hen"]).status == "clean"
    assert verdict(["0", "1"], ["0", "1"]).status == "unknown"


def test_copied_test_images_leak_under_any_name_but_one_stray_copy_does_not(tmp_path):
    root = tmp_path / "data"
    write_folder(root / "train", classes=2)
    write_folder(root / "test", classes=10, first_label=10)

    def verdict():
        return judge((split_of(root, "train").as_source("training"),), split_of(root))

    shutil.copy(root / "test" / "class10" / "0.png", root / "train" / "class0" / "stray.png")
    assert verdict().status == "overlap" and "1 of the 120 tested images" in verdict().reason
    shutil.copytree(root / "test" / "class10", root / "train" / "renamed")
    assert verdict().status == "leaked"


def test_training_on_the_tested_folder_is_leaked(folder):
    assert fsbench.run("protonet", preset="smoke", dataset=folder, train_on=folder, episodes=2).leakage[0] == "leaked"


@needs_shared_data
def test_the_default_backbone_on_real_data():
    table = fsbench.run(
        "simpleshot", dataset="mini-imagenet,cifar-fs", data=SHARED_DATA, preset="smoke", shots=1, episodes=2
    )
    assert table.leakage.tolist() == ["leaked", "overlap"]


def plant_copies(root, kept=10):
    photo_folders(root / "train", ["cats", "dogs", "owls", "hens"], first_seed=10_000)
    photo_folders(root / "test", [f"kind{number}" for number in range(12)])
    for number, path in enumerate(sorted((root / "test" / "kind3").iterdir())):
        image = Image.open(path).resize((45, 37)) if number < kept else photo(20_000 + number)
        write(root / "train" / "renamed" / f"{path.stem}.jpg", encode(image, "JPEG", quality=60))
    return root


@pytest.mark.parametrize(("kept", "status"), [(0, "clean"), (1, "overlap"), (10, "leaked")])
def test_re_encoded_copies_count_in_proportion(kept, status, tmp_path):
    result = cli("data", "leakage", "--dataset", plant_copies(tmp_path / "data", kept))
    assert result.stdout.splitlines()[0].endswith(status) and result.stdout.count(" ≈ ") == kept
    assert ("test/kind3/0.png (kind3) ≈ train/renamed/0.jpg" in result.stdout) == bool(kept)


def test_a_heads_centring_data_counts_in_the_explanation_as_in_a_run(tmp_path, folder):
    root = plant_copies(tmp_path / "data")
    shown = cli("data", "leakage", "--method", "bd-cspn", "--preset", "smoke", "--dataset", folder, "--dataset", root)
    assert "leaked" in shown.stdout and shown.stdout.count(" ≈ train/renamed") == 10


def test_near_copies_are_found_in_a_run_and_from_a_checkpoint_without_its_data(tmp_path, monkeypatch):
    root = plant_copies(tmp_path / "data")
    options = {"dataset": root, "shots": 1, "episodes": 2}
    assert "(10 as near copies)" in fsbench.run("protonet", preset="smoke", **options).leakage_reason[0]
    cli("train", "--method", "protonet", "--preset", "smoke", "--train-on", root, "--output", "net.st")
    monkeypatch.setattr(split, "_MOST_THUMBNAILS_STORED", 20)
    cli("train", "--method", "protonet", "--preset", "smoke", "--train-on", root, "--seed", 1, "--output", "part.st")
    shutil.rmtree(root / "train")
    assert fsbench.run("centroid", backbone="net.st", **options).leakage[0] == "leaked"
    assert "sought in 20 of data's 50" in fsbench.run("centroid", backbone="part.st", **options).leakage_reason[0]


def test_near_copies_within_a_tested_class_are_noted(tmp_path):
    root = photo_folders(tmp_path / "data", list("abcde"))
    write(root / "a" / "again.jpg", encode(photo(0).point(lambda level: level + 9), "JPEG"))
    fsbench.run(Pixels, dataset=root, episodes=2)
    assert "2 of 51 images have a near copy in their class" in " ".join(cli("table", "--notes", "all").stdout.split())


def test_imagenet_964_is_clean_for_mini_imagenet_and_leaked_for_meta_datasets_imagenet(tmp_path):
    torch.save(models.resnet18().state_dict(), "mine.pth")
    for name in ("mini-imagenet", "imagenet-md"):
        write_folder(tmp_path / name, names=CATALOGUE[name].official["classes"]["test"], per_class=2)
    options = {"dataset": "mini-imagenet,imagenet-md", "data": tmp_path, "backbone": "mine.pth", "image_size": 32}
    options |= {"shots": 1, "queries": 1, "episodes": 2}
    assert set(fsbench.run("centroid", **options).leakage) == {"unknown"}
    table = fsbench.run("centroid", backbone_trained_on="ImageNet_964", **options)
    assert table.leakage.tolist() == ["clean", "leaked"] * 2 and "125 of the 130" in table.leakage_reason[1]
    assert "declared backbone pretraining on imagenet-964" in cli("table").stdout


def test_a_declared_folder_is_compared_by_its_images(tmp_path):
    root = plant_copies(tmp_path / "data")
    torch.save(models.resnet18().state_dict(), "mine.pth")
    options = {"dataset": root / "test", "checkpoint": "mine.pth", "image_size": 32, "shots": 1, "episodes": 2}
    declared = (None, "nothing", root / "train")
    assert [fsbench.run("simclr", checkpoint_trained_on=d, **options).leakage[0] for d in declared] == [
        "unknown",
        "clean",
        "leaked",
    ]


def test_a_declaration_hides_nothing_that_is_known(tmp_path):
    official_classes("mini-imagenet", tmp_path)
    explain = ["data", "leakage", "--dataset", "mini-imagenet", "--data", tmp_path]
    assert "has no effect" in cli(*explain, "--method", "centroid", "--backbone-trained-on", "nothing").stderr
    assert "leaked" in cli(*explain, "--backbone", "dinov2-small", "--backbone-trained-on", "nothing").stdout
    assert "Unknown dataset" in cli(*explain, "--backbone", "dinov2-small", "--backbone-trained-on", "imagnet").stderr


@needs_shared_data
def test_cifar_fs_stray_copy_is_reported_without_calling_it_leaked():
    shown = cli("data", "leakage", "--dataset", "cifar-fs", "--data", SHARED_DATA).stdout
    assert shown.splitlines()[0].endswith("overlap") and "too few to count as a leak" in shown
    assert shown.count(" = ") == 1 and "baby_s_000223" in shown


def test_a_stored_result_that_called_known_copies_clean_reads_overlap():
    document = json.loads((FIXTURES / "result-v1.json").read_text())
    reason = "training on x includes 1 of the 900 tested images, too few to count as a leak"
    Path("results").mkdir()
    Path("results/old.json").write_text(json.dumps(document | {"leakage": "clean", "leakage_reason": reason}))
    assert fsbench.load_results().leakage.tolist() == ["overlap"]
