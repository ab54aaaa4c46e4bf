"""Comparing what a model has seen with the classes and images that it is tested on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fsbench.core.lineage import Lineage, Source
from fsbench.core.names import some
from fsbench.datasets.catalogue import CATALOGUE, WORDNET
from fsbench.datasets.dataset import OWN_VOCABULARY, Split
from fsbench.datasets.wordnet import lemmas, plain_name, related_imagenet_classes

Status = Literal["clean", "overlap", "unknown", "leaked"]

# Undeclared data could be anything up to a leak, so it ranks above a known overlap.
SEVERITY: tuple[Status, ...] = ("clean", "overlap", "unknown", "leaked")

# Public datasets hold a stray duplicate or two. Beyond either share, the test images were trained on.
_LEAKED_SHARE_OF_SPLIT = 0.01
_LEAKED_SHARE_OF_CLASS = 0.2

_WRITTEN_CHARACTERS = {"unicode", "omniglot", "omniglot-runs"}

Finding = tuple[Status, str]


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str


def judge(lineage: Lineage, test: Split) -> Verdict:
    """The worst finding's status, with every finding as the reason, worst first."""
    findings = [finding for source in lineage for finding in _findings(source, test)]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: -SEVERITY.index(finding[0]))
    if findings:
        return Verdict(findings[0][0], "; ".join(reason for _, reason in findings))
    if not lineage:
        return Verdict("clean", "the method is declared to use no training data")
    datasets = ", ".join(dict.fromkeys(source.dataset for source in lineage))
    return Verdict("clean", f"no shared image, and no shared or related class, is known in {datasets}")


def _findings(source: Source, test: Split) -> Iterator[Finding]:
    subject = f"{source.role} on {source.dataset}"
    if source.vocabulary is None:
        yield "unknown", subject
        return
    yield from _shared_images(source, test, subject)

    tested = sorted({_unrotated(name, test.vocabulary) for name in test.data.class_names})
    seen = {_unrotated(name, source.vocabulary) for name in source.classes}
    same_naming = source.vocabulary == test.vocabulary and (
        source.vocabulary != OWN_VOCABULARY or source.dataset == test.dataset
    )
    if same_naming:
        same, related = [name for name in tested if name in seen], []
    else:
        concepts = set().union(*(_concepts(source.vocabulary, name) for name in seen))
        same, related = [], [name for name in tested if _concepts(test.vocabulary, name) & concepts]
    if not same_naming and OWN_VOCABULARY in (source.vocabulary, test.vocabulary):
        # A user's folder may be a copy of any dataset, so an equal name is the same class.
        names = {plain_name(name) for name in seen if not name.isdigit()}
        same = [name for name in tested if plain_name(name) in names]
        if not same:
            yield _by_name_only(subject, source, test)

    if same:
        yield "leaked", f"{subject} includes {len(same)} of the {len(tested)} tested classes ({some(same)})"
    elif related:
        yield (
            "overlap",
            f"{subject} has classes related to {len(related)} of the {len(tested)} tested ({some(related)})",
        )


def _by_name_only(subject: str, source: Source, test: Split) -> Finding:
    """Different names prove little where they are numbers, or where one side is as broad as ImageNet."""
    numbered = any(name.isdigit() for name in (*source.classes, *test.data.class_names))
    if numbered or WORDNET in (source.vocabulary, test.vocabulary):
        return "unknown", f"{subject}, whose classes cannot be compared reliably with {test.dataset}'s"
    return "clean", f"{subject} shares no class name with {test.dataset}"


def _shared_images(source: Source, test: Split, subject: str) -> Iterator[Finding]:
    shared = np.isin(test.data.images.ids, source.image_ids)
    if shared.any():
        worst_class = (np.bincount(test.data.labels, weights=shared) / test.data.sizes).max()
        leaked = shared.mean() >= _LEAKED_SHARE_OF_SPLIT or worst_class >= _LEAKED_SHARE_OF_CLASS
        reason = f"{subject} includes {shared.sum()} of the {len(shared)} tested images"
        yield ("leaked", reason) if leaked else ("clean", f"{reason}, too few to count as a leak")


def _unrotated(class_name: str, vocabulary: str) -> str:
    return class_name.partition("@")[0] if vocabulary == CATALOGUE["omniglot"].vocabulary else class_name


def _concepts(vocabulary: str, class_name: str) -> set[str]:
    """Classes of different datasets are related if they have one of these in common."""
    if vocabulary == WORDNET:
        return {class_name, *map(plain_name, lemmas().get(class_name, ()))}
    if vocabulary == "digits" or (vocabulary == "unicode" and class_name.startswith("digit ")):
        return {"#digit"}
    if vocabulary in _WRITTEN_CHARACTERS:
        return {"#written character"}
    names = set() if class_name.isdigit() else {plain_name(class_name)}
    return names | set(related_imagenet_classes(vocabulary, class_name))
