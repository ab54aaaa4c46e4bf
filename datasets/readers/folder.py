"""Trees of `<class>/<image>` or `<split>/<class>/<image>`, and flat folders of unlabelled images."""

from collections.abc import Iterable
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.datasets.readers.files import (
    File,
    composed,
    images_below,
    is_image,
    list_files,
    list_folder,
    printable,
    warn_ignored,
)
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, UNLABELLED, Gap, Listing


def read_folder(root: Path) -> Listing:
    folders, files = list_folder(root)
    loose = [name for name in files if is_image(name)]
    if not folders:
        if not loose:
            hint = " If the files are archives, unpack them." if files else ""
            raise InputError(f"{root} has no class folders and no images. Lay them out as <class>/<image>.{hint}")
        return list_files("a flat folder", root, [File(name, UNLABELLED) for name in images_below(root)])

    split_folders = {name: list_folder(root / name) for name in folders if name.lower() in SPLIT_SPELLINGS}
    if not any(classes for classes, _ in split_folders.values()):
        warn_ignored(root, loose, "in no class folder")
        return read_classes("class folders", root, [File(name, composed(name)) for name in folders])
    warn_ignored(root, [name for name in folders if name not in split_folders], "outside the splits")
    loose += [f"{split}/{name}" for split, (_, names) in split_folders.items() for name in names if is_image(name)]
    warn_ignored(root, loose, "in no class folder")
    classes = [
        File(f"{split}/{name}", composed(name), SPLIT_SPELLINGS[split.lower()])
        for split, (names, _) in split_folders.items()
        for name in names
    ]
    return read_classes("split folders", root, classes)


def classes_in(root: Path, folder: str) -> list[File]:
    return [File(f"{folder}/{name}", composed(name)) for name in list_folder(root / folder)[0]]


def read_classes(layout: str, root: Path, classes: Iterable[File]) -> Listing:
    """Each of `classes` names a folder, whose images take its label and split."""
    files, gaps = [], []
    for folder, label, split in classes:
        members = images_below(root, folder)
        files += [File(name, label, split) for name in members]
        if not members:
            gaps.append(Gap(label, f"Class folder {printable(str(root / folder))} has no images."))
    return list_files(layout, root, files, gaps)
