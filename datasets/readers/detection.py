"""Telling which layout a path has."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.datasets.readers import archives, arrays, coco, features
from fsbench.datasets.readers.files import is_image, list_folder
from fsbench.datasets.readers.folder import read_folder
from fsbench.datasets.readers.listed import read_lists, split_lists
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, Listing
from fsbench.datasets.readers.parquet import find_shards, read_parquet

Reader = Callable[[Path], Listing]

_DEEPEST_WRAPPING = 4


def read_path(path: Path, cropped: bool = False) -> Listing:
    """`cropped` asks for the images' boxes, where the layout has them."""
    try:
        return _read_folder(path, cropped) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _read_file(path: Path) -> Listing:
    suffix = path.suffix.lower()
    if suffix in features.SUFFIXES or (suffix == ".parquet" and features.parquet_holds_features(path)):
        return features.read_features(path)
    if suffix == ".parquet":
        return read_parquet([path])
    if suffix in (".csv", ".tsv"):
        return read_lists([path], named_by_split=False)
    if suffix in (".pkl", ".pickle"):
        return arrays.read_learn2learn([path])
    with path.open("rb") as file:
        if file.read(512).lstrip().startswith(b"<"):
            raise InputError(f"{path} is a web page, probably an error page, and not data. Download it again.")
    raise InputError(
        f"{path} is not a folder, nor a .parquet, .csv, .pkl, .npz or .safetensors file. "
        "If it is an archive, unpack it."
    )


def _read_folder(path: Path, cropped: bool) -> Listing:
    for root in _unwrapped(path):
        for markers, read in _archives(cropped):
            if all(any(found.is_dir() == marker.endswith("/") for found in root.glob(marker)) for marker in markers):
                return read(root)
        if caches := sorted(root.glob(f"[!.]{arrays.LEARN2LEARN_CACHES}")):
            return arrays.read_learn2learn(caches)
        if lists := split_lists(root):
            return read_lists(lists, named_by_split=True)
        if shards := find_shards(root):
            return read_parquet(shards)
        if not list_folder(root)[0] and next(root.glob("[!.]*.npy"), None) and not _has_images(root):
            return arrays.read_quickdraw(root)
    return read_folder(root)


def _archives(cropped: bool) -> list[tuple[tuple[str, ...], Reader]]:
    """For each official archive, the files and folders/ that only its root has, and its reader."""
    folders = archives.class_folders
    return [
        (("images.txt", "image_class_labels.txt"), partial(archives.read_cub, cropped=cropped)),
        (("CUB_200_2011/images.txt",), lambda root: archives.read_cub(root / "CUB_200_2011", cropped)),
        (("images_variant_train.txt",), partial(archives.read_aircraft, cropped=cropped)),
        (("data/images_variant_train.txt",), lambda root: archives.read_aircraft(root / "data", cropped)),
        (("imagelabels.mat",), archives.read_flowers),
        (("images_background/",), archives.read_omniglot),
        (("images_evaluation/",), archives.read_omniglot),
        (("images/", "labels/train1.txt"), folders("DTD's archive", "images")),
        (("Final_Training/Images/",), folders("GTSRB's archive", "Final_Training/Images")),
        (("Training/00000/GT-00000.csv",), folders("torchvision's GTSRB", "Training")),
        (("data/", "splits/bertinetto/"), folders("CIFAR-FS's archive", "data")),
        (("cifar100/splits/bertinetto/",), folders("CIFAR-FS's archive", "cifar100/data")),
        (("wnids.txt", "train/"), folders("Tiny ImageNet's archive", "train")),
        (("ILSVRC/Data/CLS-LOC/train/",), folders("Kaggle's ImageNet", "ILSVRC/Data/CLS-LOC/train")),
        (("Data/CLS-LOC/train/",), folders("Kaggle's ImageNet", "Data/CLS-LOC/train")),
        ((coco.COCO_ANNOTATIONS,), partial(coco.read_coco, cropped=cropped)),
        (("train.json", "val.json", "images/"), coco.read_fungi),
        (("batches.meta",), arrays.read_cifar),
        (("meta", "train", "test"), arrays.read_cifar),
        (("t10k-images?idx3-ubyte*",), arrays.read_mnist),
    ]


def _unwrapped(path: Path) -> Iterator[Path]:
    """`path`, and then each lone folder that unpacking put around the data."""
    for _ in range(_DEEPEST_WRAPPING):
        yield path
        folders = list_folder(path)[0]
        if len(folders) != 1 or _has_images(path):
            return
        path = path / folders[0]
        if folders[0].lower() in SPLIT_SPELLINGS or _has_images(path):  # a split, or a class
            return


def _has_images(folder: Path) -> bool:
    return any(map(is_image, list_folder(folder)[1]))
