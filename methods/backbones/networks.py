"""What a user asks of a source of weights, which network a file holds, and whether the rest can be left out."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.methods.api.backbone import Normalisation
from fsbench.methods.api.weights import Shapes, under, wrappers

Prefixes = Callable[[Mapping[str, Sequence[int]]], list[str]]  # those under which a state dict has the network sought

MERGE = "Merge it into its base model, as PEFT's merge_and_unload() does, and save the whole"
# The network that authors evaluate, then the other of the pair.
_PAIRS = (
    r"teacher(_\w+)? student(_\w+)?",  # DINO
    r"(\w+_ema|ema(_model|_state_dict)?) (model|state_dict|model_state_dict|params)",  # timm
    r"encoder_q encoder_k|base_encoder momentum_encoder",  # MoCo
    r"online_(\w+) target_\1",  # BYOL
    r"(\w+) (momentum_\1|\1_momentum)|backbone ema_backbone",
)
_USUAL_WRAPPERS = ("state_dict", "model", "model_state_dict", "student")
_CONTAINERS = {"module", "model", "_orig_mod", "visual", "trunk", "head"}
# Words in the name of a part that comes after the features, or that only training reads.
_HEAD = re.compile(
    r"(^|_)(heads?|fc|classifiers?|classification|cls(?!_token)|linear|logits?|aux|auxlogits|pooler|proj|projector"
    r"|projection|pred|predictor|prediction|prototypes|queue|memory|decoder|loss|criterion|cent(er|re)|temperature"
    r"|metrics?|evaluator|finetuner|text)\d*(_(?!norm)|$)|^decoder_|^head_|^(transformer|token_embedding|ln_final)$",
    re.IGNORECASE,
)
# Tables that a network computes for itself, counters, and the token that stands for a masked patch.
_INERT = re.compile(
    r"(^|\.)(mask_token|masked_embed|num_batches_tracked|position_ids|attn_mask|relative_position_index"
    r"|relative_coords_table|attention_bias_idxs|total_ops|total_params)$|^positional_embedding$"
)
_ADAPTER = re.compile(r"(^|[._])(lora|adapt[eo]r|prompt|(ia3|ssf|vera|delta)([._]|$))", re.IGNORECASE)
_ADAPTER_FILE = r"adapter_(config|model)\..*|(.*[_.-])?lora([_.-].*)?\.(safetensors|bin|pth?)"


@dataclass(frozen=True)
class Choice:
    named: Any  # text, or a Python object
    preprocess: str | None = None
    weights_key: str | None = None
    normalisation: Normalisation | None = None
    revision: str = ""  # on the hub
    gelu: bool = False  # whether `named` ended in +gelu
    is_recorded: bool = False  # so that a stored hash, and no check of the file, says whether a reading is right

    def at_revision(self, named: str) -> tuple[str, str]:
        """Of NAME@REVISION."""
        name, _, revision = named.strip().partition("@")
        return name, self.revision or revision


@dataclass(frozen=True)
class Network:
    wrapper: str
    prefix: str
    shapes: Shapes  # of the whole wrapper
    key: str = ""  # its `--weights-key`, if the file needs one
    is_usual: bool = True  # whether it is where a file's weights usually are, so that the file's hash names it

    @property
    def path(self) -> list[str]:
        return [part for part in f"{self.wrapper}.{self.prefix}".split(".") if part]


def whole(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [""]


def choose_network(path: Path, key: str | None, prefixes: Prefixes = whole, only: str | None = None) -> Network | None:
    """The one that `key` names, or that its authors evaluate. None if `prefixes` finds none, in `only` that wrapper."""
    states = wrappers(path)
    usual = _usual_wrapper(states)
    if only is not None:
        states = {only: states[only]}
    elif prefixes is whole:
        states = _with_layers(states) or states
    networks = [
        Network(wrapper, prefix, shapes, "", wrapper == usual)
        for wrapper, shapes in states.items()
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
        chosen = networks if len(networks) == 1 else _evaluated(networks, keys)
        if not chosen:
            raise InputError(f"{path} holds several networks: {', '.join(keys)}. Choose one with --weights-key.")
    if len(networks) == 1:
        return networks[0]
    name = keys.pop(networks.index(chosen[0]))
    if not key:
        logger.info(f"{path}: taking {name}, which such files are evaluated with. --weights-key takes {keys[0]}.")
    return replace(chosen[0], key=name)


def _with_layers(states: Mapping[str, Shapes]) -> dict[str, Shapes]:
    """Without the wrappers that hold a head, a loss's centre or a generator's state."""
    return {
        wrapper: shapes
        for wrapper, shapes in states.items()
        if any(key.endswith("weight") for key in shapes) and not _HEAD.search(wrapper.rpartition(".")[2])
    }


def _evaluated(networks: list[Network], keys: list[str]) -> list[Network]:
    """Empty unless they are twins, with the names that a published training script gives them."""
    named = dict(zip(keys, networks, strict=True))
    if len(networks) != 2 or len(named) != 2:
        return []
    first, second = (_body(under(one.prefix, one.shapes)) for one in networks)
    if first != second:
        return []
    if "student" in named and any(key.removeprefix("module.").startswith("pred.") for key in named["student"].shapes):
        return [named["student"]]  # BECLR, whose files have DINO's two keys
    if {one.wrapper for one in networks} == {"encoder", "target_encoder"}:
        return [named["target_encoder"]]  # I-JEPA
    pairs = (keys, keys[::-1])
    return [named[one] for one, other in pairs if any(re.fullmatch(pair, f"{one} {other}") for pair in _PAIRS)]


def _body(shapes: Shapes) -> Shapes:
    return {key: shape for key, shape in shapes.items() if not (_HEAD.search(key.split(".")[0]) or _INERT.search(key))}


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


def standing_alone(
    path: Path, network: Network, key: str | None, prefixes: Prefixes, within: str = "", *, refuses: bool = True
) -> Network:
    """Refuses a file with more beside the network than heads, its twins and the state of its training.

    To name the network with a `key` says that the rest is no part of it. That does not excuse an adapter.
    """
    beside, taken = [], []
    for wrapper, shapes in wrappers(path).items():
        own, at = wrapper == network.wrapper, f"{wrapper}." if wrapper else ""
        networks = (network.prefix, *prefixes(shapes)) if own else tuple(prefixes(shapes))
        if networks and not own and (prefixes is not whole or _with_layers({wrapper: shapes})):
            continue
        for name, shape in shapes.items():
            is_weight = own or name.endswith(("weight", "token", "tokens")) or _ADAPTER.search(at + name)
            if own and name.startswith(networks):
                taken.append(at + name)
            elif is_weight and math.prod(shape) > 1 and name.startswith(within):
                beside.append(at + name)
    strays = unaccounted(beside, taken, is_inside=False)
    if key and strays and not adapters(strays):
        return replace(network, key=network.key or key)
    if strays and refuses:
        named = network.key or ".".join(network.path)
        is_a_block = 4 * len(taken) < len(strays)  # of a network under other keys, as nn.Sequential gives them
        remedy = f"If the features do not depend on that, add --weights-key {named}" if named and not is_a_block else ""
        raise InputError(f"Cannot use {path}: {why_unused(strays, remedy)}.")
    return network


def unaccounted(unused: Iterable[str], used: Collection[str], is_inside: bool = True) -> list[str]:
    """Those of a file's `unused` keys that are no known head. A head does not lie within a layer that is `used`."""
    layers = {key[: dot.start()] for key in used for dot in re.finditer(r"\.", key)}

    def is_known(key: str) -> bool:
        parts, depth = key.split("."), 0
        while depth < len(parts) - 1 and ".".join(parts[: depth + 1]) in layers:
            depth += 1
        if is_inside and not _CONTAINERS.issuperset(parts[:depth]):
            return False
        name = next((part for part in parts[depth:] if part not in _CONTAINERS - {"head"}), "")
        follows = not is_inside and name.isdecimal() and name != "0"  # in a Sequential
        return follows or bool(_HEAD.search(name))

    return [key for key in unused if _ADAPTER.search(key) or not (_INERT.search(key) or is_known(key))]


def adapters(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if _ADAPTER.search(key)]


def why_unused(keys: Sequence[str], remedy: str = "") -> str:
    if found := adapters(keys):
        return f"it holds an adapter, which the network would run without: {some(found)}. {MERGE}"
    remedy = remedy or "Name the architecture that has it, or save the file without it, or pass the module from Python"
    return f"it has the unexpected key {some(keys)}, which is no part of this network and no known head. {remedy}"


def require_no_adapter(name: object, files: Iterable[str]) -> None:
    """Among the `files` of a folder or a repository."""
    if found := sorted(file for file in files if re.fullmatch(_ADAPTER_FILE, file)):
        raise InputError(f"{name} holds an adapter ({some(found)}), which fsbench does not apply. {MERGE}.")
