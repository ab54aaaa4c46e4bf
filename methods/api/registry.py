"""Methods by name: the built-in ones, registered classes and installed packages' entry points."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import lru_cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from fsbench.core.errors import FsbenchError, InputError, first_line
from fsbench.core.log import logger
from fsbench.core.names import canonical, choose
from fsbench.datasets.catalogue import Kind
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.methods.api.class_state import class_version, has_version
from fsbench.methods.api.inputs import Watcher
from fsbench.methods.api.method import Method, overrides
from fsbench.methods.api.outline import BUILT_IN_PACKAGE, SUFFIX, outline
from fsbench.methods.api.plugins import Plugin, load_class
from fsbench.methods.api.settings import MethodSettings, Traits, make_settings, setting_names
from fsbench.methods.api.source_files import SourceFiles, own_packages

ENTRY_POINT_GROUP = "fsbench.methods"
CONTROL = "simpleshot"

# Each method's module in `methods/builtin`, and its class.
BUILT_IN = {
    "camelu": "camelu:CAMeLU",
    "caml": "caml:CAML",
    "camelu-maml": "maml:CAMeLUMAML",
    "camelu-ridge": "camelu_ridge:CAMeLURidge",
    "psco": "psco:PsCo",
    "umtra": "umtra:UMTRA",
    "cactus-maml": "cactus:CactusMAML",
    "cactus-protonet": "cactus:CactusProtoNet",
    "cnaps": "cnaps:CNAPs",
    "cnap-cmf": "cnaps:CNAPCMF",
    "meta-gmvae": "meta_gmvae:MetaGMVAE",
    "beclr": "beclr:BECLR",
    "simclr": "contrastive:SimCLR",
    "swav": "contrastive:SwAV",
    "maml": "maml:MAML",
    "protonet": "supervised:ProtoNet",
    "matchingnet": "supervised:MatchingNet",
    "supervised": "supervised:Supervised",
    "centroid": "heads:Centroid",
    "simpleshot": "heads:SimpleShot",
    "linear-probe": "heads:LinearProbe",
    "finetune": "heads:Finetune",
    "finetune-backbone": "finetune_backbone:FinetuneBackbone",
    "ridge": "heads:Ridge",
    "logistic": "heads:Logistic",
    "mahalanobis": "heads:Mahalanobis",
    "bd-cspn": "transductive:BDCSPN",
    "laplacianshot": "transductive:LaplacianShot",
    "tim": "transductive:TIM",
    "alpha-tim": "transductive:AlphaTIM",
    "pt-map": "transductive:PTMAP",
    "zero-shot": "text_heads:ZeroShot",
    "tip-adapter": "text_heads:TipAdapter",
    "proker": "text_heads:ProKeR",
    "gda": "text_heads:GDA",
    "clap": "text_heads:CLAP",
    "lp++": "text_heads:LPPlusPlus",
}
_GROUPS = {"cactus": ("cactus-maml", "cactus-protonet")}

_registered: dict[str, type[Method]] = {}
_imported_here: set[str] = set()  # the modules of entry points, where the user had not imported them
_loaded_points: set[str] = set()

MethodClass = TypeVar("MethodClass", bound=type[Method])
_adapter = lru_cache(TypeAdapter)  # slow to build


@dataclass(frozen=True, eq=False)
class MethodSpec:
    """A method's class, with its name and where it came from."""

    declared: type[Method]  # for a built-in method, its outline; `load` gives the class that can run
    name: str
    version: str  # changes whenever its scores can: it keys checkpoints and results
    origin: str | type[Method] | None = None  # how an outside method was named; None for a built-in one
    imports: AbstractContextManager[Any] = field(default_factory=nullcontext)  # its code must run inside this
    watcher: Watcher | None = None  # of what an outside method reads
    revision: int = 0  # tells the values of those apart; 0 for a built-in method

    @property
    def full_version(self) -> str:
        """As results and the cache have it."""
        return f"{self.version}.{self.revision}" if self.revision else self.version

    @property
    def title(self) -> str:
        return str(vars(self.declared).get("title") or self.name)

    @property
    def summary(self) -> str:
        return inspect.cleandoc(self.declared.__doc__ or "").partition("\n")[0]

    @property
    def trains(self) -> bool:
        return overrides(self.declared, "fit")

    @property
    def stores(self) -> bool:
        return overrides(self.declared, "state_dict")

    @property
    def runs_on_backbone(self) -> bool:
        """Whether its images are prepared as the `--backbone` takes them."""
        return bool(self.declared.frozen_backbone or self.declared.tunes_backbone)

    @property
    def variants(self) -> dict[str, Self]:
        """By their switches."""
        found = vars(self.declared).get("setting_variants", {})
        return {switch: replace(self, declared=variant()) for switch, variant in found.items()}

    def load(self) -> type[Method]:
        if self.origin:
            return self.declared
        return pkgutil.resolve_name(f"{self.declared.__module__.removesuffix(SUFFIX)}:{self.declared.__name__}")

    def variant(self, values: Mapping[str, Any]) -> Self:
        """The one that serves these settings, which may still be text."""
        for switch, variant in self.variants.items():
            if switch in values and getattr(self.settings({switch: values[switch]}), switch):
                return variant
        return self

    def preset_values(self, preset: str, kind: Kind) -> tuple[dict[str, Any], int]:
        """The settings that a preset changes for training data of this `kind`, and its image size."""
        values = dict(self.declared.presets.get(preset, {}))
        values |= self.declared.character_presets.get(preset, {}) if kind == "characters" else {}
        return values, values.pop("image_size", self.declared.image_size)

    def settings(self, values: Mapping[str, Any]) -> Any:
        with self.imports:
            return make_settings(self.declared.Settings, self.name, values)

    def to_json(self, settings: Any) -> dict[str, Any]:
        with self.imports:
            return dict(_adapter(self.declared.Settings).dump_python(settings, mode="json"))

    def traits(self, settings: Any, ways: int = FixedSampler.ways) -> Traits:
        method = self.declared
        same: dict[str, Any] = {
            one.name: bool(getattr(method, one.name)) for one in fields(Traits) if hasattr(Method, one.name)
        }
        needs_labels = method.adapts_with_labels or method.tunes_backbone
        declared = Traits(
            adapts=overrides(method, "adapt"),
            why_no_fixed_set="its adaptation needs the support's labels" if needs_labels else "",
            needs_backbone=self.runs_on_backbone,
            validation_sampler=FixedSampler(ways, method.min_shots),
            **same,
        )
        with self.imports:
            return settings.traits(declared, ways) if isinstance(settings, MethodSettings) else declared

    def paper_traits(self) -> Traits:
        return self.traits(self.settings(self.preset_values("paper", "photos")[0]))


