"""The official archives, unpacked. For a cropped catalogue dataset, images are cut to the boxes that came with them."""

import gzip
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.cache import cached_json, digest, file_stamp
from fsbench.core.errors import InputError, UnreadableImageError, first_line
from fsbench.core.seeds import counter_hash
from fsbench.datasets.catalogue import SPLITS
from fsbench.datasets.decoding import as_ppm, decode
from fsbench.datasets.delimited import read_text
from fsbench.datasets.image_info import Box, within
from fsbench.datasets.images import Images, indexed
from fsbench.datasets.readers.array_files import Load, images_of, unpack
from fsbench.datasets.readers.files import File, FileStore, Tree, info_of_files, list_files
from fsbench.datasets.readers.folders import read_classes, subfolders
from fsbench.datasets.readers.listing import Claim, Listing
from fsbench.datasets.readers.pickles import read_pickle

Parts = Sequence[tuple[str, str]]  # for each of a file's boxes: its class, and a tag that tells it from the others
Annotation = tuple[str, int, str, int, list[float]]  # the file, the category's id and name, its own id, its box

_OMNIGLOT_RUNS = "run[0-9]*/class_labels.txt"
_WITHOUT_BANNER: Box = (0, 0, sys.maxsize, -20)
_BOX_ENLARGEMENT = 1.2


def claims(tree: Tree) -> list[Claim]:
    """A user who names a table or a depth means that."""
    if tree.file or tree.options.tables or tree.options.class_depth is not None or tree.coop_lists:
        return []
    found: dict[str, Claim] = {}
    for top in (tree.root / wrapper for wrapper in tree.wrappers):
        for title, folders, markers, read in _ARCHIVES:
            for root in (top / folder for folder in folders):
                is_marked = all(any(one.is_dir() == name.endswith("/") for one in root.glob(name)) for name in markers)
                if is_marked and (read is not _fungi or b'"categories"' in (root / "train.json").read_bytes()):
                    found.setdefault(title, Claim(title, partial(read, title, tree.at(root))))
    return list(found.values())


def _cub(title: str, tree: Tree) -> Listing:
    root = tree.root
    parts = _numbered_lines(path) if (path := root / "train_test_split.txt").exists() else {}
    files = {
        number: File(f"images/{name}", name.split("/")[0], {"1": "train", "0": "test"}.get(parts.get(number, ""), ""))
        for number, name in _numbered_lines(root / "images.txt").items()
    }
    if not _is_cropped(tree):
        return list_files(title, root, list(files.values()))
    boxes = [(x, y, x + w, y + h) for x, y, w, h in _boxes(root / "bounding_boxes.txt", files)]
    return _crops(title, tree, [file._replace(boxes=(box,)) for file, box in zip(files.values(), boxes, strict=True)])


def _aircraft(title: str, tree: Tree) -> Listing:
    """Uncropped images lose only their copyright banner."""
    files = {
        number: File(f"images/{number}.jpg", variant, split)
        for split in SPLITS
        for number, variant in _numbered_lines(tree.root / f"images_variant_{split}.txt").items()
    }
    boxes = _boxes(tree.root / "images_box.txt", files) if _is_cropped(tree) else [_WITHOUT_BANNER] * len(files)
    return _crops(title, tree, [file._replace(boxes=(box,)) for file, box in zip(files.values(), boxes, strict=True)])


def _flowers(title: str, tree: Tree) -> Listing:
    from scipy.io import loadmat

    path = tree.root / "imagelabels.mat"
    try:
        labels = loadmat(path)["labels"].ravel().tolist()
        sets = loadmat(path) if (path := tree.root / "setid.mat").exists() else None
        parts = (
            {n: split for split, key in zip(SPLITS, ("trnid", "valid", "tstid"), strict=True) for n in sets[key].flat}
            if sets
            else {}
        )
    except Exception as error:  # SciPy's errors vary with the damage
        raise InputError(f"{path} is damaged: {first_line(error)}.") from error
    files = [File(f"jpg/image_{n:05}.jpg", f"{label:03}", parts.get(n, "")) for n, label in enumerate(labels, 1)]
    return list_files(title, tree.root, files)


