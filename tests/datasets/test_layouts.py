import shutil

import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

import fsbench
from fsbench.core.errors import InputError
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.scan import require_readable
from helpers import Pixels, picture, split_of, write_folder
from layouts import parquet_rows, write_parquet


def content(split):
    """Each class's pixels, in no particular order."""
    pixels = split.data.images.pixels(np.arange(len(split.data)), 16)
    return {
        name: {image.tobytes() for image in pixels[split.data.labels == label]}
        for label, name in enumerate(split.data.class_names)
    }


NAMES = [f"class{label}" for label in range(6)]


def test_a_parquet_file_its_shards_and_a_folder_are_one_dataset(folder, tmp_path):
    rows = parquet_rows(range(6))
    single = write_parquet(tmp_path / "one.parquet", rows, NAMES)
    for shard in range(2):
        write_parquet(tmp_path / "hub" / "data" / f"train-0000{shard}-of-00002.parquet", rows[shard::2], NAMES)
    expected = {
        f"class{c}": {np.asarray(picture(c, n)).transpose(2, 0, 1).tobytes() for n in range(12)} for c in range(6)
    }
    splits = [split_of(path) for path in (folder, single, tmp_path / "hub")]
    assert all(content(split) == expected for split in splits)
    assert len({split.digest for split in splits}) == 1


def test_shards_that_divide_images_or_classes_are_kept_apart(tmp_path):
    write_parquet(tmp_path / "images" / "train-0.parquet", parquet_rows(range(6), range(8)))
    write_parquet(tmp_path / "images" / "test-0.parquet", parquet_rows(range(6), range(8, 12)))
    sizes = [set(split_of(tmp_path / "images", name).data.sizes) for name in ("train", "test", "all")]
    assert sizes == [{8}, {4}, {12}]
    write_parquet(tmp_path / "classes" / "train-0.parquet", parquet_rows(range(4)))
    write_parquet(tmp_path / "classes" / "validation-0.parquet", parquet_rows([4, 5]))
    assert sorted(split_of(tmp_path / "classes", "val").data.class_names) == ["4", "5"]


def test_clutter_in_a_folder_changes_nothing(folder, tmp_path):
    messy = shutil.copytree(folder, tmp_path / "messy")
    write_folder(messy, names=[".ipynb_checkpoints", "__MACOSX"], first_label=50)
    for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
        (messy / "class0" / name).write_text("clutter")
    (messy / "class1" / "more").mkdir()
    (messy / "class1" / "3.png").rename(messy / "class1" / "more" / "é 3.PNG")
    (messy / "class1" / "loop").symlink_to(messy / "class1")
    assert split_of(messy).digest == split_of(folder).digest


def test_a_replaced_image_is_noticed(folder):
    before = split_of(folder).digest
    picture(9, 9).save(folder / "class0" / "0.png")
    assert split_of(folder).digest != before


def test_opening_decodes_nothing(folder):
    (folder / "class0" / "broken.png").write_text("not an image")
    images = split_of(folder).data.images
    with pytest.raises(InputError, match=r"broken\.png"):
        require_readable(images)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a", "label": 0}], "No column .* names images"),
        ([{"image": b"x", "score": 0}], "no label column"),
        ([{"image": b"x", "label": -1}], "no usable class"),
        ([{"image": {"bytes": b"x"}, "label": 0}, {"image": {"bytes": None}, "label": 0}], "Row 1 .* no image bytes"),
        ([{"image": b"x", "label": 0, "split": "dev"}], "the split 'dev'"),
    ],
)
def test_a_bad_parquet_file_is_explained(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        DatasetLoader().open(write_parquet(tmp_path / "bad.parquet", rows))


def test_other_bad_data_is_explained(folder, tmp_path):
    (tmp_path / "page.parquet").write_text("<html>")
    with pytest.raises(InputError, match=r"page\.parquet as parquet"):
        DatasetLoader().open("page.parquet")
    with pytest.raises(InputError, match="no class folders"):
        fsbench.run(Pixels, dataset=folder / "class0")
    (folder / "empty").mkdir()
    with pytest.raises(InputError, match="empty has no images"):
        DatasetLoader().open(folder)


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor(), np.asarray])
def test_a_torchvision_dataset_has_the_pixels_of_its_folder(transform, folder):
    assert content(split_of(datasets.ImageFolder(folder, transform))) == content(split_of(folder))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]), "as if normalised"),
        (lambda image: torch.rand(3, 8, 8), "changes each time"),
    ],
)
def test_transforms_that_would_falsify_a_score_are_refused(transform, message, folder):
    with pytest.raises(InputError, match=message):
        split_of(datasets.ImageFolder(folder, transform))


def test_run_takes_learn2learn_and_torchvision_datasets(folder):
    learn2learn = pytest.importorskip("learn2learn", reason="run scripts/install-learn2learn")
    plain = datasets.ImageFolder(folder, transforms.ToTensor())
    table = fsbench.run(Pixels, dataset=[plain, learn2learn.data.MetaDataset(plain)], shots=1, episodes=20)
    assert table.accuracy.tolist() == [100, 100]
    assert table.fingerprint.nunique() == 1


def test_a_path_never_takes_the_name_of_another_dataset(tmp_path):
    paths = [write_folder(tmp_path / name, classes=1) for name in ("a/images", "b/images", "a/cub")]
    paths += [write_parquet(tmp_path / name, parquet_rows([0])) for name in ("mine.parquet", "omniglot.parquet")]
    library = DatasetLoader()
    assert [library.open(path).name for path in paths] == ["images", "b/images", "a/cub", "mine", "omniglot.parquet"]
