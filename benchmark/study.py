"""A study: the options of `run` or `tune`, as flags or in a TOML file, where some list several values.

docs/running.md describes them.
"""

import math
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import canonical, split_list, suggestion
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.options import (
    Flag,
    OptionGroup,
    Options,
    Several,
    UserPath,
    Ways,
    assignments,
    flag,
    flag_of,
    items,
    option,
    read_by,
)

MOST_POINTS = 1000


_MOST_LEVELS = 20
_TABLES = ("set", "grid", "slurm")
_FILE_IN = {"method": lambda name: name.rpartition(":")[0] or name, "backbone": lambda name: name.split(":", 1)[-1]}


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


class StudyOptions(OptionGroup, frozen=True):
    """Those that a study adds, and those of which it takes several."""

    ways: Several[Ways] = option("N,N", "Classes in an episode.", (), otherwise=FixedSampler.ways)
    backbone: Annotated[tuple[Any, ...], read_by(_backbones)] = option(
        "A,B", "The frozen extractor; see `fsbench list backbones`.", (), names_files=True
    )
    grid: Annotated[dict[str, tuple[Any, ...]], read_by(_grid)] = option(
        "KEY=A,B", "Try each of these values of a setting.", (), repeatable=True
    )
    config: UserPath | None = option("FILE", "A study file with these options, in TOML. Flags win over it.")


STUDY_FIELDS = Options.model_fields | StudyOptions.model_fields


@dataclass(frozen=True)
class Combination:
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
            given, spare_keys = _with_study_file(Path(config).expanduser(), given)
        listed = StudyOptions.read({key: given.pop(key, None) for key in StudyOptions.model_fields})
        ways, backbones, grid = listed.ways or (None,), listed.backbone or (None,), listed.grid
        if (count := math.prod(map(len, (ways, backbones, *grid.values())))) > MOST_POINTS:
            raise InputError(f"--ways, --backbone and --grid make {count:,} combinations. The most is {MOST_POINTS:,}.")
        options, *others = (Options.parse(**given, ways=ways[0], backbone=backbone) for backbone in backbones)
        for key in grid:
            if canonical(key) in map(canonical, options.set):
                raise InputError(f"Both --set and --grid give {key}. Leave one out.")
        return cls(options, ways, tuple(one.backbone for one in (options, *others)), grid, spare_keys)

    def narrowed_to(self, methods: Iterable[str]) -> Self:
        """Without the file's METHOD.KEY entries for the methods that the flag left out."""
        scopes = {"", *map(canonical, methods)}
        dropped = {key for key in self.spare_keys if canonical(key.rpartition(".")[0]) not in scopes}
        settings = {key: value for key, value in self.options.set.items() if key not in dropped}
        grid = {key: values for key, values in self.grid.items() if key not in dropped}
        return replace(self, options=self.options.changed(set=settings), grid=grid)

    def combinations(self) -> Iterator[Combination]:
        for ways, backbone, *values in product(self.ways, self.backbones, *self.grid.values()):
            chosen = dict(zip(self.grid, values, strict=True))
            choices = [f"--ways {ways}"] if len(self.ways) > 1 else []
            if len(self.backbones) > 1:
                choices.append(f"--backbone {backbone if isinstance(backbone, str) else type(backbone).__name__}")
            choices += [f"{key}={value}" for key, value in chosen.items()]
            options = self.options.changed(ways=ways, backbone=backbone, set={**self.options.set, **chosen})
            yield Combination(options, ", ".join(choices))


