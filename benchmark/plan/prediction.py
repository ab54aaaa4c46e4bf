"""Checking the input of `fsbench predict`."""

from pathlib import Path

import numpy as np

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.readers.files import File, images_below, is_image, list_files
from fsbench.datasets.readers.listing import UNLABELLED
from fsbench.datasets.scan import SKIP_REMEDY, require_readable, scan, why_unreadable
from fsbench.options.groups import Options
from fsbench.plan.model import Model
from fsbench.plan.planning import one_method, resolve_models


def plan_prediction(options: Options, examples_path: Path, images_path: Path) -> tuple[Model, LabelledImages, Images]:
    spec = one_method(options.model.method)
    if spec.trains and not (options.model.train_on or options.model.checkpoint):
        raise InputError(f"{spec.name} needs training. Give --checkpoint or --train-on, or use simpleshot.")
    library = options.data.library()
    dataset = library.open(examples_path)
    dataset.require_labels("prediction")
    if dataset.has_own_split:
        raise InputError(f"{examples_path} is divided into splits. Give one folder of <class>/<image>.")
    split = dataset.split("test")
    split.warn_of_omissions()
    examples = split.data
    if not examples.sizes.all():
        raise InputError(
            f"Every example of '{examples.class_names[examples.sizes.argmin()]}' is also in another class."
        )
    if len(examples.sizes) < 2:
        raise InputError(f"{examples_path} has one class. Prediction chooses among two or more.")
    require_readable(examples.images)

    (model,) = resolve_models([spec], options.model, len(examples.sizes), library, [dataset])
    model.check(examples.sizes.tolist())
    return model, examples, _unlabelled(images_path, options.data.skip_unreadable)


def _unlabelled(path: Path, skip_unreadable: bool) -> Images:
    """One image, or all in a folder and its subfolders, copies included."""
    root = (path if path.is_dir() else path.parent).absolute()
    try:
        names = images_below(root) if path.is_dir() else ([path.name] if path.is_file() and is_image(path.name) else [])
        listing = list_files("", root, [File(name, UNLABELLED) for name in names])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    readable = scan(listing.images).readable
    problems = [gap.message for gap in listing.gaps]
    problems += [why_unreadable(listing.images, position) for position in np.flatnonzero(~readable).tolist()]
    for problem in problems:
        if not skip_unreadable:
            raise InputError(f"{problem} {SKIP_REMEDY}")
        logger.warning(f"{problem} It gets no prediction.")
    if not readable.any():
        raise InputError(f"{path} is not an image, or a folder that holds images.")
    return listing.images.select(np.flatnonzero(readable))
