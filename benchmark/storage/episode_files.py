"""Episodes as CSV, so that other code can be scored on them. docs/formats.md describes the format."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fsbench.core.errors import InputError
from fsbench.core.names import some_quoted
from fsbench.core.seeds import counter_hash
from fsbench.datasets.delimited import read_rows
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.readers.files import composed
from fsbench.datasets.samplers.base import EpisodeBatch
from fsbench.datasets.split import Split

_ROLES = ("support", "query", "validation")
_ANSWERS = ("predicted", "predicted_label")


class Row(NamedTuple):
    number: int
    role: str
    class_name: str
    image: str
    label: str | None
    predicted: str  # a class
    predicted_label: str


def episode_records(episodes: Episodes) -> Iterator[dict[str, int | str]]:
    data = episodes.data
    for number, episode in enumerate(episodes.batches(1)):
        labels = dict(zip(data.labels[episode.support[0]].tolist(), episode.support_labels[0].tolist(), strict=True))
        for role in _ROLES if episode.validation_size else _ROLES[:2]:
            positions = getattr(episode, role)[0]
            for own, name in zip(data.labels[positions].tolist(), data.images.names(positions), strict=True):
                class_name = data.class_names[own]
                yield {"episode": number, "role": role, "class": class_name, "image": name, "label": labels[own]}


@dataclass(frozen=True)
class EpisodeFile:
    path: Path
    episodes: dict[str, list[Row]]

    @classmethod
    def read(cls, path: Path) -> Self:
        episodes: dict[str, list[Row]] = {}
        columns = {name: (name,) for name in ("episode", "role", "class", "image")}
        for number, row in read_rows(path, columns, {name: (name,) for name in ("label", *_ANSWERS)}):
            if row.get("label") == "":
                raise InputError(f"Line {number} of {path} has no label.")
            if row["role"].lower() not in _ROLES:
                raise InputError(f"Line {number} of {path} has the role '{row['role']}'. Use {', '.join(_ROLES)}.")
            image = composed(row["image"]).replace("\\", "/").removeprefix("./")
            line = Row(
                number,
                row["role"].lower(),
                row["class"],
                image,
                row.get("label"),
                *(row.get(key, "") for key in _ANSWERS),
            )
            episodes.setdefault(row["episode"], []).append(line)
        # Shorter first, which puts 2 before 10.
        return cls(path, {name: episodes[name] for name in sorted(episodes, key=lambda name: (len(name), name))})

    @property
    def ways(self) -> set[int]:
        return {len({line.class_name for line in lines}) for lines in self.episodes.values()}

    @property
    def shape(self) -> dict[str, set[int]]:
        """The numbers of episodes, ways, shots and queries a class that occur."""
        counts = Counter((name, line.role, line.class_name) for name, lines in self.episodes.items() for line in lines)
        shots, queries = ({count for key, count in counts.items() if key[1] == role} for role in _ROLES[:2])
        return {"episodes": {len(self.episodes)}, "ways": self.ways, "shots": shots, "queries": queries}

    def on(self, split: Split) -> Episodes:
        positions = _positions_by_name(split)
        drawn = [
            self._episode(name, self._locate(lines, positions, split), split) for name, lines in self.episodes.items()
        ]
        return Episodes.listed(split.data, drawn)

    def require_images_of(self, split: Split) -> None:
        """In its first episode."""
        lines = next(iter(self.episodes.values()))
        self._locate(lines, _positions_by_name(split), split)
        if not any(line.role == "support" for line in lines):
            raise InputError(f"{self.path} has no support rows. Keep them, since they show which episodes these are.")

    def first_images(self, split: Split, role: str) -> set[int | None]:
        """Their positions, with None for those that the split lacks."""
        positions = _positions_by_name(split)
        return {_position(line, positions) for line in next(iter(self.episodes.values())) if line.role == role}

    def answers(self, split: Split, episodes: Episodes) -> NDArray[np.uint16]:
        """Each query's predicted label [total]. Its rows must be those of `episodes`, in any order."""
        if len(self.episodes) != episodes.count:
            raise InputError(f"{self.path} has {len(self.episodes)} episodes, and not {episodes.count}.")
        positions, data, found = _positions_by_name(split), split.data, []
        for (name, lines), batch in zip(self.episodes.items(), episodes.batches(1), strict=True):
            located = self._locate([line for line in lines if line.role != "validation"], positions, split)
            roles = {position: role for role in _ROLES[:2] for position in getattr(batch, role)[0].tolist()}
            for position, line in located.items():
                if roles.get(position) != line.role:
                    raise InputError(
                        f"Line {line.number} of {self.path} has '{line.image}' in the {line.role} of episode {name}, "
                        "and fsbench's episode does not. Is it from another export, or is an earlier episode missing?"
                    )
            for position in sorted(roles.keys() - located.keys()):
                image = data.images.names([position])[0]
                raise InputError(f"Episode {name} of {self.path} lacks the row of its {roles[position]} '{image}'.")
            self._episode(name, located, split)  # which refuses rows that are put in other classes
            support = list(
                zip(map(located.__getitem__, batch.support[0]), batch.support_labels[0].tolist(), strict=True)
            )
            by_class = {_as_number(line.class_name): label for line, label in support}
            by_label = {_as_number(line.label or str(label)): label for line, label in support}
            found += [self._answer(located[position], by_class, by_label) for position in batch.query[0].tolist()]
        return np.array(found, dtype=np.uint16)

    def _answer(self, line: Row, by_class: dict[str, int], by_label: dict[str, int]) -> int:
        where = f"Line {line.number} of {self.path}"
        given = [
            (cell, known) for cell, known in ((line.predicted, by_class), (line.predicted_label, by_label)) if cell
        ]
        if not given:
            raise InputError(f"{where} is a query with no class in the column `predicted`.")
        for cell, known in given:
            if _as_number(cell) not in known:
                raise InputError(
                    f"{where} predicts '{cell}', and its episode has {some_quoted(known, 5)}. The column `predicted` "
                    "takes a class, and `predicted_label` its number in the episode."
                )
        labels = {known[_as_number(cell)] for cell, known in given}
        if len(labels) > 1:
            raise InputError(f"{where} has a `predicted` and a `predicted_label` that disagree.")
        return labels.pop()

    def _locate(self, lines: list[Row], positions: dict[str, int | None], split: Split) -> dict[int, Row]:
        located: dict[int, Row] = {}
        for line in lines:
            position = _position(line, positions)
            where = f"Line {line.number} of {self.path}"
            if position is None:
                raise InputError(
                    f"{where} names '{line.image}', which is not one image of {split}. Its images have names like "
                    f"'{split.data.images.names([0])[0]}', and copies are left out. Check --dataset and --split; "
                    "all-way episodes need --split all."
                )
            if position in located:
                raise InputError(f"{where} repeats the image of line {located[position].number} within an episode.")
            located[position] = line
        return located

    def _episode(self, name: str, lines: dict[int, Row], split: Split) -> EpisodeBatch:
        where, data = f"Episode {name} of {self.path}", split.data
        positions = np.array(list(lines))
        classes, roles = data.labels[positions], np.array([line.role for line in lines.values()])
        distinct = np.unique(classes)
        groupings = [(line.class_name, line.label, true) for line, true in zip(lines.values(), classes, strict=True)]
        if not len(set(groupings)) == len({grouping[0] for grouping in groupings}) == len(distinct):
            raise InputError(f"{where} groups its images into other classes than {split.dataset} does.")
        if len(distinct) < 2 or "query" not in roles or set(classes[roles == "support"]) != set(distinct):
            raise InputError(f"{where} needs two classes or more, a query, and a support image for each class.")

        given = [line.label for line in lines.values() if line.label]
        if given:
            if set(given) != set(map(str, range(len(distinct)))):
                raise InputError(f"{where} must number its {len(distinct)} classes from 0 in the label column.")
            order, labels = np.arange(len(positions)), np.array(list(map(int, given)))
        else:  # Shuffled by content, so that a sorted file tells a method nothing.
            seed = np.bitwise_xor.reduce(data.images.ids[positions])
            order = counter_hash(seed, data.images.ids[positions]).argsort()
            labels = counter_hash(seed, distinct).argsort()[np.searchsorted(distinct, classes)]
        support, query, validation = (order[roles[order] == role] for role in _ROLES)
        parts = (positions[support], labels[support], positions[query], labels[query], positions[validation])
        return EpisodeBatch(len(distinct), *(part[None] for part in parts))


def _as_number(cell: str) -> str:
    """Beside the support's empty cells, pandas writes a class 7 or 007 as 7.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", cell)


def _position(line: Row, positions: dict[str, int | None]) -> int | None:
    return positions.get(line.image, positions.get(f"*/{PurePosixPath(line.image).name}"))


@lru_cache(maxsize=2)
def _positions_by_name(split: Split) -> dict[str, int | None]:
    """By path, and by `*/` and the file's name alone, which serves another layout. None where a name is not unique."""
    positions: dict[str, int | None] = {}
    for position, name in enumerate(split.data.images.names(np.arange(len(split.data)))):
        for key in (name, f"*/{name.rpartition('/')[2]}"):
            positions[key] = None if key in positions else position
    return positions