def register(method: MethodClass) -> MethodClass:
    """Make a `Method` subclass available by its name. Usable as a class decorator."""
    name = _name_outside_method(_validated(method, repr(method)))
    earlier = _registered.get(name, method)
    # Running a notebook cell again defines a new class of the same name, and that is no clash.
    if (earlier.__module__, earlier.__qualname__) != (method.__module__, method.__qualname__):
        raise InputError(f"The method name '{name}' is taken by {earlier.__module__}.{earlier.__qualname__}.")
    _registered[name] = method
    return method


def method_names() -> list[str]:
    installed = [canonical(point.name) for point in entry_points(group=ENTRY_POINT_GROUP)]
    for name in sorted(set(installed) & {*BUILT_IN, *_GROUPS, "all"}):
        logger.warning(f"An installed package offers a method '{name}'. It is ignored, because that name is built in.")
    return list(dict.fromkeys([*BUILT_IN, *_registered, *installed]))


def resolve(named: str | type[Method] | MethodSpec) -> list[MethodSpec]:
    """The methods that a name, a group's name, `file.py:Class` or a class stands for."""
    if isinstance(named, MethodSpec):
        return [named]
    if not isinstance(named, str):
        return [_of_class(_validated(named, repr(named)), origin=named)]
    if ":" in named or named.endswith(".py"):
        method, plugin = load_class(named)
        source = plugin.digest(_validated(method, named), named.rpartition(":")[2])
        return [_outside(method, source, origin=named, imports=plugin, watcher=plugin.watcher)]
    names = method_names()
    groups = {"all": tuple(names), **_GROUPS}
    name = choose("method", named, [*names, *groups])
    return [find(member) for member in groups.get(name, (name,))]