def _omniglot(title: str, tree: Tree) -> Listing:
    parts = [File("images_background", "", "train"), File("images_evaluation", "", "test")]
    alphabets = subfolders(tree, [part for part in parts if (tree.root / part.name).is_dir()])
    return replace(read_classes(title, tree, subfolders(tree, alphabets, "-")), states_split=False)


def _omniglot_runs(title: str, tree: Tree) -> Listing:
    """Each line of a run's class_labels.txt pairs a test image with the training image of its class."""
    files = []
    for path in sorted(tree.root.glob(_OMNIGLOT_RUNS)):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            names = line.replace("\\", "/").split()
            if len(names) not in (0, 2):
                raise InputError(f"Line {number} of {path} is not a pair of images. Unpack the archive again.")
            files += [File(name, f"{path.parent.name}-{Path(names[1]).stem}") for name in names]
    return list_files(title, tree.root, files)


def _class_folders(folder: str, title: str, tree: Tree) -> Listing:
    if not (classes := subfolders(tree, [File(folder, "")])):
        raise InputError(f"{tree.root / folder} has no class folders. If it holds an archive for each, unpack them.")
    return read_classes(title, tree, classes)


def _fungi(title: str, tree: Tree) -> Listing:
    found = ((split, one) for split in ("train", "val") for one in _annotations(tree.root / f"{split}.json"))
    return list_files(title, tree.root, [File(one[0], f"{one[1]:04}.{one[2]}", split) for split, one in found])


def _coco(annotations: str, title: str, tree: Tree) -> Listing:
    """A crop for each annotation; or each image whole, in the class of its largest box."""
    by_file: dict[str, list[Annotation]] = {}
    for annotation in _annotations(tree.root / annotations):
        by_file.setdefault(f"train2017/{annotation[0]}", []).append(annotation)
    files = [
        File(name, max(reversed(found), key=lambda one: one[4][2] * one[4][3])[2]) for name, found in by_file.items()
    ]
    if not _is_cropped(tree):
        return list_files(title, tree.root, files)
    files = [whole._replace(boxes=tuple(_enlarged(found[4]) for found in by_file[whole.name])) for whole in files]
    parts = {name: [(label, str(number)) for _, _, label, number, _ in found] for name, found in by_file.items()}
    return _crops(title, tree, files, parts)


