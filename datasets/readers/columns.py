"""Telling which of a table's columns hold the class and the split. Every cell is text, and empty if it is missing."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import some, squeezed, suggestion
from fsbench.datasets.readers.listing import UnfitOptionError, split_named, words_of

Columns = Mapping[str, Sequence[str]]
Ranks = Sequence[Sequence[str]]  # headings without spaces or case, from the surest down; equals lie together

IMAGE_HEADINGS = (
    *("filename", "imagename", "image", "file", "path", "filepath", "imagepath"),
    *("img", "imgpath", "imgname", "imagefile", "fname", "images", "imagenames", "filenames", "files", "paths"),
    *("imageid", "imageindex"),
)
LABEL_HEADINGS: Ranks = (
    ("label", "classname", "class"),
    (
        *("labels", "labelname", "classlabel", "finelabel", "finelabels", "category", "categoryname", "target"),
        *("targets", "labelid", "classid", "classidx", "classindex", "categoryid", "imagelabels", "findinglabels"),
        *("classnames", "groundtruth", "labelspecific"),
    ),
)
WITHHELD = "-1"  # as Hugging Face marks the labels of a competition's test images
SEVERAL = "|"  # between the labels of an image that has several

_SPLIT_HEADINGS = ("split", "splits", "set", "subset", "partition", "dataset", "phase", "stage", "usage")
# Words that head facts about a file, and not about what it shows.
_MEASURES = frozenset(
    "width height w h size filesize bytes kb mb kilobytes pixels px resolution channels mode format "  # noqa: SIM905
    "sizes dimensions md sha hash hashes checksum checksums date time timestamp modified xmin xmax ymin ymax".split()
)
_FLAGS = dict.fromkeys(("", "0", "0.0", "0,0", "false"), False) | dict.fromkeys(("1", "1.0", "1,0", "true"), True)
_LIKE_MISSING = ("na", "n/a", "nan", "null", "-", "?")
_LEAST_CLEAN_SHARE = 0.9  # of a column's cells, for the others to be taken as mistakes
_LEAST_ONE_HOT_SHARE = 2 / 3  # two unrelated flags reach a half


class NoLabelsError(InputError):
    """No column could hold classes."""


@dataclass(frozen=True)
class Labels:
    source: str  # for the user, as in "column 'label'"
    values: list[str | None]  # None for a row that is left out
    is_usual: bool  # whether the headings say that these are the classes
    warnings: tuple[str, ...] = ()
    headings: tuple[str, ...] = ()


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return SEVERAL.join(map(as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def find_heading(headings: Sequence[str], wanted: str, keyword: str, where: object) -> str:
    """The heading that the option `keyword` names, whatever its case and spaces."""
    matches = [name for name in headings if name == wanted] or [
        name for name in headings if squeezed(name) == squeezed(wanted)
    ]
    if len(matches) != 1:
        raise UnfitOptionError(
            keyword,
            f"{where} has no column '{wanted}' for --{keyword.replace('_', '-')}.{suggestion(wanted, headings)} "
            f"It has {some(headings, 12)}.",
        )
    return matches[0]


def split_heading(columns: Columns) -> str | None:
    """One called `split` counts whatever it holds. Any other must hold only splits."""
    named = [name for name in columns if squeezed(name) == "split"]
    holding = [name for name in columns if not has_label_heading([name]) and _holds_splits(name, columns[name])]
    return next(iter(named + holding), None)


def has_label_heading(headings: Sequence[str]) -> bool:
    return any(_rank(name, LABEL_HEADINGS) < len(LABEL_HEADINGS) for name in headings)


def is_measure(heading: str) -> bool:
    return not _MEASURES.isdisjoint(words_of(heading))


def are_alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they group the rows in the same way, as class numbers and class names do."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def choose_labels(columns: Columns, wanted: str | None, where: object, ranks: Ranks = LABEL_HEADINGS) -> Labels:
    """`columns` lacks those of the image and the split. `wanted` may name several one-hot columns, with commas."""
    if wanted:
        parts = [wanted] if squeezed(wanted) in map(squeezed, columns) else wanted.split(",")
        headings = [find_heading(list(columns), part.strip(), "label_column", where) for part in parts]
        if len(headings) == 1:
            return _single(columns, headings[0], is_usual=True)
        return _one_hot(columns, headings, where)

    usual = sorted((name for name in columns if _rank(name, ranks) < len(ranks)), key=lambda name: _order(name, ranks))
    varying = [name for name in usual if len(set(columns[name]) - {""}) > 1]
    flags = _one_hot_headings(columns)
    if flags and (not varying or (set(varying) <= set(flags) and len(flags) > 2)):
        return _one_hot(columns, flags, where)
    candidates = varying or [name for name in columns if _could_be_classes(name, columns[name])] or usual
    if not candidates:
        raise NoLabelsError(
            f"{where} has no label column{f': it has {some(list(columns), 12)}' if columns else ''}. "
            "Name one with --label-column."
        )
    for name in (name for name in columns if name.endswith(" (2)") and name[:-4] in candidates):
        raise InputError(f"{where} has two columns named {name[:-4]}. Rename one, or choose with --label-column.")
    best = [name for name in candidates if _rank(name, ranks) == _rank(candidates[0], ranks)]
    if rivals := [name for name in best[1:] if not are_alike(columns[best[0]], columns[name])]:
        raise InputError(
            f"{where} has several columns that could be the class: {some([best[0], *rivals], 12)}. "
            "Choose one with --label-column."
        )
    chosen = min(best, key=lambda name: _are_numbers(columns[name]))  # of equivalent columns, names beat numbers
    labels = _single(columns, chosen, is_usual=chosen in usual)
    passed = [name for name in candidates if not are_alike(columns[chosen], columns[name])]
    if passed or not (labels.is_usual or len(best) > 1):
        instead = f", and not {some(passed)}" if passed else ", the only column that could be one"
        warning = f"The class is taken from '{chosen}'{instead}. --label-column takes another."
        return replace(labels, warnings=(warning, *labels.warnings))
    return labels


def _single(columns: Columns, heading: str, is_usual: bool) -> Labels:
    """A row with several labels is left out, as BSCD-FSL does on ChestX."""
    cells = _cleaned(columns[heading])
    distinct = set(cells)
    several = {value for value in distinct if _joins_labels(value, distinct)}
    # Beside other negative numbers, or as one of -1 and 1, it is a class.
    is_class = distinct == {WITHHELD, "1"} or any(re.fullmatch(r"-\d+", value) for value in distinct - {WITHHELD})
    withheld = set() if is_class else distinct & {WITHHELD}
    warnings = [
        f"'{name}' is read as a class. If it marks a missing label, remove those rows."
        for name in sorted(distinct)
        if name.lower() in _LIKE_MISSING
    ]
    if several:
        count = sum(cell in several for cell in cells)
        warnings.append(f"Leaving out {count} rows that have several labels, such as '{min(several)}'.")
    if withheld:
        warnings.append(f"Leaving out {cells.count(WITHHELD)} rows whose label is {WITHHELD} or marks no class.")
    values = [None if cell in several or cell in withheld else cell for cell in cells]
    return Labels(f"column '{heading}'", values, is_usual, tuple(warnings), (heading,))


def _cleaned(cells: Sequence[str]) -> Sequence[str]:
    """A spreadsheet's error is no label, and 1.0 beside 1 is 1."""
    distinct = set(cells)
    changes = {cell: cell[:-2] for cell in distinct if re.fullmatch(r"-?\d+\.0", cell) and cell[:-2] in distinct}
    changes |= {cell: "" for cell in distinct if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cell)}
    return [changes.get(cell, cell) for cell in cells] if changes else cells


