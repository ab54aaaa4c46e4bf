"""The names that a table or a figure gives its models and datasets, after the user's --rename."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from string import ascii_uppercase
from typing import Self

from fsbench.core.errors import InputError
from fsbench.report.labels import Label, label_models
from fsbench.report.style import Style
from fsbench.results.cells import Cell
from fsbench.results.record import TrialInfo

_LONGEST_DETAILS = 48


@dataclass(frozen=True)
class Names:
    labels: list[str]  # one for each cell
    datasets: dict[str, str]
    titles: dict[str, str]  # of the methods that are renamed
    variants: dict[str, str]  # by label: the details that were too long for it

    @property
    def notes(self) -> list[str]:
        return [f"{label}: {details}." for label, details in self.variants.items()]

    def split_of(self, test: TrialInfo) -> str:
        """The dataset's name, with the split unless that is the test classes."""
        return self.datasets[test.dataset] + ("" if test.split == "test" else f" ({test.split})")

    def shown(self, cell: Cell) -> Cell:
        """A copy for the notes, which speak of it by the new names. It cannot find its side files."""

        def name(old: str) -> str:
            return self.datasets.get(old, old)

        model, test = cell.model, cell.test
        changed = [old for old in _datasets_of(cell) if name(old) != old]
        if not changed and model.title not in self.titles:
            return cell

        def said(text: str) -> str:
            """Reasons name a dataset after 'on', and `selected_on` before ':val'."""
            names = "|".join(map(re.escape, sorted(changed, key=len, reverse=True))) or "(?!)"
            pattern = rf"(?<= on )({names})(?= includes| has| shares|,|;|$)|(?<![^,])({names})(?=:val)"
            return re.sub(pattern, lambda found: name(found[0]), text)

        title, train_on = self.titles.get(model.title, model.title), tuple(map(name, model.train_on))
        model = replace(
            model, title=title, train_on=train_on, tuned_on=name(model.tuned_on), centred_on=name(model.centred_on)
        )
        test = replace(test, dataset=name(test.dataset))
        return Cell(
            tuple(
                replace(
                    run,
                    model=model,
                    test=test,
                    selected_on=said(run.selected_on),
                    leakage_reason=said(run.leakage_reason),
                )
                for run in cell.runs
            )
        )

    @classmethod
    def of(cls, cells: Sequence[Cell], style: Style) -> Self:
        """A new name for a label replaces all of it. One for a method keeps the words in brackets."""
        whole = label_models(cells)
        letters = ("".join(word) for length in count(1) for word in product(ascii_uppercase, repeat=length))
        long = [label for label in dict.fromkeys(whole) if len(", ".join(label.details)) > _LONGEST_DETAILS]
        short = {label: replace(label, details=(f"variant {next(letters)}",)) for label in long}
        labels = [short.get(label, label) for label in whole]
        methods = [name for cell in cells for name in (cell.model.method, cell.model.title)]
        old_datasets = list(dict.fromkeys(name for cell in cells for name in _datasets_of(cell)))
        new = style.new_names([*map(str, labels), *methods, *old_datasets])
        datasets = {name: new.get(name, name) for name in old_datasets}
        titles = {
            cell.model.title: title
            for cell in cells
            if (title := new.get(cell.model.title) or new.get(cell.model.method))
        }

        def renamed(label: Label, cell: Cell) -> str:
            if str(label) != label.title and str(label) in new:
                return new[str(label)]
            sources = {" + ".join(cell.model.train_on): " + ".join(map(datasets.__getitem__, cell.model.train_on))}
            details = tuple(sources.get(detail, detail) for detail in label.details)
            return str(replace(label, title=titles.get(label.title, label.title), details=details))

        names = {label: renamed(shown, cell) for label, shown, cell in zip(whole, labels, cells, strict=True)}
        for given in (list(names.values()), list(datasets.values())):
            if new and (repeated := [name for name in given if given.count(name) > 1]):
                raise InputError(f"--rename leaves two rows or datasets named '{repeated[0]}'. Give each its own name.")
        variants = {names[label]: ", ".join(label.details) for label in long}
        return cls([names[label] for label in whole], datasets, titles, variants)


def _datasets_of(cell: Cell) -> list[str]:
    return list(filter(None, [cell.test.dataset, *cell.model.train_on, cell.model.tuned_on]))
