"""Trees of `<class>/<image>` or `<split>/<class>/<image>`, and flat folders of unlabelled images."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fsbench.core.errors import InputError
from fsbench.core.names import group_by, squeezed
from fsbench.datasets.copies import originals
from fsbench.datasets.decoding import has_image_header
from fsbench.datasets.images import known_info
from fsbench.datasets.readers.files import (
    TABLE_FOLDERS,
    File,
    Tree,
    base_name,
    composed,
    folder_of,
    is_image,
    list_files,
    printable,
)
from fsbench.datasets.readers.listing import (
    SPLIT_SPELLINGS,
    UNLABELLED,
    Listing,
    MissingFile,
    UnfitOptionError,
    are_like_splits,
    left_out,
    split_named,
    split_within,
    words_of,
)

_NOTES = re.compile(r"(\.(txt|md|csv|tsv|jsonl?|xml|xmp|ya?ml|html?|db|ini|log|py|sh|ipynb)|readme|licen[cs]e)$", re.I)
_MASK_WORDS = frozenset({"mask", "masks", "seg", "segmentation", "segmentations", "gt", "trimap", "trimaps", "depth"})
_LEAST_COMPANIONS = 0.1  # of the images; fewer may share their numbers by chance


def read_folders(tree: Tree) -> Listing:
    top, depth = tree.wrappers[-1], tree.options.class_depth
    if depth == 0 or (depth is None and not tree.inside(top)[0]):
        listing = read_classes("a flat folder", tree, [File(top, UNLABELLED)], top)
    else:
        # The depth counts from inside any wrappers. If the tree is too shallow for that, the last was a level of it.
        found = ((top, _classes_at(tree, top, depth or 1)) for top in reversed(tree.wrappers))
        top, classes = next((pair for pair in found if pair[1]), (top, []))
        if not classes:
            raise UnfitOptionError(
                "class_depth", f"{tree.root} has no folders at --class-depth {depth or 1}. Lower it."
            )
        layout = "split folders" if classes[0].split else "class folders"
        if depth is None:
            layout, classes = _one_depth(layout, tree, classes)
        listing = read_classes(layout + (f" at depth {depth}" if (depth or 1) > 1 else ""), tree, classes, top)
        loose = _outside(tree, top, {folder.name for folder in classes})
        listing = replace(listing, warnings=[*listing.warnings, *left_out(loose, "outside the classes or splits")])
    _refuse_companions(listing)
    if depth is None:  # nobody names a class so
        listing = replace(listing, classes=[name for name in listing.classes if not name.lower().startswith("unlabel")])
    return replace(listing, hints_used=tree.options.given("class_depth"))


def read_classes(layout: str, tree: Tree, classes: Iterable[File], top: str = "") -> Listing:
    """Each of `classes` names a folder, whose images take its label and split. They are named from `top`."""
    files, gaps, others, start = [], [], [], len(top) + bool(top)
    for folder in classes:
        members = []
        for name in tree.below(folder.name):
            if is_image(name) or (not _NOTES.search(name) and has_image_header(tree.root / name)):
                members.append(File(name[start:], folder.label, folder.split))
            elif not _NOTES.search(name):
                others.append(printable(name))
        files += members
        # A folder of tables is no class, and --exclude may have emptied one.
        if not (members or tree.excluded.used or base_name(folder.name).lower() in TABLE_FOLDERS):
            gaps.append(MissingFile(printable(f"Class folder {tree.root / folder.name} has no images."), folder.label))
    if not files:
        raise InputError(
            f"{tree.root} has no class folders and no images. Lay them out as <class>/<image>, or name a table "
            "that lists them with --labels FILE. If the files are archives, unpack them."
        )
    warnings, names = left_out(others, "that are not images", "files"), {file.label for file in files}
    return list_files(layout, tree.root / top, files, gaps, warnings=warnings, classes=names, states_split=True)


def subfolders(tree: Tree, parents: Iterable[File], separator: str = "/") -> list[File]:
    """Each is labelled with its parent's label and its own name."""
    return [
        File(inner, (parent.label and parent.label + separator) + composed(base_name(inner)), parent.split)
        for parent in parents
        for inner in tree.inside(parent.name)[0]
    ]


def _classes_at(tree: Tree, top: str, depth: int) -> list[File]:
    classes = _split_folders(tree, top) or [File(top, UNLABELLED)]
    for _ in range(depth):
        classes = subfolders(tree, classes)
    return classes


