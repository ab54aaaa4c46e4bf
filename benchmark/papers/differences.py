"""How a cell that was measured, or is to be, differs from its paper's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fsbench.config import EpisodeConfig, ModelConfig
from fsbench.core.names import group_by
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.papers.catalogue import WEIGHTS, Column, Row, Suite
from fsbench.report.labels import setting_text
from fsbench.stats.cells import Cell

_FULL_LIMITS = (50, 500, 10)
_IMAGES_OF = " images of "


@dataclass(frozen=True)
class Conditions:
    """All of these are known from the options alone, but for the last three."""

    preset: str
    settings: Mapping[str, Any]
    changed: frozenset[str]  # by the user or by the row
    backbone: str
    checkpoint: str
    train_on: tuple[str, ...]
    dataset: str
    fixed_from: str
    limits: tuple[int, ...]
    episodes: int
    runs: int
    image_size: int = 0
    is_other_copy: bool = False  # of the tested dataset
    unofficial_training: Sequence[str] = ()

    @classmethod
    def of_cell(cls, cell: Cell) -> Self:
        return cls.of_records(
            cell.model, cell.test, len(cell.runs), cell.runs[0].provenance.get("unofficial_training_data", ())
        )

    @classmethod
    def of_records(cls, model: ModelConfig, test: EpisodeConfig, runs: int, unofficial_training: Sequence[str]) -> Self:
        is_published = model.checkpoint.partition(".")[0] in WEIGHTS  # whose weights imply settings of their own
        return cls(
            model.preset,
            model.settings,
            frozenset(key for key in model.changed if key in model.named or not is_published),
            model.backbone,
            model.checkpoint,
            model.train_on,
            test.dataset,
            test.fixed_from,
            test.limits,
            test.episodes,
            runs,
            model.image_size,
            bool(test.subset or test.resized),
            unofficial_training,
        )

    def unlisted(self, suite: Suite, row: Row) -> set[str]:
        """The changed settings that `reproduce` would not give the row."""
        weights = WEIGHTS.get(suite.weights_of(row))
        optional = row.optional_settings(self.preset) | (weights.stand_in_set if weights else {})
        added = {key for key, value in optional.items() if self.settings.get(key) == value}
        return set(self.changed) - {*row.settings(self.preset), *added}


def is_file(name: str, weights: str) -> bool:
    """Whether a backbone or a checkpoint of this name is those of WEIGHTS."""
    return bool(weights) and name.partition(".")[0] == weights


def has_stand_in(suite: Suite, row: Row, column: Column, found: Conditions) -> bool:
    """Under a scaled-down preset every row has, and the notes say so once."""
    return found.preset == "paper" and any(_stand_ins(suite, row, column, found))


def differences(suite: Suite, row: Row, column: Column, found: Conditions) -> Iterator[str]:
    paper, is_authors = suite.source, is_file(found.checkpoint, suite.authors_model(row))
    if found.preset != "paper":
        yield f"the scaled-down preset {found.preset}"
    if is_authors:
        yield "the authors' one trained model"
    scaled = row.scaled_settings(found.preset).items()
    yield from (setting_text(key, value) for key, value in scaled if found.settings.get(key) == value)
    yield from (
        f"no {setting_text(key, value)}" for key, value in row.as_paper.items() if found.settings.get(key) != value
    )
    if changed := sorted(found.unlisted(suite, row) - row.as_paper.keys()):
        yield f"other values of {', '.join(changed)}"
    yield from _stand_ins(suite, row, column, found)
    if found.backbone and not (row.backbone or suite.weights_of(row)):
        yield f"the backbone {found.backbone}, where the paper names none"
    elif found.backbone and found.image_size not in (0, paper.image_size):
        yield f"images of {found.image_size} px"
    used = dict.fromkeys([found.dataset, *found.train_on])
    yield from filter(None, (CATALOGUE[name].unlike_papers for name in used if name in CATALOGUE))
    if found.limits not in ((), _FULL_LIMITS):
        yield "smaller episodes"
    if found.episodes != paper.episodes:
        yield f"{found.episodes} episodes, not {paper.episodes}"
    if found.runs != paper.seeds and not (found.checkpoint or suite.analysis):
        yield f"{found.runs} training run{'s' if found.runs > 1 else ''}, not {paper.seeds}"


def listed(found: Iterable[str]) -> str:
    """Of several cells, with one phrase for all the datasets that it is true of."""
    alike = group_by((one.partition(_IMAGES_OF) for one in found), lambda parts: parts[0] + parts[1])
    return "; ".join(start + ", ".join(parts[2] for parts in own) for start, own in alike.items())


def _stand_ins(suite: Suite, row: Row, column: Column, found: Conditions) -> Iterator[str]:
    if not is_file(found.checkpoint, suite.authors_model(row)):
        if found.backbone and (weights := suite.weights_of(row)) and not is_file(found.backbone, weights):
            yield f"the backbone {found.backbone}"
        if row.training(column) and set(found.train_on) != set(row.training(column)):
            yield f"training on {' + '.join(found.train_on)}"
    if column.dataset and found.dataset != column.dataset:
        yield f"{found.dataset} in place of {column.dataset}"
    if row.fixed_from and found.fixed_from != row.fixed_from:
        yield f"a fixed set from {found.fixed_from}"
    if found.is_other_copy:
        yield f"unofficial test{_IMAGES_OF}{found.dataset}"
    yield from (f"unofficial training{_IMAGES_OF}{name}" for name in found.unofficial_training)
