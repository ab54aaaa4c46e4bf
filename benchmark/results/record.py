"""The result format: one method, one seed and one set of episodes. docs/formats.md describes it."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from fsbench.core.cache import digest
from fsbench.core.device import FULL_PRECISION, MIXED_PRECISION
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json
from fsbench.datasets.resizing import SQUASH
from fsbench.datasets.samplers import AnyWaySampler, DirichletSampler
from fsbench.results.predictions import MOST_EPISODES, Predictions, episode_means
from fsbench.results.sampling import Sampling

FORMAT = "fsbench-result"
FORMAT_VERSION = 2

PROTOCOLS = STANDARD, AZS_1, AZS_2 = "standard", "azs-1", "azs-2"
OWN_TRAIN_CLASSES, SUPPORT = "own train classes", "support"
FIXED_FEATURES = "Its features are fixed, so the score equals the standard one."  # a note, under an AZS protocol


@dataclass(frozen=True)
class ModelInfo:
    """What was scored. With `TrialInfo`, this is everything but the seed that can change a score."""

    method: str
    title: str
    method_version: str
    preset: str
    settings: dict[str, Any]
    backbone: str
    backbone_digest: str
    image_size: int
    checkpoint: str
    checkpoint_digest: str
    train_on: tuple[str, ...]
    train_digest: str
    supervised: bool
    transductive: bool
    frozen_backbone: bool
    declared: str = ""  # what the user says that its weights were trained on
    declared_digest: str = ""
    in_domain: bool | None = None  # set only where the content says otherwise than `train_on` and the dataset's name
    preprocess: str = SQUASH
    weights_key: str = ""  # which of a file's networks it is, if there are several
    precision: str = FULL_PRECISION
    centred_on: str = ""  # where it asks for the training mean: --train-on's names, OWN_TRAIN_CLASSES or SUPPORT
    centre_digest: str = ""
    reads_class_names: bool = False
    grid: str = ""  # as JSON: the values that `tune` chose its settings from
    tuned_on: str = ""  # the dataset whose val classes chose
    tuning_digest: str = ""


@dataclass(frozen=True)
class TrialInfo:
    """What it was scored on. Ways, shots and queries are None where they vary between episodes."""

    dataset: str
    dataset_digest: str
    variant: str
    split: str
    subset: bool
    sampler: str
    protocol: Annotated[str, Field(pattern=f"^({'|'.join(PROTOCOLS)})$")]
    fixed_from: str
    ways: int | None
    shots: int | None
    queries: int | None
    episodes: Annotated[int, Field(ge=1, le=MOST_EPISODES)]
    episode_seed: int
    fingerprint: str
    limits: tuple[int, ...] = ()  # the most ways, then support images and queries a class; under any-way, then shots
    fixed_seed: int | None = None
    fixed_size: int | None = None
    fixed_digest: str = ""
    unscored_queries: int = 0
    unscored_digest: str = ""
    resized: int | None = None  # the images' median longer side, if it is not the official one
    redraws: int = 0  # of the dirichlet sampler's shares, in all the episodes

    @property
    def task(self) -> str:
        if self.ways is None:
            return self.sampler if self.sampler == AnyWaySampler.name else "variable"
        return f"{self.ways}w{self.shots}s" + (f"-{self.sampler}" if self.has_unequal_queries else "")

    @property
    def has_unequal_queries(self) -> bool:
        return self.sampler == DirichletSampler.name


@dataclass(frozen=True)
class Result:
    """A cell that is not applicable has no predictions and no leakage, and its `note` says why."""

    model: ModelInfo
    test: TrialInfo
    seed: int
    selected_on: str
    leakage: Literal["clean", "overlap", "unknown", "leaked", ""]
    leakage_reason: str
    provenance: dict[str, Any]
    predictions: Predictions | None
    note: str = ""
    sampling: Sampling | None = None  # format 1 has none
    file: Annotated[Path | None, Field(exclude=True)] = field(default=None, compare=False)  # that it was read from

    def __post_init__(self) -> None:
        if self.predictions is None:
            if not self.note:
                raise ValueError("it has no predictions, and no reason for that")
            vars(self)["_accuracies"] = np.broadcast_to(np.nan, self.test.episodes)
            return
        counts = self.predictions.counts(self.test.episodes)
        total = int(counts.sum())
        hits, scored = self.predictions.hits(total), self.predictions.scored(total)
        self.predictions.check(total)
        accuracies = episode_means(hits, counts, scored if self.predictions.unscored else None)
        vars(self).update(_accuracies=accuracies, _hits=np.packbits(hits), _total=total)

    @property
    def version(self) -> int:
        return 1 if self.predictions and not self.sampling else FORMAT_VERSION

    @property
    def request(self) -> dict[str, Any]:
        """The keywords of `fsbench.run` that repeat it. Empty if it ran on Python objects."""
        found, model = self.provenance.get("request"), self.model
        if not isinstance(found, dict):
            return {}
        if model.method == "cnap-cmf" and model.settings.get("gate") == "after-norm" and not model.checkpoint:
            return found | {"set": found.get("set", {}) | {"gate": "after-norm"}}  # release 1's default went unsaid
        return found

    @property
    def episode_accuracies(self) -> NDArray[np.float64]:
        """[E], in percent."""
        return vars(self)["_accuracies"]

    @property
    def total(self) -> int:
        """The queries in all the episodes."""
        return vars(self)["_total"]

    @property
    def hits(self) -> NDArray[np.bool_]:
        """[total]: whether each answer is right."""
        return np.unpackbits(vars(self)["_hits"], count=self.total).view(bool)

    def answers_as(self, other: "Result") -> bool:
        """Whatever their formats and confidences."""
        if self.predictions is None or other.predictions is None:
            return self.predictions is other.predictions
        return np.array_equal(self.predictions.wrong_labels(self.total), other.predictions.wrong_labels(other.total))

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": self.version, **_ADAPTER.dump_python(self, mode="json")}
        for key in ("predictions", "sampling"):
            document[key] = document[key] and {name: value for name, value in document[key].items() if value}
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


_ADAPTER = TypeAdapter(Result)


def cell_key(model: ModelInfo, test: TrialInfo) -> str:
    """Equal for results that differ in nothing but the seed. Fields at their default add nothing to it."""
    return digest(
        *(
            {entry.name: value for entry in fields(part) if (value := getattr(part, entry.name)) != entry.default}
            for part in (model, test)
        )
    )


def parse_result(stored: bytes, file: Path) -> Result:
    try:
        document = parse_json(stored)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not an fsbench result")
        version = int(document["version"])
        if version <= FORMAT_VERSION:
            result = _ADAPTER.validate_python(document | {"file": file})
            if result.leakage == "clean" and "too few to count as a leak" in result.leakage_reason:
                result = replace(result, leakage="overlap")  # releases 1 and 2 called a few known copies clean
            if "precision" not in document["model"] and _ran_mixed(result):
                return replace(result, model=replace(result.model, precision=MIXED_PRECISION))
            return result
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise damaged(file, error) from error
    raise InputError(f"{file} has result format {version}, from a newer fsbench. Upgrade fsbench to read it.")


def _ran_mixed(result: Result) -> bool:
    """Release 1 had the precision in the provenance alone. How a given checkpoint was trained is part of that file."""
    training = None if result.model.checkpoint else result.provenance.get("training")
    return any(
        isinstance(part, dict) and part.get("precision") == MIXED_PRECISION for part in (result.provenance, training)
    )


def damaged(file: Path | None, error: Exception) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))} {problem['msg'].removeprefix('Value error, ')}".strip()
    return InputError(f"The result file {file} is damaged: {cause}. Move it away, and rerun it if it was a result.")