def _joins_labels(value: str, distinct: set[str]) -> bool:
    # A class's own name may hold a comma, as ImageNet's do.
    alone = [part.strip() in distinct for part in re.split(r"[|;,]", value)]
    return len(alone) > 1 and (all(alone) or (SEVERAL in value and any(alone)))


def _one_hot_headings(columns: Columns) -> list[str]:
    flags = [name for name, cells in columns.items() if _are_flags(cells)]
    flags = [name for name in flags if not all(_FLAGS.get(cell.lower()) for cell in set(columns[name]))]
    hot = _hot_headings(columns, flags) if len(flags) > 1 else []
    return flags if hot and sum(len(names) == 1 for names in hot) >= _LEAST_ONE_HOT_SHARE * len(hot) else []


def _one_hot(columns: Columns, headings: Sequence[str], where: object) -> Labels:
    for name in headings:
        for cell in (cell for cell in dict.fromkeys(columns[name]) if cell.lower() not in _FLAGS):
            raise InputError(
                f"The one-hot column '{name}' of {where} holds '{cell}', and not 0 or 1. Fix that, or name other "
                "columns with --label-column."
            )
    values = [names[0] if len(names) == 1 else None for names in _hot_headings(columns, headings)]
    warnings = (f"Leaving out {values.count(None)} rows that mark no class, or several.",) if None in values else ()
    return Labels("one-hot columns", values, True, warnings, tuple(headings))


def _hot_headings(columns: Columns, headings: Sequence[str]) -> list[list[str]]:
    rows = zip(*(columns[name] for name in headings), strict=True)
    return [[name for name, cell in zip(headings, row, strict=True) if _FLAGS.get(cell.lower())] for row in rows]


def _are_flags(cells: Sequence[str]) -> bool:
    """A mostly empty column of notes is none, and nor is one of class numbers that are mostly 0."""
    counts = Counter(cell.lower() for cell in cells)
    others = counts.keys() - _FLAGS.keys()
    is_clean = sum(counts[cell] for cell in others) <= (1 - _LEAST_CLEAN_SHARE) * len(cells)
    return is_clean and bool(counts.keys() - others - {""}) and not any(map(str.isdecimal, others))


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?\d*(\.0)?", cell) for cell in set(cells))


def _could_be_classes(heading: str, cells: Sequence[str]) -> bool:
    """It must vary and repeat, and be no measurement."""
    distinct = set(cells) - {""}
    if is_measure(heading) or not 1 < len(distinct) <= (len(cells) - cells.count("")) / 2:
        return False
    return not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in distinct)


def _holds_splits(heading: str, cells: Sequence[str]) -> bool:
    counts = Counter(cells)
    share = sum(count for cell, count in counts.items() if split_named(cell)) / max(len(cells), 1)
    return share > 0.5 if squeezed(heading) in _SPLIT_HEADINGS else share == 1 and len(counts) > 1


def _rank(heading: str, ranks: Ranks) -> int:
    return _order(heading, ranks)[0]


def _order(heading: str, ranks: Ranks) -> tuple[int, int]:
    plain = squeezed(re.sub(r" \(\d+\)$", "", heading))  # a repeated heading is numbered
    return next(((rank, names.index(plain)) for rank, names in enumerate(ranks) if plain in names), (len(ranks), 0))
