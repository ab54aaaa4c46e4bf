"""Finding a stored result's data and weights again by their content, wherever under `--data` they have moved."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any

from fsbench.config import STANDARD, EpisodeConfig, ModelConfig
from fsbench.core.cache import file_digest
from fsbench.core.errors import InputError
from fsbench.core.log import log_level, logger
from fsbench.core.names import squeezed
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.dataset import PYTHON_OBJECT, DatasetSource
from fsbench.datasets.fixed_set import is_noise
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.readers.files import is_image
from fsbench.methods.api.backbone import Normalisation
from fsbench.methods.backbones import files
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.recorded import find_again
from fsbench.options import DEFAULT_PRESET
from fsbench.plan.episodes import EpisodeOpener
from fsbench.plan.training_data import TrainingData
from fsbench.storage import upgrade
from fsbench.storage.results import Result
from fsbench.storage.side_files import read_names

_DEEPEST, _MOST_PATHS, _MOST_COMBINATIONS = 5, 20_000, 500
_WEIGHT_SUFFIXES = (".npz", ".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
_MOST_FOLDERS_IN_ONE = 50  # more are a dataset's classes, and hold no dataset


class Finder:
    """A path that still holds the same content is kept. So is one that is there, if nothing else has that content."""

    def __init__(self, loader: DatasetLoader) -> None:
        self._loader, self.opener = loader, EpisodeOpener(loader)

    def episodes(self, result: Result) -> EpisodeConfig:
        """Its record, with sources that give its fingerprint. Without those, it raises or is as it was."""
        test, names = result.test, read_names(result)
        fixed = (one if is_noise(one.location) else self._by_name(one, result) for one in test.sources.fixed_from)
        test = replace(test, sources=replace(test.sources, fixed_from=tuple(fixed)))
        plain = replace(test, protocol=STANDARD, fixed_from="", fixed_seed=None)

        def fits(candidate: EpisodeConfig) -> bool:
            sources = replace(candidate.sources, protocols=(STANDARD,))
            found = self.opener.open(replace(plain, split=candidate.split, sources=sources))
            return found.config.fingerprint == test.fingerprint

        def candidates() -> Iterator[EpisodeConfig]:
            listed = test.sources.episode_file
            for source in self._places(test.sources.dataset, names.images[0] if names else ""):
                for reading, split in upgrade.possible_readings(source.reading, test.split):
                    for file in self._files(listed) if listed else [None]:
                        sources = replace(test.sources, dataset=replace(source, reading=reading), episode_file=file)
                        yield replace(test, split=split, sources=sources)

        if found := _first(fits, candidates()):
            _report(test.sources.dataset.location, found.sources.dataset.location)
            return found
        self._require(test.sources.dataset, result)
        return test

    def model(self, result: Result) -> ModelConfig:
        model, sources = result.model, result.model.sources

        def trains_alike(datasets: tuple[DatasetSource, ...]) -> bool:
            opened = list(map(self._loader.open, datasets))
            return TrainingData.choose(opened, opened[0]).digest == model.train_digest

        def embeds_alike(named: str) -> bool:
            told = Normalisation(model.pixel_mean, model.pixel_std) if model.pixel_mean else None
            choice = Choice(named, model.preprocess, model.weights_key or None, told)
            found = find_again(choice, model.preset or DEFAULT_PRESET, model.image_size, model.backbone_digest)
            return found.features_key == model.backbone_digest

        if model.train_digest and not _first(trains_alike, iter([sources.train_on])):
            combinations = product(*(list(self._places(source, "")) for source in sources.train_on))
            if found := _first(trains_alike, islice(combinations, _MOST_COMBINATIONS)):
                sources = replace(sources, train_on=found)
        sources = replace(sources, train_on=tuple(self._by_name(source, result) for source in sources.train_on))
        if sources.checkpoint:
            same = _first(
                lambda path: file_digest(Path(path)) == model.checkpoint_digest, self._files(sources.checkpoint)
            )
            sources = replace(
                sources, checkpoint=same or next(self._files(sources.checkpoint, by_name=True), sources.checkpoint)
            )
        architecture, path = files.parts(sources.backbone or "")
        if path.suffix in _WEIGHT_SUFFIXES and not path.exists() and model.backbone == path.name:
            spelled = (f"{architecture}:{file}" if architecture else file for file in self._files(str(path)))
            if (named := _first(embeds_alike, spelled)) is None:
                raise InputError(f"{result.file} needs the backbone {path}, and no file under --data has its content.")
            sources = replace(sources, backbone=named)
        return replace(model, sources=sources)

    def _by_name(self, source: DatasetSource, result: Result) -> DatasetSource:
        """Where no hash has found it. The new result's hashes then show whether it is the same."""
        alike = (one for one in self._places(source, "") if Path(one.location).name == Path(source.location).name)
        found = _first(lambda one: bool(self._loader.open(one)), alike) or source
        self._require(found, result)
        return found

    def _require(self, source: DatasetSource, result: Result) -> None:
        try:
            self._loader.open(source)
        except InputError as error:
            data = self._loader.data_folder
            remedy = (
                f"Nothing under {data} has its content."
                if data
                else "If it has moved, name a folder that holds it with --data."
            )
            raise InputError(
                f"{result.file} needs the dataset {source.name}. {remedy} Where it was: {error}"
            ) from error

    def _places(self, source: DatasetSource, image: str) -> Iterator[DatasetSource]:
        """The likeliest first. To open one reads all its files, so it must hold the dataset's `image`, if known."""
        yield source
        if source.location == PYTHON_OBJECT:
            return
        old = Path(f"{source.name}.parquet" if source.name in CATALOGUE else source.location)
        for path in sorted(self._paths, key=lambda path: squeezed(path.stem) != squeezed(old.stem)):
            is_alike = path.suffix == old.suffix if path.is_file() else not is_image(image) or (path / image).exists()
            if is_alike and (
                image or squeezed(path.stem) == squeezed(old.stem) or path.parent == self._loader.data_folder
            ):
                moved = {key: self._beside(value, old, path) for key, value in source.reading.items()}
                yield replace(source, location=str(path), reading=moved)

    def _beside(self, value: Any, old: Path, new: Path) -> Any:
        """A table that lay in the dataset has moved with it."""
        if isinstance(value, list | tuple):
            return tuple(self._beside(one, old, new) for one in value)
        if not isinstance(value, str) or not Path(value).suffix or Path(value).exists():
            return value
        return (
            str(new / Path(value).relative_to(old))
            if Path(value).is_relative_to(old)
            else next(self._files(value, by_name=True), value)
        )

    def _files(self, named: str, by_name: bool = False) -> Iterator[str]:
        """Itself if it is there, then those of its name, and then those of its kind."""
        old = Path(named).expanduser()
        yield from [named] if old.exists() else []
        for path in sorted(self._paths, key=lambda path: path.name != old.name):
            if path.is_file() and (path.name == old.name if by_name else path.suffix == old.suffix):
                yield str(path)

    @cached_property
    def _paths(self) -> list[Path]:
        """The data folder and what it holds, but for images, the shallowest first."""
        found = level = [self._loader.data_folder] if self._loader.data_folder else []
        for _ in range(_DEEPEST):
            inside = [
                [one for one in sorted(path.glob("[!.]*")) if not is_image(one.name)] for path in level if path.is_dir()
            ]
            found = [*found, *(path for paths in inside for path in paths)]
            level = [
                path for paths in inside if len(paths) <= _MOST_FOLDERS_IN_ONE or len(inside) == 1 for path in paths
            ]
        return found[:_MOST_PATHS]


def _first(fits: Callable[[Any], bool], candidates: Iterator[Any]) -> Any:
    with log_level(logging.ERROR):
        for candidate in candidates:
            with suppress(InputError):
                if fits(candidate):
                    return candidate
    return None


def _report(old: str, new: str) -> None:
    if old != new:
        logger.info(f"Found the content of {old} in {new}.")
