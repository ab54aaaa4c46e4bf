"""From a file of rows to columns of text: CSV, plain lists, JSON, JSON Lines and parquet."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.core.names import squeezed
from fsbench.datasets.decoding import SUFFIXES as IMAGE_SUFFIXES
from fsbench.datasets.delimited import DELIMITERS, MOST_TITLE_ROWS, Line, filled_lines, read_text, unquoted
from fsbench.datasets.readers.columns import IMAGE_HEADINGS, LABEL_HEADINGS, as_text
from fsbench.datasets.readers.files import Tree, is_image
from fsbench.datasets.readers.listing import UnfitOptionError, split_named
from fsbench.datasets.readers.shards import read_columns

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".mat")
Cells = dict[str, list[Any]]

_NAME_LISTS = ("labelnames", "classnames", "classes", "categories", "names")
_LINES_TRIED = 200
_FILE_AND_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Table:
    """Where the file has no headings, its columns are called 1, 2 and so on."""

    path: Path
    columns: dict[str, list[str]]
    lines: Sequence[Line] = ()  # each row as it was written, in a file of lines
    header: Line | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @classmethod
    def of_lines(cls, path: Path, lines: Sequence[Line], header: Line | None) -> Self:
        headings = header[1] if header else [str(place + 1) for place in range(_usual_width(lines)[0])]
        columns: dict[str, list[str]] = {}
        for place, name in enumerate(headings[: _filled_width(headings)]):
            cells = [unquoted(row[place]) if place < len(row) else "" for _, row in lines]
            if (name or any(cells)) and cells != columns.get(name):
                columns[f"{name} ({place + 1})".strip() if name in columns or not name else name] = cells
        return cls(path, columns, lines, header)

    def without_header(self) -> "Table":
        """For a first line that turns out to be a row."""
        return self.of_lines(self.path, [self.header, *self.lines], None) if self.header else self

    def place(self, row: int) -> str:
        return f"{f'Line {self.lines[row][0]}' if self.lines else f'Row {row + 1}'} of {self.path}"

    def require_whole_rows(self, is_last_needed: bool = True) -> None:
        """A last heading may cover many values, if it does so in every row and is not needed."""
        width = _filled_width(self.header[1]) if self.header else _usual_width(self.lines)[0]
        long_rows = [row for row, (_, cells) in enumerate(self.lines) if any(cells[width:])]
        if long_rows and (is_last_needed or len(long_rows) < len(self)):
            raise InputError(
                f"{self.place(long_rows[0])} has more values than the header. Quote any that hold the separator."
            )
        for row, (_, cells) in enumerate(self.lines):
            later = (line for cell in cells if "\n" in cell for line in cell.splitlines()[1:])
            if any(len(re.split(f"[{DELIMITERS}]", line)) >= max(width, 2) for line in later):
                raise InputError(
                    f"{self.place(row)} ends a quoted value that holds other rows. Remove the stray quotes."
                )


def named_tables(tree: Tree) -> list[Path]:
    """Each of `--labels` is a file or a folder of them: from here, from the dataset, or in each of its folders."""
    found: list[Path] = []
    for name in tree.options.tables:
        typed = Path(name).expanduser()
        paths = [path.absolute() for path in (typed, tree.root / typed) if path.exists()][:1]
        paths = paths or [path for folder in tree.inside()[0] if (path := tree.root / folder / typed).exists()]
        inner = (file for path in paths if path.is_dir() for file in sorted(path.glob("[!.]*")))
        files = [*filter(Path.is_file, paths), *(file for file in inner if file.suffix.lower() in SUFFIXES)]
        if not files:
            raise UnfitOptionError(
                "labels", f"--labels names {name}, and there is no such table here or in {tree.root}."
            )
        found += files
    return list(dict.fromkeys(found))


def read_table(path: Path, headings: Sequence[str | None] = (), *, is_pairs: bool = False) -> Table:
    """`headings` help to find the header. With `is_pairs`, a plain line is at most a key and then a name."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        raise InputError(f"Cannot read {path}: spreadsheets and MATLAB files are not read. Save the labels as CSV.")
    if suffix == ".parquet":
        return Table(path, read_columns(path))
    text = read_text(path)
    if text.lstrip().lower().startswith(("<!doctype", "<html")):
        raise InputError(f"{path} is a web page, probably an error page, and not data. Download it again.")
    if suffix not in (".json", ".jsonl", ".ndjson"):
        named = (squeezed(name) for name in headings if name and not name.isdecimal())
        return _read_delimited(path, text, {*IMAGE_HEADINGS, *LABEL_HEADINGS, *named}, is_pairs)
    # Hugging Face writes JSON Lines under either suffix.
    has_lines = suffix != ".json" or re.match(r"\s*\{.*\}\s*\n\s*\{", text)
    try:
        parts = [parse_json(part.encode()) for part in (text.split("\n") if has_lines else [text]) if part.strip()]
        columns = _json_columns(parts[0] if parts and not has_lines else parts)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or not a table in JSON: {first_line(error)}.") from error
    return Table(path, {name: list(map(as_text, cells)) for name, cells in columns.items()})