def _cifar(title: str, tree: Tree) -> Listing:
    meta = tree.root / ("meta" if (tree.root / "meta").exists() else "batches.meta")

    def load(path: Path) -> dict[str, Any]:
        stored = read_pickle(path)
        prefix = "fine_" if "fine_labels" in stored else ""
        names = read_pickle(meta)[f"{prefix}label_names"]
        images = np.ascontiguousarray(stored["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        return {"images": images, "labels": [names[n] for n in stored[f"{prefix}labels"]]}

    train = [path for name in ("train", "data_batch_[1-5]") for path in sorted(tree.root.glob(name))]
    test = tree.root / ("test" if meta.name == "meta" else "test_batch")
    return _from_arrays(title, [*((path, meta, "train") for path in train), (test, meta, "test")], load)


def _mnist(title: str, tree: Tree) -> Listing:
    def labels_of(path: Path) -> Path:
        name = f"{path.name.partition('-')[0]}-labels"
        return min(path.parent.glob(f"{name}?idx1-ubyte*"), default=path.with_name(f"{name}-idx1-ubyte"))

    def load(path: Path) -> dict[str, Any]:
        images, labels = (
            gzip.decompress(one.read_bytes()) if one.suffix == ".gz" else one.read_bytes()
            for one in (path, labels_of(path))
        )
        shape = np.frombuffer(images, ">u4", count=4)[1:]
        return {"images": np.frombuffer(images, np.uint8, offset=16).reshape(shape), "labels": list(labels[8:])}

    found = {
        split: sorted(tree.root.glob(f"{prefix}-images?idx3-ubyte*"))
        for prefix, split in (("train", "train"), ("t10k", "test"))
    }
    return _from_arrays(
        title, [(paths[0], labels_of(paths[0]), split) for split, paths in found.items() if paths], load
    )


# Each archive's title, where its root may be, the files and folders/ that only that root has, and its reader.
_ARCHIVES: tuple[tuple[str, Sequence[str], Sequence[str], Callable[[str, Tree], Listing]], ...] = (
    ("CUB's archive", ["", "CUB_200_2011"], ["images.txt", "image_class_labels.txt"], _cub),
    ("FGVC-Aircraft's archive", ["", "data"], ["images_variant_train.txt"], _aircraft),
    ("Oxford Flowers' archive", [""], ["imagelabels.mat"], _flowers),
    ("Omniglot's archives", [""], ["images_background/"], _omniglot),
    ("Omniglot's archives", [""], ["images_evaluation/"], _omniglot),
    ("Omniglot's one-shot runs", [""], [_OMNIGLOT_RUNS], _omniglot_runs),
    ("DTD's archive", [""], ["images/", "labels/train1.txt"], partial(_class_folders, "images")),
    ("GTSRB's archive", [""], ["Final_Training/Images/"], partial(_class_folders, "Final_Training/Images")),
    ("GTSRB's archive", [""], ["Training/00000/GT-00000.csv"], partial(_class_folders, "Training")),
    ("CIFAR-FS's archive", [""], ["data/", "splits/bertinetto/"], partial(_class_folders, "data")),
    ("CIFAR-FS's archive", [""], ["cifar100/splits/bertinetto/"], partial(_class_folders, "cifar100/data")),
    ("Tiny ImageNet's archive", [""], ["wnids.txt", "train/"], partial(_class_folders, "train")),
    ("Kaggle's ImageNet", [""], ["ILSVRC/Data/CLS-LOC/train/"], partial(_class_folders, "ILSVRC/Data/CLS-LOC/train")),
    ("Kaggle's ImageNet", [""], ["Data/CLS-LOC/train/"], partial(_class_folders, "Data/CLS-LOC/train")),
    # Where the archive has its annotations, and where Meta-Dataset's instructions put them.
    *(
        ("MSCOCO's archives", [""], [name], partial(_coco, name))
        for name in ("annotations/instances_train2017.json", "instances_train2017.json")
    ),
    ("FGVCx Fungi's archives", [""], ["train.json", "val.json", "images/"], _fungi),
    ("CIFAR's archive", [""], ["batches.meta"], _cifar),
    ("CIFAR's archive", [""], ["meta", "train", "test"], _cifar),
    ("MNIST's files", [""], ["t10k-images?idx3-ubyte*"], _mnist),
)


@dataclass(frozen=True)
class CropStore:
    files: FileStore  # a row for each crop
    boxes: NDArray[np.int64]  # [N,4]
    tags: Sequence[str]
    _last: dict[str, Image.Image] = field(default_factory=dict)

    def read(self, row: int) -> bytes:
        name = self.files.names[row]
        if name not in self._last:
            self._last.clear()
            self._last[name] = decode(self.files.read(row), self.describe(row))
        box = within(self._last[name].size, self.boxes[row].tolist())
        if box is None:
            raise UnreadableImageError(f"The box {self.boxes[row].tolist()} lies outside {self.describe(row)}.")
        return as_ppm(np.asarray(self._last[name].crop(box)))

    def name(self, row: int) -> str:
        return self.files.name(row) + (f"#{self.tags[row]}" if self.tags[row] else "")

    def describe(self, row: int) -> str:
        return self.files.describe(row)


def _is_cropped(tree: Tree) -> bool:
    return bool(tree.entry and tree.entry.cropped)


def _crops(title: str, tree: Tree, files: Sequence[File], parts: Mapping[str, Parts] | None = None) -> Listing:
    """An image for each box. Without `parts`, which go by file name, each file has one box, of its own class."""
    present, info, gaps = info_of_files(tree.root, files)
    described = [part for file in present for part in (parts[file.name] if parts else [(file.label, "")])]
    boxes = np.array([box for file in present for box in file.boxes], dtype=np.int64).reshape(-1, 4)
    info["id"] = counter_hash(info["id"], *boxes.T.astype(np.uint64))
    whole = [file for file in present for _ in file.boxes]
    store = CropStore(FileStore(tree.root, [file.name for file in whole]), boxes, [tag for _, tag in described])
    labels, splits = [label for label, _ in described], [file.split for file in whole]
    return Listing(title, indexed(store, info), labels, splits, gaps=gaps, is_cropped=_is_cropped(tree))


def _from_arrays(title: str, parts: Sequence[tuple[Path, Path, str]], load: Load) -> Listing:
    """Each part is a file of images, the file that has their labels or their classes' names, and their split."""
    images, labels, splits = list[Images](), list[str](), list[str]()
    for path, companion, split in parts:
        unpacked = unpack(path, load, [companion])
        counts = sum(array.count for array in unpacked.arrays), len(unpacked.lists["labels"])
        if counts[0] != counts[1]:
            raise InputError(f"{path} is damaged: it has {counts[0]} images and {counts[1]} labels.")
        images += map(images_of, unpacked.arrays)
        labels += unpacked.lists["labels"]
        splits += [split] * counts[0]
    return Listing(title, Images.join(images), labels, splits)


def _numbered_lines(path: Path) -> dict[str, str]:
    """Each line's first word, and the rest of it, which may hold spaces."""
    lines = {}
    for place, line in enumerate(read_text(path).splitlines(), 1):
        words = line.split(maxsplit=1)
        if len(words) == 1 or (words and not words[0].isdecimal()):
            raise InputError(f"Line {place} of {path} is not a number and a value. Unpack the archive again.")
        if words:
            lines[words[0]] = words[1].strip().replace("\\", "/")
    return lines


def _boxes(path: Path, files: Mapping[str, File]) -> list[Box]:
    lines, boxes = _numbered_lines(path), []
    for number, file in files.items():
        try:
            first, second, third, fourth = (int(float(value)) for value in lines[number].split())
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} has no usable box for {file.name}. Unpack the archive again.") from error
        boxes.append((first, second, third, fourth))
    return boxes


def _enlarged(box: list[float]) -> Box:
    """Meta-Dataset's crop of a box given as x, y, width and height."""
    width, height = box[2] * _BOX_ENLARGEMENT, box[3] * _BOX_ENLARGEMENT
    x, y = box[0] - (width - box[2]) / 2, box[1] - (height - box[3]) / 2
    return round(x - 0.5), round(y - 0.5), round(x + width - 0.5) + 1, round(y + height - 0.5) + 1


def _annotations(path: Path) -> list[Annotation]:
    """In the order of their files, so that each is decoded once for all its crops."""
    return list(cached_json("annotations", digest(file_stamp(path)), partial(_parse, path)))


def _parse(path: Path) -> list[Annotation]:
    def without_outline(item: dict[str, Any]) -> dict[str, Any]:
        item.pop("segmentation", None)  # most of the file's size
        return item

    try:
        document = json.loads(read_text(path), object_hook=without_outline)
        files = {image["id"]: image["file_name"] for image in document["images"]}
        names = {category["id"]: category["name"] for category in document["categories"]}
        return sorted(
            (files[item["image_id"]], item["category_id"], names[item["category_id"]], item["id"], item.get("bbox", []))
            for item in document["annotations"]
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged or holds no COCO annotations: {cause}.") from error
