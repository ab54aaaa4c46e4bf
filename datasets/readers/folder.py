"""Trees of `<class>/<image>` or `<split>/<class>/<image>`, and flat folders of unlabelled images."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import some
from fsbench.datasets.readers.files import File, list_files
from fsbench.datasets.readers.listing import (
    SPLIT_SPELLINGS,
    UNLABELLED,
    Listing,
    MissingFile,
    UnfitOptionError,
    are_like_splits,
    split_named,
    split_within,
)
from fsbench.datasets.readers.walking import composed, files_below, has_images, is_image, list_folder, printable

OMNIGLOT = "Omniglot's alphabets"
_IF_NO_CLASS = " If the layout was misread, give the images' own folder as the --dataset, or see --labels."
_MASK = re.compile(r"[_-](mask|seg|segmentation|gt)(_\d+)?\.\w+$", re.IGNORECASE)
_UNDECODED_SUFFIXES = (".avif", ".jxl", ".jp2", ".svg", ".dng")


@dataclass
class Tree:
    """The images that a folder's own layout gives. None of them has been read yet."""

    layout: str
    root: Path
    files: list[File] = field(default_factory=list)
    empty: list[File] = field(default_factory=list)  # class folders
    warnings: list[str] = field(default_factory=list)

    def add_classes(self, classes: Iterable[File]) -> None:
        """Each of `classes` names a folder, whose images take its label and split."""
        undecoded = []
        for folder in classes:
            names = list(files_below(self.root, folder.name))
            members = [File(name, folder.label, folder.split) for name in names if is_image(name)]
            self.files += members
            if not members:
                self.empty.append(folder)
            if len(members) < len(names):
                undecoded += [name for name in names if name.lower().endswith(_UNDECODED_SUFFIXES)]
        self.ignore(undecoded, "in a format that is not read; convert to PNG or JPEG")

    def ignore(self, names: Sequence[str], reason: str) -> None:
        if names:
            self.warnings.append(f"Ignoring {printable(some(names))}: {reason}.")

    def listing(self, not_classes: Collection[str] = ()) -> Listing:
        """`not_classes` are folders that may well have no images."""
        if not self.files:
            raise InputError(
                f"{self.root} has no class folders and no images. Lay them out as <class>/<image>, or name a table "
                "that lists them with --labels FILE. If the files are archives, unpack them."
            )
        gaps = [
            MissingFile(
                folder.label, f"Class folder {printable(str(self.root / folder.name))} has no images.{_IF_NO_CLASS}"
            )
            for folder in self.empty
            if folder.name not in not_classes
        ]
        return list_files(self.layout, self.root, self.files, gaps, self.warnings)


def walk_folder(root: Path, class_depth: int | None = None) -> Tree:
    """`class_depth` counts from `root`, or from its split folders."""
    folders, files = list_folder(root)
    if class_depth == 0 or (not folders and class_depth is None):
        tree = Tree("a flat folder", root)
        tree.add_classes([File("", UNLABELLED)])
        return tree

    splits = _split_folders(root, folders)
    tree = Tree("split folders" if splits else "class folders", root)
    loose = [name for name in files if is_image(name)]
    if splits:
        tree.ignore([name for name in folders if name not in splits], "outside the splits")
    classes = [
        File(name and _within_wrapper(root, name), UNLABELLED, split) for name, split in (splits or {"": None}).items()
    ]
    for _ in range(class_depth or 1):
        loose += [f"{part.name}/{name}" for part in classes if part.name for name in _images_in(root / part.name)]
        classes = _subfolders(root, classes, "/")
    if not classes:
        raise UnfitOptionError("class_depth", f"{root} has no folders at --class-depth {class_depth}. Lower it.")
    tree.ignore(loose, "in no class folder")
    if class_depth is None:
        classes = _read_deeper(tree, classes)
    elif class_depth > 1:
        tree.layout += f" at depth {class_depth}"
        tree.warnings += _repeated_names(classes)
    tree.add_classes(classes)
    tree.warnings += _masks(tree.files)
    return tree


