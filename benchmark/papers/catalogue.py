"""Reading the suites."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fsbench.core.names import choose

# Smaller data that `--stand-ins` lets take a dataset's place.
STAND_INS = {"imagenet-964": "imagenet-pool", "imagenet-md": "tiny-imagenet", "aircraft-md": "aircraft"}


@dataclass(frozen=True)
class Weights:
    """A file that fsbench cannot download. It is looked for in the data folder, under `weights/`."""

    trained_on: str
    how_to_get: str


WEIGHTS = {
    "resnet50-imagenet-964": Weights(
        "imagenet-964",
        "Train it: fsbench train --method supervised --preset paper --set network=resnet50 --train-on imagenet-964",
    ),
    "resnet50-simclr": Weights(
        "imagenet-1k", "The paper uses PyTorch Lightning Bolts' SimCLR; save its encoder's state dict"
    ),
    "resnet50-swav": Weights(
        "imagenet-1k", "The paper uses PyTorch Lightning Bolts' SwAV; save its encoder's state dict"
    ),
}


@dataclass(frozen=True)
class Paper:
    citation: str
    sampler: str
    episodes: int
    seeds: int
    conditions: str
    image_size: int  # at which its named extractors ran


PAPERS = {
    "camelu": Paper(
        "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (2025)",
        "fixed",
        500,
        3,
        "full-size images, three training runs, and for CAMeLU and CAML a ResNet-50 trained on ImageNet-964, at 224 px",
        224,
    ),
    "cmf": Paper(
        "Li, Wang and Ye, Canonical Mean Filter for Almost Zero-Shot Multi-Task Classification",
        "meta-dataset",
        600,
        1,
        "Meta-Dataset's full-size episodes (its 'one-shot'), 110,000 training tasks and CNAPs' own ResNet-18 at 84 px",
        84,
    ),
}


@dataclass(frozen=True)
class Column:
    heading: str
    dataset: str = ""
    shots: int | None = None
    key: str = ""  # which figure of an analysis


@dataclass(frozen=True)
class Row:
    """One model. With neither `train_on` nor `checkpoint`, it is trained on each column's own dataset."""

    label: str
    method: str
    group: str = ""
    train_on: tuple[str, ...] = ()
    set: dict[str, Any] = field(default_factory=dict)
    paper_set: dict[str, Any] = field(default_factory=dict)  # further settings, under the `paper` preset alone
    # `reproduce` adds the next two, but a stored result without them fills the row too.
    as_paper: dict[str, Any] = field(default_factory=dict)  # the paper's form, if a stored result may lack it
    scaled_down: dict[str, dict[str, Any]] = field(default_factory=dict)  # departures by preset; "cpu" is for all three
    backbone: str = ""  # a hub name
    weights: str = ""  # a backbone among WEIGHTS
    checkpoint: str = ""  # a whole model among WEIGHTS
    preprocess: str = ""  # of its `backbone` or its `weights`
    protocol: str = "standard"
    fixed_from: str = ""
    published: tuple[int | float, ...] = ()  # by column; NaN where the paper has no usable figure
    deviations: tuple[float, ...] = ()
    leaked: tuple[int, ...] = ()  # the columns that the paper marks

    @property
    def name(self) -> str:
        return f"{self.label} [{self.group}]" if self.group else self.label

    def training(self, column: Column) -> tuple[str, ...]:
        return self.train_on or (() if self.checkpoint else (column.dataset,))

    def settings(self, preset: str) -> dict[str, Any]:
        return self.set | (self.paper_set if preset == "paper" else {})

    def scaled_settings(self, preset: str) -> dict[str, Any]:
        return {} if preset == "paper" else self.scaled_down.get("cpu", {}) | self.scaled_down.get(preset, {})

    def optional_settings(self, preset: str) -> dict[str, Any]:
        return self.as_paper | self.scaled_settings(preset)


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    paper: str
    columns: tuple[Column, ...]
    rows: tuple[Row, ...]
    aliases: tuple[str, ...] = ()
    analysis: str = ""  # what fills it, if not accuracies on episodes
    transposed: bool = False  # whether the paper prints the models across
    notes: tuple[str, ...] = ()

    @property
    def source(self) -> Paper:
        return PAPERS[self.paper]

    @property
    def places(self) -> list[tuple[int, int]]:
        return [(row, column) for row in range(len(self.rows)) for column in range(len(self.columns))]


@cache
def all_suites() -> list[Suite]:
    paths = sorted(
        Path(__file__).with_name("tables").glob("*.toml"),
        key=lambda path: (path.stem.partition("-")[0], len(path.stem), path.stem),
    )
    documents = [{"name": path.stem, **tomllib.loads(path.read_text(encoding="utf-8"))} for path in paths]
    return TypeAdapter(list[Suite]).validate_python(documents)


def find_suite(name: str) -> Suite:
    by_name = {spelling: suite for suite in all_suites() for spelling in (suite.name, *suite.aliases)}
    return by_name[choose("paper table", name.replace(".", ""), by_name)]