def _split_folders(tree: Tree, top: str) -> list[File]:
    """Empty unless they hold folders. A lone `base` or `novel` is more likely a class."""
    folders = {base_name(folder): folder for folder in tree.inside(top)[0]}
    names, worded = list(filter(split_named, folders)), list(filter(split_within, folders))
    if not names and are_like_splits(worded) and len(worded) > len(folders) / 2:
        names = worded
    elif len(set(map(split_named, names))) < 2:
        names = [name for name in names if name.lower() in SPLIT_SPELLINGS]
    inner = {name: tree.inside(folders[name])[0] for name in names}
    if not (any if any(name.lower() in SPLIT_SPELLINGS for name in names) else all)(inner.values()):
        return []
    for name, found in inner.items():  # unpacking often gives train/train/<class>
        if len(found) == 1 and base_name(found[0]) in (name, "images") and tree.inside(found[0])[0]:
            folders[name] = found[0]
    return [File(folders[name], UNLABELLED, split_named(name) or split_within(name)) for name in names]


def _one_depth(layout: str, tree: Tree, classes: list[File]) -> tuple[str, list[File]]:
    """Refuses a tree whose classes could as well be the folders further down."""
    inner = subfolders(tree, classes)
    names = {base_name(folder.name) for folder in inner}
    if inner and not any(tree.has_images(folder.name) for folder in classes):
        if all(re.fullmatch(r"character\d+", name) for name in names):
            return "Omniglot's alphabets", subfolders(tree, classes, "-")
        if are_like_splits(names) and not classes[0].split and not subfolders(tree, inner):
            parts = [File(one.name, folder_of(one.label), split_within(base_name(one.name))) for one in inner]
            return "class folders with split folders in them", parts
    for folder in classes if inner else ():
        sizes = Counter(map(folder_of, filter(is_image, tree.below(folder.name))))
        if len(sizes.keys() - {folder.name}) > 1 and sizes[folder.name] < sizes.total() / 2:
            deepest = max(sizes, key=lambda name: name.count("/")).removeprefix(folder.name)
            raise InputError(
                printable(
                    f"The images of {tree.root / folder.name} lie in {len(sizes)} folders, such as {min(sizes)}. "
                )
                + f"Add --class-depth 1 if '{folder.label}' is one class, or --class-depth {1 + deepest.count('/')} if "
                f"'{folder.label}{composed(deepest)}' is one. --exclude GLOB leaves folders out."
            )
    return layout, classes


def _outside(tree: Tree, top: str, classes: set[str]) -> list[str]:
    """The images that none of these folders holds."""
    above = {name[:end] for name in classes for end, letter in enumerate(name) if letter == "/" and end > len(top)}
    found = []
    for folder in sorted({top, *above}):
        folders, files = tree.inside(folder)
        found += files + [
            name for one in folders if one not in classes and one not in above for name in tree.below(one)
        ]
    return list(map(printable, filter(is_image, found)))


def _refuse_companions(listing: Listing) -> None:
    """A mask, a depth map or an augmented view lies beside its photo, and is named after it."""
    names, labels = listing.images.names(range(len(listing.labels))), listing.labels
    stems, is_flat = [name.rpartition(".")[0] for name in names], known_info(listing.images)[0]["is_flat"]
    rows = {stem: row for row, stem in enumerate(stems)}
    longer = (re.fullmatch(r"(.*\d.*?)[ _.-]+[^\W\d_]+", stem) for stem in stems)
    pairs = [(row, rows[match[1]]) for row, match in enumerate(longer) if match and match[1] in rows]
    if pairs:  # a copy is no companion, since it counts once
        first, second = originals(listing.images.select(np.ravel(pairs))).reshape(-1, 2).T
        pairs = [pair for pair, differs in zip(pairs, first != second, strict=True) if differs]

    hint = re.compile("|".join(_MASK_WORDS), re.IGNORECASE)
    named = {
        row
        for row, stem in enumerate(stems)
        if hint.search(stem) and _MASK_WORDS.intersection(words_of(stem)).difference(words_of(labels[row]))
    }
    masks = named.union(np.flatnonzero(is_flat).tolist())
    if 0 < len(masks) < len(names):
        photos = group_by((row for row in range(len(names)) if row not in masks), lambda row: _number(stems[row]))
        for row in sorted(masks):
            is_folder_of_masks = is_flat[row] and squeezed(labels[row]) in _MASK_WORDS
            alike = photos.get(_number(stems[row]), ())
            pairs += [(row, other) for other in alike if is_folder_of_masks or labels[other] == labels[row]][:1]
    companions = dict(pairs)
    if not named.isdisjoint(companions) or len(companions) >= max(2, _LEAST_COMPANIONS * len(names)):
        mask, photo = (names[row] for row in pairs[0])
        word = next((word for word in re.findall(r"[^\W\d_]+", mask) if word not in photo), base_name(mask))
        raise InputError(
            f"{len(companions)} images look like masks or other versions of the photos beside them, as {mask} does of "
            f"{photo}. Leave them out, as with --exclude '*{word}*'. If they are images in their own right, list all "
            "the images in a table for --labels."
        )


def _number(stem: str) -> Sequence[str]:
    """What a photo's name and its mask's have in common."""
    return tuple(
        re.findall(r"\d+", base_name(stem)) or (word for word in words_of(base_name(stem)) if word not in _MASK_WORDS)
    )
