"""From what a user typed to a dataset."""

import os
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical, suggestion
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.class_split import ClassSplit
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.entry import PACKAGE, Entry
from fsbench.datasets.fixed_set import NOISE
from fsbench.datasets.images import feature_width
from fsbench.datasets.readers.arrays import LEARN2LEARN_CACHES
from fsbench.datasets.readers.detection import read_path
from fsbench.datasets.readers.files import printable
from fsbench.datasets.readers.listing import Listing
from fsbench.datasets.readers.objects import read_object


class Library:
    """Opens each dataset once. Catalogue names are looked up in `data_folder`."""

    def __init__(
        self,
        data_folder: str | os.PathLike[str] | None = None,
        *,
        class_split: ClassSplit | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        folder = data_folder or os.environ.get("FSBENCH_DATA")
        self.data_folder = Path(folder).expanduser().absolute() if folder else None
        self._class_split, self._skip_unreadable = class_split, skip_unreadable
        self.opened: dict[str | Path | int, Dataset] = {}

    def open(self, spec: Any) -> Dataset:
        """`spec` is a catalogue name, a path, or a Python dataset of (image, label) pairs."""
        key = self._resolve(spec) if isinstance(spec, str | os.PathLike) else id(spec)
        if key not in self.opened:
            entry = None
            if isinstance(key, int):
                listing = read_object(spec)
                name = f"{type(spec).__name__}-{listing.images.digest[:6]}"  # two of one type must not pass for one
            elif isinstance(key, Path):
                name, listing = self._name(key), read_path(key)
            else:
                name, entry, listing = key, CATALOGUE[key], self._read(CATALOGUE[key])
            options: dict[str, Any] = {"class_split": self._class_split, "skip_unreadable": self._skip_unreadable}
            self.opened[key] = Dataset(name, listing, entry, spec=name if entry else spec, **options)
        return self.opened[key]

    def require_class_split_used(self) -> None:
        if self._class_split and not any(dataset.class_split for dataset in self.opened.values()):
            raise InputError("--class-split is for class folders that have no split, and none is named. Leave it out.")

    def locate(self, entry: Entry) -> Path | None:
        if entry.embedded:
            return PACKAGE / "embedded" / f"{entry.name}.parquet"
        if self.data_folder is None:
            return None
        if not self.data_folder.is_dir():
            raise InputError(f"The data folder {self.data_folder} does not exist. Check --data or FSBENCH_DATA.")
        # The data folder may be the dataset itself.
        paths = [*sorted(self.data_folder.iterdir()), self.data_folder]
        for name in (entry.name, *entry.stored_as):
            for path in paths:
                lacks_boxes = entry.cropped and name != entry.name and path.suffix == ".parquet"
                if _squeeze(path.name).removesuffix(".parquet") == _squeeze(name) and not lacks_boxes:
                    return path
        caches = self.data_folder.glob(LEARN2LEARN_CACHES)
        return self.data_folder if any(path.name.startswith(f"{entry.name}-cache-") for path in caches) else None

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
        taken = {NOISE, *map(_squeeze, CATALOGUE), *(_squeeze(dataset.name) for dataset in self.opened.values())}
        choices = [path.name if path.is_dir() else path.stem]
        choices += ["/".join(path.parts[-depth:]) for depth in range(1, len(path.parts) + 1)]
        return printable(next(name for name in choices if _squeeze(name) not in taken))

    def _read(self, entry: Entry) -> Listing:
        path = self.locate(entry)
        if path is None:
            where = f"is not in {self.data_folder}" if self.data_folder else "needs a data folder"
            raise InputError(
                f"Dataset '{entry.name}' {where}. Point --data (or FSBENCH_DATA) at a folder that holds "
                f"{entry.name}.parquet or {entry.name}/, or see `fsbench data get {entry.name}`."
            )
        listing = read_path(path, entry.cropped)
        if feature_width(listing.images):
            raise InputError(f"{path} holds features, and {entry.name} names images. Give its path as the dataset.")
        is_named_for_it = _squeeze(path.name).removesuffix(".parquet") == _squeeze(entry.name)
        if entry.cropped and not (listing.is_cropped or is_named_for_it):
            raise InputError(
                f"{entry.name} is cropped to boxes, and {path} has none. Use the official archive, or put images "
                f"that are cropped already in {entry.name}/."
            )
        return listing


def _squeeze(name: str) -> str:
    return canonical(name).replace("-", "")