def portable(spec: MethodSpec) -> str | MethodSpec:
    """How to name it to another process, which reads a file again and imports a class if it can."""
    return str(spec.origin or spec.name) if spec.origin is None or isinstance(spec.imports, Plugin) else spec


def require_same_class(named: object) -> None:
    """In a worker: raises if importing the class gave other code than the parent process had."""
    if not isinstance(named, MethodSpec):
        return
    method: type = named.load()
    if not has_version(method, named.version.rpartition("+")[2]):
        raise InputError(
            f"Another process gets a different {named.name} when it imports it: the class or its file has changed "
            "since the import. Put what varies in its Settings, or run without `jobs`."
        )


def find(name: str) -> MethodSpec:
    if name in BUILT_IN:
        module, _, class_name = BUILT_IN[name].partition(":")
        method = getattr(outline(f"{BUILT_IN_PACKAGE}.{module}"), class_name)
        return MethodSpec(method, name, str(method.version))
    points = {point.value: point for point in entry_points(group=ENTRY_POINT_GROUP) if canonical(point.name) == name}
    if not points:
        return _of_class(_registered[name], name, origin=_registered[name])
    if len(points) > 1:
        raise InputError(f"Several packages provide the method '{name}': {', '.join(points)}. Uninstall one.")
    ((target, point),) = points.items()
    before, package = set(sys.modules), point.module.partition(".")[0]
    try:
        found = find_spec(package)
        watcher = Watcher(SourceFiles(Path((found and found.origin) or package).resolve()), [package])
        with watcher.watching(), watcher.tracing():
            method = _validated(point.load(), target)
    except FsbenchError:
        raise
    except Exception as error:
        raise InputError(f"The method '{name}' ({target}) failed to load: {first_line(error)}") from error
    _imported_here.update(sys.modules.keys() - before)
    just_imported = point.module in _imported_here and target not in _loaded_points
    _loaded_points.add(target)
    version, files = class_version(method, just_imported=just_imported)
    watcher.sources.texts = files.texts
    return _outside(method, version, name, origin=name, watcher=watcher)


def _of_class(method: type[Method], name: str | None = None, **route: Any) -> MethodSpec:
    version, files = class_version(method)
    return _outside(method, version, name, watcher=Watcher(files, own_packages(method)), **route)


def _outside(method: type[Method], source: str, name: str | None = None, **route: Any) -> MethodSpec:
    return MethodSpec(method, name or _name_outside_method(method), f"{method.version}+{source}", **route)


def _name_outside_method(method: type[Method]) -> str:
    # Only the class's own name counts: a subclass of a built-in is not that built-in.
    name = canonical(vars(method).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", method.__name__))
    if name in BUILT_IN or name in _GROUPS or name == "all":
        raise InputError(f"The method name '{name}' is built in. Give {method.__name__} another `name`.")
    return name


def _validated(method: Any, origin: str) -> type[Method]:
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{origin} is not a subclass of fsbench.Method.")
    if not (overrides(method, "predict") or overrides(method, "classify")):
        raise InputError(f"{origin} defines neither predict nor classify.")
    if overrides(method, "state_dict") != overrides(method, "load_state_dict"):
        raise InputError(f"{origin} must define both state_dict and load_state_dict, or neither.")
    if method.tunes_backbone and (method.frozen_backbone or overrides(method, "embed")):
        raise InputError(f"{origin} tunes its backbone on pixels. Leave out frozen_backbone and embed.")
    if not is_dataclass(method.Settings):
        raise InputError(f"The Settings of {origin} must be a dataclass.")
    for kind in method.Settings.__mro__ if issubclass(method.Settings, MethodSettings) else ():
        # Python would keep the inherited default, and say nothing.
        declared = set(inspect.get_annotations(kind))
        ignored = set(vars(kind)) & set(setting_names(method.Settings)) - declared
        if lost := (ignored if "__dataclass_fields__" in vars(kind) else ignored | declared):
            key = min(lost)
            raise InputError(
                f"The setting '{key}' of {origin} would be ignored. Give it a type, as in `steps: int = 500`, and "
                f"put @dataclass(frozen=True) above {kind.__name__}."
            )
    if isinstance(method.pretrained_on, str):
        raise InputError(f"The pretrained_on of {origin} must be a list of dataset names, not one string.")
    return method
