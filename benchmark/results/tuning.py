"""How `tune` chose a result's settings. docs/formats.md describes the record."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from fsbench.core.cache import digest
from fsbench.results.record import ModelInfo, Result, damaged

BACKBONE = "--backbone"  # among a grid's keys, where no setting can have that name


@dataclass(frozen=True)
class Rank:
    choices: dict[str, Any]
    accuracy: float
    cells: tuple[str, ...]  # the keys of its validation cells
    leakage: str = ""  # the worst of theirs

    @property
    def order(self) -> tuple[bool, float]:
        """As for a table's best, a leaked candidate wins only if all are leaked."""
        return self.leakage == "leaked", -self.accuracy


@dataclass(frozen=True)
class Tuning:
    grid: str  # as JSON
    dataset: str  # whose val classes chose
    seeds: tuple[int, ...]
    ranking: tuple[Rank, ...]  # the winner first
    leakage: Literal["clean", "overlap", "unknown", "leaked"]  # of those val classes into the tested ones
    leakage_reason: str

    @staticmethod
    def of(result: Result) -> "Tuning | None":
        try:
            return _ADAPTER.validate_python(result.provenance.get("tuning")) if result.model.grid else None
        except ValidationError as error:
            raise damaged(result.file, error) from error

    def mark(self, model: ModelInfo) -> ModelInfo:
        """A tuned model is not the plain one with its settings: that one has seen no validation classes."""
        contest = digest(sorted(key for rank in self.ranking for key in rank.cells), sorted(self.seeds))
        if self.ranking[0].accuracy < max(rank.accuracy for rank in self.ranking):  # release 2 chose otherwise
            contest = digest(contest, self.ranking[0].cells)
        return replace(model, grid=self.grid, tuned_on=self.dataset, tuning_digest=contest)


_ADAPTER = TypeAdapter(Tuning)
