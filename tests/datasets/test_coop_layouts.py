"""CoOp's datasets as its users hold them: its list lies among the archive's own, and beside its code's caches."""

import json
import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from fsbench.datasets.class_names import words_of_classes
from helpers import encode, opened
from layouts import photo, write

NAMES = ["apple pie", "beef tartare", "churros"]
SPLITS = ["train"] * 3 + ["val"] + ["test"] * 2


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


# The images' folder, an image's path within it, and the archive's other files from the paths and labels.
LAYOUTS = {
    "caltech-101": (
        "101_ObjectCategories",
        "{name}/image_{own:04}.jpg",
        lambda rows: {"101_ObjectCategories/BACKGROUND_Google/1.jpg": encode(photo(999))},
    ),
    "oxford_pets": (
        "images",
        "{name}_{own}.jpg",
        lambda rows: {
            "annotations/trainval.txt": lines(f"{path[:-4]} {label + 1} 1 {label + 1}" for path, label in rows[::2]),
            "annotations/test.txt": lines(f"{path[:-4]} {label + 1} 1 {label + 1}" for path, label in rows[1::2]),
            **{f"annotations/trimaps/{path[:-4]}.png": encode(photo(999)) for path, _ in rows},
        },
    ),
    "stanford_cars": (
        "",
        "cars_{part}/{within:05}.jpg",
        lambda rows: {"cars_test_annos_withlabels.mat": None, "devkit/train_perfect_preds.txt": "1\n2\n"},
    ),
    "oxford_flowers": (
        "jpg",
        "image_{number:05}.jpg",
        lambda rows: {"imagelabels.mat": None, "cat_to_name.json": json.dumps(dict(enumerate(NAMES, 1)))},
    ),
    "food-101": (
        "images",
        "{name}/{number}.jpg",
        lambda rows: {
            "meta/train.txt": lines(path[:-4] for path, _ in rows[::2]),
            "meta/test.txt": lines(path[:-4] for path, _ in rows[1::2]),
            "meta/classes.txt": lines(NAMES),
        },
    ),
    "sun397": (
        "SUN397",
        "a/{name}/indoor/sun_{number}.jpg",
        lambda rows: {"Training_01.txt": lines(f"/{path}" for path, _ in rows[::2])},
    ),
    "dtd": (
        "images",
        "{name}/{name}_{own:04}.jpg",
        lambda rows: {
            "imdb/imdb.mat": None,
            **{
                f"labels/{part}{fold}.txt": lines(path for path, _ in rows[fold + at :: 3])
                for fold in (1, 2)
                for at, part in enumerate(("train", "test"))
            },
        },
    ),
}


@pytest.mark.parametrize("dataset", LAYOUTS)
def test_its_list_gives_the_classes_and_splits(dataset):
    (folder, pattern, others), root = LAYOUTS[dataset], Path(dataset)
    lists, rows = {"train": [], "val": [], "test": []}, []
    for label, name in enumerate(NAMES):
        for own, split in enumerate(SPLITS):
            part = "test" if split == "test" else "train"
            within, stem = sum(part in path for path, _ in rows), name.replace(" ", "_")
            path = pattern.format(name=stem, own=own, number=len(rows) + 1, part=part, within=within)
            write(root / folder / path, encode(photo(len(rows)), "JPEG"))
            rows.append((path, label)), lists[split].append([path, label, name])
    for name, content in others(rows).items():
        path = write(root / name, content or "")
        if content is None:
            savemat(path, {"labels": [label + 1 for _, label in rows]})
    write(root / "split_zhou_Things.json", json.dumps(lists))
    write(root / "split_fewshot/shot_1-seed_1.pkl", pickle.dumps({"train": [Namespace(label=0)]}))

    data = opened(root).with_support_pools("test").data
    assert sorted(words_of_classes(data)) == NAMES and (data.pools == [2, 3, 1]).all()
    expected = {(Path(folder, path).as_posix(), NAMES[label]) for path, label in rows}
    assert set(zip(data.images.names(range(18)), np.array(data.class_names)[data.labels], strict=True)) == expected


def test_its_imagenet_takes_the_names_in_its_list():
    root, names = Path("imagenet"), {"n01440764": "tench", "n01484850": "great white shark", "n02012849": "crane bird"}
    for number, (split, label, own) in enumerate((s, c, n) for s in ("train", "val") for c in names for n in range(2)):
        write(root / "images" / split / label / f"{label}_{own}.JPEG", encode(photo(number), "JPEG"))
    write(root / "classnames.txt", lines(map(" ".join, names.items())))
    write(root / "preprocessed.pkl", pickle.dumps({"train": [Namespace(label=0)]}))
    data = opened("./imagenet", class_names=root / "classnames.txt").with_support_pools("val").data
    assert sorted(words_of_classes(data)) == sorted(names.values()) and (data.pools == [2, 2, 0]).all()
