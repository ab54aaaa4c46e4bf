"""Checking the input of `fsbench predict` and of `fsbench.Classifier`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.datasets.class_names import words_of_classes
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.images import Images, known_info
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.readers.files import File, Tree, is_image, list_files
from fsbench.datasets.readers.folders import read_classes
from fsbench.datasets.readers.listing import UNLABELLED, LayoutOptions, Listing
from fsbench.datasets.readers.objects import images_from
from fsbench.datasets.readers.validation import with_pixels_settled
from fsbench.datasets.resizing import Lookup
from fsbench.datasets.scan import SKIP_REMEDY, require_readable, scan, why_unreadable
from fsbench.options import Options
from fsbench.plan.applicability import why_no_names
from fsbench.plan.model import Model
from fsbench.plan.planning import one_method, require_settings_used, resolve_models

FIT_OPTIONS = (
    *("preset", "backbone", "weights_key", "preprocess", "image_size", "set", "train_on", "checkpoint", "data"),
    *("skip_unreadable", "labels", "image_column", "label_column", "class_depth", "pixel_range", "device", "quiet"),
    *("precision", "workers", "exclude", "class_names", "image_kind", "pixel_mean", "pixel_std"),
)


@dataclass(frozen=True)
class Examples:
    model: Model
    data: LabelledImages
    pixel_range: PixelRange | None  # which new images of more than 8 bits get too


def plan_examples(options: Options, examples: Any) -> Examples:
    spec = one_method(options.method)
    if spec.trains and not (options.train_on or options.checkpoint):
        raise InputError(f"{spec.name} needs training. Give --checkpoint or --train-on, or use simpleshot.")
    # A folder of the user's is meant, also if a catalogue dataset has its name.
    examples = Path(examples) if isinstance(examples, str) and Path(examples).exists() else examples
    loader = options.changed(dataset=(examples,)).loader()
    dataset = loader.open(examples)
    dataset.require_labels("prediction")
    if len(dataset.split_names) > 1:
        raise InputError(f"{dataset.name} is divided into splits. Give the folder of one, or its table with --labels.")
    if dataset.feature_width and options.backbone is None:
        raise InputError(f"{dataset.name} holds features. Name their extractor with --backbone, to embed new images.")
    split = dataset.split(dataset.split_names[0])
    split.warn_of_omissions()
    data = split.data
    if not data.sizes.all():
        raise InputError(f"Every example of '{data.class_names[data.sizes.argmin()]}' is also in another class.")
    if len(data.sizes) < 2:
        raise InputError(
            f"{dataset.name} has one class, '{data.class_names[0]}'. Prediction chooses among two or more. If the "
            "layout was misread, see --labels, --label-column and --class-depth."
        )
    require_readable(data.images)

    options = options.changed(set={**spec.declared.prediction_settings, **options.set})
    (model,) = resolve_models([spec], options, len(data.sizes), loader, [dataset])
    require_settings_used([model])
    model.check(data.sizes.tolist())
    require_any_balance(model)
    if model.backbone and isinstance(model.backbone.resizing, Lookup):
        raise InputError(f"{model.backbone.name} has no features for new images. Name its extractor as the --backbone.")
    reason = why_no_names(model, words_of_classes(data)) or (model.traits.views and "a classifier keeps no views")
    if reason := reason or (data.sizes.max() == 1 and model.traits.why_not_one_shot):
        raise InputError(f"Cannot predict with {model.name}: {reason}.")
    return Examples(model, data, dataset.listing.scaling.pixel_range if dataset.listing.scaling else None)


def require_any_balance(model: Model) -> None:
    if model.traits.assumes_balance:
        raise InputError(
            f"Cannot predict with {model.name}: it assumes that the images are spread evenly over the classes, and "
            "would spread yours so. Use a method that classifies each image alone, such as simpleshot."
        )


def require_share(reject: Any, held_out: int) -> None:
    """`held_out` counts the examples that are not alone in their class."""
    if reject is not None and not (isinstance(reject, int | float | np.floating) and 0 <= reject < 1):
        raise InputError(f"--reject takes a share from 0 to below 1, such as 0.05, not {reject!r}.")
    if reject and not held_out:
        raise InputError("--reject sets its threshold on examples that are held out, so it needs a class with two.")
    if reject and reject * held_out < 0.5:
        logger.warning(
            f"{held_out} examples are too few for --reject {reject:g}. About {100 / (held_out + 1):.0f}% of images of "
            "their classes will be refused."
        )


def unlabelled(given: Any, pixel_range: PixelRange | None, skip_unreadable: bool = False) -> tuple[Images, list[str]]:
    """With their names. `given` is a folder, an image or several. Copies are kept."""
    names: list[str] = []
    if isinstance(given, str | os.PathLike):
        listing = _below(Path(given).expanduser())
    else:
        is_one = isinstance(given, bytes | Mapping) or not isinstance(given, Iterable) or _is_one_array(given)
        items = [given] if is_one else list(given)
        names = [os.fspath(item) if isinstance(item, str | os.PathLike) else str(at) for at, item in enumerate(items)]
        images, scaling = images_from(items.__getitem__, len(items), "images", pixel_range)
        listing = Listing("", images, [], scaling=scaling)
    listing = with_pixels_settled(listing, pixel_range)
    images, readable = listing.images, scan(listing.images).readable
    for warning in listing.warnings:
        logger.warning(warning)
    problems = [gap.message for gap in listing.gaps]
    problems += [why_unreadable(images, position) for position in np.flatnonzero(~readable).tolist()]
    for problem in problems:
        if not skip_unreadable:
            raise InputError(f"{problem} {'Leave it out.' if names else SKIP_REMEDY}")
        logger.warning(f"{problem} It gets no prediction.")
    if isinstance(given, str | os.PathLike) and not readable.any():
        raise InputError(f"{given} is not an image, or a folder that holds images.")
    names, is_beyond = names or images.names(range(len(images))), _beyond(images, pixel_range)
    for position in np.flatnonzero(is_beyond):
        logger.warning(
            f"{names[position]} has values far outside the examples' range, {pixel_range}. It gets no prediction."
        )
    kept = np.flatnonzero(readable & ~is_beyond)
    return images.select(kept), [names[position] for position in kept]


def _below(path: Path) -> Listing:
    try:
        tree = Tree(path.absolute(), LayoutOptions())
        if path.is_dir() and any(map(is_image, tree.below())):
            return read_classes("", tree, [File("", UNLABELLED)])
        return list_files("", tree.root, [File(path.name, UNLABELLED)] if path.is_file() else [])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _is_one_array(given: Any) -> bool:
    """[H,W], [H,W,C] or [C,H,W], and not [N,H,W] or [N,...]."""
    shape = tuple(getattr(given, "shape", ()))
    return not hasattr(given, "index") and (
        len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    )


def _beyond(images: Images, pixel_range: PixelRange | None) -> NDArray[np.bool_]:
    """[len]: those that clipping would change by more than a few stray pixels."""
    levels = known_info(images)[0]["levels"]
    low, high = pixel_range or (-np.inf, np.inf)
    margin = (high - low) / 4
    return np.asarray(levels.any(axis=1) & ((levels[:, 2] < low - margin) | (levels[:, 3] > high + margin)))
