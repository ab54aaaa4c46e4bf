"""CSV files that list images and their classes: Ravi's, LibFewShot's and EasyFSL's."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from fsbench.core.delimited import Row, read_rows
from fsbench.core.errors import InputError
from fsbench.datasets.readers.files import File, composed, list_files, list_folder
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, Listing

_COLUMNS = {
    "file name": ("filename", "image_name", "image", "file", "path", "file_path", "image_path"),
    "label": ("label", "class_name", "class"),
}
# Where a listed name may lie. EasyFSL's lists leave out the class folder and the suffix.
_PLACES = (
    "images/{name}",
    "{name}",
    "images/{label}/{name}",
    "{label}/{name}",
    "{split}/{name}",
    "{split}/{label}/{name}",
)
_PATTERNS = [place + suffix for suffix in ("", ".JPEG", ".jpg") for place in _PLACES]
_ROWS_TRIED = 20


def split_lists(root: Path) -> list[Path]:
    names = [Path(name) for name in list_folder(root)[1]]
    return [root / name for name in names if name.suffix.lower() == ".csv" and name.stem.lower() in SPLIT_SPELLINGS]


def read_lists(lists: Sequence[Path], *, named_by_split: bool) -> Listing:
    """Lists in one folder. A `split` column overrides a list's own name."""
    files = []
    for path in lists:
        rows = read_rows(path, _COLUMNS, {"split": ("split",)})
        pattern = _find_pattern(path, rows)
        for line, row in rows:
            split = row.get("split", path.stem if named_by_split else None)
            if split and split.lower() not in SPLIT_SPELLINGS:
                raise InputError(f"Line {line} of {path} has the split '{split}'. Use train, val or test.")
            files.append(
                File(_fill(pattern, path, row), composed(row["label"]), split and SPLIT_SPELLINGS[split.lower()])
            )
    return list_files("CSV lists", lists[0].parent, files)


def _find_pattern(path: Path, rows: list[Row]) -> str:
    for _, row in rows[:_ROWS_TRIED]:
        for pattern in _PATTERNS:
            if (path.parent / _fill(pattern, path, row)).is_file():
                return pattern
    line, row = rows[0]
    raise InputError(
        f"The images that {path} lists are missing: '{row['file name']}' (line {line}) is neither in {path.parent} "
        "nor in an images folder there."
    )


def _fill(pattern: str, path: Path, row: dict[str, str]) -> str:
    name = row["file name"].replace("\\", "/").removeprefix("./")
    if Path(name).is_absolute() and Path(name).is_relative_to(path.parent):
        name = Path(name).relative_to(path.parent).as_posix()
    elif Path(name).is_absolute():
        raise InputError(f"{path} lists {name}, outside its own folder. Give paths from {path.parent}.")
    name = pattern.format(name=name, label=row["label"], split=path.stem)
    if name.isascii():
        return name
    # A list and a disk may spell accents differently.
    spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    return next((spelling for spelling in spellings if (path.parent / spelling).exists()), name)
