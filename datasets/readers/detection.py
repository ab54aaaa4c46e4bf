"""Telling which layout a path has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fsbench.core.errors import InputError
from fsbench.datasets.readers import archives, array_archives, array_files, arrays, crops, features, parquet, tables
from fsbench.datasets.readers.discovery import read_with_tables, tables_in
from fsbench.datasets.readers.folder import walk_folder
from fsbench.datasets.readers.image_lists import require_image_list
from fsbench.datasets.readers.listed import read_lists
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, LayoutOptions, Listing, UnfitOptionError, split_named
from fsbench.datasets.readers.locating import Locator
from fsbench.datasets.readers.walking import has_images, list_folder

Reader = Callable[[Path], Listing | None]  # None if the markers misled

_DEEPEST_WRAPPING = 4


def read_path(path: Path, hints: LayoutOptions, cropped: bool = False) -> Listing:
    """`cropped` asks for the images' boxes, where the layout has them."""
    try:
        return _read_folder(path, hints, cropped) if path.is_dir() else _read_file(path, hints)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _read_file(path: Path, hints: LayoutOptions) -> Listing:
    suffix = path.suffix.lower()
    if suffix in array_files.SUFFIXES and (suffix != ".npz" or _has_image_array(path)):
        return arrays.read_array_file(path, hints, _named_tables(path.parent, hints))
    if suffix in features.SUFFIXES or (suffix == ".parquet" and features.parquet_holds_features(path)):
        return features.read_features(path)
    if suffix == ".parquet" and parquet.holds_images(path):
        return parquet.read_parquet([path], hints)
    with path.open("rb") as file:
        if file.read(512).lstrip().startswith(b"<"):
            raise InputError(f"{path} is a web page, probably an error page, and not data. Download it again.")
    if suffix in tables.SUFFIXES:
        return _read_tables(path.parent, [path], replace(hints, labels=None), infers_split=False)
    raise InputError(
        f"{path} is not a folder, nor a label table or a .parquet, .pkl, .npy, .npz or .safetensors file. If it is an "
        "archive, unpack it, and give the folder as the --dataset."
    )


def _read_folder(path: Path, hints: LayoutOptions, cropped: bool) -> Listing:
    roots = list(_unwrapped(path))
    if hints.tables:
        named = _named_tables(path, hints)
        if found := _array_files(roots[-1]):
            return arrays.read_arrays(found, hints, named)
        return _read_tables(path, named, hints)
    if hints.class_depth is not None:
        return _read_at_depth(roots, hints)
    listing = next(filter(None, (_read_known(root, hints, cropped) for root in roots)), None)
    if hints.ignores_tables:
        listing = listing or walk_folder(roots[-1]).listing()
        return replace(listing, hints_used={*listing.hints_used, "labels"})
    return listing or read_with_tables(roots, walk_folder(roots[-1]), hints)


def _read_known(root: Path, hints: LayoutOptions, cropped: bool) -> Listing | None:
    for markers, read in _archives(cropped):
        is_marked = all(any(found.is_dir() == name.endswith("/") for found in root.glob(name)) for name in markers)
        if is_marked and (listing := read(root)):
            return listing
    if caches := sorted(root.glob(f"[!.]{arrays.LEARN2LEARN_CACHES}")):
        if len({path.name.rpartition("-")[0] for path in caches}) > 1:
            raise InputError(
                f"{root} holds the caches of several datasets. Give each its own folder, as the --dataset."
            )
        return arrays.read_arrays(caches, hints)
    if found := _array_files(root):
        is_by_class = all(path.suffix == ".npy" and _is_of_bitmaps(path) for path in found) and len(found) > 1
        return array_archives.read_quickdraw(found) if is_by_class else arrays.read_arrays(found, hints)
    names = [] if hints.ignores_tables else map(Path, list_folder(root)[1])
    if lists := [
        root / name for name in names if name.suffix.lower() == ".csv" and name.stem.lower() in SPLIT_SPELLINGS
    ]:
        others = [path for path in tables_in(root) if path.suffix.lower() == ".csv" and split_named(path.stem)]
        try:
            return _read_tables(root, sorted({*lists, *others}), hints, keeps_lone_split=True)
        except InputError as error:
            if isinstance(error, UnfitOptionError) and error.keyword != "labels":
                raise
            raise InputError(f"{error} To ignore the tables, add --labels none.") from error
    return parquet.read_parquet(shards, hints) if (shards := parquet.find_shards(root)) else None


