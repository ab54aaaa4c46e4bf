"""Comparing what a model has seen with the classes and images that it is tested on."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fsbench.core.lineage import Lineage, Source
from fsbench.core.names import folded, some
from fsbench.datasets.catalogue import CATALOGUE, WORDNET
from fsbench.datasets.class_names import lemmas, plain_name, related_imagenet_classes
from fsbench.datasets.image_info import THUMBNAIL_SIDE
from fsbench.datasets.scan import find_copies, scan
from fsbench.datasets.split import OWN_VOCABULARY, Split, SplitSource

Status = Literal["clean", "overlap", "unknown", "leaked"]

# Undeclared data could be anything up to a leak, so it ranks above a known overlap.
SEVERITY: tuple[Status, ...] = ("clean", "overlap", "unknown", "leaked")

# Public datasets hold a stray duplicate or two, which is an overlap. Beyond either share, it is a leak.
_LEAKED_SHARE_OF_SPLIT = 0.01
_LEAKED_SHARE_OF_CLASS = 0.2

_DECLARING = "If you know the data, declare it with --backbone-trained-on or --checkpoint-trained-on."
_WRITTEN_CHARACTERS = {"unicode", "omniglot", "omniglot-runs"}


@dataclass(frozen=True)
class Finding:
    status: Status
    reason: str
    details: tuple[str, ...] = ()  # the classes or files behind it


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, found: Iterable[Finding]) -> "Verdict":
        """The worst finding's status, with every finding as the reason, worst first."""
        findings = sorted(dict.fromkeys(found), key=lambda finding: -SEVERITY.index(finding.status))
        return cls(findings[0].status, "; ".join(finding.reason for finding in findings), tuple(findings))


def judge(lineage: Lineage, test: Split) -> Verdict:
    if findings := [finding for source in lineage for finding in _findings(source, test.tested or test)]:
        return Verdict.of(findings)
    if not lineage:
        return Verdict("clean", "the method is declared to use no training data")
    datasets = ", ".join(dict.fromkeys(source.dataset for source in lineage))
    return Verdict("clean", f"no shared image, and no shared or related class, is known in {datasets}")


def _findings(source: Source, test: Split) -> Iterator[Finding]:
    subject = f"{source.role} on {source.dataset}"
    if source.vocabulary is None:
        yield Finding("unknown", subject, (_DECLARING,))
        return
    if source.packed_images:
        yield from _shared_images(source, test, subject)
    yield from _shared_classes(source, source.vocabulary, test, subject)


def _shared_classes(source: Source, vocabulary: str, test: Split, subject: str) -> Iterator[Finding]:
    tested = sorted({_unrotated(name, test.vocabulary) for name in test.data.class_names})
    seen = sorted({_unrotated(name, vocabulary) for name in source.classes})
    same: list[str] = []
    related: dict[str, str] = {}
    is_same_dataset = source.dataset == test.dataset and test.is_domain_of(source)
    if vocabulary == test.vocabulary and (vocabulary != OWN_VOCABULARY or is_same_dataset):
        spelling = folded if vocabulary == OWN_VOCABULARY else str
        names = set(map(spelling, seen))
        same = [name for name in tested if spelling(name) in names]
        if not same and all(re.fullmatch(r"(train|val|test)/\d+", name) for name in tested):
            yield Finding("unknown", f"{subject}, whose splits each number their classes from 0")
    else:
        bearers = {concept: name for name in reversed(seen) for concept in _concepts(vocabulary, name)}
        for name in tested:
            if matches := sorted({bearers[concept] for concept in _concepts(test.vocabulary, name) & bearers.keys()}):
                related[name] = some([_readable(match) for match in matches])
        if OWN_VOCABULARY in (vocabulary, test.vocabulary):
            # A user's folder may be a copy of any dataset, so an equal name is the same class.
            names = {folded(plain_name(name)) for name in seen if not name.isdigit()}
            same = [name for name in tested if folded(plain_name(name)) in names]
            if not same:
                yield _by_name_only(subject, source, test)

    if same:
        reason = f"{subject} includes {len(same)} of the {len(tested)} tested classes ({some(same)})"
        yield Finding("leaked", reason, tuple(map(_readable, same)))
    elif related:
        reason = f"{subject} has classes related to {len(related)} of the {len(tested)} tested ({some(list(related))})"
        yield Finding("overlap", reason, tuple(f"{_readable(name)} ~ {others}" for name, others in related.items()))


def _by_name_only(subject: str, source: Source, test: Split) -> Finding:
    """Different names prove little where they are numbers, or where one side is as broad as ImageNet."""
    if len(source.classes) == 1 and source.vocabulary == OWN_VOCABULARY:
        return Finding("unknown", f"{subject}, whose images are not sorted into classes")
    numbered = any(name.isdigit() for name in (*source.classes, *test.data.class_names))
    if numbered or WORDNET in (source.vocabulary, test.vocabulary):
        return Finding("unknown", f"{subject}, whose classes cannot be compared reliably with {test.dataset}'s")
    return Finding("clean", f"{subject} shares no class name with {test.dataset}")


def _shared_images(source: Source, test: Split, subject: str) -> Iterator[Finding]:
    trained = scan(source.split.data.images) if isinstance(source, SplitSource) else None
    thumbnails = trained.thumbnails if trained else source.thumbnails(THUMBNAIL_SIDE)
    images, tested = test.data.images, scan(test.data.images)
    copy_of = find_copies(tested.thumbnails, thumbnails, test.kind)[tested.file_of]
    exact = np.isin(images.ids, source.image_ids)
    shared = exact | (copy_of >= 0)
    if shared.any():
        worst_class = (np.bincount(test.data.labels, shared, len(test.data.sizes)) / test.data.sizes.clip(min=1)).max()
        leaked = shared.mean() >= _LEAKED_SHARE_OF_SPLIT or worst_class >= _LEAKED_SHARE_OF_CLASS
        near = int((shared & ~exact).sum())
        reason = f"{subject} includes {shared.sum()} of the {len(shared)} tested images"
        reason += (f" ({near} as near copies)" if near else "") + (", too few to count as a leak" if not leaked else "")
        details = []
        for position in np.flatnonzero(shared):
            twin = (
                trained.files.names([copy_of[position]])[0]
                if trained and copy_of[position] >= 0
                else "a training image"
            )
            name, label = images.names([position])[0], test.data.class_names[test.data.labels[position]]
            details.append(f"{name} ({label}) {'=' if exact[position] else '≈'} {twin}")
        yield Finding("leaked" if leaked else "overlap", reason, tuple(details))
    if len(thumbnails) < source.files:
        yield Finding(
            "clean", f"near copies were sought in {len(thumbnails)} of {source.dataset}'s {source.files} files"
        )


def _readable(class_name: str) -> str:
    return f"{class_name} ({lemmas()[class_name][0]})" if class_name in lemmas() else class_name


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
