"""Finding the backbone that a result, a checkpoint or a classifier was made with.

They hold only its hash, and earlier releases read some values otherwise. So each reading is tried against the hash.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.log import log_level
from fsbench.datasets.resizing import PREPROCESSING
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.weights import wrappers
from fsbench.methods.backbones import files, hub, open_clip_models, timm_models, transformers_models
from fsbench.methods.backbones.loading import WITH_GELU
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.sources import as_chosen, describe, find_backbone, of_preset


def find_again(choice: Choice, preset: str, image_size: int | None, recorded: str) -> Backbone:
    """The reading whose `digest` or `features_key` was recorded. If there is none, today's."""
    with log_level(logging.ERROR):
        for found in _readings(replace(of_preset(choice, preset), is_recorded=True), preset, image_size):
            if recorded in (found.digest, found.features_key):
                return found
    return find_backbone(replace(choice, revision=""), preset, image_size)


def _readings(choice: Choice, preset: str, image_size: int | None) -> Iterator[Backbone]:
    preprocessings = [choice.preprocess] if choice.preprocess else PREPROCESSING
    for revision, preprocess in product(dict.fromkeys([choice.revision, ""]), preprocessings):
        asked = replace(choice, revision=revision, preprocess=preprocess)
        for read in _readers(asked):
            with suppress(InputError):
                found = read(asked)
                yield as_chosen(found, asked, preset, image_size)
                for normalisation in () if asked.normalisation else found.normalisations[1:]:
                    told = replace(asked, normalisation=normalisation)
                    yield as_chosen(read(told), told, preset, image_size)


def _readers(choice: Choice) -> Iterator[Callable[[Choice], Backbone]]:
    yield describe
    yield lambda asked: transformers_models.with_plain_levels(describe(asked))
    if not isinstance(choice.named, str):
        return
    named = choice.named.removesuffix(WITH_GELU)
    yield lambda asked: describe(replace(asked, named=named, gelu=True))
    architecture, path = files.parts(named)
    if architecture and architecture.lower().replace("-", "_") == "open_clip":
        yield lambda asked: open_clip_models.with_default_inputs(describe(replace(asked, named=named)))
        return
    weights = hub.weights_in(path) if path.is_dir() else path
    if not (weights and weights.is_file()):
        return
    # The file alone: whatever lies beside it is ignored, and a tag may have come from its name.
    with suppress(InputError):
        config = hub.read_config(weights.with_name("config.json"))
        architecture = architecture or (timm_models.name_in(config) if "architecture" in config else None)
        names = [architecture]
        if architecture and "." not in architecture:
            tags = [tag.partition(".")[2] for tag in timm_models.model_info(architecture, pretrained=False)["tags"]]
            names += [f"{architecture}.{tag}" for tag in (*timm_models.TAGS_FOR_ANY_VIT, *tags) if tag.isalpha()]
        for name, wrapper in product(dict.fromkeys(names), [None, *wrappers(weights)]):
            yield partial(_alone, weights, path.absolute().name, name, wrapper)


def _alone(weights: Path, name: str, architecture: str | None, wrapper: str | None, choice: Choice) -> Backbone:
    return replace(files.backbone_in_file(weights, replace(choice, gelu=True), architecture, only=wrapper), name=name)
