"""The rules for classes, splits, missing labels and pixels. Every reader's listing passes through them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import folded, group_by, some, some_quoted, squeezed
from fsbench.datasets.deep_images import PixelRange, choose_scaling
from fsbench.datasets.image_info import BYTES, FLOATS
from fsbench.datasets.images import known_info, scaled_by
from fsbench.datasets.readers.columns import SEVERAL
from fsbench.datasets.readers.files import Exclusions, composed
from fsbench.datasets.readers.listing import (
    UNLABELLED,
    LayoutOptions,
    Listing,
    UnfitOptionError,
    are_like_splits,
    left_out,
    split_named,
)
from fsbench.datasets.readers.tables import read_table

# As R, pandas, databases and spreadsheets write a missing value.
_MISSING = re.compile(r"|NA|N/A|n/a|<NA>|NaN|nan|NULL|null|\\N|#N/A|#[A-Z/0]+[!?]")
_PERHAPS_MISSING = re.compile(
    r"na|n\.a\.?|nan|null|nil|none|unknown|unlabell?ed|missing|tbd|\?+|-+|\.|-9+", re.IGNORECASE
)
_WITHHELD = "-1"  # as Hugging Face marks the labels of a competition's test images
# Splits number their own classes if one lacks this many images that a random split of images would have given it.
_LEAST_EXPECTED = 8


def validate(
    listing: Listing, options: LayoutOptions, excluded: Exclusions, where: object, is_published: bool
) -> Listing:
    """With a class for every row, or for none, and likewise a split. The catalogue checks a published one's classes."""
    try:
        return _validated(listing, options, excluded, is_published)
    except UnfitOptionError:
        raise
    except InputError as error:
        raise InputError(f"In {where}, read as {listing.layout}: {error}") from error


def _validated(listing: Listing, options: LayoutOptions, excluded: Exclusions, is_published: bool) -> Listing:
    if excluded:
        names = listing.images.names(range(len(listing.labels)))
        kept = [row for row, name in enumerate(names) if name not in excluded and listing.labels[row] not in excluded]
        listing = _select(listing, kept)
    if not listing.labels:
        raise InputError(f"It has no images. {listing.gaps[0].message if listing.gaps else ''}".strip())
    whole = {cell: re.sub(r"^(-?\d+)\.0$", r"\1", composed(cell)) for cell in {*listing.labels} - {*listing.classes}}
    words = {whole.get(label, label): text for label, text in listing.words.items()}
    listing = replace(listing, labels=[whole.get(cell, cell) for cell in listing.labels], words=words)
    if options.class_names:
        listing = _with_words(listing, Path(options.class_names).expanduser())
    if set(listing.classes) != {UNLABELLED}:
        listing = _with_classes(listing, is_published)
    listing = _with_splits(listing)
    if not (listing.splits or options.given("class_depth", "label_column")) and are_like_splits(set(listing.labels)):
        raise InputError(
            f"All its classes are named like splits: {some(sorted(set(listing.labels)))}. If a table gives the real "
            "ones, name it with --labels FILE, or its column with --label-column. --class-depth 0 reads folders as "
            "unlabelled images, and --class-depth 1 takes them for classes."
        )
    return with_pixels_settled(listing if is_published else _with_own_numbers(listing), options.pixel_range)


def with_pixels_settled(listing: Listing, given: PixelRange | None) -> Listing:
    """With one range for all its images of more than 8 bits."""
    images, scaling, info = listing.images, listing.scaling, known_info(listing.images)[0]
    if len(deep := info[is_deep := info["depth"] != BYTES]):
        are_floats = deep["depth"] == FLOATS
        scaling = choose_scaling(deep["levels"], bool(are_floats.all()), given)
        # Beside 16-bit images, floats above 1 have no range of their own.
        scaling = replace(scaling, is_usual=False) if (deep["levels"][are_floats] > 1).any() else scaling
        images = images if scaling.is_usual else scaled_by(images, scaling.pixel_range, is_deep)
    used = {*listing.hints_used, *(["pixel_range"] if given and scaling else [])}
    return replace(listing, images=images, scaling=scaling, hints_used=used)


