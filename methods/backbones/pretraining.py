"""What published weights were trained on."""

import re
from collections.abc import Sequence

from fsbench.core.lineage import Lineage, Source, undeclared
from fsbench.core.names import canonical
from fsbench.datasets.catalogue import CATALOGUE, WORDNET
from fsbench.datasets.class_names import imagenet_21k_classes

ROLE = "backbone pretraining"

# Words in a timm tag that stand for data beyond ImageNet, even where the tag ends in "in1k".
_OTHER_DATA = re.compile(r"jft|laion|openai|clip|swag|swsl|ssl|wsl|ig\d|yfcc|lvd|webli|datacomp|merged|m3\dm|mim")
_LARGE_IMAGENET = re.compile(r"in(12|21|22)k")
_SELF_SUPERVISED_ON_IMAGENET = ("dino", "mae", "fcmae")
# The publishers' own repositories, each with the timm tag for the same data.
_TAGS_OF_REPOSITORIES = {
    r"microsoft/resnet-\d+": "in1k",
    r"google/vit-(base|large|huge)-patch\d+-224-in21k": "in21k",
    r"google/vit-(base|large)-patch\d+-(224|384)": "in21k_ft_in1k",
    r"facebook/deit-(tiny|small|base)(-distilled)?-patch16-(224|384)": "in1k",
    r"facebook/convnext-(tiny|small|base|large)-224": "in1k",
    r"facebook/dino-vit[sb](8|16)": "dino",
    r"facebook/dinov2-(with-registers-)?(small|base|large|giant)": "lvd142m",
    r"facebook/dinov3-[\w-]+-lvd1689m": "lvd1689m",
}


def imagenet_1k(role: str) -> Source:
    return Source(role, "ImageNet-1k", WORDNET, tuple(sorted(CATALOGUE["imagenet-1k"].split_of_class)))


def imagenet_21k(role: str) -> Source:
    return Source(role, "ImageNet-21k", WORDNET, imagenet_21k_classes())


def lineage_of_timm_model(name: str) -> Lineage:
    """timm names the training data in a model's tag, as in `resnet50.fb_swsl_ig1b_ft_in1k`."""
    tag = name.partition(".")[2]
    sources = []
    before_tuning, tuned, _ = tag.partition("_ft_")
    is_self_supervised = before_tuning in _SELF_SUPERVISED_ON_IMAGENET
    if "in1k" in tag or is_self_supervised or "lvd" in tag:  # DINOv2's data holds ImageNet, and much else
        sources.append(imagenet_1k(ROLE))
    if _LARGE_IMAGENET.search(tag):
        sources.append(imagenet_21k(ROLE))
    unexplained_start = tuned and not is_self_supervised and not re.search(r"in\d+k", before_tuning)
    if not sources or unexplained_start or _OTHER_DATA.search(tag):
        sources.append(undeclared(ROLE, f"data without a class list ({tag})"))
    return tuple(sources)


def lineage_of_repository(repository: str) -> Lineage:
    """A tag counts only in timm's own repositories, since a fine-tuned copy keeps the tag that it started from."""
    owner, _, name = repository.lower().partition("/")
    tags = [tag for pattern, tag in _TAGS_OF_REPOSITORIES.items() if re.fullmatch(pattern, repository.lower())]
    if tags or (owner == "timm" and "." in name):
        return lineage_of_timm_model(f".{tags[0]}" if tags else name)
    return (undeclared(ROLE, f"data without a class list ({repository})"),)


def declared_lineage(names: Sequence[str] | None, role: str) -> Lineage:
    """A catalogue name stands for that dataset's training classes, or all of them if it has no others."""
    if names is None:
        return (undeclared(role),)
    sources = []
    for name in map(canonical, names):
        entry = CATALOGUE.get(name)
        if name in ("imagenet", "imagenet-1k"):
            sources.append(imagenet_1k(role))
        elif name == "imagenet-21k":
            sources.append(imagenet_21k(role))
        elif entry and entry.official:
            classes = entry.official["classes"]["train"] or entry.split_of_class
            sources.append(Source(role, name, entry.vocabulary, tuple(classes)))
        else:
            sources.append(undeclared(role, f"data without a class list ({name})"))
    return tuple(sources)


def undeclared_pretraining(name: str) -> Lineage:
    return (undeclared(ROLE, f"undeclared data ({name})"),)
