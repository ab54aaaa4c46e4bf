"""Precomputed features: `features` [N,D], `labels` [N] and an optional `split` [N], in one file."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from safetensors import SafetensorError

from fsbench.core.errors import InputError, first_line
from fsbench.datasets.image_info import content_id
from fsbench.datasets.images import FeatureStore, Images
from fsbench.datasets.readers.listing import Listing, splits_in

SUFFIXES = (".npz", ".safetensors")
_NAMES = {"features": "features", "labels": "labels", "label": "labels", "split": "split", "splits": "split"}
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    SafetensorError,
    pa.ArrowException,
)


@dataclass(frozen=True)
class _Rows(FeatureStore):
    path: Path

    def name(self, row: int) -> str:
        return f"{self.path.name}#{row}"

    def describe(self, row: int) -> str:
        return f"row {row} of {self.path}"


def parquet_holds_features(path: Path) -> bool:
    """One that has images too is read as images."""
    try:
        schema = pq.read_schema(path)
    except pa.ArrowException:
        return False
    kinds = pa.types.is_struct, pa.types.is_binary, pa.types.is_large_binary
    return "features" in map(_plain, schema.names) and not any(
        is_kind(kind) for kind in schema.types for is_kind in kinds
    )


def read_features(path: Path) -> Listing:
    try:
        names, arrays = _load(path)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error
    if not arrays.keys() >= {"features", "labels"}:
        raise InputError(
            f"{path} needs the arrays `features` [N, D] and `labels` [N], and has {', '.join(names) or 'none'}. "
            "Images are an array [N, H, W] or [N, H, W, 3]; give their file as the --dataset."
        )
    features = _features(arrays.pop("features"), path)
    columns = {name: _column(values, name, len(features), path) for name, values in arrays.items()}
    images = Images.from_store(_Rows(features, path), [content_id(row.tobytes()) for row in features])
    splits = splits_in(columns["split"], path) if "split" in columns else None
    if splits:
        _refuse_shared_numbers(columns["labels"], splits, path)
    return Listing("precomputed features", images, columns["labels"], splits)


def _load(path: Path) -> tuple[list[str], dict[str, Any]]:
    """The names in the file, and the arrays that are wanted."""
    if path.suffix.lower() == ".parquet":
        names = pq.read_schema(path).names
        table = pq.read_table(path, columns=list(_wanted(names, path).values()))
        return names, {ours: _from_arrow(table[theirs], path) for ours, theirs in _wanted(names, path).items()}
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file  # NumPy has no bfloat16

        tensors = load_file(path)
        chosen = {ours: tensors[theirs] for ours, theirs in _wanted(list(tensors), path).items()}
        return list(tensors), {
            key: (one.float() if one.is_floating_point() else one).numpy() for key, one in chosen.items()
        }
    with path.open("rb") as stored, np.lib.npyio.NpzFile(stored, allow_pickle=False) as file:
        try:
            return file.files, {ours: file[theirs] for ours, theirs in _wanted(file.files, path).items()}
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"{path} has an array of Python objects, which is not loaded because that can run code. Save text as "
                "np.array(labels, dtype=str), and features as one array of numbers."
            ) from error


def _plain(name: str) -> str:
    return name.strip().lower()


def _wanted(names: list[str], path: Path) -> dict[str, str]:
    wanted: dict[str, str] = {}
    for name in names:
        if _plain(name) in _NAMES and (first := wanted.setdefault(_NAMES[_plain(name)], name)) != name:
            raise InputError(f"{path} has both `{first}` and `{name}`. Keep one.")
    return wanted


def _from_arrow(column: pa.ChunkedArray, path: Path) -> NDArray[Any]:
    if column.null_count:
        raise InputError(f"Row {column.is_null().index(True).as_py()} of {path} has an empty value.")
    values = column.to_numpy() if pa.types.is_nested(column.type) else np.array(column.to_pylist())
    if not (pa.types.is_nested(column.type) and len(values)):
        return values
    if len({len(row) for row in values}) > 1:
        raise InputError(f"The rows of {path} differ in their number of features.")
    return np.stack(list(values))


def _features(values: NDArray[Any], path: Path) -> NDArray[np.float32]:
    if (
        values.dtype.kind not in "biuf"
        or values.ndim < 2
        or values.size != len(values) * values.shape[1]
        or not values.size
    ):
        raise InputError(
            f"The features of {path} must be numbers of shape [N, D], and are {values.dtype} of shape "
            f"{list(values.shape)}. Pool any feature maps first."
        )
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(values.reshape(values.shape[:2]), dtype="<f4")
    broken = np.flatnonzero(~np.isfinite(features).all(axis=1))
    if len(broken):
        raise InputError(f"Row {broken[0]} of {path} has a NaN or infinite feature; {len(broken)} rows do in all.")
    # Beyond these, squares overflow or the heads' small constants take over, and scores would sink without an error.
    largest = float(max(features.max(), -features.min()))
    if not 1e-4 <= largest <= 1e6:
        raise InputError(f"The largest feature in {path} is {largest:g}. Rescale them, so that it is from 1e-4 to 1e6.")
    return features


def _column(values: NDArray[Any], name: str, count: int, path: Path) -> list[str]:
    if values.shape not in ((count,), (count, 1)):
        raise InputError(
            f"`{name}` in {path} has shape {list(values.shape)}. It needs one value for each of the {count} rows of "
            "features."
        )
    values = values.ravel()
    if values.dtype.kind in "biuf":
        # A negative label usually marks a withheld one.
        usable = np.isfinite(values) & (values >= 0) & (values == np.floor(values.astype(float)))
        texts = [str(int(value)) if is_usable else "" for value, is_usable in zip(values.tolist(), usable, strict=True)]
    else:
        texts = [
            (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
            for value in values.tolist()
        ]
    if "" in texts:
        row = texts.index("")
        raise InputError(f"Row {row} of {path} has no usable `{name}`: it is {values[row].item()!r}.")
    return texts


def _refuse_shared_numbers(labels: list[str], splits: list[str], path: Path) -> None:
    """Loaders often number each split's classes from 0, and pooling those would mix unrelated classes."""
    first_split: dict[str, str] = {}
    for label, split in zip(labels, splits, strict=True):
        if first_split.setdefault(label, split) != split and label.isdecimal():
            raise InputError(
                f"{path} has the label {label} in both {first_split[label]} and {split}. If each split numbers its "
                "own classes, give every class its own number or name. If they are one class, leave out `split`."
            )
