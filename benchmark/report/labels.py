"""What rows and datasets are called: the words that tell models apart, and the user's new names."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from string import ascii_uppercase
from typing import Any, Self

from fsbench.config import AZS_1, AZS_2, IMPORTED, OWN_TRAIN_CLASSES, STANDARD, SUPPORT, TUNED_BACKBONE, EpisodeConfig
from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.names import group_by
from fsbench.report.style import Style
from fsbench.stats.cells import Cell
from fsbench.stats.selection import short_backbone

_OF_THE_BACKBONE = ("backbone", "weights key", "image size", "preprocess", "normalisation", "backbone weights")
# These are named wherever a table has several, even if no one method has.
ACROSS_METHODS = ("trained on", "preset", "backbone")
_LONGEST_DETAILS, _LONGEST_TEXT = 48, 100


@dataclass(frozen=True)
class Facts:
    """Words for what the user chose, and for all else, which is named only where nothing else tells two apart."""

    chosen: dict[str, str]
    others: dict[str, str]

    @property
    def key(self) -> str:
        return repr(sorted((self.others | self.chosen).items()))


@dataclass(frozen=True)
class Label:
    title: str
    kinds: tuple[str, ...]  # what a reader must know to compare it fairly
    details: tuple[str, ...]

    def __str__(self) -> str:
        return with_details(self.title, [*self.details, *self.kinds])


def setting_text(key: str, value: Any) -> str:
    if key == TUNED_BACKBONE:
        return str(value)
    is_long = isinstance(value, str) and len(value) > _LONGEST_TEXT  # as many prompts are
    return f"{key}={value[: _LONGEST_TEXT // 2]}... ({digest(value)[:6]})" if is_long else f"{key}={value}"


def _normalisation(*parts: tuple[float, ...]) -> str:
    mean, std = ("/".join(f"{value:g}" for value in (part if len(set(part)) > 1 else part[:1])) for part in parts)
    return mean and f"mean {mean} std {std}"


def model_facts(cell: Cell) -> Facts:
    """What `tune` chose is left out, so that its winners share a row. So is what each dataset supplies by itself."""
    model, test, tuned = cell.model, cell.test, cell.tuned_keys
    is_centre_named = model.centred_on not in ("", OWN_TRAIN_CLASSES, SUPPORT)
    settings = {key: setting_text(key, value) for key, value in cell.model.settings.items() if key not in tuned}
    given = {*cell.model.changed, *cell.named_settings}
    chosen = {
        "trained on": " + ".join(model.train_on),
        "centred on": f"centred on {model.centred_on}" if is_centre_named else "",
        "preset": model.preset,
        "backbone": model.backbone,
        "checkpoint": model.checkpoint,
        "declared": model.declared and f"declared {model.declared}",
        "weights key": model.weights_key,
        **{f"set {key}": text for key, text in settings.items() if key in given},
        "tuned": "tuned" if tuned else "",
        "protocol": {STANDARD: "", AZS_1: AZS_1}.get(test.protocol, f"{test.protocol} from {test.fixed_from}"),
    }
    if test.protocol != STANDARD:
        chosen |= {"fixed seed": f"set {test.fixed_seed}", "fixed size": f"{test.fixed_size} fixed images"}
    others = {
        "grid": "over " + " + ".join(key.lstrip("-") for key in tuned) if tuned else "",
        "preprocess": model.preprocess if model.image_size else "",
        "normalisation": _normalisation(model.pixel_mean, model.pixel_std),
        "image size": f"{model.image_size} px" if model.image_size else "",
        "precision": model.precision,
        "version": f"version {model.method_version}",
        **{f"set {key}": text for key, text in settings.items()},
        "backbone weights": f"backbone {model.backbone_digest[:6]}",
        "checkpoint weights": f"checkpoint {model.checkpoint_digest[:6]}",
        "training data": f"data {model.train_digest[:6]}",
        "centring data": f"data {model.centre_digest[:6]}" if is_centre_named else "",
        "declared data": f"declared data {model.declared_digest[:6]}",
        "fixed set": f"fixed set {test.fixed_digest[:6]}" if test.protocol == AZS_2 else "",
    }
    open_facts = _OF_THE_BACKBONE if TUNED_BACKBONE in tuned else ()
    return Facts(*({key: text for key, text in facts.items() if key not in open_facts} for facts in (chosen, others)))


def model_key(cell: Cell) -> tuple[str, str]:
    """Equal for the cells of one row."""
    return cell.model.method, model_facts(cell).key


def test_facts(test: EpisodeConfig) -> Facts:
    chosen = {
        "split": test.split,
        "sampler": f"{test.sampler} sampler",
        "variant": test.variant,
        "queries": f"{test.queries} queries" if test.queries else "",
        "limits": f"limits {'/'.join(map(str, test.limits))}" if test.limits else "",
        "unscored": f"{test.unscored_queries} unscored" if test.unscored_queries else "",
        "episodes": f"{test.episodes} episodes",
        "episode seed": f"episode seed {test.episode_seed}",
    }
    hashes = {
        "data": f"data {test.dataset_digest[:6]}",
        "marks": test.unscored_digest[:6],
        "draws": test.fingerprint[:6],
    }
    return Facts(chosen, hashes)


def distinguish(items: Sequence[Facts], always: Sequence[str] = ()) -> list[list[str]]:
    """For each item, the chosen facts on which the items differ, and then as few others as tell it apart."""
    # An item that was not given a setting has a value for it too, and the two may be equal.
    varying = _varying([item.others | item.chosen for item in items]) | set(always)
    partial = {key for item in items for key in item.chosen if key.startswith("set ")}
    varying |= {key for key in partial if any(key not in item.others for item in items)}
    words = [[text for key, text in item.chosen.items() if text and key in varying] for item in items]
    for key in dict.fromkeys(key for item in items for key in item.others):
        for places in group_by(range(len(words)), lambda place: tuple(words[place])).values():
            texts = [items[place].others.get(key, "") for place in places]
            for place, text in zip(places, texts, strict=True) if len(set(texts)) > 1 else ():
                words[place] += [text] if text else []
    return words


def episode_details(
    tests: Iterable[EpisodeConfig], heading: Callable[[EpisodeConfig], Hashable]
) -> dict[EpisodeConfig, list[str]]:
    """For each set of episodes, the words that tell it from the others under the same heading."""
    details: dict[EpisodeConfig, list[str]] = {}
    for alike in group_by(dict.fromkeys(tests), heading).values():
        details.update(zip(alike, distinguish([test_facts(test) for test in alike]), strict=True))
    return details


def label_models(cells: Sequence[Cell]) -> list[Label]:
    """One for each cell. Models are told apart among those of one title."""
    keys = [model_key(cell) for cell in cells]
    members: dict[tuple[str, str], list[Cell]] = {}
    for key, cell in zip(keys, cells, strict=True):
        members.setdefault(key, []).append(cell)
    facts = {key: _shared_facts(alike) for key, alike in members.items()}
    always = [key for key in ACROSS_METHODS if len({one.chosen.get(key) or "" for one in facts.values()} - {""}) > 1]
    short = _short_names({cell.model.backbone for cell in cells})

    labels = {}
    for title in dict.fromkeys(cell.model.title for cell in cells):
        family = [key for key, alike in members.items() if alike[0].model.title == title]
        shown = distinguish([facts[key] for key in family], [*always, "tuned", "protocol"])
        for key, details in zip(family, shown, strict=True):
            kinds = {
                IMPORTED: any(cell.model.is_imported for cell in members[key]),
                "transductive": any(cell.model.transductive for cell in members[key]),
                "reads class names": any(cell.model.reads_class_names for cell in members[key]),
            }
            labels[key] = Label(title, tuple(filter(kinds.get, kinds)), tuple(short.get(one, one) for one in details))
    return [labels[key] for key in keys]


def cell_labels(cells: Sequence[Cell]) -> list[str]:
    return list(map(str, label_models(cells)))


def with_details(name: str, details: Sequence[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name


def _shared_facts(cells: Sequence[Cell]) -> Facts:
    """A setting counts as chosen if any of a model's runs was given it."""
    each = [model_facts(cell) for cell in cells]
    return max(each, key=lambda facts: len(facts.chosen))


