"""From what a user typed to a dataset."""

import os
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical, suggestion
from fsbench.datasets.catalogue import CATALOGUE, PACKAGE, Entry
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.fixed_set import NOISE
from fsbench.datasets.readers.folder import read_folder
from fsbench.datasets.readers.listing import Listing
from fsbench.datasets.readers.objects import read_object
from fsbench.datasets.readers.parquet import find_shards, read_parquet


class Library:
    """Opens each dataset once. Catalogue names are looked up in `data_folder`."""

    def __init__(self, data_folder: str | os.PathLike[str] | None = None) -> None:
        folder = data_folder or os.environ.get("FSBENCH_DATA")
        self.data_folder = Path(folder).expanduser() if folder else None
        self._opened: dict[str | Path | int, Dataset] = {}

    def open(self, spec: Any) -> Dataset:
        """`spec` is a catalogue name, a path, or a Python dataset of (image, label) pairs."""
        if not isinstance(spec, str | os.PathLike):
            if id(spec) not in self._opened:
                listing = read_object(spec)
                # Two objects of one type must not pass for one dataset.
                self._opened[id(spec)] = Dataset(f"{type(spec).__name__}-{listing.images.digest[:6]}", listing)
            return self._opened[id(spec)]
        key = self._resolve(spec)
        if key not in self._opened:
            if isinstance(key, Path):
                self._opened[key] = Dataset(self._name(key), _read(key))
            else:
                self._opened[key] = Dataset(key, _read(self._require(CATALOGUE[key])), CATALOGUE[key])
        return self._opened[key]

    def locate(self, entry: Entry) -> Path | None:
        if entry.embedded:
            return PACKAGE / "embedded" / f"{entry.name}.parquet"
        if self.data_folder is None:
            return None
        if not self.data_folder.is_dir():
            raise InputError(f"The data folder {self.data_folder} does not exist. Check --data or FSBENCH_DATA.")
        for name in (entry.name, *entry.stored_as):
            for path in sorted(self.data_folder.iterdir()):
                if _squeeze(path.name).removesuffix(".parquet") == _squeeze(name):
                    return path
        return None

    def _resolve(self, spec: str | os.PathLike[str]) -> str | Path:
        """A catalogue name, or else the absolute path of a folder or file."""
        names = {_squeeze(name): name for name in CATALOGUE}
        if isinstance(spec, str) and _squeeze(spec) in names:
            return names[_squeeze(spec)]
        path = Path(spec).expanduser()
        for candidate in (path, *([self.data_folder / path] if self.data_folder else [])):
            if candidate.exists():
                # Not resolve(): a link keeps the name that the user gave it.
                return Path(os.path.normpath(candidate.absolute()))
        raise InputError(
            f"Unknown dataset '{spec}': it is not a catalogue name, a folder or a file."
            f"{suggestion(canonical(str(spec)), CATALOGUE)} See `fsbench list datasets`."
        )

    def _name(self, path: Path) -> str:
        """Tables and leakage go by name, so a path must not pass for a catalogue dataset or for another path."""
        taken = {NOISE, *map(_squeeze, CATALOGUE), *(_squeeze(dataset.name) for dataset in self._opened.values())}
        choices = [path.name if path.is_dir() else path.stem]
        choices += ["/".join(path.parts[-depth:]) for depth in range(1, len(path.parts) + 1)]
        return next(name for name in choices if _squeeze(name) not in taken)

    def _require(self, entry: Entry) -> Path:
        path = self.locate(entry)
        if path is None:
            where = f"is not in {self.data_folder}" if self.data_folder else "needs a data folder"
            raise InputError(
                f"Dataset '{entry.name}' {where}. Point --data (or FSBENCH_DATA) at a folder that holds "
                f"{entry.name}.parquet or {entry.name}/."
            )
        return path


def _squeeze(name: str) -> str:
    return canonical(name).replace("-", "")


def _read(path: Path) -> Listing:
    try:
        shards = find_shards(path)
        if shards:
            return read_parquet(shards)
        if path.is_dir():
            return read_folder(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    raise InputError(f"{path} is neither a folder nor a .parquet file. If it is an archive, unpack it.")