def classes_in(root: Path, folder: str) -> list[File]:
    return _subfolders(root, [File(folder, UNLABELLED)], "")


def read_classes(layout: str, root: Path, classes: Iterable[File]) -> Listing:
    tree = Tree(layout, root)
    tree.add_classes(classes)
    return tree.listing()


def characters_of(root: Path, alphabets: Sequence[File]) -> list[File]:
    return _subfolders(root, alphabets, "-")


def _split_folders(root: Path, folders: Sequence[str]) -> dict[str, str | None]:
    """Empty unless one of them holds folders. A lone `base` or `novel` is more likely a class."""
    splits = {name: split_named(name) for name in folders if split_named(name)}
    worded = [name for name in folders if split_within(name)]
    if are_like_splits(worded) and len(worded) > len(folders) / 2 and not splits:
        splits = {name: split_within(name) for name in worded}
    elif len(set(splits.values())) < 2:
        splits = {name: split for name, split in splits.items() if name.lower() in SPLIT_SPELLINGS}
    if splits and not any(name.lower() in SPLIT_SPELLINGS for name in splits):
        return splits if all(list_folder(root / name)[0] for name in splits) else {}
    return splits if any(list_folder(root / name)[0] for name in splits) else {}


def _within_wrapper(root: Path, split: str) -> str:
    """Unpacking often gives `train/train/<class>`."""
    inner = list_folder(root / split)[0]
    is_wrapper = inner in ([split], ["images"]) and list_folder(root / split / inner[0])[0]
    return f"{split}/{inner[0]}" if is_wrapper else split


def _repeated_names(classes: Sequence[File]) -> list[str]:
    """`photo/dog` and `sketch/dog` may be one class in two domains. Numbered names say nothing."""
    first: dict[str, str] = {}
    for label in (folder.label for folder in classes if not folder.label[-1].isdigit()):
        if (other := first.setdefault(label.rpartition("/")[2], label)) != label:
            return [
                f"'{other}' and '{label}' are read as different classes. If they are one, give one of their parent "
                "folders as the --dataset, or list the images in a table for --labels."
            ]
    return []


def _masks(files: Sequence[File]) -> list[str]:
    masks = [file.name for file in files if file.label.lower() == "masks" or _MASK.search(file.name)]
    if not masks:
        return []
    return [
        f"{len(masks)} files are named like masks, such as {printable(masks[0])}, and are read as images. To leave "
        "them out, list the others in a table for --labels."
    ]


def _read_deeper(tree: Tree, classes: list[File]) -> list[File]:
    groups = [folder for folder in classes if not has_images(tree.root / folder.name)]
    inner = _subfolders(tree.root, groups, "/")
    names = [folder.name.rpartition("/")[2] for folder in inner]
    if inner and len(groups) == len(classes) and all(re.fullmatch(r"character\d+", name) for name in names):
        tree.layout = OMNIGLOT
        return characters_of(tree.root, classes)
    if inner:
        parents = list(dict.fromkeys(folder.name.rpartition("/")[0] for folder in inner))
        tree.warnings.append(
            f"Class folders that hold only folders ({printable(some(parents))}) are each read as one class. If the "
            f"folders in them ({printable(some(list(dict.fromkeys(names))))}) are the classes, add "
            "--class-depth 2; if not, --class-depth 1."
        )
    return classes


def _subfolders(root: Path, parents: Iterable[File], separator: str) -> list[File]:
    """Each is labelled with its parent's label and its own name."""
    return [
        File(
            f"{parent.name}/{name}" if parent.name else name,
            f"{parent.label}{separator}{composed(name)}" if parent.label else composed(name),
            parent.split,
        )
        for parent in parents
        for name in list_folder(root / parent.name)[0]
    ]


def _images_in(folder: Path) -> list[str]:
    return [name for name in list_folder(folder)[1] if is_image(name)]
