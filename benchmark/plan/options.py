"""The options of a run, checked and in one form, from the command line or from Python."""

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fsbench.core.device import check_device_name
from fsbench.core.errors import InputError
from fsbench.core.names import choose
from fsbench.datasets.readers.listing import SPLIT_SPELLINGS, SPLITS
from fsbench.methods.settings import PRESETS

DEFAULT_DATASETS = "glyphs,digits"
_LARGEST_SEED = 2**63 - 1


@dataclass(frozen=True)
class Options:
    methods: tuple[Any, ...]
    datasets: tuple[Any, ...]
    split: str
    ways: int
    shots: tuple[int, ...]
    queries: int
    episodes: int
    seeds: tuple[int, ...] | None
    episode_seed: int
    train_on: tuple[Any, ...]
    preset: str | None
    backbone: str | None
    image_size: int | None
    checkpoint: Path | None
    settings: Mapping[str, Any]
    control: bool
    data: Path | None
    results: Path
    device: str

    @classmethod
    def parse(
        cls,
        *,
        method: Any,
        dataset: Any = DEFAULT_DATASETS,
        split: str = "test",
        ways: Any = 5,
        shots: Any = (1, 5),
        queries: Any = 5,
        episodes: Any = 500,
        seeds: Any = None,
        episode_seed: Any = 0,
        sampler: str = "fixed",
        protocol: Any = "standard",
        train_on: Any = None,
        preset: str | None = None,
        backbone: Any = None,
        image_size: Any = None,
        checkpoint: Any = None,
        set: Any = None,
        no_control: bool = False,
        data: Any = None,
        results: Any = "results",
        device: Any = "auto",
    ) -> Self:
        choose("sampler", sampler, ["fixed"])
        for name in items(protocol, "--protocol"):
            choose("protocol", name, ["standard"])
        return cls(
            methods=items(method, "--method"),
            datasets=items(dataset, "--dataset"),
            split=SPLIT_SPELLINGS.get(split.strip().lower()) or choose("split", split, SPLITS),
            ways=_whole_number(ways, "--ways", 2),
            shots=_whole_numbers(shots, "--shots", 1),
            queries=_whole_number(queries, "--queries", 1),
            episodes=_whole_number(episodes, "--episodes", 1),
            seeds=None if seeds is None else _whole_numbers(seeds, "--seeds", 0),
            episode_seed=_whole_number(episode_seed, "--episode-seed", 0),
            train_on=() if train_on is None else items(train_on, "--train-on"),
            preset=None if preset is None else choose("preset", preset, PRESETS),
            backbone=None if backbone is None else os.fspath(backbone),
            image_size=None if image_size is None else _whole_number(image_size, "--image-size", 1),
            checkpoint=None if checkpoint is None else Path(checkpoint).expanduser(),
            settings=_settings(set),
            control=not no_control,
            data=None if data is None else Path(data),
            results=Path(results).expanduser(),
            device=check_device_name(str(device)),
        )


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


def _settings(given: Mapping[str, Any] | Iterable[str] | str | None) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    settings = {}
    for assignment in [given] if isinstance(given, str) else given:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes key=value, not '{assignment}'.")
        settings[key.strip()] = value
    return settings
