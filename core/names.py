"""Names as users type them, and lists as messages give them."""

import difflib
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from fsbench.core.errors import InputError

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


def canonical(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def squeezed(name: str) -> str:
    """Only its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name).casefold()


def folded(name: str) -> str:
    """Equal for names that differ only in case and in the spaces, hyphens or underscores between their words."""
    return re.sub(r"(?<!\d)[\s_]+|[\s_]+(?!\d)|(?<=[^\W\d])-(?=\w)", "", name.casefold())


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known name; empty if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def choose(kind: str, name: str, known: Iterable[str]) -> str:
    """The known name that `name` spells, whatever its case and with `_` for `-`."""
    spellings = {canonical(option): option for option in known}
    if canonical(name) in spellings:
        return spellings[canonical(name)]
    options = list(spellings.values())
    raise InputError(f"Unknown {kind} '{name}'.{suggestion(name.lower(), options)} Choose from: {', '.join(options)}.")


def split_list(text: str) -> list[str]:
    """At the commas outside brackets, so that `[1,2],[3,4]` has two items."""
    return [part.strip() for part in re.split(r",(?![^\[\](){}]*[\])}])", text) if part.strip()]


def some(names: Sequence[str], limit: int = 3) -> str:
    """'a, b, c and 4 more'."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def some_quoted(names: Iterable[str], limit: int = 3) -> str:
    return some([repr(name) for name in sorted(names)], limit)


def by_fact(named_facts: Iterable[tuple[str, str]], template: str, limit: int | None = None) -> list[str]:
    """A note for each distinct fact, naming all that share it, or at most `limit` of them."""
    names: dict[str, dict[str, None]] = {}
    for name, fact in named_facts:
        names.setdefault(fact, {})[name] = None
    return [
        template.format(names=some(list(sharing), limit or len(sharing)), fact=fact) for fact, sharing in names.items()
    ]


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