def _read_delimited(path: Path, text: str, known: set[str], is_pairs: bool) -> Table:
    def fitness(delimiter: str) -> tuple[bool, float]:
        lines = list(islice(filled_lines(text, delimiter, path), _LINES_TRIED))
        width, count = _usual_width(lines)
        return width > 1 and _known_header(lines, known) is not None, count / len(lines) if width > 1 else 0

    delimiter = max(DELIMITERS + " " * text.startswith('"'), key=fitness)  # R's write.table quotes, between spaces
    is_plain = path.suffix.lower() == ".txt" and fitness(delimiter) < (False, 0.9)
    lines = _plain_lines(text, is_pairs) if is_plain else list(filled_lines(text, delimiter, path))
    width = len(lines[0][1]) if lines else 0
    if width > 1 and all(cells[:-width] == [str(row)] for row, (_, cells) in enumerate(lines[1:], 1)):
        lines[1:] = [(number, cells[1:]) for number, cells in lines[1:]]  # it gives its row numbers no heading
    place = _known_header(lines[:_LINES_TRIED], known)
    if place is None and lines and not is_plain:
        # Titles fill fewer cells than rows do. Any line that names an image is a row.
        filled = _usual_width([(0, list(filter(None, cells))) for _, cells in lines[:_LINES_TRIED]])[0]
        place = next(at for at, (_, cells) in enumerate(lines) if sum(map(bool, cells)) >= min(filled, 2))
        rows = [at for at, (_, cells) in enumerate(lines[: MOST_TITLE_ROWS + 1]) if any(map(is_image, cells))]
        if rows and rows[0] <= place:
            return Table.of_lines(path, lines[rows[0] :], None)
        if not rows and all(map(str.isdecimal, lines[place][1])):
            return Table.of_lines(path, lines[place:], None)
        place = rows[0] - 1 if rows else place
    return (
        Table.of_lines(path, lines, None) if place is None else Table.of_lines(path, lines[place + 1 :], lines[place])
    )


