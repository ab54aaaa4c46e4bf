"""The papers' tables: their rows and columns, their published figures, and the weights that they use."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fsbench.core.names import choose
from fsbench.datasets.sources import Download

# Smaller data that `--stand-ins` lets take a dataset's place.
STAND_INS = {"imagenet-964": "imagenet-pool", "imagenet-md": "tiny-imagenet", "aircraft-md": "aircraft"}


@dataclass(frozen=True)
class Weights:
    """A file that the papers' authors publish or use. It is kept in the data folder, as weights/NAME.pth."""

    trained_on: str
    megabytes: int  # roughly
    download: Download
    preprocess: str = ""  # as a paper's backbone
    stand_in_set: dict[str, Any] = field(default_factory=dict)  # what its rows must set on the presets' backbone
    model_of: str = ""  # the method, if it is a whole trained model


_BOLTS = "https://pl-bolts-weights.s3.us-east-2.amazonaws.com"
_CAMELU = "https://1drv.ms/u/c/9f13dc7f5f014c7b"
WEIGHTS = {
    "resnet50-imagenet-964": Weights(
        "imagenet-964",
        102,
        Download(
            (f"{_CAMELU}/EYXb6ievANpFl7VpatW1EioBCxidDoCh-er9dIcnPHtphQ?e=btu7SM&download=1",), name="resnet50.pth"
        ),
        "squash",
    ),
    "camelu-imagenet-964": Weights(
        "imagenet-964",
        1230,
        Download(
            (f"{_CAMELU}/EW61j3qxgNRIvGT8if-p2OwBaxHyz35clSAod5KBwNZpKQ?e=Z5LkfG&download=1",), name="best_model.pth"
        ),
        model_of="camelu",
    ),
    "resnet50-simclr": Weights(
        "imagenet-1k", 110, Download((f"{_BOLTS}/simclr/bolts_simclr_imagenet/simclr_imagenet.ckpt",)), "squash"
    ),
    "resnet50-swav": Weights(
        "imagenet-1k", 110, Download((f"{_BOLTS}/swav/swav_imagenet/swav_imagenet.pth.tar",)), "squash"
    ),
    "resnet18-cnaps": Weights(
        "imagenet-md",
        45,
        Download(("https://github.com/cambridge-mlg/cnaps/raw/master/models/pretrained_resnet.pt.tar",)),
        stand_in_set={"stem": "imagenet"},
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
    backbones: dict[str, str]  # among WEIGHTS, by method, for the rows that name none


PAPERS = {
    "camelu": Paper(
        "Vettoruzzo et al., Unsupervised Meta-Learning via In-Context Learning (2025)",
        "fixed",
        500,
        3,
        "full-size images, three training runs, and for CAMeLU and CAML a ResNet-50 trained on ImageNet-964, at 224 px",
        224,
        {"camelu": "resnet50-imagenet-964", "caml": "resnet50-imagenet-964", "meta-gmvae": "resnet50-simclr"},
    ),
    "cmf": Paper(
        "Li, Wang and Ye, Canonical Mean Filter for Almost Zero-Shot Multi-Task Classification",
        "meta-dataset",
        600,
        1,
        "Meta-Dataset's full-size episodes (its 'one-shot'), 110,000 training tasks and CNAPs' own ResNet-18 at 84 px",
        84,
        {"cnaps": "resnet18-cnaps", "cnap-cmf": "resnet18-cnaps"},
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

    def weights_of(self, row: Row) -> str:
        """The backbone that the row has in the paper, if that is among WEIGHTS."""
        return row.weights or ("" if row.backbone else self.source.backbones.get(row.method, ""))

    def authors_model(self, row: Row) -> str:
        """The published checkpoint that is this row's model, if there is one."""
        is_plain = not (self.analysis or row.set) and self.weights_of(row) == self.source.backbones.get(row.method)
        models: dict[object, str] = {(one.model_of, (one.trained_on,)): name for name, one in WEIGHTS.items()}
        return models.get((row.method, row.train_on), "") if is_plain else ""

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
