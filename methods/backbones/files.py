"""A user's file or folder of weights, and telling which network it is for."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.datasets.resizing import SQUASH, centre_crop
from fsbench.methods.api.backbone import IMAGENET, SIGNED, UNIT, Backbone, normalisation_of_encoder
from fsbench.methods.api.weights import under, wrappers
from fsbench.methods.backbones import dinov2, hub, loading, networks, repositories, timm_models
from fsbench.methods.backbones.loading import Built, loader
from fsbench.methods.backbones.networks import Choice, Network, Prefixes
from fsbench.methods.backbones.pretraining import ROLE, lineage_of_repository, undeclared_pretraining
from fsbench.storage.checkpoints import read_header

CNAPS_RESNET = "resnet18-cnaps"  # a 5×5 stem with no pooling, on images in -1..1
SIMPLE_CNAPS_RESNET = "resnet18-cnaps-unit"  # the same, on images in 0..1
_CNAPS_SIZE = 84
_RESNETS: dict[tuple[bool, tuple[int, ...]], str] = {
    (False, (2, 2, 2, 2)): "resnet18",
    (False, (3, 4, 6, 3)): "resnet34",
    (True, (3, 4, 6, 3)): "resnet50",
    (True, (3, 4, 23, 3)): "resnet101",
    (True, (3, 8, 36, 3)): "resnet152",
}
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_FIRST_BLOCK = "layer1.0.conv1.weight"


def find(choice: Choice) -> Backbone | None:
    architecture, path = parts(choice.named)
    if architecture and architecture.lower() in ("hf", "hf-hub", "hf_hub", "https"):
        return None
    if path.is_dir() and not choice.is_recorded:
        networks.require_no_adapter(path, (file.name for file in path.iterdir()))
    if path.is_dir() and (architecture or not _is_described(path)) and (path / "model.safetensors").is_file():
        found = backbone_in_file(path / "model.safetensors", choice, architecture)
        return replace(found, name=path.absolute().name)
    if path.is_dir() and any((path / config).is_file() for config in hub.CONFIGS):
        return _in_folder(path, path.absolute().name, choice)
    if path.is_file() and not architecture and path.name in hub.WEIGHTS and _is_described(path.parent):
        return _in_folder(path.parent, path.name, choice, path)
    if path.is_file():
        return backbone_in_file(path, choice, architecture)
    if path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"The backbone file {path} does not exist.")
    if path.is_dir() and path.name != choice.named:  # a bare name may be a model's too
        raise InputError(f"The folder {path} has no model.safetensors and no config.json. Name the weights file.")
    if choice.named.startswith((".", "/", "~")) or re.fullmatch(r"[^/]+/", choice.named):
        raise InputError(f"The backbone {path} is no file or folder.")
    return None


def find_dinov2(choice: Choice) -> Backbone | None:
    """With or without its owner's name. Squashed, it is its bare file, which needs no transformers."""
    named, revision = choice.at_revision(choice.named)
    match = re.fullmatch(r"(?:facebook/)?dinov2[-_](small|base|large)", named.lower())
    if match is None:
        return None
    name = f"facebook/dinov2-{match[1]}"
    if choice.preprocess != SQUASH:
        return repositories.on_hub(name, name, revision, choice)
    found = backbone_in_file(hub.download(name, name, revision, ["model.safetensors"]), choice)
    return replace(found, name=name, lineage=lineage_of_repository(name))


def _is_described(folder: Path) -> bool:
    with suppress(InputError):
        config = hub.read_config(folder / "config.json")
        return bool({"architecture", "model_type"} & config.keys()) or (folder / "open_clip_config.json").is_file()
    return False


def _in_folder(folder: Path, name: str, choice: Choice, weights: Path | None = None) -> Backbone:
    """A DINOv2 that needs nothing of an image processor is its bare file."""
    weights = weights or hub.weights_in(folder)
    config, processor = (hub.read_config(folder / file) for file in hub.CONFIGS[:2])
    if weights and (choice.preprocess == SQUASH or not processor) and dinov2.is_as_published(config, processor):
        with suppress(InputError):
            return replace(backbone_in_file(weights, choice), name=name)
    return repositories.in_folder(folder, name, choice, weights)


def parts(named: str) -> tuple[str | None, Path]:
    """Of ARCHITECTURE:FILE, or of a path alone."""
    prefix, _, rest = named.partition(":")
    architecture = prefix if len(prefix) > 1 and rest and not Path(named).exists() else None
    return architecture, Path(rest if architecture else named).expanduser()