def _select(listing: Listing, rows: Sequence[int]) -> Listing:
    def of(cells: Sequence[str]) -> list[str]:
        return [cells[row] for row in rows] if cells else []

    images = listing.images.select(rows)
    return replace(
        listing, images=images, labels=of(listing.labels), splits=of(listing.splits), partitions=of(listing.partitions)
    )


def _with_classes(listing: Listing, is_published: bool) -> Listing:
    """Rows with no label are left out. So are those with several, as BSCD-FSL does on ChestX."""
    labels, distinct = listing.labels, set(listing.labels)
    unsure = distinct - set(listing.classes)
    # Beside other negative numbers, or as one of -1 and 1, it is a class.
    is_number = distinct == {_WITHHELD, "1"} or any(re.fullmatch(r"-[0-8]\d*", name) for name in distinct - {_WITHHELD})
    missing = {name for name in unsure if _MISSING.fullmatch(name) or (name == _WITHHELD and not is_number)}
    if "NA" in missing and all(re.fullmatch("[A-Z]{2}", name) for name in distinct - missing):  # a code among codes
        missing.remove("NA")
    several = {name for name in unsure if _joins_labels(name, distinct)}
    if not is_published:
        _refuse_doubtful(
            unsure - missing, distinct - missing - several, listing.words if "class_names" in listing.hints_used else ()
        )
    listing = replace(listing, gaps=[gap for gap in listing.gaps if gap.label not in {"", *missing}])
    if not missing | several:
        return listing
    if not (kept := [row for row, label in enumerate(labels) if label not in missing and label not in several]):
        raise InputError("It has no usable class in any row. Name another column with --label-column.")
    warnings = list(listing.warnings)
    for why, marks in (("that have no label", missing), ("that have several labels", several)):
        warnings += left_out(listing.images.names([row for row, label in enumerate(labels) if label in marks]), why)
    return replace(_select(listing, kept), warnings=warnings)


def _refuse_doubtful(unsure: set[str], classes: set[str], named: Collection[str]) -> None:
    """`named` are the classes that the user has given names."""
    for name in sorted(name for name in unsure if _PERHAPS_MISSING.fullmatch(name) and name not in named):
        raise InputError(
            f"The label '{name}' could be a class, or mark a missing label. To leave those images out, add --exclude "
            f"{re.sub(r'[?]', '[?]', name)!r}. To keep the class, name it in --class-names FILE."
        )
    # A letter's two cases are two characters.
    spellings = group_by(
        classes, lambda name: name.lstrip("0") if name.isdecimal() else folded(name) if len(name) > 1 else name
    )
    for names in sorted(sorted(names) for names in spellings.values() if len(names) > 1 and set(names) - set(named)):
        raise InputError(
            f"The classes {' and '.join(map(repr, names))} differ only in their spelling. If they are one class, spell "
            "them alike. If not, give them different names with --class-names FILE."
        )


def _joins_labels(value: str, distinct: set[str]) -> bool:
    # A class's own name may hold a comma, as ImageNet's do.
    alone = [part.strip(" []'\"") in distinct for part in re.split(r"[|;,]", value)]
    return len(alone) > 1 and (all(alone) or (SEVERAL in value and any(alone)) or value[0] + value[-1] == "[]")


def _with_splits(listing: Listing) -> Listing:
    if not any(listing.splits):
        return replace(listing, splits=())
    known = {cell: split_named(cell) for cell in dict.fromkeys(listing.splits)}
    for cell in (cell for cell, split in known.items() if not split):
        image = listing.images.names([listing.splits.index(cell)])[0]
        raise InputError(
            f"{image} has the split '{cell}'. Use train, val or test; base, novel and meta-train are read too."
            if cell
            else f"{image} has no split, and other images have one. Give all or none a split, or leave some files out "
            "with --exclude GLOB."
        )
    return replace(listing, splits=[known[cell] for cell in listing.splits])


