"""The result format: one method, one seed and one set of episodes. docs/formats.md describes it."""

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter, ValidationError

from fsbench.core.cache import digest
from fsbench.core.errors import InputError, first_line

FORMAT = "fsbench-result"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Model:
    """What was scored. With `Test`, this is everything but the seed that can change a score."""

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


@dataclass(frozen=True)
class Test:
    """What it was scored on."""

    dataset: str
    dataset_digest: str
    variant: str
    split: str
    subset: bool
    sampler: str
    protocol: str
    fixed_from: str
    ways: int
    shots: int
    queries: int
    episodes: int
    episode_seed: int
    fingerprint: str


@dataclass(frozen=True)
class Predictions:
    """Each field is base64 of zlib of little-endian uint16; zlib's checksum exposes damage."""

    queries_per_episode: str
    predicted: str
    true: str

    @classmethod
    def pack(cls, predicted: NDArray[np.uint16], true: NDArray[np.uint16]) -> Self:
        """From classes [E,Q]."""
        return cls(_pack(np.full(len(true), true.shape[1])), _pack(predicted), _pack(true))

    def unpack(self) -> tuple[NDArray[np.int64], NDArray[np.uint16], NDArray[np.uint16]]:
        """Queries in each episode [E], and the predicted and true class of every query [total]."""
        return _unpack(self.queries_per_episode).astype(np.int64), _unpack(self.predicted), _unpack(self.true)


@dataclass(frozen=True)
class Result:
    model: Model
    test: Test
    seed: int
    selected_on: str
    leakage: Literal["clean", "overlap", "unknown", "leaked"]
    leakage_reason: str
    provenance: dict[str, Any]
    predictions: Predictions

    def __post_init__(self) -> None:
        counts, predicted, true = self.predictions.unpack()
        if len(counts) != self.test.episodes or not counts.all() or not counts.sum() == len(predicted) == len(true):
            raise ValueError("the predictions do not match the number of episodes")
        correct = np.add.reduceat(predicted == true, np.cumsum(counts) - counts, dtype=np.int64)
        object.__setattr__(self, "_episode_accuracies", 100 * correct / counts)

    @property
    def episode_accuracies(self) -> NDArray[np.float64]:
        """[E], in percent."""
        return vars(self)["_episode_accuracies"]

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


_ADAPTER = TypeAdapter(Result)


def cell_key(model: Model, test: Test) -> str:
    """Equal for results that differ in nothing but the seed."""
    return digest(vars(model), vars(test))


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
