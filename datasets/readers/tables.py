"""From a file of rows to columns of text: CSV, plain lists, JSON, JSON Lines and parquet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.core.names import squeezed
from fsbench.datasets.delimited import DELIMITERS, MOST_TITLE_ROWS, Line, filled_lines, read_text, unquoted
from fsbench.datasets.readers.columns import IMAGE_HEADINGS, LABEL_HEADINGS, as_text
from fsbench.datasets.readers.json_tables import columns_in
from fsbench.datasets.readers.parquet import read_columns
from fsbench.datasets.readers.walking import is_image

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")

WORKBOOKS = (".xlsx", ".xls", ".ods", ".mat")
WORKBOOK_REMEDY = "spreadsheets and MATLAB files are not read; save the labels as CSV"

_KNOWN_HEADINGS = frozenset({*IMAGE_HEADINGS, *(name for rank in LABEL_HEADINGS for name in rank)})
_LINES_TRIED = 200


@dataclass(frozen=True, eq=False)
class Table:
    """Where the file has no headings, its columns are called 1, 2 and so on."""

    path: Path
    columns: dict[str, list[str]]
    lines: Sequence[int] | None = None  # each row's, in a file of lines
    long_rows: Sequence[int] = ()  # those with more values than there are headings
    header: Sequence[str] = ()  # each column's heading as it was written, in a file of lines

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def is_numbered(self) -> bool:
        return list(self.columns) == [str(number) for number in range(1, len(self.columns) + 1)]

    def place(self, row: int) -> str:
        return f"{f'Line {self.lines[row]}' if self.lines else f'Row {row + 1}'} of {self.path}"

    def with_headings_as_row(self) -> Self:
        pairs = zip(self.header, self.columns.values(), strict=True)
        columns = {str(place): [name, *cells] for place, (name, cells) in enumerate(pairs, 1)}
        lines = self.lines and [self.lines[0] - 1, *self.lines]
        return type(self)(self.path, columns, lines, [row + 1 for row in self.long_rows])


def read_table(path: Path, headings: Sequence[str] = ()) -> Table:
    """`headings` are any that the user has named, which help to find the header."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        raise InputError(f"Cannot read {path}: {WORKBOOK_REMEDY}.")
    if suffix == ".parquet":
        return Table(path, read_columns(path))
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return _read_delimited(path, _KNOWN_HEADINGS | {squeezed(name) for name in headings if not name.isdecimal()})
    text = read_text(path).strip()
    # Hugging Face writes JSON Lines under either suffix.
    first, _, rest = text.partition("\n")
    has_lines = suffix != ".json" or (
        first.rstrip().endswith("}") and rest.lstrip().startswith("{") and first[0] == "{"
    )
    parts = [(number, line) for number, line in enumerate(text.split("\n") if has_lines else [text], 1) if line.strip()]
    documents = []
    for number, part in parts:
        try:
            documents.append(parse_json(part.encode()))
        except ValueError as error:
            where = f"Line {number} of {path}" if has_lines else path
            raise InputError(f"{where} is damaged, or not JSON: {first_line(error)}.") from error
    columns = columns_in(documents[0] if documents and not has_lines else documents)
    return Table(path, {name: list(map(as_text, cells)) for name, cells in columns.items()})


def _read_delimited(path: Path, known: frozenset[str]) -> Table:
    text = read_text(path)

    def fitness(delimiter: str) -> tuple[bool, float]:
        lines = list(islice(filled_lines(text, delimiter, path), _LINES_TRIED))
        width, count = _usual_width(lines)
        return width > 1 and _known_header(lines, known, width) is not None, count / len(lines) if width > 1 else 0

    delimiter = max(DELIMITERS + (" " if path.suffix.lower() == ".txt" else ""), key=fitness)
    lines = list(filled_lines(text, delimiter, path))
    if not lines:
        return Table(path, {})
    first_row, header = _header(lines[:_LINES_TRIED], known)
    rows, seen = lines[first_row:], Counter[str]()
    width = max(place for place, name in enumerate(header, 1) if name)
    columns: dict[str, list[str]] = {}
    written = []
    for place, name in enumerate(header):
        cells = [unquoted(row[place]) if place < len(row) else "" for _, row in rows]
        if name or (any(cells) and place < width):
            first = next((other for other in columns if other.casefold() == name.casefold()), name)
            seen[first] += 1
            if cells != columns.get(first):
                columns[f"{first} ({seen[first]})" if name and seen[first] > 1 else name or f"({place + 1})"] = cells
                written.append(name)
    long_rows = [place for place, (_, row) in enumerate(rows) if any(row[width:])]
    return Table(path, columns, [number for number, _ in rows], long_rows, written)


def _header(lines: Sequence[Line], known: frozenset[str]) -> tuple[int, list[str]]:
    """The place of the first row below the headings, and the headings."""
    width, _ = _usual_width(lines)
    place = _known_header(lines, known, width)
    if place is None:
        top = [cells for _, cells in lines[: MOST_TITLE_ROWS + 1]]
        wide = [at for at, cells in enumerate(top) if sum(map(bool, cells)) >= min(width, 2)] or [0]
        first_image = next((at for at, cells in enumerate(top) if any(map(is_image, cells))), None)
        if first_image is not None and first_image - 1 not in wide:
            return first_image, [str(number) for number in range(1, width + 1)]
        place = first_image - 1 if first_image else next((at for at in wide if len(top[at]) >= width), wide[0])
    return place + 1, lines[place][1]


def _known_header(lines: Sequence[Line], known: frozenset[str], width: int) -> int | None:
    """Of the lines above the first image, the one with the most known headings."""
    counts, repeats = [], Counter(place for _, cells in lines for place in enumerate(cells))
    for _, cells in lines[:MOST_TITLE_ROWS]:
        if any(map(is_image, cells)):
            break
        # A class may be called "target", but then it recurs in its column.
        headings = [cell for place, cell in enumerate(cells) if squeezed(cell) in known and repeats[place, cell] == 1]
        counts.append(len(headings) if sum(map(bool, cells)) >= min(width, 2) else 0)
    return counts.index(max(counts)) if any(counts) else None


def _usual_width(lines: Sequence[Line]) -> tuple[int, int]:
    """And the number of lines that have it."""
    widths = Counter(len(cells) for _, cells in reversed(lines))
    return widths.most_common(1)[0] if widths else (0, 0)
