"""The result format: one method, one seed and one set of episodes. docs/formats.md describes it."""

import base64
import json
import zlib
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, TypeAdapter, ValidationError

from fsbench.core.cache import digest
from fsbench.core.errors import InputError, first_line

FORMAT = "fsbench-result"
FORMAT_VERSION = 1

PROTOCOLS = STANDARD, AZS_1, AZS_2 = "standard", "azs-1", "azs-2"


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
    episodes: int
    episode_seed: int
    fingerprint: str
    limits: tuple[int, ...] = ()  # the meta-dataset sampler's most ways, support images, and queries a class
    fixed_seed: int | None = None
    fixed_size: int | None = None
    fixed_digest: str = ""
    unscored_queries: int = 0
    unscored_digest: str = ""
    resized: int | None = None  # the images' median longer side, if it is not the official one

    @property
    def task(self) -> str:
        return f"{self.ways}w{self.shots}s" if self.ways else "variable"


@dataclass(frozen=True)
class Predictions:
    """Each field is base64 of zlib of little-endian uint16; zlib's checksum exposes damage."""

    queries_per_episode: str
    predicted: str
    true: str
    unscored: str = ""  # 1 for each query that does not count; empty if all do

    @classmethod
    def pack(cls, counts: ArrayLike, predicted: ArrayLike, true: ArrayLike, unscored: ArrayLike | None = None) -> Self:
        return cls(_pack(counts), _pack(predicted), _pack(true), "" if unscored is None else _pack(unscored))

    def unpack(self) -> tuple[NDArray[np.int64], NDArray[np.uint16], NDArray[np.uint16]]:
        """Queries in each episode [E], and the predicted and true class of every query [total]."""
        return (
            _unpack_shared(self.queries_per_episode).astype(np.int64),
            _unpack(self.predicted),
            _unpack_shared(self.true),
        )

    def scored(self) -> NDArray[np.bool_]:
        """[total]: whether each query counts."""
        return _unpack(self.unscored) == 0 if self.unscored else np.ones(len(_unpack_shared(self.true)), dtype=bool)

    def episode_accuracies(self, scored: NDArray[np.bool_] | None = None) -> NDArray[np.float64]:
        """[E], in percent, over the `scored` queries: by default, its own."""
        counts, predicted, true = self.unpack()
        if scored is None and self.unscored:
            scored = self.scored()
        if not counts.all() or not counts.sum() == len(predicted) == len(true) == len(
            true if scored is None else scored
        ):
            raise ValueError("the predictions do not match the number of queries")
        starts, hits, total = np.cumsum(counts) - counts, predicted == true, counts
        if scored is not None:
            hits, total = hits & scored, np.add.reduceat(scored, starts, dtype=np.int64)
        if not total.all():
            raise ValueError("an episode has no scored query")
        return 100 * np.add.reduceat(hits, starts, dtype=np.int64) / total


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

    def __post_init__(self) -> None:
        if self.predictions is None and not self.note:
            raise ValueError("it has no predictions, and no reason for that")
        accuracies = self.predictions.episode_accuracies() if self.predictions else np.full(self.test.episodes, np.nan)
        if len(accuracies) != self.test.episodes:
            raise ValueError("the predictions do not match the number of episodes")
        object.__setattr__(self, "_episode_accuracies", accuracies)

    @property
    def episode_accuracies(self) -> NDArray[np.float64]:
        """[E], in percent."""
        return vars(self)["_episode_accuracies"]

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


_ADAPTER = TypeAdapter(Result)


def cell_key(model: ModelInfo, test: TrialInfo) -> str:
    """Equal for results that differ in nothing but the seed. Fields at their default add nothing to it."""
    return digest(
        *(
            {field.name: value for field in fields(part) if (value := getattr(part, field.name)) != field.default}
            for part in (model, test)
        )
    )


def parse_result(stored: bytes, name: str) -> Result:
    try:
        document = json.loads(stored)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not an fsbench result")
        version = int(document["version"])
        if version <= FORMAT_VERSION:
            return _ADAPTER.validate_python(document)
    except (ValueError, KeyError, TypeError, zlib.error) as error:
        raise InputError(
            f"The result file {name} is damaged: {_describe(error)}. Move it away, and rerun it if it was a result."
        ) from error
    raise InputError(f"{name} has result format {version}, from a newer fsbench. Upgrade fsbench to read it.")


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
    return f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)


def _pack(values: ArrayLike) -> str:
    return base64.b64encode(zlib.compress(np.asarray(values).astype("<u2").tobytes())).decode()


def _unpack(text: str) -> NDArray[np.uint16]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype="<u2")


# Results on the same episodes have the same counts and true classes. The arrays are read-only.
_unpack_shared = lru_cache(maxsize=256)(_unpack)
