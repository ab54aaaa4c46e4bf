"""Study files: the options of `run` and `tune` in TOML. docs/studies.md describes them."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import canonical, suggestion
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.options.fields import Option, assignments, flag, items

_MOST_LEVELS = 20
_TABLES = ("set", "grid", "slurm")
_LISTS = ("ways", "backbone", "class_split", "labels", "pixel_range")  # besides the repeatable options
_PATHS = ("data", "episodes_from", "checkpoint")
_PATH_LISTS = ("dataset", "train_on", "fixed_from", "labels", "backbone_trained_on", "checkpoint_trained_on")
_FILE_IN = {"method": lambda name: name.rpartition(":")[0] or name, "backbone": lambda name: name.split(":", 1)[-1]}


def with_study_file(
    file: Path, given: Mapping[str, Any], declared: Mapping[str, Option]
) -> tuple[dict[str, Any], frozenset[str]]:
    """The file's options, where `given` has none. Within `set`, `grid` and `slurm`, that holds key by key.

    Also the file's keys of settings, if `given` has replaced the methods that they were written for.
    """
    try:
        stored = _checked(_read(file), declared)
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


def _checked(document: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    keywords = {canonical(keyword): keyword for keyword in declared if keyword != "config"}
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
        found[keyword] = _table(keyword, value) if keyword in _TABLES else _value(keyword, value, declared[keyword])
        declared[keyword].parse(found[keyword], keyword)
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


def _value(keyword: str, value: Any, option: Option) -> Any:
    """As it would be typed, so that a file and a flag are read alike."""
    if not option.metavar:
        if not isinstance(value, bool):
            raise InputError(f"{keyword} takes true or false, without quotes, not {value!r}.")
        return value
    if isinstance(value, list) and not (option.repeatable or keyword in _LISTS):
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

    if keyword in _PATHS:
        return located(value)
    return list(map(located, items(value, flag(keyword)))) if keyword in (*_PATH_LISTS, *_FILE_IN) else value
