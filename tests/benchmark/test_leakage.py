import shutil

import pytest
import torch
from torchvision import models

import fsbench
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.leakage import judge
from fsbench.methods.backbones.pretraining import declared_lineage, lineage_of_timm_model
from helpers import SHARED_DATA, Pixels, needs_shared_data, split_of, write_folder


def official_classes(name, root):
    """The official test classes, with made-up images."""
    write_folder(root / name, names=CATALOGUE[name].official["classes"]["test"][:20], per_class=1)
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
    assert verdict().status == "clean" and "1 of the 120 tested images" in verdict().reason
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
