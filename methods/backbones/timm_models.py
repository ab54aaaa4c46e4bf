"""timm's published models, and a user's weights for its architectures."""

from collections.abc import Mapping
from typing import Any

from fsbench.core.cache import cached_json, digest
from fsbench.core.errors import InputError
from fsbench.core.names import suggestion
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.weights import load_exactly, read_weights, under
from fsbench.methods.backbones.hub import download
from fsbench.methods.backbones.pretraining import lineage_of_timm_model


def find(named: str) -> Backbone:
    known = facts(named.strip().lower().removeprefix("timm/"), pretrained=True)
    name = known["name"]
    return Backbone(
        name, name, _load_published, download(known["repository"], name), known["size"], lineage_of_timm_model(name)
    )


def facts(name: str, *, pretrained: bool) -> dict[str, Any]:
    """Cached, so that torch loads only the first time that a name is seen."""

    def ask_timm() -> dict[str, Any]:
        import timm

        known = {*timm.list_models(include_tags=True), *timm.list_models()}
        spelled = name if name in known else name.replace("-", "_")
        if spelled not in known:
            raise InputError(
                f"Unknown backbone '{name}': it is not a timm model or a file.{suggestion(name, sorted(known))}"
            )
        config = timm.models.get_pretrained_cfg(spelled)
        if pretrained and not (config and config.hf_hub_id):
            raise InputError(f"timm has no weights for '{name}'. Pass your own with --backbone {name}:FILE.")
        assert config is not None
        full_name = f"{config.architecture}.{config.tag}" if config.tag else config.architecture
        return {"name": full_name, "repository": config.hf_hub_id, "size": config.input_size[-1]}

    return dict(cached_json("backbones", digest(name, pretrained), ask_timm))


def create(backbone: Backbone, **options: Any) -> Any:
    import timm

    model, size = timm.create_model(backbone.architecture, num_classes=0, **options), backbone.image_size
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and size % patch[0]:
        raise InputError(f"--image-size must be a multiple of its {patch[0]}-pixel patches, and {size} is not")
    return model


def standardised(model: Any) -> Any:
    """The model, for images in 0..1."""
    from torch import nn

    from fsbench.methods.backbones.encoders import Standardise

    return nn.Sequential(Standardise(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model)


def load_state_dict(backbone: Backbone) -> Any:
    model = create(backbone)
    load_exactly(model, _body_weights(model, under(backbone.prefix, read_weights(backbone.weights))))
    return _at_size(model, backbone.image_size)


def _load_published(backbone: Backbone) -> Any:
    overlay = {"file": str(backbone.weights), "custom_load": False}
    return _at_size(create(backbone, pretrained=True, pretrained_cfg_overlay=overlay), backbone.image_size)


def _at_size(model: Any, size: int) -> Any:
    if size != model.pretrained_cfg["input_size"][-1] and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    return standardised(model)


def _body_weights(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Without heads and wrappers' prefixes. Surplus layers inside the body stay, to be refused."""
    expected = model.state_dict()
    first = next(iter(expected))
    prefix = min((key.removesuffix(first) for key in state if key.endswith(first)), key=len, default="")
    parts = {key.partition(".")[0] for key in expected}
    heads = model.pretrained_cfg["classifier"]
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ()))
    return {
        key: value
        for key, value in under(prefix, state).items()
        if key.partition(".")[0] in parts and (key in expected or not key.startswith(head_prefixes))
    }