def _short_names(backbones: set[str]) -> dict[str, str]:
    counts = Counter(map(short_backbone, backbones))
    return {name: short_backbone(name) for name in backbones if counts[short_backbone(name)] == 1}


def _varying(items: Sequence[Mapping[str, str]]) -> set[str]:
    counts = Counter(key for key, _ in {pair for facts in items for pair in facts.items()})
    return {key for key, count in counts.items() if count > 1}


@dataclass(frozen=True)
class DisplayNames:
    labels: list[str]  # one for each cell
    datasets: dict[str, str]
    titles: dict[str, str]  # of the methods that are renamed
    variants: dict[str, str]  # by label: the details that were too long for it
    keys: dict[str, list[str]]  # under `--ablation`, by label: the method, and then its value in each of the `settings`
    settings: list[str]

    @property
    def notes(self) -> list[str]:
        return [f"{label}: {details}." for label, details in self.variants.items()]

    def split_of(self, test: EpisodeConfig) -> str:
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
        long, varied = ([], _varied(cells, whole)) if style.ablation else (long, {})
        short = {label: replace(label, details=(f"variant {next(letters)}",)) for label in long}
        labels = [short.get(label, label) for label in whole]
        methods = [name for cell in cells for name in (cell.model.method, cell.model.title)]
        old_datasets = list(dict.fromkeys(name for cell in cells for name in _datasets_of(cell)))
        new = style.new_names([*map(str, labels), *methods, *old_datasets, *varied])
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
        keys = {}
        for label, cell in dict(zip(whole, cells, strict=True)).items() if varied else ():
            texts = [own[label] for own in varied.values()]
            rest = replace(label, details=tuple(one for one in label.details if one not in texts))
            values = [_value(key, text, cell, datasets) for key, text in zip(varied, texts, strict=True)]
            keys[names[label]] = [names[label] if str(label) in new else renamed(rest, cell), *values]
        return cls(
            [names[label] for label in whole], datasets, titles, variants, keys, [new.get(key, key) for key in varied]
        )


