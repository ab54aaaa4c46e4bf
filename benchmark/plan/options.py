"""The options of a run, checked and in one form, from the command line or from Python."""

import math
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fsbench.core.device import check_device_name, chosen_precision
from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import canonical, choose
from fsbench.datasets.class_split import ClassSplit
from fsbench.datasets.episode_file import EpisodeFile
from fsbench.datasets.loading import Library
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, SPLITS
from fsbench.datasets.sampler import FixedSampler, MetaDatasetSampler
from fsbench.methods.settings import PRESETS
from fsbench.plan.launching import LAUNCHERS, LOCAL, Launch
from fsbench.results.record import AZS_1, AZS_2, PROTOCOLS

DEFAULT_DATASETS = "glyphs,digits"
_DEFAULT_EPISODES = 500
_DEFAULT_FIXED_SIZE = 25
_DEFAULT_SHAPE: dict[str, Any] = {"ways": 5, "shots": (1, 5), "queries": 5}
_PAPER_SPELLINGS = {"azs-i": AZS_1, "azs-ii": AZS_2}
_LARGEST_SEED = 2**63 - 1


@dataclass(frozen=True)
class Options:
    methods: tuple[Any, ...]
    datasets: tuple[Any, ...]
    split: str
    ways: int
    samplers: tuple[FixedSampler | MetaDatasetSampler, ...]
    episodes: int
    episode_file: EpisodeFile | None  # it replaces the samplers
    seeds: tuple[int, ...] | None
    protocols: tuple[str, ...] | None
    fixed_from: tuple[Any, ...]
    fixed_size: int
    fixed_seeds: tuple[int, ...]
    chooses_fixed_sets: bool  # whether any of the three above was given
    train_on: tuple[Any, ...]
    preset: str | None
    backbone: str | None
    image_size: int | None
    checkpoint: Path | None
    settings: Mapping[str, Any]
    control: bool
    backbone_trained_on: tuple[Any, ...]
    checkpoint_trained_on: tuple[Any, ...]
    data: Path | None
    class_split: ClassSplit | None
    skip_unreadable: bool
    results: Path
    device: str
    launch: Launch

    @classmethod
    def parse(
        cls,
        *,
        method: Any,
        dataset: Any = DEFAULT_DATASETS,
        split: str = "test",
        ways: Any = None,
        shots: Any = None,
        queries: Any = None,
        episodes: Any = None,
        episodes_from: Any = None,
        seeds: Any = None,
        episode_seed: Any = 0,
        sampler: str = "fixed",
        max_ways: Any = None,
        max_support: Any = None,
        max_queries: Any = None,
        protocol: Any = None,
        fixed_from: Any = None,
        fixed_size: Any = None,
        fixed_seeds: Any = None,
        train_on: Any = None,
        preset: str | None = None,
        backbone: Any = None,
        image_size: Any = None,
        checkpoint: Any = None,
        set: Any = None,
        no_control: bool = False,
        backbone_trained_on: Any = None,
        checkpoint_trained_on: Any = None,
        data: Any = None,
        class_split: Any = None,
        class_split_seed: Any = 0,
        skip_unreadable: bool = False,
        results: Any = "results",
        device: Any = "auto",
        jobs: Any = None,
        launcher: str = LOCAL,
        slurm: Any = None,
    ) -> Self:
        chosen_precision()  # a misspelling is refused now
        shape = {"ways": ways, "shots": shots, "queries": queries}
        limits = {"max_ways": max_ways, "max_support": max_support, "max_queries": max_queries}
        samplers = _samplers(sampler, shape, limits, _whole_number(episode_seed, "--episode-seed", 0))
        datasets, episode_file = items(dataset, "--dataset"), None
        ways = samplers[0].ways if isinstance(samplers[0], FixedSampler) else _DEFAULT_SHAPE["ways"]
        if episodes_from is not None:
            if len(datasets) > 1:
                raise InputError("--episodes-from needs the one --dataset that its images are in.")
            ignored = [key for key, value in (shape | limits | {"episodes": episodes}).items() if value is not None]
            if ignored:
                logger.warning(f"The episode file overrides {', '.join(map(_flag, ignored))}.")
            episode_file, samplers = EpisodeFile.read(Path(episodes_from).expanduser()), ()
            ways = max(episode_file.ways)
        return cls(
            methods=_any_items(method, "--method"),
            datasets=datasets,
            split=SPLIT_SPELLINGS.get(split.strip().lower()) or choose("split", split, SPLITS),
            ways=ways,
            samplers=samplers,
            episodes=_whole_number(_DEFAULT_EPISODES if episodes is None else episodes, "--episodes", 1),
            episode_file=episode_file,
            seeds=None if seeds is None else _whole_numbers(seeds, "--seeds", 0),
            protocols=None if protocol is None else tuple(dict.fromkeys(map(_protocol, items(protocol, "--protocol")))),
            fixed_from=_any_items(fixed_from, "--fixed-from"),
            fixed_size=_DEFAULT_FIXED_SIZE if fixed_size is None else _whole_number(fixed_size, "--fixed-size", 1),
            fixed_seeds=(0,) if fixed_seeds is None else _whole_numbers(fixed_seeds, "--fixed-seeds", 0),
            chooses_fixed_sets=any(given is not None for given in (fixed_from, fixed_size, fixed_seeds)),
            train_on=_any_items(train_on, "--train-on"),
            preset=None if preset is None else choose("preset", preset, PRESETS),
            backbone=None if backbone is None else os.fspath(backbone),
            image_size=None if image_size is None else _whole_number(image_size, "--image-size", 1),
            checkpoint=None if checkpoint is None else Path(checkpoint).expanduser(),
            settings=_assignments(set, "--set"),
            control=not no_control,
            backbone_trained_on=_any_items(backbone_trained_on, "--backbone-trained-on"),
            checkpoint_trained_on=_any_items(checkpoint_trained_on, "--checkpoint-trained-on"),
            data=None if data is None else Path(data),
            class_split=None if class_split is None else _class_split(class_split, class_split_seed),
            skip_unreadable=bool(skip_unreadable),
            results=Path(results).expanduser(),
            device=check_device_name(str(device)),
            launch=Launch(
                choose("launcher", launcher, LAUNCHERS),
                None if jobs is None else _whole_number(jobs, "--jobs", 1),
                {canonical(key).lstrip("-"): str(value) for key, value in _assignments(slurm, "--slurm").items()},
            ),
        )

    def library(self) -> Library:
        return Library(self.data, class_split=self.class_split, skip_unreadable=self.skip_unreadable)


