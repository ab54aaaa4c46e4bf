"""Layouts that people hold: each is read as its makers meant, or refused with the option that reads it."""

import json
import shutil
from pathlib import Path

import pytest

import fsbench
import real_layouts
from fsbench.core.errors import InputError
from helpers import Pixels, cli, cli_rows, opened, split_of, write_folder
from layouts import write

FEW_SHOT = {"train": [10] * 6, "val": [10] * 5, "test": [10] * 5}
SIZES = {
    "omniglot_alphabets": {"test": [10] * 15},
    "omniglot_runs": {"test": [2] * 25},
    "roboflow_one_hot": dict.fromkeys(FEW_SHOT, [10] * 5),
    "imagefolder_metadata_csv": {"train": [10] * 6, "test": [10] * 5},
    **dict.fromkeys(("base_val_novel_json", "meta_split_folders", "easyfsl_specs", "metaoptnet_pickles"), FEW_SHOT),
    **dict.fromkeys(("lists_in_split_folder", "rows_longer_than_header"), FEW_SHOT),
    **{name: {"test": [10] * 5} for name in ("dim_sixteen_bit", "meta_album", "chestx_findings")},
    **{name: {"test": [10] * 5} for name in ("float_tiff",)},
}
RUN = ["run", "--method", "simpleshot", "--preset", "smoke", "--shots", 1, "--episodes", 2]


def sizes(dataset):
    return {name: dataset.split(name).data.sizes.tolist() for name in dataset.split_names}


@pytest.mark.parametrize("case", SIZES)
def test_each_layout_gives_its_classes_and_pixels_separate_them(case, tmp_path):
    path = getattr(real_layouts, f"make_{case}")(tmp_path / "data")
    assert sizes(opened(path)) == SIZES[case]
    assert fsbench.run(Pixels, dataset=path, shots=1, queries=1, episodes=20).accuracy.item() == 100


@pytest.mark.parametrize("case", ["coop_split_json", "medmnist_npz"])
def test_splits_that_divide_images_are_merged_only_on_request(case, tmp_path):
    dataset = opened(getattr(real_layouts, f"make_{case}")(tmp_path / "data"))
    assert [sum(found) for found in sizes(dataset).values()] == [17, 17, 16] and not dataset.warnings
    assert dataset.divides_images and dataset.split("all").data.sizes.tolist() == [10] * 5


def test_a_run_says_what_it_read_and_its_result_records_it(folder):
    line = "class folders: 6 test classes (72 images); 'class0', 'class1', 'class2' and 3 more"
    assert cli(*RUN, "--dataset", folder).stderr.splitlines().count(f"Read shapes as {line}.") == 1
    (stored,) = Path("results").glob("*.json")
    assert json.loads(stored.read_text())["provenance"]["read_as"] == {"shapes": line}


def test_classes_that_are_all_named_like_splits_are_refused(tmp_path):
    root = write_folder(tmp_path / "export", names=["Train", "valid", "test2017"])
    with pytest.raises(InputError, match=r"named like splits.*--labels.*--class-depth"):
        opened(root)
    assert not opened(root, class_depth=0).is_labelled and sizes(opened(root, class_depth=1)) == {"test": [12] * 3}


@pytest.mark.parametrize("names", [["bus", "car", "train"], ["base", "cap", "stem"], ["comic", "novel", "test"]])
def test_a_class_may_be_named_like_a_split(names, tmp_path):
    dataset = opened(write_folder(tmp_path / "things", names=names))
    assert sorted(dataset.split("test").data.class_names) == names and not dataset.warnings


@pytest.mark.parametrize(
    "names", [("base", "val", "novel"), ("meta_train", "meta_val", "meta_test"), ("seg_train", "seg_val", "seg_test")]
)
def test_spellings_of_splits(names, tmp_path):
    for place, name in enumerate(names):
        write_folder(tmp_path / "set" / name, classes=place + 1, per_class=2, first_label=10 * place)
    assert sizes(opened("set")) == {"train": [2], "val": [2, 2], "test": [2, 2, 2]}


def test_nested_folders_need_a_depth(tmp_path):
    for number in range(5):
        write_folder(tmp_path / "nested" / f"genus{number}", classes=2, first_label=2 * number)
    refused = cli(*RUN, "--dataset", "nested")
    assert refused.exit_code == 2 and "--class-depth 1 if" in refused.stderr and "--class-depth 2 if" in refused.stderr
    shallow, deep = opened("nested", class_depth=1), opened("nested", class_depth=2)
    assert sizes(shallow) == {"test": [24] * 5} and not shallow.warnings + deep.warnings
    assert sizes(deep) == {"test": [12] * 10} and "genus4/class9" in deep.listing.labels
    with pytest.raises(InputError, match="no folders at --class-depth 3"):
        opened("nested", class_depth=3)


