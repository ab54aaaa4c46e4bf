"""What a user asks of a source of weights, and choosing among the networks in a training script's file."""

import importlib.util
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.methods.api.weights import Shapes, under, wrappers

Prefixes = Callable[[Mapping[str, Sequence[int]]], list[str]]  # those under which a state dict has the network sought
# What authors evaluate, by priority: DINO's teacher, EMA weights, I-JEPA's target, MoCo's and BYOL's online encoder.
_EVALUATED = (
    r"teacher(_\w+)?",
    r"(model|state_dict|params)_ema|ema(_model|_state_dict)?",
    "target_encoder",
    r"encoder_q|base_encoder|online(_\w+)?",
)
_ONLY_FOR_TRAINING = r"\w*momentum\w*|ema_\w+|target\w*|\w+_k"
_USUAL_WRAPPERS = ("state_dict", "model", "model_state_dict", "student")


@dataclass(frozen=True)
class Choice:
    named: Any  # text, or a Python object
    preprocess: str | None = None
    weights_key: str | None = None


def require_extra(module: str, extra: str, name: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"The backbone {name} needs the {module} library. Install it with: pip install {extra}. In a clone of "
            f"fsbench, `pip install '.[{module.replace('_', '-')}]'` does the same."
        )


@dataclass(frozen=True)
class Network:
    wrapper: str
    prefix: str
    shapes: Shapes  # of the whole wrapper
    key: str = ""  # its `--weights-key`, if the file has other networks
    is_usual: bool = True  # whether it is where a file's weights usually are, so that the file's hash names it

    @property
    def path(self) -> list[str]:
        return [part for part in f"{self.wrapper}.{self.prefix}".split(".") if part]


def whole(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [""]


def choose_network(path: Path, key: str | None, prefixes: Prefixes = whole, only: str | None = None) -> Network | None:
    """The one that `key` names, or that its authors evaluate. None if `prefixes` finds none, in `only` that wrapper."""
    states = wrappers(path)
    usual, largest = _usual_wrapper(states), max(map(_size, states.values()))
    networks = [
        Network(wrapper, prefix, shapes, "", wrapper == usual)
        for wrapper, shapes in states.items()
        # The small ones hold a head, a loss's centre or a generator's state.
        if (wrapper == only if only is not None else prefixes is not whole or 2 * _size(shapes) > largest)
        for prefix in prefixes(shapes)
    ]
    if not networks:
        return None
    keys = _shortest_keys(networks)
    if key:
        chosen = [network for network in networks if f".{key.strip('.')}." in f".{'.'.join(network.path)}."]
        if len(chosen) != 1:
            raise InputError(f"--weights-key {key} names no single network in {path}. It has: {', '.join(keys)}.")
    else:
        chosen = _evaluated(networks)
        if len(chosen) != 1:
            raise InputError(f"{path} holds several networks: {', '.join(keys)}. Choose one with --weights-key.")
    if len(networks) == 1:
        return networks[0]
    name = keys.pop(networks.index(chosen[0]))
    if not key:
        logger.warning(
            f"{path} holds several networks. Taking {name}, which is the one that such files are evaluated with. "
            f"--weights-key takes another: {', '.join(keys)}."
        )
    return replace(chosen[0], key=name)


def _evaluated(networks: list[Network]) -> list[Network]:
    def having(pattern: str) -> list[Network]:
        return [network for network in networks if any(re.fullmatch(pattern, part) for part in network.path)]

    # Unlike DINO, whose files have the same two keys, BECLR evaluates its student.
    is_beclr = any(key.removeprefix("module.").startswith("pred.") for one in having("student") for key in one.shapes)
    # DINO's teacher is its student's twin. A teacher of another size was there to be distilled.
    sizes = [_size(under(one.prefix, one.shapes)) for one in having("student") + having(_EVALUATED[0])]
    is_distilled = having("student") and max(sizes) > 1.1 * min(sizes)
    for pattern in ("student",) if is_beclr or is_distilled else _EVALUATED:
        if found := having(pattern):
            return found
    return [network for network in networks if network not in having(_ONLY_FOR_TRAINING)] or networks


def _shortest_keys(networks: list[Network]) -> list[str]:
    """For each, the first part of its path that no other has; failing that, the whole path."""
    keys = []
    for network in networks:
        others = {part for other in networks if other is not network for part in other.path}
        own = [part for part in network.path if part not in others and part != "module"]
        keys.append(own[0] if own else ".".join(network.path) or "(the whole file)")
    return keys


def _usual_wrapper(states: Mapping[str, Shapes]) -> str:
    path: list[str] = []
    for key in _USUAL_WRAPPERS:
        if any(f"{wrapper}.".startswith(".".join([*path, key, ""])) for wrapper in states):
            path.append(key)
    return ".".join(path)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