def items(value: Any, option: str) -> tuple[Any, ...]:
    """One value, a list of them, or text with commas. An existing path keeps its commas."""
    found: list[Any] = []
    for item in value if isinstance(value, list | tuple | range) else [value]:
        if isinstance(item, str) and not os.path.exists(item):  # noqa: PTH110 (Path raises on a long list)
            found += [part.strip() for part in item.split(",") if part.strip()]
        else:
            found.append(item)
    if not found:
        raise InputError(f"{option} is empty.")
    return tuple(found)


def _any_items(value: Any, option: str) -> tuple[Any, ...]:
    return () if value is None else items(value, option)


def _class_split(given: Any, seed: Any) -> ClassSplit:
    parts = re.split(r"[,/:]", given.replace("%", "")) if isinstance(given, str) else given
    try:
        shares = tuple(map(float, parts))
    except (TypeError, ValueError):
        shares = ()
    if len(shares) != len(SPLITS) or not (all(0 <= share < math.inf for share in shares) and any(shares)):
        raise InputError(f"--class-split takes the shares of train, val and test, such as 60,20,20, not {given!r}.")
    return ClassSplit(shares, _whole_number(seed, "--class-split-seed", 0))


def _samplers(
    name: str, shape: dict[str, Any], limits: dict[str, Any], seed: int
) -> tuple[FixedSampler | MetaDatasetSampler, ...]:
    name = choose("sampler", name, ["fixed", "meta-dataset"])
    used, unused = (
        {key: value for key, value in options.items() if value is not None}
        for options in ((shape, limits) if name == "fixed" else (limits, shape))
    )
    if unused:
        logger.warning(f"The {name} sampler ignores {', '.join(map(_flag, unused))}.")
    if name == "meta-dataset":
        return (MetaDatasetSampler(seed=seed, **{key: _whole_number(used[key], _flag(key), 1) for key in used}),)
    used = _DEFAULT_SHAPE | used
    ways, queries = _whole_number(used["ways"], "--ways", 2), _whole_number(used["queries"], "--queries", 1)
    return tuple(FixedSampler(ways, shots, queries, seed) for shots in _whole_numbers(used["shots"], "--shots", 1))


def _flag(keyword: str) -> str:
    return f"--{canonical(keyword)}"


def _protocol(name: str) -> str:
    return _PAPER_SPELLINGS.get(canonical(name)) or choose("protocol", name, PROTOCOLS)


def _whole_number(value: Any, option: str, least: int) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise InputError(f"{option} takes whole numbers, not {value!r}.") from None
    if number < least:
        raise InputError(f"{option} must be at least {least}, not {number}.")
    if number > _LARGEST_SEED:
        raise InputError(f"{option} must be at most {_LARGEST_SEED}.")
    return number


def _whole_numbers(values: Any, option: str, least: int) -> tuple[int, ...]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else values
    return tuple(dict.fromkeys(_whole_number(value, option, least) for value in items(listed, option)))


def _assignments(given: Mapping[str, Any] | Iterable[str] | str | None, option: str) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    settings = {}
    for assignment in [given] if isinstance(given, str) else given:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} takes key=value, not '{assignment}'.")
        settings[key.strip()] = value
    return settings
