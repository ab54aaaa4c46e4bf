"""What published weights were trained on."""

import re
from collections.abc import Sequence

from fsbench.core.lineage import Lineage, Source, undeclared
from fsbench.core.names import canonical
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.entry import WORDNET
from fsbench.datasets.wordnet import imagenet_21k_classes

ROLE = "backbone pretraining"

# Words in a timm tag that stand for data beyond ImageNet, even where the tag ends in "in1k".
_OTHER_DATA = re.compile(r"jft|laion|openai|clip|swag|swsl|ssl|wsl|ig\d|yfcc|lvd|webli|datacomp|merged|m3\dm|mim")
_LARGE_IMAGENET = re.compile(r"in(12|21|22)k")


def imagenet_1k(role: str) -> Source:
    return Source(role, "ImageNet-1k", WORDNET, tuple(sorted(CATALOGUE["imagenet-1k"].split_of_class)))


def imagenet_21k(role: str) -> Source:
    return Source(role, "ImageNet-21k", WORDNET, imagenet_21k_classes())


def lineage_of_timm_model(name: str) -> Lineage:
    """timm names the training data in a model's tag, as in `resnet50.fb_swsl_ig1b_ft_in1k`."""
    tag = name.partition(".")[2]
    sources = []
    if "in1k" in tag or "lvd" in tag:  # DINOv2's LVD-142M contains ImageNet, and much else from the web
        sources.append(imagenet_1k(ROLE))
    if _LARGE_IMAGENET.search(tag):
        sources.append(imagenet_21k(ROLE))
    before_tuning, tuned, _ = tag.partition("_ft_")
    unexplained_start = tuned and not re.search(r"in\d+k", before_tuning)
    if not sources or unexplained_start or _OTHER_DATA.search(tag):
        sources.append(undeclared(ROLE, f"data without a class list ({tag})"))
    return tuple(sources)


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
