"""What `fsbench data inspect` finds in a dataset."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import ImageOps

from fsbench.datasets.copies import copies_within_classes
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.readers.listing import SPLITS
from fsbench.datasets.scan import scan
from fsbench.datasets.split import Split
from fsbench.report.figures import BACKGROUND, image_sheet
from fsbench.report.record_table import RecordTable

UNREADABLE = "Unreadable or missing"
_SHEET_CLASSES, _SHEET_COLUMNS, _SHEET_SIDE = 24, 10, 96


def inspect(dataset: Dataset) -> tuple[RecordTable, dict[str, list[str]]]:
    """A row for each split, and lists of files and classes under their headings."""
    splits = [dataset.split(name) for name in dataset.split_names]
    lists = {
        UNREADABLE: list(dict.fromkeys(message for split in splits for message in split.skipped)),
        "Official classes that are absent": _absent_classes(dataset),
        "Exact copies": list(_exact_copies(dataset)),
        "Near copies within a class": [pair for split in splits for pair in near_copy_pairs(split)],
    }
    notes = [
        f"{dataset.name}, read as {dataset.listing.layout}" + (f" ({splits[0].variant})." if splits[0].variant else ".")
    ]
    if any(split.resized for split in splits):
        notes.append("Resized: the images' sizes are not the official ones, so they were shrunk or cropped.")
    notes.append("images leaves out unreadable files and exact copies. The size is the median width × height.")
    return RecordTable([_describe(dataset, split) for split in splits], notes), lists


def near_copy_pairs(split: Split) -> list[str]:
    pairs = sorted({(min(pair), max(pair)) for pair in copies_within_classes(split.data, split.kind)})
    return sorted({" ≈ ".join(split.data.images.names(pair)) for pair in pairs})


def contact_sheet(dataset: Dataset) -> Figure:
    """A row for each of some classes, spread over the splits. A flat folder fills the rows by itself."""
    rows: list[tuple[str, Split, np.ndarray]] = []
    for name in dataset.split_names:
        split = dataset.split(name)
        data, share = split.data, _SHEET_CLASSES // len(dataset.split_names)
        if not dataset.is_labelled:
            starts = range(0, min(len(data), share * _SHEET_COLUMNS), _SHEET_COLUMNS)
            rows += [("", split, np.arange(start, min(start + _SHEET_COLUMNS, len(data)))) for start in starts]
            continue
        for label in sorted(range(len(data.sizes))[:share], key=data.class_names.__getitem__):
            shown = data.starts[label] + np.arange(min(data.sizes[label], _SHEET_COLUMNS))
            rows.append((f"{data.class_names[label][:40]} ({name}, {data.sizes[label]})", split, shown))

    size, grey = (_SHEET_SIDE, _SHEET_SIDE), (BACKGROUND,) * 3
    tiles = [
        [np.asarray(ImageOps.pad(split.data.images.open(at), size, color=grey)) for at in places]
        for _, split, places in rows
    ]
    return image_sheet(
        dataset.name + (": class (split, images)" if dataset.is_labelled else ""),
        [label for label, _, _ in rows],
        tiles,
    )


def _describe(dataset: Dataset, split: Split) -> dict[str, Any]:
    entry, data = dataset.entry, split.data
    copies = 4 if entry and entry.rotations else 1
    official = entry.official if entry else None
    width, height = np.median(scan(data.images).sizes, axis=0).astype(int) if len(data) else (0, 0)
    return {
        "split": split.name,
        "classes": len(data.sizes) // copies if dataset.is_labelled else None,
        "official classes": len(official["classes"][split.name]) if official else None,
        "images": len(data) // copies,
        "official images": official["images"].get(split.name) if official else None,
        "smallest class": int(data.sizes.min()),
        "largest class": int(data.sizes.max()),
        "size": f"{width}×{height}",
        "subset": split.subset,
        "resized": split.resized is not None,
    }


def _absent_classes(dataset: Dataset) -> list[str]:
    if not (dataset.entry and dataset.entry.official):
        return []
    present, classes = set(dataset.listing.labels), dataset.entry.official["classes"]
    return [f"{name} ({split})" for split in SPLITS for name in classes[split] if name not in present]


def _exact_copies(dataset: Dataset) -> Iterator[str]:
    listing = dataset.listing
    split_of = {row: name for name in dataset.split_names for row in dataset.rows_of(name)}
    rows = np.array(list(split_of))
    _, copy_of, counts = np.unique(listing.images.ids[rows], return_inverse=True, return_counts=True)
    repeated = sorted(rows[counts[copy_of] > 1].tolist(), key=listing.images.ids.__getitem__)
    for _, group in groupby(repeated, key=listing.images.ids.__getitem__):
        same = list(group)
        names = zip(same, listing.images.names(same), strict=True)
        yield " = ".join(f"{name} ({listing.labels[row] or 'no class'}, {split_of[row]})" for row, name in names)
