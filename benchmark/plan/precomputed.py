"""Planning a run in which a dataset holds features, and not images."""

from collections.abc import Sequence
from dataclasses import replace

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.datasets.dataset import Dataset
from fsbench.methods.api.spec import MethodSpec
from fsbench.methods.backbones.objects import precomputed
from fsbench.options.groups import ModelOptions


def for_features(
    options: ModelOptions, specs: Sequence[MethodSpec], tested: Sequence[Dataset], trained_on: Sequence[Dataset]
) -> ModelOptions:
    """`options`, with a stand-in for the backbone where the features' own is not named."""
    datasets = [*tested, *trained_on]
    first = next((dataset for dataset in datasets if dataset.feature_width), None)
    if first is None:
        return options
    if others := [spec.name for spec in specs if not spec.frozen_backbone]:
        raise InputError(
            f"{first.name} holds features, and {', '.join(others)} must see images. Features serve the methods "
            "with frozen_backbone, such as simpleshot, ridge, tim, caml and camelu."
        )
    if len({bool(dataset.feature_width) for dataset in trained_on}) > 1:
        raise InputError("--train-on takes features or images, but not both.")
    for dataset in datasets:
        if dataset.feature_width not in (0, first.feature_width):
            raise InputError(
                f"{first.name} has {first.feature_width} features a row, and {dataset.name} has "
                f"{dataset.feature_width}. One run takes the features of one extractor."
            )
    if options.backbone is not None:
        logger.warning(
            f"The features in {first.name} are taken to be those of --backbone. Only their width is checked."
        )
        return options
    if images := next((dataset for dataset in datasets if not dataset.feature_width), None):
        raise InputError(
            f"{first.name} holds features, and {images.name} images. Name the features' extractor with --backbone, so "
            "that the images get it too, or run them apart."
        )
    if other := next((dataset for dataset in datasets if trained_on and dataset is not trained_on[0]), None):
        logger.warning(
            f"{trained_on[0].name} and {other.name} are taken to be of one extractor. Only their width is checked."
        )
    if options.image_size or options.preprocess or (options.weights_key and not options.checkpoint):
        raise InputError(
            f"{first.name} holds features, so --image-size, --preprocess and --weights-key have no effect."
        )
    return replace(options, backbone=precomputed(first.feature_width))
