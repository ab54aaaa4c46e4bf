"""The names that a table or a figure gives its models and datasets, after the user's --rename."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from string import ascii_uppercase
from typing import Self

from fsbench.core.errors import InputError
from fsbench.report.labels import Label, label_models
from fsbench.report.style import Style
from fsbench.results.cells import Cell

_LONGEST_DETAILS = 48


@dataclass(frozen=True)
class Names:
    labels: list[str]  # one for each cell
    datasets: dict[str, str]
    variants: dict[str, str]  # by label: the details that were too long for it

    @property
    def notes(self) -> list[str]:
        return [f"{label}: {details}." for label, details in self.variants.items()]

    @classmethod
    def of(cls, cells: Sequence[Cell], style: Style) -> Self:
        """A new name for a label replaces all of it. One for a method keeps the words in brackets."""
        whole = label_models(cells)
        letters = ("".join(word) for length in count(1) for word in product(ascii_uppercase, repeat=length))
        long = [label for label in dict.fromkeys(whole) if len(", ".join(label.details)) > _LONGEST_DETAILS]
        short = {label: replace(label, details=(f"variant {next(letters)}",)) for label in long}
        labels = [short.get(label, label) for label in whole]
        methods = [name for cell in cells for name in (cell.model.method, cell.model.title)]
        new = style.new_names([*map(str, labels), *methods, *(cell.test.dataset for cell in cells)])

        def renamed(label: Label, cell: Cell) -> str:
            if str(label) != label.title and str(label) in new:
                return new[str(label)]
            return str(replace(label, title=new.get(label.title) or new.get(cell.model.method, label.title)))

        names = {label: renamed(shown, cell) for label, shown, cell in zip(whole, labels, cells, strict=True)}
        datasets = {cell.test.dataset: new.get(cell.test.dataset, cell.test.dataset) for cell in cells}
        for given in (list(names.values()), list(datasets.values())):
            for name in (name for name in set(given) if new and given.count(name) > 1):
                raise InputError(f"--rename leaves two rows or datasets named '{name}'. Give each its own name.")
        variants = {names[label]: ", ".join(label.details) for label in long}
        return cls([names[label] for label in whole], datasets, variants)
