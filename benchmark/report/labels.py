"""The fewest words that tell similar rows, or similar columns, apart."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fsbench.core.grouping import group_by
from fsbench.results.cells import Cell
from fsbench.results.record import AZS_1, AZS_2, OWN_TRAIN_CLASSES, STANDARD, SUPPORT, TrialInfo
from fsbench.results.selection import short_backbone
from fsbench.results.tuning import BACKBONE

_OF_THE_BACKBONE = ("backbone", "weights key", "image size", "preprocess", "backbone weights")
# These are named wherever a table has several, even if no one method has.
ACROSS_METHODS = ("trained on", "preset", "backbone")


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
    return str(value) if key == BACKBONE else f"{key}={value}"


def model_facts(cell: Cell) -> Facts:
    """What `tune` chose is left out, so that its winners share a row. So is what each dataset supplies by itself."""
    model, test, tuned = cell.model, cell.test, cell.tuned_keys
    is_centre_named = model.centred_on not in ("", OWN_TRAIN_CLASSES, SUPPORT)
    settings = {key: setting_text(key, value) for key, value in cell.settings.items() if key not in tuned}
    given = {*cell.changed_settings, *cell.named_settings}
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
    open_facts = _OF_THE_BACKBONE if BACKBONE in tuned else ()
    return Facts(*({key: text for key, text in facts.items() if key not in open_facts} for facts in (chosen, others)))


def model_key(cell: Cell) -> tuple[str, str]:
    """Equal for the cells of one row."""
    return cell.model.method, model_facts(cell).key


def test_facts(test: TrialInfo) -> Facts:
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


def episode_details(tests: Iterable[TrialInfo], heading: Callable[[TrialInfo], Hashable]) -> dict[TrialInfo, list[str]]:
    """For each set of episodes, the words that tell it from the others under the same heading."""
    details: dict[TrialInfo, list[str]] = {}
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
