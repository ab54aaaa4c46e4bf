"""The result format, of one model, one seed and one set of episodes, and a folder of such files."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from fsbench.config import EpisodeConfig, ModelConfig, Tuning, cell_key
from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json, write_text
from fsbench.storage import upgrade
from fsbench.storage.predictions import Predictions, episode_means
from fsbench.storage.sampling import Sampling

FORMAT, FORMAT_VERSION = "fsbench-result", 3

FIXED_FEATURES = "Its features are fixed, so the score equals the standard one."  # a note, under an AZS protocol


@dataclass(frozen=True)
class Result:
    """A cell that is not applicable has no predictions and no leakage, and its `note` says why."""

    model: ModelConfig
    test: EpisodeConfig
    seed: int
    in_domain: bool  # whether it trained on the tested dataset
    selected_on: str
    leakage: Literal["clean", "overlap", "unknown", "leaked", ""]
    leakage_reason: str
    provenance: dict[str, Any]  # the conditions under which it was made
    predictions: Predictions | None
    note: str = ""
    sampling: Sampling | None = None  # None if its images are unknown
    tuning: Tuning | None = None
    labels_seen: int | None = None  # under all-way: the dataset's labelled images behind one episode's answers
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
    def key(self) -> str:
        return result_key(self.model, self.test, self.seed)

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
        """Whatever their confidences."""
        if self.predictions is None or other.predictions is None:
            return self.predictions is other.predictions
        return np.array_equal(self.predictions.wrong_labels(self.total), other.predictions.wrong_labels(other.total))

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}
        for key in ("predictions", "sampling"):
            document[key] = document[key] and {name: value for name, value in document[key].items() if value}
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


_ADAPTER = TypeAdapter(Result)


def result_key(model: ModelConfig, test: EpisodeConfig, seed: int) -> str:
    return f"{cell_key(model, test)[:12]}_seed{seed}"


def read_result(path: Path) -> Result:
    try:
        document = parse_json(path.read_bytes())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not an fsbench result")
        version = int(document["version"])
        if version <= FORMAT_VERSION:
            return _ADAPTER.validate_python(upgrade.result(document) | {"file": path})
    except OSError as error:
        raise InputError(f"Cannot read the result file {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise damaged(path, error) from error
    raise InputError(f"{path} has result format {version}, from a newer fsbench. Upgrade fsbench to read it.")


def damaged(file: Path | None, error: Exception) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))} {problem['msg'].removeprefix('Value error, ')}".strip()
    return InputError(f"The result file {file} is damaged: {cause}. Move it away, and rerun it if it was a result.")


def file_stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40]


class ResultStore:
    """A result is found by its content. Its file's name is for people."""

    def __init__(self, folder: Path, option: str = "--results") -> None:
        self.folder, self._option = folder, option
        self._results: dict[Path, Result] = {}

    def path(self, model: ModelConfig, test: EpisodeConfig, seed: int) -> Path:
        """Where a new result goes."""
        name = f"{file_stem(model.method)}_{file_stem(test.dataset)}_{test.task}_{result_key(model, test, seed)}"
        return self.folder / f"{name}.json"

    def find(self, model: ModelConfig, test: EpisodeConfig, seed: int) -> Result | None:
        """Among the files that were there at the first call, and those that runs have added since."""
        key, own = result_key(model, test, seed), self.path(model, test, seed)
        alike = (path for path, fingerprint in self._files.get(model.method, ()) if fingerprint == test.fingerprint)
        found = [read_result(own)] if own.exists() else []
        return next((result for result in chain(found, self._read(alike)) if result.key == key), None)

    def of_method(self, method: str) -> list[Result]:
        return list(self._read(path for path, _ in self._files.get(method, ())))

    def add(self, result: Result) -> Path:
        path = self.path(result.model, result.test, result.seed)
        write_text(path, result.to_json())
        return path

    @property
    def has_results(self) -> bool:
        return any(self.folder.glob("[!.]*.json"))

    def read_all(self) -> list[Result]:
        """Subfolders are other collections, and are not read."""
        if not self.folder.is_dir():
            raise InputError(
                f"The results folder {self.folder} does not exist. Run `fsbench run`, or set {self._option}."
            )
        paths = sorted(self.folder.glob("[!.]*.json"))
        if not paths:
            inner = sorted({path.parent for path in self.folder.glob("*/*_seed*.json")})
            remedy = f"Try {self._option} {inner[0]}." if inner else "Run `fsbench run` first."
            raise InputError(f"{self.folder} holds no results. {remedy}")
        return [read_result(path) for path in paths]

    def _read(self, paths: Iterable[Path]) -> Iterator[Result]:
        for path in paths:
            if path not in self._results:
                with suppress(InputError):  # whoever needs a damaged file will name it
                    self._results[path] = read_result(path)
            if path in self._results:
                yield self._results[path]

    @cached_property
    def _files(self) -> dict[str, list[tuple[Path, str]]]:
        """With their fingerprints, by method. That takes a small part of the time of reading them."""
        found: dict[str, list[tuple[Path, str]]] = {}
        for path in sorted(self.folder.glob("[!.]*.json")):
            with suppress(OSError, ValueError, LookupError, TypeError):
                document = parse_json(path.read_bytes())
                found.setdefault(document["model"]["method"], []).append((path, document["test"]["fingerprint"]))
        return found
