"""A study: the options of `run` or `tune`, some of which list several values. Each combination is a point."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from fsbench.core.errors import InputError
from fsbench.core.names import canonical, split_list
from fsbench.options.fields import Option, assignments, items, path, several
from fsbench.options.groups import OPTIONS, Options
from fsbench.options.study_file import with_study_file

MOST_POINTS = 1000


def _backbones(given: Any, flag: str) -> tuple[Any, ...]:
    """The file in ARCHITECTURE:FILE keeps its commas, as any existing path does."""
    listed = given if isinstance(given, list | tuple) and given else [given]
    found = [
        name
        for one in listed
        for name in ([one] if isinstance(one, str) and os.path.exists(one.partition(":")[2]) else items(one, flag))  # noqa: PTH110
    ]
    return tuple(dict.fromkeys(found))


def _grid(given: Any, flag: str) -> dict[str, tuple[Any, ...]]:
    grid = {}
    for key, listed in assignments(given, flag).items():
        if isinstance(listed, str):
            grid[key] = tuple(split_list(listed))
        else:
            values = listed if isinstance(listed, Iterable) and not isinstance(listed, Mapping) else [listed]
            grid[key] = tuple(value.item() if hasattr(value, "item") else value for value in values)  # NumPy's
        if not grid[key]:
            raise InputError(f"{flag} {key} lists no value.")
    return grid


LISTED = {
    "ways": replace(OPTIONS["ways"], parser=several(OPTIONS["ways"].parser), metavar="N,N"),
    "backbone": replace(OPTIONS["backbone"], parser=_backbones, metavar="A,B"),
}
ADDED = {
    "grid": Option(_grid, "KEY=A,B", "Try each of these values of a setting.", repeatable=True),
    "config": Option(path, "FILE", "A study file with these options, in TOML. Flags win over it."),
}
STUDY_OPTIONS = OPTIONS | LISTED | ADDED


@dataclass(frozen=True)
class Point:
    options: Options
    choices: str  # the flags that set it apart from the other points


@dataclass(frozen=True)
class Study:
    """`options` has the first ways and backbone, and none of the grid's values."""

    options: Options
    ways: tuple[int | None, ...]
    backbones: tuple[Any, ...]
    grid: Mapping[str, tuple[Any, ...]]
    spare_keys: frozenset[str] = frozenset()  # a study file's settings, where a flag has replaced its methods

    @classmethod
    def parse(cls, **given: Any) -> Self:
        spare_keys: frozenset[str] = frozenset()
        if config := given.pop("config", None):
            given, spare_keys = with_study_file(Path(config).expanduser(), given, STUDY_OPTIONS)
        ways, backbones, grid = (STUDY_OPTIONS[key].parse(given.pop(key, None), key) for key in (*LISTED, "grid"))
        ways, backbones = ways or (None,), backbones or (None,)
        if (count := math.prod(map(len, (ways, backbones, *grid.values())))) > MOST_POINTS:
            raise InputError(f"--ways, --backbone and --grid make {count:,} combinations. The most is {MOST_POINTS:,}.")
        options, *others = (Options.parse(**given, ways=ways[0], backbone=backbone) for backbone in backbones)
        for key in grid:
            if canonical(key) in map(canonical, options.model.set):
                raise InputError(f"Both --set and --grid give {key}. Leave one out.")
        return cls(options, ways, tuple(one.model.backbone for one in (options, *others)), grid, spare_keys)

    def narrowed_to(self, methods: Iterable[str]) -> Self:
        """Without the file's METHOD.KEY entries for the methods that the flag left out."""
        scopes = {"", *map(canonical, methods)}
        dropped = {key for key in self.spare_keys if canonical(key.rpartition(".")[0]) not in scopes}
        settings = {key: value for key, value in self.options.model.set.items() if key not in dropped}
        grid = {key: values for key, values in self.grid.items() if key not in dropped}
        return replace(self, options=self.options.changed(set=settings), grid=grid)

    def points(self) -> Iterator[Point]:
        for ways, backbone, *values in product(self.ways, self.backbones, *self.grid.values()):
            chosen = dict(zip(self.grid, values, strict=True))
            choices = [f"--ways {ways}"] if len(self.ways) > 1 else []
            if len(self.backbones) > 1:
                choices.append(f"--backbone {backbone if isinstance(backbone, str) else type(backbone).__name__}")
            choices += [f"{key}={value}" for key, value in chosen.items()]
            options = self.options.changed(backbone=backbone, set={**self.options.model.set, **chosen})
            options = options if ways == options.episodes.ways else options.changed(ways=ways)  # keeps an episode file
            yield Point(options, ", ".join(choices))
