"""Declaring an option, and reading its value from text or from Python."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import canonical, choose
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.readers.hints import NO_LABELS
from fsbench.datasets.readers.listing import SPLITS, split_named

Parser = Callable[[Any, str], Any]  # the value as given, and the flag to name in an error

_LARGEST_SEED = 2**63 - 1


@dataclass(frozen=True)
class Option:
    parser: Parser
    metavar: str  # empty for a switch
    help: str
    default: Any = None  # as a caller would give it
    otherwise: Any = None  # for the help: what applies where the default is None
    repeatable: bool = False

    def parse(self, value: Any, keyword: str) -> Any:
        value = self.default if value is None else value
        return None if value is None and not self.repeatable else self.parser(value, flag(keyword))


def option(parser: Parser, metavar: str, help: str, **details: Any) -> Any:
    return field(metadata={"option": Option(parser, metavar, help, **details)})


def switch(help: str) -> Any:
    return option(lambda value, flag: bool(value), "", help, default=False)


def flag(keyword: str) -> str:
    return f"--{canonical(keyword)}"


def path(value: Any, flag: str) -> Path:
    return Path(value).expanduser()


def text(value: Any, flag: str) -> str:
    return str(value).strip()


def split_name(name: Any, flag: str) -> str:
    return split_named(name) or choose("split", name, SPLITS)


def one_of(kind: str, known: Iterable[str], spellings: Mapping[str, str] | None = None) -> Parser:
    return lambda name, flag: (spellings or {}).get(canonical(name)) or choose(kind, name, known)


def whole_number(least: int, most: int = _LARGEST_SEED, unit: str = "") -> Parser:
    def parse(value: Any, flag: str) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            raise InputError(f"{flag} takes whole numbers, not {value!r}.") from None
        if number < least:
            raise InputError(f"{flag} must be at least {least}, not {number}.")
        if number > most:
            raise InputError(f"{flag} must be at most {f'{most:,} {unit}'.strip()}, not {number:,}.")
        return number

    return parse


def items(value: Any, flag: str) -> tuple[Any, ...]:
    """One value, a list of them, or text with commas. An existing path keeps its commas."""
    if value is None:
        return ()
    found: list[Any] = []
    for item in value if isinstance(value, list | tuple | range) and not _is_records(value) else [value]:
        if isinstance(item, str) and not os.path.exists(item):  # noqa: PTH110 (Path raises on a long list)
            found += [part.strip() for part in item.split(",") if part.strip()]
        else:
            found.append(item)
    if not found:
        raise InputError(f"{flag} is empty.")
    return tuple(found)


def _is_records(values: Any) -> bool:
    """A list of dicts is one dataset. A `DatasetDict` is a dict too, but of datasets."""
    return bool(values) and isinstance(values[0], Mapping) and not hasattr(values[0], "with_format")


def tables(given: Any, flag: str) -> tuple[str, ...]:
    names = tuple(map(os.fspath, items(given, flag)))
    return (NO_LABELS,) if [canonical(name) for name in names] == [NO_LABELS] else names


def value_range(given: Any, flag: str) -> PixelRange:
    try:
        low, high = map(float, re.split(r",|\.\.|:", given) if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{flag} takes the values of black and of white, such as 0,4095, not {given!r}.")
    return PixelRange(low, high)


def several(parser: Parser) -> Parser:
    def parse(values: Any, flag: str) -> tuple[Any, ...]:
        listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else values
        return tuple(dict.fromkeys(parser(value, flag) for value in items(listed, flag)))

    return parse


def shares(given: Any, flag: str) -> tuple[float, ...]:
    parts = re.split(r"[,/:]", given.replace("%", "")) if isinstance(given, str) else given
    try:
        found = tuple(map(float, parts))
    except (TypeError, ValueError):
        found = ()
    if len(found) != len(SPLITS) or not (all(0 <= share < math.inf for share in found) and any(found)):
        raise InputError(f"{flag} takes the shares of train, val and test, such as 60,20,20, not {given!r}.")
    return found


def assignments(given: Mapping[str, Any] | Iterable[str] | str | None, flag: str) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    settings: dict[str, Any] = {}
    for assignment in [given] if isinstance(given, str) else given:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{flag} takes key=value, not '{assignment}'.")
        for earlier in [other for other in settings if canonical(other) == canonical(key)]:
            if (dropped := settings.pop(earlier)) != value:
                both = "" if flag == "--slurm" else f" For both, run and tune take --grid {earlier}={dropped},{value}."
                logger.warning(f"{flag} gives {earlier} twice, and only the last, {value}, counts.{both}")
        settings[key.strip()] = value
    return settings
