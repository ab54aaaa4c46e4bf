"""A `torch.nn.Module` from the user's program, and the stand-in for the extractor of precomputed features."""

import copy
from dataclasses import replace
from typing import Any

from fsbench.core.errors import InputError
from fsbench.datasets.resizing import centre_crop
from fsbench.methods.api.backbone import IMAGENET, UNIT, Backbone, Normalisation
from fsbench.methods.api.class_state import memory_of
from fsbench.methods.backbones import timm_models, transformers_models
from fsbench.methods.backbones.loading import Built, loader
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.pretraining import undeclared_pretraining

PRECOMPUTED = "precomputed features"
_USUAL_SIZE = 224
_TORCHVISION_HEADS = ("fc", "classifier", "heads", "head")


def precomputed(width: int) -> Backbone:
    def load(backbone: Backbone) -> Any:
        from fsbench.methods.backbones.wrappers import NoNetwork

        return NoNetwork(width)

    lineage = undeclared_pretraining(f"the extractor of the {PRECOMPUTED}")
    return Backbone(PRECOMPUTED, f"{width} features", load, None, 0, lineage, source=PRECOMPUTED)


def find(choice: Choice) -> Backbone | None:
    if isinstance(choice.named, str):
        return None
    if isinstance(choice.named, Backbone):
        return choice.named
    from torch import nn

    if not isinstance(choice.named, nn.Module):
        raise InputError(f"A backbone is a name, a path or a torch.nn.Module, not a {type(choice.named).__name__}.")
    module: Any = choice.named
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())  # its library, and so its preprocessing, show only inside
    # A copy, which freezing may change and the user's later changes cannot.
    module = copy.deepcopy(module).cpu().float().eval().requires_grad_(False)
    identity = memory_of(module)
    name = f"{type(module).__name__}-{identity[:6]}"
    lineage = undeclared_pretraining(name)
    found = Backbone(name, "module", loader(_as_it_is, module), None, _USUAL_SIZE, lineage, identity=(identity,))
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if getattr(module, "pretrained_cfg", None) and hasattr(module, "reset_classifier"):
        return _from_timm(found, module)
    if "transformers" in libraries:
        return _from_transformers(found, module, choice)
    if type(module).__module__.startswith("torchvision.models."):  # all its weights take ImageNet's normalisation
        load = loader(_from_torchvision, module)
        return replace(found, load=load, native=centre_crop(0.875, "bilinear"), normalisations=(IMAGENET,))
    return replace(found, normalisations=(UNIT, IMAGENET))


def _as_it_is(module: Any, backbone: Backbone) -> Built:
    from fsbench.methods.backbones.wrappers import Flat

    return Built(Flat(copy.deepcopy(module)))


def _from_timm(found: Backbone, model: Any) -> Backbone:
    def build(backbone: Backbone) -> Built:
        own = copy.deepcopy(model)
        own.reset_classifier(0)
        return timm_models.at_size(own, backbone.image_size)

    config = model.pretrained_cfg
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or config["input_size"]
    own = Normalisation(tuple(config["mean"]), tuple(config["std"]))
    native = timm_models.resizing(config)
    return replace(found, load=loader(build), image_size=size[-1], native=native, normalisations=(own,))


def _from_transformers(found: Backbone, model: Any, choice: Choice) -> Backbone:
    try:
        processor = transformers_models.read_processor(model.name_or_path or "?", found.name)
    except InputError as error:
        raise InputError(
            f"The image processor of {found.name} is not at hand, so its normalisation is unknown. Save the model and "
            "its processor into one folder with save_pretrained, and name that folder as the backbone."
        ) from error
    key = processor.to_json_string()
    load = loader(lambda backbone: transformers_models.built(copy.deepcopy(model), processor, backbone))
    found = replace(found, load=load, identity=(*found.identity, key))
    return transformers_models.as_published(found, key, lambda: processor, choice)


def _from_torchvision(model: Any, backbone: Backbone) -> Built:
    """Without any last layer of a classifier."""
    from torch import nn

    from fsbench.methods.backbones.wrappers import Flat

    model = copy.deepcopy(model)
    *_, (name, last) = model.named_modules()
    if isinstance(last, nn.Linear) and name.partition(".")[0] in _TORCHVISION_HEADS:
        model.set_submodule(name, nn.Identity())
    return Built(Flat(model))
