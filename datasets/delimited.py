"""Reading CSV files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.names import squeezed

DELIMITERS = ",;\t|"
MOST_TITLE_ROWS = 20

Columns = Mapping[str, Sequence[str]]  # each column's name here, and the headings that it may have
Line = tuple[int, list[str]]  # the line's number, and its cells
Row = tuple[int, dict[str, str]]  # the line's number, and its values


def read_rows(path: Path, required: Columns, optional: Columns) -> list[Row]:
    """The filled rows under the first line that has all the `required` headings. Those columns must have values."""
    text = read_text(path)
    for delimiter in DELIMITERS:
        lines = filled_lines(text, delimiter, path)
        for _, (_, headings) in zip(range(MOST_TITLE_ROWS), lines, strict=False):
            places = _places(headings, {**required, **optional}, path)
            if places.keys() >= required.keys():
                rows = [_row(*line, places, required, len(headings), path) for line in lines]
                if not rows:
                    raise InputError(f"{path} has a header but no rows.")
                return rows
    raise InputError(f"{path} has no header row with the columns {', '.join(names[0] for names in required.values())}.")


def filled_lines(text: str, delimiter: str, path: Path) -> Iterator[Line]:
    has_ended, last = False, 0

    def lines() -> Iterator[str]:
        nonlocal has_ended
        yield from io.StringIO(text, newline="")
        has_ended = True

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if has_ended:  # only an open quote reads on to the end, and it would take every later row with it
                raise InputError(f"Line {last + 1} of {path} opens a quote that is never closed.")
            last = reader.line_num
            if any(stripped := [cell.strip() for cell in cells]):
                yield last, stripped
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {path} is not valid CSV: {error}.") from error


def unquoted(cell: str) -> str:
    """Our own CSV files put a quote before text that a spreadsheet would run as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _places(headings: list[str], columns: Columns, path: Path) -> dict[str, int]:
    plain = list(map(squeezed, headings))
    places = {}
    for column, names in columns.items():
        found = next((name for name in names if squeezed(name) in plain), None)
        if found:
            if plain.count(squeezed(found)) > 1:
                raise InputError(f"{path} has two columns named {found}.")
            places[column] = plain.index(squeezed(found))
    return places


def _row(line: int, cells: list[str], places: dict[str, int], required: Columns, width: int, path: Path) -> Row:
    if any(cells[width:]):
        raise InputError(f"Line {line} of {path} has more values than the header. Quote any that hold the separator.")
    values = {name: unquoted(cells[at]) if at < len(cells) else "" for name, at in places.items()}
    for name in required:
        if not values[name]:
            raise InputError(f"Line {line} of {path} has no {name}.")
    return line, values
