"""The datasets and weights that a paper's table needs: which are at hand, and getting the others."""

import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.files import require_writable
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.download import ByHandError, Downloader
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.sources import size_text, sources_of
from fsbench.methods.api import registry
from fsbench.methods.backbones import hub
from fsbench.methods.backbones.loading import WITH_GELU
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.sources import PRESET_BACKBONES, RESNET_18, SUGGESTED, describe
from fsbench.papers.catalogue import WEIGHTS, Row, Suite
from fsbench.report.writing import RecordTable


@dataclass(frozen=True)
class Need:
    name: str
    megabytes: float | None
    get: Callable[[Downloader], Path | None]
    steps: Sequence[str] = ()  # if it takes a person
    note: str = ""
    files: Sequence[str] = ()  # as a mirror names them


def hub_backbone(row: Row, preset: str, settings: Mapping[str, Any]) -> str:
    """The one that the row takes where it is given none. Empty if it has no use for one."""
    spec = registry.find(row.method).variant(settings)
    traits = spec.traits(spec.settings(settings))
    usual = RESNET_18 if traits.adapts_backbone else PRESET_BACKBONES[preset][0] if traits.needs_backbone else ""
    return "" if row.weights or row.checkpoint else row.backbone or usual


def how_to_get(dataset: str) -> str:
    return (
        f"`fsbench data get {dataset}` {'downloads it' if sources_of(dataset)[0].is_automatic else 'prints the steps'}"
    )


def table_of(needs: Sequence[Need]) -> RecordTable:
    records = [
        {"missing": need.name, "size": size_text(need.megabytes), "how": "by hand" if need.steps else "download"}
        for need in needs
    ]
    return RecordTable(
        records,
        [f"{need.name}: {' '.join([need.note, *need.steps]).strip()}" for need in needs if need.note or need.steps],
    )


def download_size(needs: Sequence[Need]) -> str:
    return size_text(sum(need.megabytes or 0 for need in needs if not need.steps))


class Supplies:
    def __init__(self, loader: DatasetLoader) -> None:
        self._loader, self._folder = loader, loader.data_folder or Path("DATA")
        self._has_folder = bool(loader.data_folder and loader.data_folder.is_dir())

    def command(self, *arguments: str) -> str:
        return shlex.join(["fsbench", "data", "get", *arguments, "--data", str(self._folder)])

    def dataset(self, name: str) -> Path | None:
        return self._loader.locate(CATALOGUE[name]) if self._has_folder else None

    def weights(self, name: str) -> Path | None:
        return min((self._folder / "weights").glob(f"{name}.*"), default=None) if self._has_folder else None

    def has_backbone(self, name: str) -> bool:
        return hub.is_downloaded(f"timm/{name.removesuffix(WITH_GELU)}")

    def missing(self, suite: Suite, presets: Sequence[str], with_models: bool | None = None) -> list[Need]:
        """All that it lacks under any of the `presets`. By default the authors' trained models go with `paper`."""
        datasets, weights, backbones = [column.dataset for column in suite.columns], list[str](), list[str]()
        for row in suite.rows:
            datasets += [*row.train_on, row.fixed_from]
            weights += [row.weights, row.checkpoint, suite.weights_of(row) * ("paper" in presets)]
            weights += [suite.authors_model(row) * ("paper" in presets if with_models is None else with_models)]
            for preset in presets:
                if preset != "paper" or not suite.weights_of(row):
                    backbones.append(hub_backbone(row, preset, row.optional_settings(preset) | row.settings(preset)))
        # Several entries may read one download.
        by_source = {sources_of(name)[0].folder: name for name in filter(None, datasets) if not self.dataset(name)}
        return [
            *map(self.dataset_need, by_source.values()),
            *(self._weights_need(name) for name in dict.fromkeys(weights) if name and not self.weights(name)),
            *(_backbone_need(name) for name in dict.fromkeys(backbones) if name and not self.has_backbone(name)),
        ]

    def dataset_need(self, name: str) -> Need:
        first, *_ = sources = sources_of(name)
        places = {"folder": shlex.quote(str(self._folder / first.folder)), "data": shlex.quote(str(self._folder))}
        steps = [step.format(**places) for step in first.steps]
        files = [download.file_name for download in first.downloads]
        return Need(name, first.megabytes, lambda downloader: downloader.dataset(sources), steps, first.note, files)

    def _weights_need(self, name: str) -> Need:
        weights, target = WEIGHTS[name], self._folder / "weights" / f"{name}.pth"
        note = "The authors' trained model, which --authors-checkpoints scores." * bool(weights.model_of)
        name, download = f"weights/{target.name}", weights.download
        return Need(name, weights.megabytes, lambda by: by.file(download, target), (), note, [download.file_name])

    def get(
        self, needs: Sequence[Need], mirror: str | None, *, verifies: bool, are_all_required: bool
    ) -> Iterator[Path]:
        """One failure stops nothing else. What takes a person is a failure only if all are required."""
        if not needs:
            return logger.info("Nothing is missing.")
        if mirror or not all(need.steps for need in needs):
            if self._loader.data_folder is None:
                raise InputError("Name a folder for the data with --data DIR, or set FSBENCH_DATA.")
            require_writable(self._folder, "--data")
            self._folder.mkdir(parents=True, exist_ok=True)
            free = size_text(shutil.disk_usage(self._folder).free / 1e6)
            notes = [f"{need.name}: {need.note}" for need in needs if need.note]
            notes += [f"{need.name}, from the mirror: {some(need.files)}." for need in needs if mirror and need.files]
            notes.append(f"About {download_size(needs)} to download, and as much again to unpack it. {free} are free.")
            logger.info(RecordTable(table_of(needs).records, notes).render("text"))
        downloader, failures = Downloader(self._folder, mirror, verifies), list[str]()
        for need in needs:
            try:
                yield from filter(None, [need.get(downloader)])
            except InputError as error:
                if isinstance(error, ByHandError) and not are_all_required:
                    logger.warning(str(error))
                else:
                    failures.append(str(error) if len(needs) == 1 else f"{need.name}: {error}")
        if failures:
            raise InputError("\n".join(failures))
        return None


def _backbone_need(name: str) -> Need:
    megabytes = next(one.megabytes for one in SUGGESTED if one.name == name.removesuffix(WITH_GELU))
    return Need(name, megabytes, lambda downloader: describe(Choice(name)).weights)