def _with_study_file(file: Path, given: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """The file's options, where `given` has none. Within `set`, `grid` and `slurm`, that holds key by key.

    Also the file's keys of settings, if `given` has replaced the methods that they were written for.
    """
    try:
        stored = _checked(_read(file))
    except InputError as error:
        raise InputError(f"In the study file {file}: {error}") from error
    given = {key: value for key, value in given.items() if value is not None}
    typed = {name: assignments(given.get(name), flag(name)) for name in _TABLES}
    merged = {key: _beside(file, key, value) for key, value in stored.items() if key not in given} | given
    for name in _TABLES:
        taken = {canonical(key) for key in (typed[name] if name == "slurm" else typed["set"] | typed["grid"])}
        kept = {
            key: value
            for key, value in stored.get(name, {}).items()
            if not taken & {canonical(key), canonical(key.rpartition(".")[2])}
        }
        merged[name] = kept | typed[name]
    return merged, frozenset([*stored.get("set", ()), *stored.get("grid", ())] if "method" in given else ())


def _read(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text. Save it as UTF-8.") from error
    try:
        document = tomllib.loads(text)
        level: list[Any] = [document]
        for _ in range(_MOST_LEVELS):
            tables = (value.values() if isinstance(value, dict) else value for value in level)
            level = [value for table in tables for value in table if isinstance(value, dict | list)]
        if level:
            raise RecursionError
        return document
    except RecursionError as error:
        raise InputError(f"its lists or tables are nested more than {_MOST_LEVELS} deep.") from error
    except ValueError as error:
        raise InputError(f"it is not valid TOML. {error}. {_advice(text)}") from error


def _advice(text: str) -> str:
    if "\0" in text:
        return "Save it as UTF-8."
    if set("“”‘’\N{NO-BREAK SPACE}") & set(text):
        return "It has curly quotes or no-break spaces. Type plain ones."
    if "\\" in text:
        return "Put a path that has backslashes in single quotes."
    return 'Write key = value once for each key, with text in quotes and lists in brackets: method = ["a", "b"].'


def _checked(document: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {canonical(keyword): keyword for keyword in STUDY_FIELDS if keyword != "config"}
    found: dict[str, Any] = {}
    for typed, value in document.items():
        keyword = keywords.get(canonical(typed).lstrip("-"))
        if keyword is None:
            raise InputError(
                f"unknown key '{typed}'.{suggestion(typed.lower(), keywords.values())} The keys are the flags of "
                "`fsbench run`, except --format, --notes and --dry-run. A method's settings go under [set] or [grid]."
            )
        if keyword in found:
            raise InputError(f"{keyword} is given twice.")
        found[keyword] = (
            _table(keyword, value) if keyword in _TABLES else _value(keyword, value, flag_of(STUDY_FIELDS[keyword]))
        )
        (StudyOptions if keyword in StudyOptions.model_fields else Options).read({keyword: found[keyword]})
    return found


def _table(keyword: str, value: Any) -> dict[str, Any]:
    """TOML reads METHOD.KEY as a table within the table."""
    if not isinstance(value, dict):
        if not all(isinstance(one, str) for one in (value if isinstance(value, list) else [value])):
            raise InputError(f"write [{keyword}], and under it a line of key = value for each key.")
        return assignments(value, keyword)
    flat: dict[str, Any] = {}
    for key, inner in value.items():
        flat |= {f"{key}.{name}": one for name, one in inner.items()} if isinstance(inner, dict) else {key: inner}
    return flat


def _value(keyword: str, value: Any, option: Flag) -> Any:
    """As it would be typed, so that a file and a flag are read alike."""
    if not option.metavar:
        if not isinstance(value, bool):
            raise InputError(f"{keyword} takes true or false, without quotes, not {value!r}.")
        return value
    if isinstance(value, list) and not (option.repeatable or "," in option.metavar):
        raise InputError(f"{keyword} takes one value, not a list.")
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(one, bool | list | dict) for one in listed):
        raise InputError(f"{keyword} takes {option.metavar}, not {value!r}.")
    return list(map(str, value)) if isinstance(value, list) else str(value)


def _beside(file: Path, keyword: str, value: Any) -> Any:
    """A path is from the working folder, as a flag's is. If nothing is there, it is from the study file's folder."""

    def located(name: str) -> str:
        part = _FILE_IN.get(keyword, str)(name)
        here, there = Path(part), file.parent / part
        is_name = canonical(name) in CATALOGUE or (keyword == "method" and here.suffix != ".py")
        if is_name or not os.path.exists(there) or there.resolve() == here.resolve():  # noqa: PTH110
            return name
        if here.exists():
            raise InputError(f"{part} is both here and beside the study file {file}. Give its whole path there.")
        logger.info(f"Taking {part} from {file.parent}, beside the study file.")
        return name.replace(part, str(there), 1) if keyword == "method" else name.removesuffix(part) + str(there)

    declared = flag_of(STUDY_FIELDS[keyword])
    if not declared.names_files:
        return value
    is_list = declared.repeatable or "," in declared.metavar
    return list(map(located, items(value, flag(keyword)))) if is_list else located(value)
