"""Made-up images in the layouts of real datasets. Each make_<name>(folder) returns the path to give as --dataset."""

import json
import pickle
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from layouts import write

EACH = 10  # images in a class: enough for 5 shots and 5 queries
SPLITS = {"train": 6, "val": 5, "test": 5}  # classes


def _pixels(label, number, side=16):
    """A pattern for the class, plus noise for the image."""
    seed = zlib.crc32(str(label).encode())
    pattern = np.random.default_rng(seed).integers(0, 200, (4, 4, 3)).repeat(side // 4, 0).repeat(side // 4, 1)
    return (pattern + np.random.default_rng([seed, number]).integers(0, 56, pattern.shape)).astype(np.uint8)


def _image(path, label, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(_pixels(label, number)).save(path)


def _lines(path, lines):
    write(path, "".join(f"{line}\n" for line in lines))


def _classes(split):
    return [f"{split}kind{n}" for n in range(SPLITS[split])]


def _class_folders(root, labels, suffix="jpg"):
    for label in labels:
        for n in range(EACH):
            _image(root / label / f"{n:02}.{suffix}", label, n)


def _flat(folder, labels, suffix="jpg"):
    """Images in one folder, whose names do not give the class. Returns (file name, label) pairs."""
    rows = []
    for label in labels:
        for n in range(EACH):
            rows.append((f"{zlib.crc32(f'{folder.name}{label}{n}'.encode()):08x}.{suffix}", label))
            _image(folder / rows[-1][0], label, n + 100 * sum(folder.name.encode()))
    return rows


def make_omniglot_alphabets(folder):
    """Expected: 15 classes (5 alphabets x 3 characters) of 10 images, all test."""
    root = Path(folder) / "images_background"
    _class_folders(root, [f"Script{a}/character{c:02}" for a in range(5) for c in (1, 2, 3)], "png")
    return root


def make_omniglot_runs(folder):
    """Expected: 5 runs, each a 5-way one-shot task: 25 classes of 2 images, paired by class_labels.txt."""
    root = Path(folder)
    for run in (f"run{n:02}" for n in range(1, 6)):
        pairs = []
        for n in range(1, 6):
            pairs.append((f"{run}/test/item{n % 5 + 1:02}.png", f"{run}/training/class{n:02}.png"))
            for copy, name in enumerate(pairs[-1]):
                _image(root / name, f"{run}{n}", copy)
        _lines(root / run / "class_labels.txt", map(" ".join, pairs))
    return root


def make_base_val_novel_json(folder):
    """CloserLookFewShot's lists. Expected: train 6, val 5, test 5 classes of 10 images."""
    root, names = Path(folder), [label for split in SPLITS for label in _classes(split)]
    _class_folders(root / "images", names)
    for split, file in zip(SPLITS, ("base", "val", "novel"), strict=True):
        rows = [(f"images/{c}/{n:02}.jpg", names.index(c)) for c in _classes(split) for n in range(EACH)]
        paths, labels = zip(*rows, strict=True)
        write(root / f"{file}.json", json.dumps({"label_names": names, "image_names": paths, "image_labels": labels}))
    return root


def make_roboflow_one_hot(folder):
    """Expected: 5 classes of 30 images, pooled, as the splits divide images."""
    root, names = Path(folder), _classes("test")
    for part in ("train", "valid", "test"):
        rows = [", ".join([f, *(str(int(c == name)) for name in names)]) for f, c in _flat(root / part, names)]
        _lines(root / part / "_classes.csv", [", ".join(["filename", *names]), *rows])
    return root


def make_imagefolder_metadata_csv(folder):
    """Hugging Face imagefolder. Expected: train 6 and test 5 classes of 10 images."""
    for part in ("train", "test"):
        rows = _flat(Path(folder) / part, _classes(part))
        _lines(Path(folder) / part / "metadata.csv", ["file_name,label", *map(",".join, rows)])
    return Path(folder)


def make_meta_split_folders(folder):
    """DeepEMD's CIFAR-FS. Expected: train 6, val 5, test 5 classes of 10 images."""
    for split in SPLITS:
        _class_folders(Path(folder) / f"meta-{split}", _classes(split))
    return Path(folder)


def make_dim_sixteen_bit(folder):
    """16-bit TIFFs holding 0..30, as from a sensor. Expected: 5 classes of 10, all test, which nearest-mean on pixels
    separates."""
    for label in _classes("test"):
        (Path(folder) / label).mkdir(parents=True, exist_ok=True)
        for n in range(EACH):
            values = _pixels(label, n)[..., 0].astype(np.uint16) * 30 // 255
            Image.fromarray(values).save(Path(folder) / label / f"{n}.tif")
    return Path(folder)


def make_meta_album(folder):
    """Expected: 5 classes of 10 images, all test."""
    root = Path(folder)
    rows = [f"{f},{c},things" for f, c in _flat(root / "images", _classes("test"))]
    _lines(root / "labels.csv", ["FILE_NAME,CATEGORY,SUPER_CATEGORY", *rows])
    write(root / "info.json", json.dumps({"image_column_name": "FILE_NAME", "category_column_name": "CATEGORY"}))
    return root


def make_chestx_findings(folder):
    """Expected: 5 classes of 10 images, all test; 10 more rows have two findings, and BSCD-FSL leaves those out."""
    rows = _flat(Path(folder) / "images", [*_classes("test"), "testkind0|testkind1"], "png")
    _lines(Path(folder) / "Data_Entry.csv", ["Image Index,Finding Labels", *map(",".join, rows)])
    return Path(folder)


def make_easyfsl_specs(folder):
    """Expected: train 6, val 5, test 5 classes of 10 images."""
    root = Path(folder) / "data" / "things"
    for split in SPLITS:
        names = _classes(split)
        _class_folders(root / "images", names)
        roots = [f"./data/things/images/{name}" for name in names]
        write(root / f"{split}.json", json.dumps({"class_names": names, "class_roots": roots}))
    return root


def make_lists_in_split_folder(folder):
    """FEAT's miniImageNet. Expected: train 6, val 5, test 5 classes of 10 images."""
    for split in SPLITS:
        rows = _flat(Path(folder) / "images", _classes(split))
        _lines(Path(folder) / "split" / f"{split}.csv", ["filename,label", *map(",".join, rows)])
    return Path(folder)


def make_rows_longer_than_header(folder):
    """FEAT's CUB: the last heading covers many values. Expected: train 6, val 5, test 5 classes of 10 images."""
    for split in SPLITS:
        rows = [f"{f},{c},3,1,4,1" for f, c in _flat(Path(folder) / "images", _classes(split))]
        _lines(Path(folder) / f"{split}.csv", ["filename, label, traits", *rows])
    return Path(folder)


def make_coop_split_json(folder):
    """CoOp's Oxford Pets. Expected: 5 classes of 10 images, pooled, as the splits divide images."""
    root, names = Path(folder), _classes("test")
    rows = [[f, names.index(c), c] for f, c in _flat(root / "images", names)]
    for n, row in enumerate(rows):
        _image(root / "annotations" / "masks" / f"{row[0][:-4]}.png", "mask", n)
    write(root / "split_zhou_Things.json", json.dumps({split: rows[n::3] for n, split in enumerate(SPLITS)}))
    return root


def _arrays(split):
    names = _classes(split)
    return np.stack([_pixels(c, n) for c in names for n in range(EACH)]), np.arange(len(names)).repeat(EACH)


def make_metaoptnet_pickles(folder):
    """Expected: train 6, val 5, test 5 classes of 10 images."""
    for split in SPLITS:
        images, labels = _arrays(split)
        content = {
            "data": images,
            "labels": labels.tolist(),
            "catname2label": {c: n for n, c in enumerate(_classes(split))},
        }
        write(Path(folder) / f"things_category_split_{split}.pickle", pickle.dumps(content))
    return Path(folder)


def make_medmnist_npz(folder):
    """Expected: 5 classes of 10 images, pooled, as the splits divide images."""
    images, labels = _arrays("test")
    parts = {
        f"{s}_{k}": v[n::3] for n, s in enumerate(SPLITS) for k, v in (("images", images), ("labels", labels[:, None]))
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    np.savez(Path(folder) / "thingmnist.npz", **parts)
    return Path(folder) / "thingmnist.npz"


def make_float_tiff(folder):
    """32-bit float TIFFs holding 0..255. Expected: 5 classes of 10, all test."""
    for label in _classes("test"):
        (Path(folder) / label).mkdir(parents=True, exist_ok=True)
        for n in range(EACH):
            Image.fromarray(_pixels(label, n)[..., 0].astype(np.float32)).save(Path(folder) / label / f"{n}.tif")
    return Path(folder)


def make_small_val_class(folder):
    """Run protonet with --set validate_every=5. Expected: a refusal that names val class 'scarce' and its 2 images."""
    for split in SPLITS:
        _class_folders(Path(folder) / split, _classes(split)[: 4 if split == "val" else None])
    for n in range(2):
        _image(Path(folder) / "val" / "scarce" / f"{n}.jpg", "scarce", n)
    return Path(folder)