def test_an_option_goes_to_the_dataset_that_it_suits_and_the_gate_repeats_it(folder, tmp_path):
    for number in range(3):
        write_folder(tmp_path / "nested" / f"genus{number}", classes=2, first_label=2 * number)
    assert len(cli_rows(*RUN, "--dataset", "nested,shapes,digits", "--class-depth", 2)) == 3
    sources = [json.loads(path.read_text())["test"]["sources"]["dataset"] for path in Path("results").glob("*.json")]
    assert {source["location"]: source["reading"].get("class_depth") for source in sources} == {
        "nested": 2,
        "shapes": None,
        "digits": None,
    }
    assert cli("check", "--baseline", "results").exit_code == 0


@pytest.mark.parametrize("option", [["--label-column", "kind"], ["--pixel-range", "0,4095"], ["--image-column", "a"]])
def test_an_option_that_nothing_uses_is_refused(option, folder):
    refused = cli(*RUN, "--dataset", folder, *option)
    assert refused.exit_code == 2 and f"{option[0]} has no effect on shapes" in refused.stderr


def test_too_few_classes_are_listed(tmp_path):
    write_folder(tmp_path / "pets", names=["images", "masks"])
    for sampler in ("fixed", "meta-dataset"):
        message = cli("run", "--method", "centroid", "--dataset", "pets", "--sampler", sampler).stderr
        assert "has 2: 'images', 'masks'" in message and "--labels" in message


def test_a_small_validation_class_is_named(tmp_path):
    with pytest.raises(InputError, match="val class 'scarce' has 2 images"):
        path = real_layouts.make_small_val_class(tmp_path / "data")
        fsbench.run("protonet", dataset=path, preset="smoke", set={"validate_every": 5})


@pytest.mark.parametrize(
    ("trained", "tested", "is_refused"),
    [("cat", "Cat", True), ("sea lion", "Sea_lion ", True), ("c", "c++", False), ("1_11", "11_1", False)],
)
def test_a_class_under_two_spellings_is_refused(trained, tested, is_refused, tmp_path):
    write_folder(tmp_path / "set" / "train", names=[trained, "a", "b", "d", "e"])
    write_folder(tmp_path / "set" / "test", names=[tested, "v", "w", "x", "y"], first_label=10)
    result = cli("data", "leakage", "--dataset", "set")
    assert ("differ only in their spelling" in result.stderr) == is_refused == ("clean" not in result.stdout)


def test_splits_that_share_only_some_classes_stay_apart_and_are_leaked(folder, tmp_path):
    shutil.move(folder, tmp_path / "set" / "train")
    write_folder(tmp_path / "set" / "test", names=["class0", "class1"], first_label=20)
    assert sizes(opened("set")) == {"train": [12] * 6, "test": [12] * 2}
    assert cli("data", "leakage", "--dataset", "set").stdout.splitlines()[0].endswith("leaked")
    assert sorted(sizes(opened("set", class_split="0,0,100"))["test"]) == [12] * 4 + [24] * 2


def test_mutually_linked_folders_are_refused_and_repeated_links_are_followed_once(folder, tmp_path):
    levels = [tmp_path / "chain" / str(number) for number in range(8)]
    write(levels[-1] / "0.png", (folder / "class0" / "0.png").read_bytes())
    for outer, inner in zip([folder / "class0", *levels], levels, strict=False):
        outer.mkdir(exist_ok=True)
        for number in range(10):
            (outer / f"link{number}").symlink_to(inner)
    assert len(opened(folder).listing.labels) == 73

    classes = list(write_folder(tmp_path / "mesh", classes=12, per_class=1).iterdir())
    for first in classes:
        for second in classes:
            (first / second.name).symlink_to(second)
    with pytest.raises(InputError, match="limit of 8 links"):
        opened("mesh")


@pytest.mark.parametrize(
    ("option", "limit"),
    [("--episodes", "1,000,000 episodes"), ("--image-size", "2,048 pixels"), ("--fixed-size", "10,000 images")],
)
def test_a_size_past_its_limit_is_refused_before_any_data_is_opened(option, limit):
    refused = cli("run", "--method", "cnaps", "--dataset", "absent", option, 10**12)
    assert refused.exit_code == 2 and f"{option} must be at most {limit}" in refused.stderr


def test_split_folders_that_unpacking_has_doubled(tmp_path):
    write_folder(tmp_path / "set" / "seg_train" / "seg_train", classes=3)
    write_folder(tmp_path / "set" / "seg_test" / "seg_test", classes=2, first_label=3)
    write_folder(tmp_path / "set" / "seg_pred", names=["seg_pred"], first_label=9)
    assert sizes(opened("set")) == {"train": [12] * 3, "test": [12] * 2}


def test_a_link_to_a_folder_above_brings_in_no_other_class(folder):
    plain = split_of(folder).digest
    (folder / "class0" / "up").symlink_to("..")
    assert split_of(folder).digest == plain
