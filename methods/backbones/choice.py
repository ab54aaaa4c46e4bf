"""What a user asks of a source of weights."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from fsbench.core.errors import InputError


@dataclass(frozen=True)
class Choice:
    named: Any  # text, or a Python object
    preprocess: str | None = None
    weights_key: str | None = None
    as_release_1: bool = False  # read a file as that release did, for a checkpoint that it trained on it


def require_extra(module: str, extra: str, name: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"The backbone {name} needs the {module} library. Install it with: pip install {extra}. In a clone of "
            f"fsbench, `pip install '.[{module.replace('_', '-')}]'` does the same."
        )
