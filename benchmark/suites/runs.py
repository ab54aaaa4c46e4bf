"""Turning a suite's rows into runs, given the data at hand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsbench.core.errors import InputError
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.loading import Library
from fsbench.datasets.sources import manual_steps
from fsbench.methods.api import registry
from fsbench.methods.api.checkpoint import read_info
from fsbench.options.groups import DEFAULT_PRESET, Options
from fsbench.plan.overrides import share_overrides
from fsbench.suites.catalogue import STAND_INS, WEIGHTS, Row, Suite
from fsbench.suites.figures import Place

_ANY_IMAGES = "glyphs"  # for an analysis that tests on no particular dataset


@dataclass
class Run:
    """One model on one dataset. Its rows differ at most in their protocol, and so must score the same queries."""

    keywords: dict[str, Any]
    places: dict[Place, str] = field(default_factory=dict)  # with the source of its AZS-II set, if it has one


class Resolver:
    """`given` holds the user's options, as keywords of `Options.parse`."""

    def __init__(self, suite: Suite, given: Mapping[str, Any], stand_ins: bool) -> None:
        self.suite, self._stand_ins = suite, stand_ins
        paper = suite.source
        self._given: dict[str, Any] = {
            "sampler": paper.sampler,
            "episodes": paper.episodes,
            "no_control": True,
            **given,
        }
        self._backbone = {
            key: self._given.pop(key) for key in ("backbone", "backbone_trained_on", "weights_key") if key in given
        }
        options = Options.parse(**self._given)
        self.library, self.preset = options.library(), options.model.preset or DEFAULT_PRESET
        self.execution = options.execution
        self._given.setdefault("seeds", range(paper.seeds if self.preset == "paper" and not suite.analysis else 1))
        methods = [registry.find(name) for name in dict.fromkeys(row.method for row in suite.rows)]
        self._overrides = share_overrides(options.model.set, methods)

    def runs(self, gaps: dict[Place, str]) -> list[Run]:
        """Places whose data is missing go into `gaps`, with the remedy."""
        runs: dict[str, Run] = {}
        for place in self.suite.places:
            row, column = self.suite.rows[place[0]], self.suite.columns[place[1]]
            try:
                keywords = self._model(row, row.training(column))
                keywords["dataset"] = self._dataset(column.dataset) if column.dataset else _ANY_IMAGES
                source = row.fixed_from and self._dataset(row.fixed_from)
            except InputError as error:
                gaps[place] = str(error)
                continue
            run = runs.setdefault(repr(keywords), Run(self._given | keywords))
            run.places[place] = source
            for key, value in (("shots", column.shots), ("protocol", row.protocol), ("fixed_from", source)):
                if value and value not in run.keywords.setdefault(key, []):
                    run.keywords[key].append(value)
        return list(runs.values())

    def _model(self, row: Row, training: Sequence[str]) -> dict[str, Any]:
        values = row.optional_settings(self.preset) | self._overrides[row.method] | row.settings(self.preset)
        keywords: dict[str, Any] = {"method": row.method, "set": values}
        if row.checkpoint:
            return keywords | {"preset": None, "seeds": None, **self._weights(row.checkpoint, "checkpoint")}
        keywords["train_on"] = self._training(training)
        if row.weights:
            return keywords | self._weights(row.weights, "backbone")
        if row.backbone:
            return keywords | {"backbone": row.backbone}
        spec = registry.find(row.method).variant(values)
        traits = spec.traits(spec.settings(values))
        return keywords | (self._backbone if traits.needs_backbone or traits.adapts_backbone else {})

    def _training(self, names: Sequence[str]) -> list[str]:
        """With stand-ins, several datasets may shrink to the two or more that can be trained on."""
        usable, problems = [], []
        for name in names:
            try:
                usable.append(self._with_train_classes(self._dataset(name)))
            except InputError as error:
                problems.append(str(error))
        if problems and not (self._stand_ins and len(usable) > 1):
            raise InputError(" ".join(problems))
        return usable

    def _with_train_classes(self, name: str) -> str:
        if "train" not in self.library.open(name).split_names:
            raise InputError(f"The copy of {name} lacks its train classes. Move it away; then {_remedy(name)}.")
        return name

    def _dataset(self, name: str) -> str:
        stand_in = STAND_INS.get(name)
        if self.library.locate(CATALOGUE[name]):
            return name
        remedy = _remedy(name)
        if stand_in and self.library.locate(CATALOGUE[stand_in]):
            if self._stand_ins:
                return stand_in
            remedy += f"; --stand-ins uses {stand_in}"
        raise InputError(f"{name} is missing. {remedy}.")

    def _weights(self, name: str, option: str) -> dict[str, Any]:
        folder = _weights_folder(self.library)
        path = next(iter(sorted(folder.glob(f"{name}.*"))), None)
        if path is None:
            raise InputError(f"The data folder lacks weights/{name}.pth (or .safetensors). {WEIGHTS[name].how_to_get}.")
        return {option: path} | ({} if read_info(path) else {f"{option}_trained_on": WEIGHTS[name].trained_on})


def _remedy(name: str) -> str:
    return f"`fsbench data get {name}` {'prints the steps' if manual_steps(name) else 'downloads it'}"


def _weights_folder(library: Library) -> Path:
    return (library.data_folder or Path("DATA")) / "weights"
