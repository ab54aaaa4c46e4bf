"""From what a user typed to a dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import canonical, some, suggestion
from fsbench.datasets import hub
from fsbench.datasets.catalogue import CATALOGUE, PACKAGE, Entry
from fsbench.datasets.dataset import ClassSplit, Dataset, DatasetSource
from fsbench.datasets.fixed_set import NOISE, is_noise
from fsbench.datasets.images import feature_width
from fsbench.datasets.readers.arrays import LEARN2LEARN_CACHES, read_arrays
from fsbench.datasets.readers.files import Exclusions, Tree, printable
from fsbench.datasets.readers.listing import LayoutOptions, Listing, UnfitOptionError
from fsbench.datasets.readers.objects import read_object
from fsbench.datasets.readers.registry import read_path
from fsbench.datasets.readers.validation import validate

_PURPOSES = {
    "labels": "a folder of images, or arrays",
    "image_column": "a label table, parquet, arrays or records",
    "label_column": "a label table, parquet, arrays or records",
    "class_depth": "nested class folders, read without a table",
    "pixel_range": "images of more than 8 bits a channel",
    "class_names": "a dataset with classes",
    "image_kind": "images",
}


class DatasetLoader:
    """Opens each dataset once. Catalogue names are looked up in `data_folder`.

    The `hints` are for the user's own datasets among those `named` for the run, or else for the catalogue's.
    """

    def __init__(
        self,
        data_folder: str | os.PathLike[str] | None = None,
        *,
        class_split: Sequence[float] | None = None,
        class_split_seed: int = 0,
        skip_unreadable: bool = False,
        named: Sequence[Any] = (),
        **hints: Any,
    ) -> None:
        folder = data_folder or os.environ.get("FSBENCH_DATA")
        self.data_folder = Path(folder).expanduser().absolute() if folder else None
        self._class_split = ClassSplit(tuple(class_split), class_split_seed) if class_split else None
        self._skip_unreadable, self._named = skip_unreadable, named
        self._hints = (
            TypeAdapter(LayoutOptions).validate_python(hints)
            if any(one is not None for one in hints.values())
            else LayoutOptions()
        )
        self._reopened: list[Dataset] = []
        self._names: dict[str | Path | int, str] = {}
        self._moved: dict[str, Path] = {}  # catalogue datasets that were found by their content
        self._unfit: dict[str, UnfitOptionError] = {}
        self.opened: dict[str | Path | int, Dataset] = {}

    def open(self, spec: Any) -> Dataset:
        """`spec` is a catalogue name, a path, hf:OWNER/NAME, a Python dataset, or a dataset's `source`."""
        if isinstance(spec, DatasetSource):
            return self._reopen(spec)
        key = self._key(spec)
        if key not in self.opened:
            entry = CATALOGUE.get(key) if isinstance(key, str) else None
            listing, hints = self._read_with_hints(spec, key, self._hints_for(key))
            if isinstance(key, int):
                name = f"{type(spec).__name__}-{listing.images.digest[:6]}"  # two of one type must not pass for one
            else:
                name = key if isinstance(key, str) else self._name(key)
            name = self._names.get(key) or name
            options: dict[str, Any] = {"class_split": self._class_split, "skip_unreadable": self._skip_unreadable}
            self.opened[key] = dataset = Dataset(
                name, listing, entry, spec=name if entry else spec, hints=hints, **options
            )
            logger.info(f"Read {name} as {dataset.reading}.")
            for warning in dataset.warnings:
                logger.warning(f"{name}: {warning}")
        return self.opened[key]

    def _reopen(self, source: DatasetSource) -> Dataset:
        """Under its own name and options, whatever this loader's are."""
        for dataset in (*self.opened.values(), *self._reopened):
            own = dataset.source
            is_there = own.location is source.location or (
                isinstance(own.location, str) and own.location == source.location
            )
            if is_there and (own.name, own.reading) == (source.name, source.reading):
                return dataset
        location = source.location
        if (
            isinstance(location, str)
            and source.name
            and source.name not in CATALOGUE
            and not location.startswith(hub.PREFIX)
        ):
            location = Path(location)  # it may have a catalogue dataset's name
        moved = {}
        if source.name in CATALOGUE and isinstance(location, str) and Path(location).is_absolute():
            moved, location = {source.name: Path(location)}, source.name
        loader = DatasetLoader(self.data_folder, named=[location], **source.reading)
        loader._moved = moved
        loader._names = {loader._key(location): source.name}
        dataset = loader.open(location)
        dataset.source = replace(source, name=dataset.name)
        self._reopened.append(dataset)
        return dataset

    def require_options_used(self, *, class_split: bool = True) -> None:
        for spec in self._named if self._hints.given() else ():
            if not is_noise(spec) and self._key(spec) in self._hinted:
                self.open(spec)
        datasets = self.opened.values()
        if class_split and self._class_split and not any(dataset.class_split for dataset in datasets):
            raise InputError("--class-split is for class folders that have no split, and none is named. Leave it out.")
        for glob in sorted(
            set(self._hints.exclude or ()).difference(*(one.hints.get("exclude", ()) for one in datasets))
        ):
            raise InputError(f"--exclude {glob} matches no path or class in {some([one.name for one in datasets])}.")
        for keyword in sorted(self._hints.given().difference(*(dataset.hints for dataset in datasets))):
            raise self._unfit.get(keyword) or InputError(
                f"--{canonical(keyword)} has no effect on {some([dataset.name for dataset in datasets])}: it is for "
                f"{_PURPOSES[keyword]}. Leave it out."
            )

    def require_data_folder(self) -> None:
        if self.data_folder and not self.data_folder.is_dir():
            raise InputError(f"The data folder {self.data_folder} does not exist. Check --data or FSBENCH_DATA.")

    def locate(self, entry: Entry) -> Path | None:
        if entry.embedded:
            return PACKAGE / "embedded" / f"{entry.name}.parquet"
        if self.data_folder is None:
            return None
        self.require_data_folder()
        # The data folder may be the dataset itself.
        paths = [*sorted(self.data_folder.iterdir()), self.data_folder]
        for name in filter(None, (entry.name, entry.cropped_as, *entry.stored_as)):
            for path in paths:
                lacks_boxes = entry.cropped and name != entry.name and path.suffix == ".parquet"
                is_named = _squeeze(path.name).removesuffix(".parquet") == _squeeze(name)
                if is_named and not lacks_boxes and (not path.is_dir() or any(path.iterdir())):
                    return path
        caches = self.data_folder.glob(LEARN2LEARN_CACHES)
        return self.data_folder if any(path.name.startswith(f"{entry.name}-cache-") for path in caches) else None

    def _key(self, spec: Any) -> str | Path | int:
        return self._resolve(spec) if isinstance(spec, str | os.PathLike) else id(spec)

    @cached_property
    def _hinted(self) -> set[str | Path | int]:
        keys = {self._key(spec) for spec in self._named if not is_noise(spec)}
        own = {key for key in keys if key not in CATALOGUE}
        return own or {key for key in keys if not CATALOGUE[str(key)].embedded} or keys

    def _hints_for(self, key: str | Path | int) -> LayoutOptions:
        """A table that lies in one dataset is not for another, whose files may have the same names."""
        if not self._hints.given() or key not in self._hinted:
            return LayoutOptions()
        tables = [Path(name).expanduser().absolute() for name in self._hints.tables if Path(name).expanduser().exists()]
        holders = {root for root in self._hinted if isinstance(root, Path) for table in tables if root in table.parents}
        if holders and key not in holders:
            return replace(self._hints, labels=None)
        mine = [str(table) for table in tables if key in table.parents] if len(holders) > 1 else []
        return replace(self._hints, labels=tuple(mine)) if mine else self._hints

    def _read_with_hints(
        self, spec: Any, key: str | Path | int, hints: LayoutOptions
    ) -> tuple[Listing, dict[str, Any]]:
        """With the options that bore on it."""
        entry = CATALOGUE.get(key) if isinstance(key, str) else None
        try:
            if isinstance(key, int):
                listing, excluded = read_object(spec, hints), Exclusions(hints.exclude)
            else:
                tree = Tree(
                    self._path_of(entry) if entry else key if isinstance(key, Path) else hub.fetch(key), hints, entry
                )
                listing, excluded = self._read(entry, tree) if entry else read_path(tree), tree.excluded
            listing = validate(
                listing,
                hints,
                excluded,
                spec if isinstance(spec, str | os.PathLike) else type(spec).__name__,
                bool(entry),
            )
        except UnfitOptionError as error:
            if not hints.given(error.keyword) or (len(self._hinted) < 2 and not self._names):
                raise
            self._unfit.setdefault(error.keyword, error)
            return self._read_with_hints(spec, key, replace(hints, **{error.keyword: None}))
        used = {
            keyword: getattr(hints, keyword) for keyword in sorted({*listing.hints_used, *hints.given("image_kind")})
        }
        return listing, used | ({"exclude": tuple(sorted(excluded.used))} if excluded.used else {})

    def _resolve(self, spec: str | os.PathLike[str]) -> str | Path:
        """A catalogue name, a name on the hub, or else the absolute path of a folder or file."""
        if isinstance(spec, str) and spec.startswith(hub.PREFIX):
            return spec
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

    def _path_of(self, entry: Entry) -> Path:
        path = self._moved.get(entry.name) or self.locate(entry)
        if path is None:
            where = f"is not in {self.data_folder}" if self.data_folder else "needs a data folder"
            raise InputError(
                f"Dataset '{entry.name}' {where}. Point --data (or FSBENCH_DATA) at a folder that holds "
                f"{entry.name}.parquet or {entry.name}/, or see `fsbench data get {entry.name}`."
            )
        return path

    def _read(self, entry: Entry, tree: Tree) -> Listing:
        path = tree.file or tree.root
        # learn2learn leaves its caches among the other datasets.
        caches = sorted(one.name for one in path.glob(f"{entry.name}-cache-*.pkl")) if path == self.data_folder else []
        listing = read_arrays(tree, caches) if caches else read_path(tree)
        if feature_width(listing.images):
            raise InputError(f"{path} holds features, and {entry.name} names images. Give its path as the dataset.")
        is_named_for_it = _squeeze(path.name).removesuffix(".parquet") in map(_squeeze, (entry.name, entry.cropped_as))
        if entry.cropped and not (listing.is_cropped or is_named_for_it):
            raise InputError(
                f"{entry.name} is cropped to boxes, and {path} has none. Use the official archive, or put images "
                f"that are cropped already in {entry.name}/."
            )
        return replace(listing, layout="embedded data") if entry.embedded else listing


def _squeeze(name: str) -> str:
    return canonical(name).replace("-", "")