def backbone_in_file(
    path: Path, choice: Choice, architecture: str | None = None, within: str = "", only: str | None = None
) -> Backbone:
    """Without `architecture`, the keys must show it. It lies `within` that prefix, and in `only` that wrapper."""
    if header := read_header(path):
        if header.encoder is None:
            raise InputError(f"{path} is a {header.model.method} model and holds no backbone. Pass it to --checkpoint.")
        own = normalisation_of_encoder(header.encoder)
        if choice.normalisation and not choice.normalisation.is_close(own):
            raise InputError(f"{path} was trained with {own}, and gets that. Leave out --pixel-mean and --pixel-std.")
        lineage = tuple(replace(source, role=ROLE) for source in header.lineage)
        load = loader(_build_encoder, Network("", "encoder.body.", {}))
        found = Backbone(path.name, header.encoder, load, path, header.model.image_size, lineage, "encoder.")
        return replace(found, normalisations=(own,))

    def network_with(prefixes: Prefixes) -> Network | None:
        def inside(shapes: Mapping[str, Sequence[int]]) -> list[str]:
            return [prefix for prefix in prefixes(shapes) if prefix.startswith(within)]

        network = networks.choose_network(path, choice.weights_key, inside, only)
        refuses = not choice.is_recorded
        return network and networks.standing_alone(path, network, choice.weights_key, inside, within, refuses=refuses)

    if network := network_with(dinov2.prefixes):
        load = loader(timm_models.build_dinov2, network)
        found = _bare(path, network, dinov2.architecture_of(network.shapes), load, dinov2.IMAGE_SIZE)
        return replace(found, native=centre_crop(0.875, "bicubic"))
    resnet = network_with(resnet_prefixes)
    if architecture is None:
        return _resnet(path, resnet, choice)

    known = timm_models.model_info(architecture, pretrained=False)
    if known["quick_gelu_of_tags"] and not choice.gelu:
        quick = known["quick_gelu"] or next(iter(known["quick_gelu_of_tags"].values())).partition(".")[0]
        if "." not in architecture:
            raise loading.unknown_activation(path, f"{quick}:{path}", f"{architecture}:{path}")
        architecture, known = quick, timm_models.model_info(quick, pretrained=False)
    network = resnet or network_with(lambda shapes: timm_models.prefixes(known, shapes))
    network = network or network_with(_in_other_layout)
    if network is None:
        raise InputError(f"{path} holds no {architecture}: no network in it has the key {next(iter(known['shapes']))}.")
    options = timm_models.variant_in(known, under(network.prefix, network.shapes))
    load = loader(timm_models.build, architecture, options, network)
    found = _bare(path, network, architecture, load, options.get("img_size", known["size"]))
    # The file's hash is enough to name a lone network.
    return timm_models.as_published(found if resnet or network.key else replace(found, prefix=within), known)


def _in_other_layout(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Authors' own keys, which timm may know."""
    if sum(key.endswith("weight") for key in shapes) < 2:
        return []
    return ["module." if all(key.startswith("module.") for key in shapes) else ""]


def _resnet(path: Path, network: Network | None, choice: Choice) -> Backbone:
    """As torchvision runs its own, or CNAPs its own."""
    architecture = resnet_name(network.shapes, network.prefix) if network else None
    if network is None or architecture is None:
        keys = [key for shapes in wrappers(path).values() for key in shapes]
        if adapters := networks.adapters(keys):
            raise InputError(f"Cannot use {path}: {networks.why_unused(adapters)}.")
        raise InputError(
            f"Cannot tell which architecture {path} is for. Name its timm architecture, as in "
            f"--backbone vit_small_patch16_224.dino:{path}."
        )
    if architecture == CNAPS_RESNET:
        is_unit = choice.normalisation == UNIT
        name = SIMPLE_CNAPS_RESNET if is_unit else CNAPS_RESNET
        found = _bare(path, network, name, loader(_build_encoder, network), _CNAPS_SIZE)
        # CNAPs' own file has this wrapper. Simple CNAPS publishes both kinds under another.
        either = (SIGNED,) if network.wrapper == "state_dict" else (SIGNED, UNIT)
        return replace(found, normalisations=(UNIT,) if is_unit else either)
    if (stem := network.shapes.get(f"{network.prefix}conv1.weight", [7])[-1]) != 7:
        raise InputError(
            f"The ResNet in {path} has a {stem}×{stem} stem, and weights do not show its stride or its pooling. Build "
            "it with its own code, and pass the module: fsbench.run(..., backbone=module)."
        )
    found = _bare(path, network, architecture, loader(_build_resnet, network), 224)
    return replace(found, native=centre_crop(0.875, "bilinear"))


def _bare(path: Path, network: Network, architecture: str, load: Callable[[Backbone], Any], size: int) -> Backbone:
    return Backbone(
        path.name,
        architecture,
        load,
        path,
        size,
        undeclared_pretraining(path.name),
        network.prefix,
        weights_key=network.key,
        takes_weights_key=True,
        identity=() if network.is_usual else (network.wrapper,),
        normalisations=(IMAGENET,),
    )


def resnet_prefixes(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [key.removesuffix(_FIRST_BLOCK) for key in shapes if key.endswith(_FIRST_BLOCK)]


def resnet_name(shapes: Mapping[str, Sequence[int]], prefix: str) -> str | None:
    """None unless the ResNet under `prefix` is a standard one."""
    blocks = [re.match(r"layer(\d)\.\d+\.conv1\.weight", key) for key in under(prefix, shapes)]
    depths = tuple(sum(1 for block in blocks if block and block[1] == stage) for stage in "1234")
    name = _RESNETS.get((f"{prefix}layer1.0.conv3.weight" in shapes, depths))
    has_cnaps_stem = list(shapes.get(f"{prefix}conv1.weight", ()))[2:] == [5, 5]
    return CNAPS_RESNET if name == "resnet18" and has_cnaps_stem else name


def _build_resnet(network: Network, backbone: Backbone) -> Built:
    model = timm_models.create(backbone.architecture, {})
    loading.fill(model, loading.tensors(backbone, network), backbone)
    return Built(model)


def _build_encoder(network: Network, backbone: Backbone) -> Built:
    """One that was trained here, or the ResNet of CNAPs' authors."""
    from torch import nn

    from fsbench.methods.backbones.encoders import Encoder

    body = Encoder(backbone.architecture, backbone.image_size).body
    loading.fill(body, loading.tensors(backbone, network), backbone)
    return Built(body.append(nn.Flatten()) if isinstance(body, nn.Sequential) else body)
