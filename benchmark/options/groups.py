"""The options of a run in four groups: data, episodes, model and execution. A field's name is its keyword."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsbench.core.cache import decoded_limit
from fsbench.core.device import FULL_PRECISION, PRECISIONS, chosen_precision, default_precision
from fsbench.core.errors import InputError, no_effect
from fsbench.datasets.class_split import ClassSplit
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.episode_file import EpisodeFile
from fsbench.datasets.loading import Library
from fsbench.datasets.readers.hints import Hints
from fsbench.datasets.readers.walking import DEEPEST_FOLDER
from fsbench.datasets.resizing import PREPROCESSING
from fsbench.datasets.samplers import SAMPLERS, FixedSampler, MetaDatasetSampler, Sampler
from fsbench.datasets.samplers.fixed import DEFAULT_SHOTS
from fsbench.methods.api.settings import PRESETS
from fsbench.methods.backbones.choice import Choice
from fsbench.options.execution import SLURM, ExecutionOptions
from fsbench.options.fields import (
    Option,
    assignments,
    flag,
    items,
    one_of,
    option,
    path,
    several,
    shares,
    split_name,
    switch,
    tables,
    text,
    value_range,
    whole_number,
)
from fsbench.results.predictions import MOST_EPISODES
from fsbench.results.record import AZS_1, AZS_2, PROTOCOLS, STANDARD

DEFAULT_PRESET = "quick"
_DEFAULT_EPISODES = 500
_DEFAULT_FIXED_SIZE = 25
_LARGEST_FIXED_SET = 10_000
_LARGEST_SIDE = 2048

_count, _seed = whole_number(1), whole_number(0)
_protocol = one_of("protocol", PROTOCOLS, {"azs-i": AZS_1, "azs-ii": AZS_2})


@dataclass(frozen=True)
class DataOptions:
    data: Path | None = option(path, "DIR", "Where catalogue datasets are.", otherwise="$FSBENCH_DATA")
    class_split: tuple[float, ...] | None = option(
        shares, "T,V,T", "Divide a folder's classes into train, val and test, as in 60,20,20."
    )
    class_split_seed: int = option(_seed, "S", "Chooses that division.", default=0)
    skip_unreadable: bool = switch("Go on without broken and missing files.")
    labels: tuple[str, ...] | None = option(
        tables, "FILE,FILE", "The tables of your images' classes, or `none` to ignore any."
    )
    image_column: str | None = option(text, "NAME", "The column of the images, where that is unclear.")
    label_column: str | None = option(text, "NAME", "Likewise of the classes; or several one-hot columns.")
    class_depth: int | None = option(
        whole_number(0, DEEPEST_FOLDER), "N", "How deep the class folders lie; 0 for unlabelled images."
    )
    pixel_range: PixelRange | None = option(
        value_range, "LOW,HIGH", "Black and white in 16-bit and float images.", otherwise="found from the data"
    )

    @property
    def hints(self) -> Hints:
        return Hints(**{field.name: getattr(self, field.name) for field in fields(Hints)})


@dataclass(frozen=True)
class EpisodeOptions:
    dataset: tuple[Any, ...] = option(
        items, "A,B", "Catalogue names, paths, or hf:OWNER/NAME.", default="glyphs,digits", repeatable=True
    )
    split: str = option(split_name, "NAME", "train, val or test.", default="test")
    ways: int | None = option(whole_number(2), "N", "Classes in an episode.", otherwise=FixedSampler.ways)
    shots: tuple[int, ...] = option(
        several(_count), "K,K", "Support images a class.", otherwise=",".join(map(str, DEFAULT_SHOTS)), repeatable=True
    )
    queries: int | None = option(
        _count, "N", "Queries a class; under dirichlet, on average.", otherwise=FixedSampler.queries
    )
    episodes: int | None = option(
        whole_number(1, MOST_EPISODES, "episodes"), "N", "Episodes a cell.", otherwise=_DEFAULT_EPISODES
    )
    episodes_from: Path | None = option(path, "FILE", "Score the episodes in this CSV file.")
    episode_seed: int = option(_seed, "S", "Chooses the episodes.", default=0)
    sampler: str = option(
        one_of("sampler", SAMPLERS),
        "NAME",
        f"How episodes are drawn: {', '.join(SAMPLERS)}.",
        default=FixedSampler.name,
    )
    max_ways: int | None = option(
        _count, "N", "The meta-dataset sampler's most ways.", otherwise=MetaDatasetSampler.max_ways
    )
    max_support: int | None = option(_count, "N", "Its most support images.", otherwise=MetaDatasetSampler.max_support)
    max_queries: int | None = option(_count, "N", "Its most queries a class.", otherwise=MetaDatasetSampler.max_queries)
    protocol: tuple[str, ...] = option(
        several(_protocol), "A,B", "standard, azs-1 or azs-2.", otherwise=STANDARD, repeatable=True
    )
    fixed_from: tuple[Any, ...] = option(
        items,
        "DATASET|noise",
        "The source of azs-2's fixed set.",
        otherwise="the first training dataset",
        repeatable=True,
    )
    fixed_size: int | None = option(
        whole_number(1, _LARGEST_FIXED_SET, "images"), "N", "Images in a fixed set.", otherwise=_DEFAULT_FIXED_SIZE
    )
    fixed_seeds: tuple[int, ...] = option(
        several(_seed), "S,S", "A fixed set is drawn for each.", otherwise=0, repeatable=True
    )

    @cached_property
    def episode_file(self) -> EpisodeFile | None:
        return EpisodeFile.read(self.episodes_from) if self.episodes_from else None

    @property
    def samplers(self) -> list[Sampler]:
        """None where an episode file takes their place."""
        kind = SAMPLERS[self.sampler]
        return [] if self.episodes_from else kind.from_options(seed=self.episode_seed, **self._given_to(kind))

    @property
    def model_ways(self) -> int:
        """The ways that models are built for."""
        return max(self.episode_file.ways) if self.episode_file else self.samplers[0].shape.ways or FixedSampler.ways

    @property
    def count(self) -> int:
        return self.episodes or _DEFAULT_EPISODES

    @property
    def fixed_draws(self) -> list[tuple[int, int]]:
        """The size and the seed of each fixed set."""
        return [(self.fixed_size or _DEFAULT_FIXED_SIZE, seed) for seed in self.fixed_seeds or (0,)]

    def check(self) -> None:
        if self.episodes_from and len(self.dataset) > 1:
            raise InputError("--episodes-from needs the one --dataset that its images are in.")

    def require_effect(self) -> None:
        given = self._given_to(*SAMPLERS.values())
        if self.episode_file:
            given |= {"episodes": self.episodes} if self.episodes else {}
            held, where = self.episode_file.shape, "on an episode file that says otherwise"
            unused = [key for key, value in given.items() if {*(value if key == "shots" else [value])} != held.get(key)]
        else:
            unused, where = (
                [key for key in given if key not in vars(self.samplers[0])],
                f"on the {self.sampler} sampler",
            )
        if unused:
            raise no_effect(flag(unused[0]), where)

    def _given_to(self, *samplers: type[Sampler]) -> dict[str, Any]:
        keys = [field.name for sampler in samplers for field in fields(sampler)]
        return {key: getattr(self, key) for key in keys if getattr(self, key, None)}


@dataclass(frozen=True)
class ModelOptions:
    method: tuple[Any, ...] = option(items, "A,B", "Names, `all`, or file.py:Class.", repeatable=True)
    seeds: tuple[int, ...] = option(
        several(_seed), "S,S", "Training runs, all scored on the same episodes.", otherwise=0, repeatable=True
    )
    train_on: tuple[Any, ...] = option(
        items, "A,B", "Training data.", otherwise="the first dataset's train classes", repeatable=True
    )
    preset: str | None = option(
        one_of("preset", PRESETS), "NAME", "smoke, quick, small or paper.", otherwise=DEFAULT_PRESET
    )
    backbone: Any = option(
        lambda named, flag: os.fspath(named) if isinstance(named, os.PathLike) else named,
        "NAME|FILE",
        "The frozen extractor; see `fsbench list backbones`.",
    )
    weights_key: str | None = option(text, "KEY", "Which network, where a --backbone or --checkpoint file has several.")
    preprocess: str | None = option(
        one_of("preprocessing", PREPROCESSING),
        "NAME",
        "squash, or native for the weights' own resize and crop.",
        otherwise="the source's",
    )
    image_size: int | None = option(
        whole_number(1, _LARGEST_SIDE, "pixels"), "N", "The side of the square that images are resized to."
    )
    precision: str | None = option(
        one_of("precision", PRECISIONS),
        "NAME",
        "float32, or bfloat16 in the large networks.",
        otherwise="$FSBENCH_PRECISION, or bfloat16 on a GPU that has it",
    )
    checkpoint: Path | None = option(path, "FILE", "Use these weights and train nothing.")
    set: Mapping[str, Any] = option(
        assignments, "KEY=VALUE", "Change a setting; METHOD.KEY changes it for one method.", repeatable=True
    )
    no_control: bool = switch("Do not add SimpleShot beside frozen-backbone methods.")
    backbone_trained_on: tuple[Any, ...] = option(
        items, "A,B", "Declare your backbone's training data: names, paths or `nothing`.", repeatable=True
    )
    checkpoint_trained_on: tuple[Any, ...] = option(
        items, "A,B", "Likewise for a checkpoint from other code.", repeatable=True
    )

    @property
    def backbone_choice(self) -> Choice:
        return Choice(self.backbone, self.preprocess, self.weights_key)


_GROUPS: tuple[Any, ...] = (DataOptions, EpisodeOptions, ModelOptions, ExecutionOptions)
OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for group in _GROUPS for field in fields(group)}


@dataclass(frozen=True)
class Options:
    data: DataOptions
    episodes: EpisodeOptions
    model: ModelOptions
    execution: ExecutionOptions
    tunes: bool = False  # if so, the val split stands for the classes on which each dataset's settings are chosen
    is_part: bool = False  # of a larger command, whose other parts may be what an option is for

    @classmethod
    def parse(cls, **given: Any) -> Self:
        chosen_precision(), decoded_limit()  # a misspelt variable is refused now
        if unknown := given.keys() - OPTIONS.keys():
            raise TypeError(f"There is no option '{min(unknown)}'.")
        values = {keyword: declared.parse(given.get(keyword), keyword) for keyword, declared in OPTIONS.items()}
        options = cls(*(group(**_share_of(group, values)) for group in _GROUPS))
        options.episodes.check()
        if not (options.execution.is_serial or isinstance(options.model.backbone, str | None)):
            raise InputError("A module cannot be the backbone of other processes. Leave out `jobs` and `launcher`.")
        return options

    def with_precision(self) -> Self:
        """With the default spelled out, so that other processes and machines name the same results."""
        device, asked = self.execution.device, self.model.precision or chosen_precision()
        has_no_gpu = self.execution.launcher == SLURM and device == "auto"  # none is asked of Slurm then
        return self.changed(precision=asked or (FULL_PRECISION if has_no_gpu else default_precision(device)))

    def library(self) -> Library:
        data = self.data
        return Library(
            data.data,
            class_split=ClassSplit(data.class_split, data.class_split_seed) if data.class_split else None,
            skip_unreadable=data.skip_unreadable,
            hints=data.hints,
            named=(*self.episodes.dataset, *self.model.train_on, *self.episodes.fixed_from),
        )

    def changed(self, **values: Any) -> Self:
        """`values` are by keyword, and parsed already."""
        groups = {name: group for name, group in vars(self).items() if isinstance(group, _GROUPS)}
        shares = {name: share for name, group in groups.items() if (share := _share_of(group, values))}
        return replace(self, **{name: replace(groups[name], **share) for name, share in shares.items()})


def keywords_of(group: Any) -> dict[str, Any]:
    return {field.name: getattr(group, field.name) for field in fields(group)}


def _share_of(group: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(group) if field.name in values}
