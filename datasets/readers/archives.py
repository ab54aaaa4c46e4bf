"""The official archives of image files, unpacked. With `cropped`, images are cut to the boxes that came with them."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fsbench.core.delimited import read_text
from fsbench.core.errors import InputError, first_line
from fsbench.datasets.readers.crops import Box, crop_each
from fsbench.datasets.readers.files import File, list_files, list_folder
from fsbench.datasets.readers.folder import classes_in, read_classes
from fsbench.datasets.readers.listing import Listing

_WITHOUT_BANNER: Box = (0, 0, sys.maxsize, -20)


def read_cub(root: Path, cropped: bool) -> Listing:
    names = {number: f"images/{name}" for number, name in _numbered_lines(root / "images.txt").items()}
    listing = list_files("CUB's archive", root, [File(name, name.split("/")[1]) for name in names.values()])
    if not cropped:
        return listing
    numbers = {name: number for number, name in names.items()}
    boxes = _boxes(root / "bounding_boxes.txt", listing, numbers.__getitem__)
    return replace(crop_each(listing, [(x, y, x + w, y + h) for x, y, w, h in boxes]), is_cropped=True)


def read_aircraft(root: Path, cropped: bool) -> Listing:
    """Uncropped images lose only their copyright banner."""
    lists = [_numbered_lines(root / f"images_variant_{part}.txt") for part in ("train", "val", "test")]
    files = [File(f"images/{number}.jpg", variant) for lines in lists for number, variant in lines.items()]
    listing = list_files("FGVC-Aircraft's archive", root, files)
    if not cropped:
        return crop_each(listing, [_WITHOUT_BANNER] * len(listing.labels))
    boxes = _boxes(root / "images_box.txt", listing, lambda name: Path(name).stem)
    return replace(crop_each(listing, boxes), is_cropped=True)


def read_flowers(root: Path) -> Listing:
    from scipy.io import loadmat

    path = root / "imagelabels.mat"
    try:
        labels = loadmat(path)["labels"].ravel().tolist()
    except Exception as error:  # SciPy's errors vary with the damage
        raise InputError(f"{path} is damaged: {first_line(error)}.") from error
    files = [File(f"jpg/image_{number:05}.jpg", f"{label:03}") for number, label in enumerate(labels, 1)]
    return list_files("Oxford Flowers' archive", root, files)


def read_omniglot(root: Path) -> Listing:
    classes = [
        File(character.name, f"{alphabet.label}-{character.label}")
        for part in ("images_background", "images_evaluation")
        if (root / part).is_dir()
        for alphabet in classes_in(root, part)
        for character in classes_in(root, alphabet.name)
    ]
    return read_classes("Omniglot's archives", root, classes)


def class_folders(layout: str, folder: str) -> Callable[[Path], Listing]:
    """A reader for an archive whose `folder` holds a folder for each class."""

    def read(root: Path) -> Listing:
        if not list_folder(root / folder)[0]:
            raise InputError(f"{root / folder} has no class folders. If it holds an archive for each, unpack them.")
        return read_classes(layout, root, classes_in(root, folder))

    return read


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


def _boxes(path: Path, listing: Listing, number_of: Callable[[str], str]) -> list[Box]:
    lines, boxes = _numbered_lines(path), []
    for name in listing.images.names(range(len(listing.labels))):
        try:
            first, second, third, fourth = (int(float(value)) for value in lines[number_of(name)].split())
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} has no usable box for {name}. Unpack the archive again.") from error
        boxes.append((first, second, third, fourth))
    return boxes