def _with_own_numbers(listing: Listing) -> Listing:
    """tieredImageNet numbers each split's classes from 0. That shows where a split lacks classes that are not rare."""
    pairs = group_by(zip(listing.splits, listing.labels, strict=False), lambda pair: pair[0])
    counts = [Counter(label for _, label in found) for found in pairs.values()]
    if len(counts) < 2 or any(found.keys() != set(map(str, range(len(found)))) for found in counts):
        return listing
    fewest, *_, most = sorted(counts, key=len)
    if (
        sum(count for label, count in most.items() if label not in fewest) / most.total() * fewest.total()
        < _LEAST_EXPECTED
    ):
        return listing
    labels = [f"{split}/{label}" for split, label in zip(listing.splits, listing.labels, strict=True)]
    words = {new: listing.words[old] for new, old in zip(labels, listing.labels, strict=True) if old in listing.words}
    return replace(listing, labels=labels, words=words)


def _with_words(listing: Listing, path: Path) -> Listing:
    """The table has a column of classes and one of names. Or it is a list of names, for classes numbered from 0."""
    table, classes = read_table(path, ("name", "words", "folder"), is_pairs=True), set(listing.labels)
    spellings = {_plain(name): name for name in classes} | {name: name for name in classes}
    if table.header and (
        (len(table.columns) == 1 and squeezed(table.header[1][0]) not in ("name", "classname"))
        or any(_plain(cell) in spellings for cell in table.header[1])
    ):
        table = table.without_header()
    table.require_whole_rows()
    columns = dict(table.columns)
    if len(columns) == 1:
        if {_plain(name) for name in classes if name.isdecimal()} != set(map(str, range(len(table)))):
            raise UnfitOptionError(
                "class_names",
                f"{path} lists {len(table)} names, and the classes are not the numbers 0 to {len(table) - 1}. Give it "
                "two columns: the class, and its name.",
            )
        columns = {"": list(map(str, range(len(table))))} | columns
    found = {
        key: [spellings.get(cell) or spellings.get(_plain(cell)) for cell in cells] for key, cells in columns.items()
    }
    heading = max(found, key=lambda key: len(set(found[key]) - {None}), default="")
    others = [key for key, cells in columns.items() if key != heading and not all(map(str.isdecimal, cells))]
    others = [key for key in others if squeezed(key) in ("name", "words", "classname")] or others
    if len(others) != 1 or not any(found[heading]):
        raise UnfitOptionError(
            "class_names", f"{path} needs a column of classes such as {some_quoted(classes)}, and one of their names."
        )
    pairs = sorted(
        {(name, words) for name, words in zip(found[heading], columns[others[0]], strict=True) if name and words}
    )
    _require_one_to_one(pairs, path)
    words = {**listing.words, **dict(pairs)}
    return replace(
        listing, words=words, classes={*listing.classes, *dict(pairs)}, hints_used={*listing.hints_used, "class_names"}
    )


def _require_one_to_one(pairs: Sequence[tuple[str, str]], path: Path) -> None:
    for side in (lambda pair: pair[0], lambda pair: pair[1].casefold()):
        for first, second, *_ in (found for found in group_by(pairs, side).values() if len(found) > 1):
            raise InputError(
                f"{path} calls '{first[0]}' '{first[1]}', and '{second[0]}' '{second[1]}'. Each needs its own name."
            )


def _plain(name: str) -> str:
    """A spreadsheet drops a number's leading zeros, and pandas may add a point."""
    name = re.sub(r"^(\d+)\.0+$", r"\1", name)
    return str(int(name)) if name.isdecimal() else folded(composed(name))
