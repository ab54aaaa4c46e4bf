"""`fsbench data inspect` and `data leakage`: what a dataset holds, and what a model has seen of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import ImageOps

from fsbench.config import ModelSources
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage, undeclared
from fsbench.datasets.catalogue import SPLITS
from fsbench.datasets.copies import originals
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.scan import copies_within_classes, require_readable, scan
from fsbench.datasets.split import Split, SplitSource
from fsbench.leakage import Verdict, judge
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.sources import find_backbone
from fsbench.options import DEFAULT_PRESET, Options
from fsbench.plan.planning import declared_options, plan_models
from fsbench.plan.training_data import TRAINING_ROLE, Declarations, TrainingData
from fsbench.report.charts import BACKGROUND, image_sheet
from fsbench.report.writing import RecordTable
from fsbench.storage.checkpoints import read_header

UNREADABLE = "Unreadable or missing"
_SHEET_CLASSES, _SHEET_COLUMNS, _SHEET_SIDE = 24, 10, 96


def inspect(dataset: Dataset) -> tuple[RecordTable, dict[str, list[str]]]:
    """A row for each split, and lists of files and classes under their headings."""
    splits = [dataset.split(name) for name in dataset.split_names]
    lists = {
        UNREADABLE: list(dict.fromkeys(message for split in splits for message in split.skipped)),
        "Official classes that are absent": _absent_classes(dataset),
        "Classes that have other names in words": _names_in_words(splits),
        "Copies": list(_copies(dataset)),
        "Near copies within a class": [pair for split in splits for pair in near_copy_pairs(split)],
    }
    notes = [
        f"{dataset.name}, read as {dataset.listing.layout}" + (f" ({splits[0].variant})." if splits[0].variant else ".")
    ]
    if any(split.resized for split in splits):
        notes.append("Resized: the images' sizes are not the official ones, so they were shrunk or cropped.")
    notes.append("images leaves out unreadable files and copies. The size is the median width × height.")
    return RecordTable([_describe(dataset, split) for split in splits], notes), lists


def _names_in_words(splits: list[Split]) -> list[str]:
    return sorted({f"{name}: {words}" for split in splits for name, words in split.data.given_words.items()})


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


def _copies(dataset: Dataset) -> Iterator[str]:
    """Of the same bytes; in a user's data, also those that were encoded again or resized."""
    listing = dataset.listing
    split_of = {row: name for name in dataset.split_names for row in dataset.rows_of(name)}
    images = listing.images.select(list(split_of))
    photo_of = dict(zip(split_of, (images.ids if dataset.entry else originals(images)).tolist(), strict=True))
    counts = Counter(photo_of.values())
    repeated = sorted((row for row in split_of if counts[photo_of[row]] > 1), key=photo_of.__getitem__)
    for _, group in groupby(repeated, key=photo_of.__getitem__):
        same = list(group)
        names = zip(same, listing.images.names(same), strict=True)
        yield " = ".join(f"{name} ({listing.labels[row] or 'no class'}, {split_of[row]})" for row, name in names)


@dataclass(frozen=True)
class Explanation:
    subject: str
    test: Split
    verdict: Verdict
    near_copies: list[str]  # within the tested classes


def explain(options: Options) -> Iterator[Explanation]:
    loader = options.loader()
    datasets = [loader.open(spec) for spec in options.dataset]
    models = plan_models(options, loader, datasets) if options.method else []
    named = {} if models else {"": _named_lineage(options, loader, datasets[0])}
    for dataset in datasets:
        test = dataset.split(options.split)
        lineages = named or {model.name: model.lineage(model.traits.selects, test) for model in models}
        for subject, lineage in lineages.items():
            for split in (test, *(source.split for source in lineage if isinstance(source, SplitSource))):
                require_readable(split.data.images)
            yield Explanation(subject, test, judge(lineage, test), near_copy_pairs(test))


def _named_lineage(options: Options, loader: DatasetLoader, first: Dataset) -> Lineage:
    """That of the data and the weights named, where no method is."""
    lineage: Lineage = ()
    if options.backbone is not None:
        lineage += find_backbone(
            Choice(options.backbone, options.preprocess, options.weights_key), DEFAULT_PRESET, None
        ).lineage
    if options.checkpoint:
        if not options.checkpoint.is_file():
            raise InputError(f"The checkpoint {options.checkpoint} does not exist.")
        info = read_header(options.checkpoint)
        lineage += info.lineage if info else (undeclared(TRAINING_ROLE),)
    if options.train_on or not lineage:
        lineage += TrainingData.choose([loader.open(spec) for spec in options.train_on], first).lineage
    declarations = Declarations.read(ModelSources(**declared_options(options, loader)), loader)
    declarations.require_use([lineage])
    return declarations.apply(lineage)