def _read_tables(
    root: Path,
    paths: Sequence[Path],
    hints: LayoutOptions,
    *,
    infers_split: bool = True,
    keeps_lone_split: bool = False,
) -> Listing:
    locator = Locator(root)
    lists = [require_image_list(path, locator, hints, infers_split=infers_split) for path in paths]
    return read_lists(lists, locator, hints, keeps_lone_split=keeps_lone_split)


def _read_at_depth(roots: Sequence[Path], hints: LayoutOptions) -> Listing:
    """The depth counts from inside any wrappers. If the tree is too shallow for that, the last was a level of it."""
    try:
        return replace(
            walk_folder(roots[-1], hints.class_depth).listing(), hints_used=hints.given("class_depth", "labels")
        )
    except UnfitOptionError:
        if len(roots) == 1:
            raise
        return _read_at_depth(roots[:-1], hints)


def _named_tables(root: Path, hints: LayoutOptions) -> list[Path]:
    """Each of `--labels` is a file or a folder of them: from here, from the dataset, or in each of its folders."""
    found: list[Path] = []
    for name in hints.tables:
        typed = Path(name).expanduser()
        paths = [path.absolute() for path in (typed, root / typed) if path.exists()][:1]
        paths = paths or [path for folder in list_folder(root)[0] if (path := root / folder / typed).exists()]
        files = [file for path in paths for file in (tables_in(path) if path.is_dir() else [path])]
        if not files:
            raise UnfitOptionError("labels", f"--labels names {name}, and there is no such table here or in {root}.")
        found += files
    return list(dict.fromkeys(found))


def _array_files(root: Path) -> list[Path]:
    """With their files of labels. Empty where there are images too, or folders other than splits."""
    folders = list_folder(root)[0]
    places = [root, *(root / name for name in folders)] if all(map(split_named, folders)) else []
    if any(has_images(place) or (place != root and list_folder(place)[0]) for place in places):
        return []
    files = [place / name for place in places for name in list_folder(place)[1]]
    if not any(path.suffix.lower() in array_files.SUFFIXES for path in files):
        return []
    return [path for path in files if path.suffix.lower() in array_files.SUFFIXES or arrays.is_label_file(path.name)]


def _is_of_bitmaps(path: Path) -> bool:
    """A damaged file counts, so that it is named."""
    return all(
        kind == np.uint8 and (1 < len(shape) < 5 and (len(shape) > 2 or shape[1] == 784))
        for shape, kind in array_files.array_shapes(path).values()
    )


def _has_image_array(path: Path) -> bool:
    """Feature maps are not images, unless they are bytes."""
    shapes = array_files.array_shapes(path)
    features = [kind for name, (_, kind) in shapes.items() if name.strip().lower() == "features"]
    return any(len(shape) > 2 and (not features or features[0] == kind == np.uint8) for shape, kind in shapes.values())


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
        ((archives.OMNIGLOT_RUNS,), archives.read_omniglot_runs),
        (("images/", "labels/train1.txt"), folders("DTD's archive", "images")),
        (("Final_Training/Images/",), folders("GTSRB's archive", "Final_Training/Images")),
        (("Training/00000/GT-00000.csv",), folders("torchvision's GTSRB", "Training")),
        (("data/", "splits/bertinetto/"), folders("CIFAR-FS's archive", "data")),
        (("cifar100/splits/bertinetto/",), folders("CIFAR-FS's archive", "cifar100/data")),
        (("wnids.txt", "train/"), folders("Tiny ImageNet's archive", "train")),
        (("ILSVRC/Data/CLS-LOC/train/",), folders("Kaggle's ImageNet", "ILSVRC/Data/CLS-LOC/train")),
        (("Data/CLS-LOC/train/",), folders("Kaggle's ImageNet", "Data/CLS-LOC/train")),
        *(((file,), partial(crops.read_coco, file=file, cropped=cropped)) for file in crops.COCO_ANNOTATIONS),
        (("train.json", "val.json", "images/"), crops.read_fungi),
        (("batches.meta",), array_archives.read_cifar),
        (("meta", "train", "test"), array_archives.read_cifar),
        (("t10k-images?idx3-ubyte*",), array_archives.read_mnist),
    ]


def _unwrapped(path: Path) -> Iterator[Path]:
    """`path`, and then each lone folder that unpacking put around the data."""
    for _ in range(_DEEPEST_WRAPPING):
        yield path
        folders = list_folder(path)[0]
        if len(folders) != 1 or has_images(path):
            return
        path = path / folders[0]
        if folders[0].lower() in SPLIT_SPELLINGS or has_images(path):  # a split, or a class
            return
