"""Telling which of a table's columns hold the class and the split. Every cell is text, and empty if it is missing."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fsbench.core.errors import InputError
from fsbench.core.names import some, squeezed, suggestion
from fsbench.datasets.readers.listing import UnfitOptionError, split_named, split_within, words_of

Columns = Mapping[str, Sequence[str]]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Headings are given without spaces or case.
IMAGE_HEADINGS = _words("""filename imagename image file path filepath imagepath img imgpath imgname imagefile fname
    images imagenames filenames files paths imageid imageindex""")
LABEL_HEADINGS = _words("""label classname class labels labelname classlabel finelabel finelabels category categoryname
    target targets labelid classid classidx classindex categoryid imagelabels findinglabels classnames groundtruth
    labelspecific y lbls""")
# These name the class only if no other column could.
_KIND_HEADINGS = _words("species breed taxon kind variety variant variation diagnosis dx disease choice classes")
_PUBLISHED_HEADINGS = ("classname", "finelabel", "variation")  # in the hub's copies of catalogue datasets
_SPLIT_HEADINGS = _words("split splits set subset partition dataset phase stage usage")
# Words that head facts about a file, and not about what it shows.
_MEASURES = frozenset(
    _words("""width height w h size filesize bytes kb mb kilobytes pixels px resolution channels mode format sizes
    dimensions md sha hash hashes checksum checksums date time timestamp modified xmin xmax ymin ymax""")
)
SEVERAL = "|"  # between the labels of an image that has several
_FLAGS = dict.fromkeys(("", "0", "0.0", "0,0", "false"), False) | dict.fromkeys(("1", "1.0", "1,0", "true"), True)
_LEAST_ONE_HOT_SHARE = 2 / 3  # two unrelated flags reach a half


class NoLabelsError(InputError):
    """No column could hold classes."""


class Labels(NamedTuple):
    source: str  # for the user, as in "column 'label'"
    values: Sequence[str]
    words: Mapping[str, str] = {}  # each class's name, where another column has it


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return SEVERAL.join(map(as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def find_heading(headings: Iterable[str], wanted: str, keyword: str, where: object) -> str:
    """The heading that the option `keyword` names, whatever its case and spaces."""
    known = list(headings)
    matches = [wanted] if wanted in known else [name for name in known if squeezed(name) == squeezed(wanted)]
    if len(matches) != 1:
        raise UnfitOptionError(
            keyword,
            f"{where} has no column '{wanted}' for --{keyword.replace('_', '-')}.{suggestion(wanted, known)} "
            f"It has {some(known, 12)}.",
        )
    return matches[0]


def is_label_heading(heading: str) -> bool:
    return squeezed(re.sub(r" \(\d+\)$", "", heading)) in LABEL_HEADINGS  # a repeated heading is numbered


def is_measure(heading: str) -> bool:
    return not _MEASURES.isdisjoint(words_of(heading))


def are_alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they group the rows in the same way, as class numbers and class names do."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def take_splits(columns: dict[str, list[str]], where: object) -> list[str]:
    """Removes the column of splits, and gives its cells. Empty if there is none."""
    found = {name: splits for name, cells in columns.items() if (splits := _as_splits(name, cells))}
    stated = [name for name in found if squeezed(name) == "split"] or list(found)
    if not all(are_alike(found[stated[0]], found[name]) for name in stated):
        raise InputError(f"{where} has several columns of splits: {some(stated)}. Name the one to use 'split'.")
    for name in found:
        del columns[name]
    return found[stated[0]] if found else []


def choose_labels(
    columns: Columns, wanted: str | None, where: object, *, folders: Sequence[str] = (), is_published: bool = False
) -> Labels:
    """A column is the class if the user, its heading or the class `folders` say so, and no rival disagrees.

    `columns` lacks those of the image and the split. `wanted` may name several one-hot columns, with commas.
    """
    if is_published and not wanted:
        wanted = next((name for known in _PUBLISHED_HEADINGS for name in columns if squeezed(name) == known), None)
    if wanted:
        parts = [wanted] if squeezed(wanted) in map(squeezed, columns) else wanted.split(",")
        named = [find_heading(columns, part.strip(), "label_column", where) for part in parts]
        return _single(columns, named[0]) if len(named) == 1 else _one_hot(columns, named, where)

    usual = list(filter(is_label_heading, columns))
    varying, flags = [name for name in usual if len(set(columns[name]) - {""}) > 1], _one_hot_headings(columns)
    if flags and (not varying or (set(varying) <= set(flags) and len(flags) > 2)):
        return _one_hot(columns, flags, where)
    # Without headings, the column beside the images' is the class, however few rows a class has.
    bare = [name for name in columns if len(columns) == 1 and _is_bare(name)]
    candidates = varying or [name for name in columns if _could_be_classes(name, columns[name])] or usual or bare
    if not candidates:
        held = f": it has {some(list(columns), 12)}" if columns else ""
        raise NoLabelsError(f"{where} has no label column{held}. Name one with --label-column.")
    first = columns[candidates[0]]
    if not all(are_alike(first, columns[name]) for name in candidates):
        raise InputError(
            f"{where} has several columns that could be the class: {some(candidates, 12)}. Choose one with "
            f"{' or '.join(f'--label-column {name!r}' for name in candidates[:3])}."
        )
    is_named = any(name in usual or _is_bare(name) or squeezed(name) in _KIND_HEADINGS for name in candidates)
    if not (is_named or (folders and are_alike(first, folders))):
        raise InputError(
            f"No heading of {where} says which column is the class: it has {some(list(columns), 12)}. If "
            f"'{candidates[0]}' is, add --label-column {candidates[0]!r}."
        )
    order = {name: LABEL_HEADINGS.index(squeezed(name)) for name in candidates if squeezed(name) in LABEL_HEADINGS}
    return _single(columns, min(candidates, key=lambda name: (_are_numbers(columns[name]), order.get(name, math.inf))))


def _single(columns: Columns, heading: str) -> Labels:
    cells = columns[heading]
    named = [name for name in columns if "name" in words_of(name) or squeezed(name) in ("classname", *_KIND_HEADINGS)]
    words = next((columns[name] for name in named if name != heading and are_alike(cells, columns[name])), ())
    return Labels(f"column '{heading}'", cells, {} if heading in named else dict(zip(cells, words, strict=False)))


def _one_hot_headings(columns: Columns) -> list[str]:
    """A few odd cells do not hide a column. One of class numbers that are mostly 0 is none."""
    flags = []
    for name, cells in columns.items():
        odd = [cell for cell in cells if cell.lower() not in _FLAGS]
        is_clean = len(odd) <= len(cells) / 10 and not any(map(str.isdecimal, odd))
        if is_clean and set(cells) - {"", *odd} and not all(_FLAGS.get(cell.lower()) for cell in set(cells)):
            flags.append(name)
    hot = _hot_headings(columns, flags) if len(flags) > 1 else []
    return flags if hot and sum(len(names) == 1 for names in hot) >= _LEAST_ONE_HOT_SHARE * len(hot) else []


def _one_hot(columns: Columns, headings: Sequence[str], where: object) -> Labels:
    for name in headings:
        for cell in (cell for cell in dict.fromkeys(columns[name]) if cell.lower() not in _FLAGS):
            raise InputError(
                f"The one-hot column '{name}' of {where} holds '{cell}', and not 0 or 1. Fix that, or name other "
                "columns with --label-column."
            )
    return Labels(
        "one-hot columns", [names[0] if len(names) == 1 else "" for names in _hot_headings(columns, headings)]
    )


def _hot_headings(columns: Columns, headings: Sequence[str]) -> list[list[str]]:
    rows = zip(*(columns[name] for name in headings), strict=True)
    return [[name for name, cell in zip(headings, row, strict=True) if _FLAGS.get(cell.lower())] for row in rows]


def _is_bare(heading: str) -> bool:
    return bool(re.fullmatch(r"(arr_)?\d+", heading))


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?\d*(\.0)?", cell) for cell in set(cells))


def _could_be_classes(heading: str, cells: Sequence[str]) -> bool:
    """It must vary and repeat, and be no measurement."""
    distinct = set(cells) - {""}
    if is_measure(heading) or not 1 < len(distinct) <= (len(cells) - cells.count("")) / 2:
        return False
    return not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in distinct)


def _as_splits(heading: str, cells: list[str]) -> list[str]:
    """A column called `split` counts whatever it holds. So does a flag such as `is_test`."""
    distinct, split = set(cells), split_within(heading)
    if split and words_of(heading)[0] == "is" and all(cell.lower() in _FLAGS for cell in distinct):
        return [split if _FLAGS[cell.lower()] else "test" if split == "train" else "train" for cell in cells]
    spelled = [cell for cell in distinct if split_named(cell)]
    holds_splits = bool(spelled) if squeezed(heading) in _SPLIT_HEADINGS else 1 < len(spelled) == len(distinct)
    return cells if squeezed(heading) in ("split", "splits") or (holds_splits and not is_label_heading(heading)) else []
