"""Notes on the episodes that were scored, and on the images behind them."""

from collections import Counter

from fsbench.core.names import by_fact
from fsbench.datasets.samplers import AnyWaySampler
from fsbench.report.conditions import LabelledCells
from fsbench.results.cells import Cell
from fsbench.results.record import TrialInfo

_NOTABLE_SHARE_OF_COPIES = 0.01


def episode_facts(cell: Cell) -> str:
    test = cell.test
    parts = [
        _size(test),
        test.variant,
        "a subset of the official images" if test.subset else "",
        f"a resized or cropped copy (about {test.resized} pixels long)" if test.resized else "",
        _near_copies(cell),
        f"{test.unscored_queries} queries unscored because a fixed set holds their images"
        if test.unscored_queries
        else "",
    ]
    return ", ".join(filter(None, parts))


def episode_summary(tested: LabelledCells) -> list[str]:
    """Sentences. The cells are labelled with their datasets."""
    sizes = list(dict.fromkeys((name, _size(cell.test)) for name, cell in tested))
    usual = [size for size, _ in Counter(size for _, size in sizes).most_common(1)]
    kinds = Counter(name for name, _ in sizes)
    others = [(f"some of {name}" if kinds[name] > 1 else name, size) for name, size in sizes if size not in usual]
    caveats = {
        "A subset or a resized copy of the official images": lambda cell: cell.test.subset or cell.test.resized,
        "Some images have a near copy in their class": _near_copies,
        "Queries that a fixed set holds are unscored": lambda cell: cell.test.unscored_queries,
    }
    flagged = [(name, caveat) for caveat, applies in caveats.items() for name, cell in tested if applies(cell)]
    return [
        *(f"{size}." for size in usual),
        *by_fact(others, "On {names}: {fact}."),
        *by_fact(flagged, "{fact}: {names}.", 4),
    ]


def _near_copies(cell: Cell) -> str:
    facts = cell.runs[0].provenance
    copies, images = facts.get("near_copies", 0), facts.get("images", 0)
    return (
        f"{copies} of {images} images have a near copy in their class"
        if copies > _NOTABLE_SHARE_OF_COPIES * images
        else ""
    )


def _size(test: TrialInfo) -> str:
    return ", ".join(
        filter(None, [f"{test.episodes} episodes" + (" from a file" if test.sampler == "file" else ""), _shape(test)])
    )


def _shape(test: TrialInfo) -> str:
    if test.sampler == AnyWaySampler.name:
        return "Meta-Album's sampler with 2 to {} ways, 1 to {} shots and {} queries a class".format(
            *test.limits, test.queries
        )
    if test.limits:
        return "Meta-Dataset's sampler with at most {} ways, {} support images and {} queries a class".format(
            *test.limits
        )
    if test.has_unequal_queries:
        how_often = f" (in {test.task}, {test.redraws} draws did not fit the classes and were redrawn)"
        redrawn = how_often if test.redraws else ""
        return f"on average {test.queries} queries a class, in Dirichlet shares{redrawn}"
    return f"{test.queries} queries a class" if test.queries else ""
