"""A model as the Hugging Face hub keeps it, there or in a folder. Its configuration says which library reads it."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fsbench.core.cache import file_digest
from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.backbones import hub, open_clip_models, timm_models, transformers_models
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.pretraining import lineage_of_repository, undeclared_pretraining

_REPOSITORY = re.compile(r"(?:hf[-_]hub:|hf:|https://huggingface\.co/)?([\w.-]+/[\w.-]+)/?", re.IGNORECASE)

Reader = Callable[[str, Path, Choice], Backbone]  # its name and its weights


def find(choice: Choice) -> Backbone | None:
    named, revision = choice.at_revision(choice.named)
    match = _REPOSITORY.fullmatch(named)
    if match is None or named.lower().startswith("timm/"):
        return None
    return on_hub(match[1], match[1] if named.startswith(match[1]) else f"hf-hub:{match[1]}", revision, choice)


def on_hub(repository: str, name: str, revision: str, choice: Choice) -> Backbone:
    weights = hub.download(repository, name, revision, check=lambda folder: _reader(folder, name))
    backbone = replace(in_folder(weights.parent, name, choice, weights), lineage=lineage_of_repository(repository))
    if backbone.architecture == transformers_models.CLIP:
        return replace(backbone, load_text_tower=partial(transformers_models.text_tower, repository=repository))
    return backbone


def in_folder(folder: Path, name: str, choice: Choice, weights: Path | None = None) -> Backbone:
    read = _reader(folder, name)
    weights = weights or hub.weights_in(folder)
    if weights is None:
        raise InputError(f"{folder} has no weights: none of {', '.join(hub.WEIGHTS)}. Name the file itself.")
    others = [folder / file for file in hub.CONFIGS if (folder / file).is_file()]
    for shard in hub.shards_of(weights):
        if not (folder / shard).is_file():
            raise InputError(f"{folder} lacks {shard}, which {weights.name} names.")
        others.append(folder / shard)
    found = read(name, weights, choice)
    return replace(found, identity=(*map(file_digest, others), *found.identity), lineage=undeclared_pretraining(name))


def _reader(folder: Path, name: str) -> Reader:
    config = hub.read_config(folder / "config.json")
    if "architecture" in config:
        return timm_models.in_folder
    if "model_type" in config:
        transformers_models.require_usable(folder, name)
        return transformers_models.in_folder
    if (folder / "open_clip_config.json").is_file():
        open_clip_models.require_library(name)
        return lambda name, weights, _: replace(open_clip_models.in_folder(name, weights), identity=())
    raise InputError(f"{name} has no config.json of timm's or of transformers', and no open_clip_config.json.")