def _varied(cells: Sequence[Cell], labels: Sequence[Label]) -> dict[str, dict[Label, str]]:
    """The choices that tell rows apart, with the words for each row's. A row that has no such setting has none."""
    short, facts = _short_names({cell.model.backbone for cell in cells}), {}
    for label, cell in zip(labels, cells, strict=True):
        found = model_facts(cell)
        facts[label] = {key: short.get(text, text) for key, text in (found.others | found.chosen).items()}
    keys = dict.fromkeys(key for label, own in facts.items() for key, text in own.items() if text in label.details)
    if not keys:
        raise InputError("--ablation needs rows of one method that differ in a setting. Make them with --grid.")
    return {key.removeprefix("set "): {label: own.get(key, "") for label, own in facts.items()} for key in keys}


def _value(key: str, text: str, cell: Cell, datasets: Mapping[str, str]) -> str:
    if key in cell.model.settings and text:
        value = cell.model.settings[key]
        if isinstance(value, bool | list):
            return ", ".join(map(str, value)) if isinstance(value, list) else "yes" if value else "no"
        return text.removeprefix(f"{key}=")
    return " + ".join(map(datasets.__getitem__, cell.model.train_on)) if key == "trained on" else text


def _datasets_of(cell: Cell) -> list[str]:
    return list(filter(None, [cell.test.dataset, *cell.model.train_on, cell.model.tuned_on]))