def _plain_lines(text: str, is_pairs: bool) -> list[Line]:
    """Words between spaces. Where their number varies, a line is a file and then a name, and either may hold spaces."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()[:1] not in "#"]
    firsts = [line.split()[0] for _, line in lines]
    if is_pairs and not all(re.search(r"\d", word) for word in firsts):  # names alone, which may hold spaces
        return [(number, [line]) for number, line in lines]
    if len({len(line.split()) for _, line in lines}) == 1 and not is_pairs:
        return [(number, line.split()) for number, line in lines]
    return [
        (number, list(filter(None, match.groups())))
        for number, line in lines
        if (match := _FILE_AND_REST.fullmatch(line))
    ]


def _known_header(lines: Sequence[Line], known: set[str]) -> int | None:
    """Of the lines above the first image, the one with the most known headings."""
    counts, repeats = [], Counter(place for _, cells in lines for place in enumerate(cells))
    least = min(_usual_width(lines)[0], 2)
    for _, cells in lines[:MOST_TITLE_ROWS]:
        if any(map(is_image, cells)):
            break
        # A class may be called "target", but then it recurs in its column.
        headings = [cell for place, cell in enumerate(cells) if squeezed(cell) in known and repeats[place, cell] == 1]
        counts.append(len(headings) if sum(map(bool, cells)) >= least else 0)
    return counts.index(max(counts)) if any(counts) else None


def _usual_width(lines: Sequence[Line]) -> tuple[int, int]:
    """And the number of lines that have it."""
    return next(iter(Counter(len(cells) for _, cells in reversed(lines)).most_common(1)), (0, 0))


def _filled_width(cells: Sequence[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell), default=0)


def _json_columns(document: Any) -> Cells:
    columns = _columns(document)
    if not any(_names_images(cells) for cells in columns.values()) and len(list(islice(_images_in(document), 2))) > 1:
        raise ValueError("it names images, in a shape that is not known")
    return columns


def _columns(document: Any) -> Cells:
    if isinstance(document, list):
        return _from_rows(document)
    if not isinstance(document, dict) or not document:
        return {}
    values = list(document.values())
    if all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        return _from_coco(document)
    if isinstance(document.get("columns"), list) and _all_are(list, document.get("data")):  # pandas' "split"
        return _from_rows([dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]])
    parts = {key: value for key, value in document.items() if isinstance(value, list | dict) and value}
    if not parts:
        return {"1": list(document), "2": values}
    splits = {key: _columns(value) for key, value in parts.items() if split_named(key)}
    if splits and all(key in splits or squeezed(key) in _NAME_LISTS or isinstance(parts[key], dict) for key in parts):
        rows = [row | {"split": split} for split, columns in splits.items() for row in _rows(columns)]
        return _named(_from_rows(rows), parts)
    if (
        isinstance(labels := document.get("labels"), dict)
        and not any(isinstance(v, dict) for v in labels.values())
        and not _all_are(dict, values)
    ):
        return _named({"image": list(labels), "label": list(labels.values())}, parts)  # FiftyOne's
    if _all_are(dict, values):
        if all(key.isdecimal() for key in values[0]):  # pandas' default, by column and then by row
            return {name: [cells.get(row) for row in values[0]] for name, cells in document.items()}
        return _from_rows([{"key": key} | row for key, row in document.items()])
    return _from_lists({key: value for key, value in parts.items() if isinstance(value, list)})


def _from_lists(lists: Cells) -> Cells:
    if nested := [cells for cells in lists.values() if isinstance(cells[0], dict | list)]:
        return _named(_from_rows(max(nested, key=len)), lists)
    has_headings = any(squeezed(key) in (*IMAGE_HEADINGS, *LABEL_HEADINGS) for key in lists)
    if not has_headings and len({_names_images(cells) for cells in lists.values()}) == 1:  # each class's images
        return _from_rows([{"image": cell, "label": key} for key, cells in lists.items() for cell in cells])
    length = max(map(len, lists.values()), default=0)
    return _named({key: cells for key, cells in lists.items() if len(cells) == length}, lists)


def _from_rows(rows: Sequence[Any]) -> Cells:
    records = [_flat(row) for row in rows]
    headings = dict.fromkeys(heading for record in records for heading in record)
    return {heading: [record.get(heading) for record in records] for heading in headings}


def _flat(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        return {str(place): cell for place, cell in enumerate(row if isinstance(row, list) else [row], 1)}
    if isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list):  # Label Studio's export
        results = [result for one in row["annotations"] if not one.get("was_cancelled") for result in one["result"]]
        return row["data"] | {"label": sorted({name for one in results for name in one["value"].get("choices", ())})}
    record: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            record |= {key: value["path"]} if "path" in value else {f"{key}.{inner}": value[inner] for inner in value}
        else:
            record[key] = value
    return record


def _rows(columns: Cells) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _named(columns: Cells, beside: Mapping[str, Any]) -> Cells:
    """Class numbers become names, where a list of those lies beside the table."""
    lists = [names for key, names in beside.items() if squeezed(key) in _NAME_LISTS and key not in columns]
    names: list[str] = next((names for names in lists if _all_are(str, names) and len(set(names)) == len(names)), [])
    return {
        heading: [names[cell] for cell in cells]
        if squeezed(heading) in LABEL_HEADINGS and all(type(cell) is int and 0 <= cell < len(names) for cell in cells)
        else cells
        for heading, cells in columns.items()
    }


def _from_coco(document: dict[str, Any]) -> Cells:
    """An image with boxes of several classes has several labels."""
    files = {image["id"]: image["file_name"] for image in document["images"]}
    names = {category["id"]: category["name"] for category in document["categories"]}
    labels: dict[str, set[str]] = {name: set() for name in files.values()}
    for item in document["annotations"]:
        labels[files[item["image_id"]]].add(str(names[item["category_id"]]))
    return {"file_name": list(labels), "category": list(map(sorted, labels.values()))}


def _all_are(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _names_images(cells: Sequence[Any]) -> bool:
    return any(isinstance(cell, str) and is_image(cell) for cell in cells[:100])


def _images_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and is_image(value):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _images_in(item)
