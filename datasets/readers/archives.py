"""The official archives of image files, unpacked. With `cropped`, images are cut to the boxes that came with them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fsbench.core.errors import InputError, first_line
from fsbench.datasets.delimited import read_text
from fsbench.datasets.image_info import Box
from fsbench.datasets.readers.crops import list_crops
from fsbench.datasets.readers.files import File, list_files
from fsbench.datasets.readers.folder import characters_of, classes_in, read_classes
from fsbench.datasets.readers.listing import Listing
from fsbench.datasets.readers.walking import list_folder

OMNIGLOT_RUNS = "run[0-9]*/class_labels.txt"
_WITHOUT_BANNER: Box = (0, 0, sys.maxsize, -20)


def read_cub(root: Path, cropped: bool) -> Listing:
    files = {
        number: File(f"images/{name}", name.split("/")[0])
        for number, name in _numbered_lines(root / "images.txt").items()
    }
    if not cropped:
        return list_files("CUB's archive", root, list(files.values()))
    boxes = [(x, y, x + w, y + h) for x, y, w, h in _boxes(root / "bounding_boxes.txt", files)]
    return replace(_cropped("CUB's archive", root, files, boxes), is_cropped=True)


def read_aircraft(root: Path, cropped: bool) -> Listing:
    """Uncropped images lose only their copyright banner."""
    lists = [_numbered_lines(root / f"images_variant_{part}.txt") for part in ("train", "val", "test")]
    files = {number: File(f"images/{number}.jpg", variant) for lines in lists for number, variant in lines.items()}
    boxes = _boxes(root / "images_box.txt", files) if cropped else [_WITHOUT_BANNER] * len(files)
    return replace(_cropped("FGVC-Aircraft's archive", root, files, boxes), is_cropped=cropped)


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
    parts = [part for part in ("images_background", "images_evaluation") if (root / part).is_dir()]
    alphabets = [alphabet for part in parts for alphabet in classes_in(root, part)]
    return read_classes("Omniglot's archives", root, characters_of(root, alphabets))


def read_omniglot_runs(root: Path) -> Listing:
    """Each line of a run's class_labels.txt pairs a test image with the training image of its class."""
    files = []
    for path in sorted(root.glob(OMNIGLOT_RUNS)):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            names = line.replace("\\", "/").split()
            if len(names) not in (0, 2):
                raise InputError(f"Line {number} of {path} is not a pair of images. Unpack the archive again.")
            files += [File(name, f"{path.parent.name}-{Path(names[1]).stem}") for name in names]
    return list_files("Omniglot's one-shot runs", root, files)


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


def _boxes(path: Path, files: Mapping[str, File]) -> list[Box]:
    lines, boxes = _numbered_lines(path), []
    for number, file in files.items():
        try:
            first, second, third, fourth = (int(float(value)) for value in lines[number].split())
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} has no usable box for {file.name}. Unpack the archive again.") from error
        boxes.append((first, second, third, fourth))
    return boxes


def _cropped(layout: str, root: Path, files: Mapping[str, File], boxes: Sequence[Box]) -> Listing:
    return list_crops(
        layout, root, [file._replace(boxes=(box,)) for file, box in zip(files.values(), boxes, strict=True)]
    )
