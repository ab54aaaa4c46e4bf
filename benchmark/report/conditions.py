"""The notes on how models were made, and on their episodes."""

import json
import re
from collections.abc import Mapping, Sequence

from fsbench.config import IMPORTED, EpisodeConfig
from fsbench.core.device import MIXED_PRECISION
from fsbench.core.names import by_fact, group_by, some
from fsbench.datasets.prompts import USUAL, usual_prompts
from fsbench.datasets.resizing import NATIVE
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.datasets.samplers.fixed import AnyWaySampler
from fsbench.report.labels import setting_text
from fsbench.stats.cells import Cell
from fsbench.stats.selection import short_backbone

LabelledCells = Sequence[tuple[str, Cell]]
_NOTABLE_SHARE_OF_COPIES = 0.01


def _seeds(cell: Cell) -> int:
    """An untrained method that no seed changes has one run, however often it was stored."""
    return len(cell.runs) if cell.model.train_on or cell.std else 1


def conditions(cell: Cell) -> str:
    model, seeds, selected_on = cell.model, _seeds(cell), cell.runs[0].selected_on
    parts = [
        "supervised" if model.supervised else "",
        model.train_on and f"trained on {' + '.join(model.train_on)}",
        model.preset and f"preset {model.preset}",
        *_changes(cell),
        model.checkpoint and f"checkpoint {model.checkpoint}",
        model.backbone,
        model.declared and f"declared {model.declared}",
        model.weights_key and f"its {model.weights_key}",
        f"{model.image_size} px" if model.image_size else "",
        "native resize and crop" if model.preprocess == NATIVE and model.image_size else "",
        f"mixed precision ({MIXED_PRECISION})" if cell.precision == MIXED_PRECISION else "",
        f"mean of {seeds} seeds" if seeds > 1 else ("one training run" if model.train_on else ""),
        selected_on and f"selected on {selected_on}",
    ]
    return ", ".join(part for part in parts if part and isinstance(part, str))


def condition_summary(cells: LabelledCells, variants: Mapping[str, str]) -> list[str]:
    """Sentences, each true of the rows that it names, or else of all. What differs between rows is in their labels."""
    rows = group_by(cells, lambda pair: pair[0])
    models = [cell.model for _, cell in cells]
    is_shared = {
        key: len({getattr(model, key) for model in models if getattr(model, key)}) == 1
        for key in ("backbone", "preset", "train_on")
    }
    trained = [label for label, own in rows.items() if any(cell.model.train_on for _, cell in own)]
    facts: dict[str, list[str]] = {}
    for label, own in rows.items():
        model, counts = own[0][1].model, sorted({_seeds(cell) for _, cell in own})
        seeds = " or ".join(map(str, counts))
        how = (
            ""
            if counts == [1] and not model.train_on
            else "trained once"
            if counts == [1]
            else f"mean of {seeds} seeds"
        )
        source = " + ".join(model.train_on) * is_shared["train_on"]
        found = [
            is_shared["backbone"] and model.backbone and f"backbone {short_backbone(model.backbone)}",
            is_shared["preset"] and model.preset and f"preset {model.preset}",
            how + (f" on {source}" if counts == [1] else f", trained on {source}") * bool(source),
            *_unsaid(f"{label} {variants.get(label, '')}", own[0][1]),
        ]
        for fact in filter(None, found):
            facts.setdefault(str(fact), []).append(label)
    sentences: list[str] = []
    for labels, own_facts in group_by(facts, lambda fact: tuple(facts[fact])).items():
        text, others = ", ".join(own_facts), [label for label in rows if label not in labels]
        if not others:
            sentences.insert(0, f"{text[0].upper()}{text[1:]}.")
        elif len(labels) > 2 and list(labels) == trained:
            sentences.append(f"Trained methods: {text}.")
        else:
            named = f"All but {', '.join(others)}" if len(others) < min(3, len(labels) - 1) else some(labels)
            sentences.append(f"{named}: {text}.")
    return sentences


def tuning_notes(cells: LabelledCells) -> list[str]:
    winners: dict[tuple[str, str, str], list[tuple[str, str]]] = {}
    for label, cell in cells:
        if tuning := cell.runs[0].tuning:
            chosen = ", ".join(setting_text(*choice) for choice in tuning.ranking[0].choices.items())
            places = winners.setdefault((label, cell.model.tuned_on, tuning.grid), [])
            places.append((f"{cell.test.dataset} {cell.test.task}", chosen))
    notes = []
    for (label, source, text), places in winners.items():
        grid = [f"{key.lstrip('-')} in {{{', '.join(map(str, values))}}}" for key, values in json.loads(text).items()]
        is_alike = len({fact for _, fact in places}) == 1 < len(places)
        is_everywhere = is_alike and sum(key[0] == label for key in winners) == 1
        choices = [places[0][1]] if is_everywhere else by_fact(places, "{fact} for {names}")
        notes.append(f"{label}: chosen on {source}:val over {' and '.join(grid)}: {'; '.join(choices)}.")
    return notes


def label_notes(cells: LabelledCells) -> list[str]:
    """For each all-way dataset, as in "Labels seen in a draw of pets at 1, 4 shots: 37, 148 by A; 74, 296 by B"."""
    counted = [
        (re.sub(r" \(reads class names\)|, reads class names", "", label), cell)
        for label, cell in cells
        if cell.runs[0].labels_seen is not None
    ]
    notes = []
    for (dataset, split), own in group_by(counted, lambda pair: (pair[1].test.dataset, pair[1].test.split)).items():
        shots, counts = sorted({cell.test.shots or 0 for _, cell in own}), []
        for label, row in group_by(own, lambda pair: pair[0]).items():
            seen = {cell.test.shots: str(cell.runs[0].labels_seen) for _, cell in row}
            counts.append(
                (label, "none" if set(seen.values()) == {"0"} else "/".join(seen.get(one, "-") for one in shots))
            )
        name, by_whom = dataset + f" ({split})" * (split != "test"), "; ".join(by_fact(counts, "{fact} by {names}"))
        notes.append(
            f"Labels seen in a draw of {name}, at {'/'.join(map(str, shots))} shot{'s' * (shots != [1])}: {by_whom}."
        )
    return notes


def prompt_notes(cells: LabelledCells) -> list[str]:
    """A prompt that the user set is among a row's settings."""
    facts = []
    for _, cell in cells:
        if cell.model.reads_class_names and cell.model.settings.get("prompt") == USUAL:
            first, *others = usual_prompts(cell.runs[0].provenance.get("benchmark", ""))
            facts.append((cell.test.dataset, f"'{first}'" + f" and {len(others)} more, averaged" * bool(others)))
    return by_fact(dict.fromkeys(facts), "Usual prompt on {names}: {fact}")


def _changes(cell: Cell) -> list[str]:
    changed = [key for key in cell.model.settings if key in cell.model.changed and key not in cell.tuned_keys]
    return [setting_text(key, cell.model.settings[key]) for key in changed]


def _unsaid(said: str, cell: Cell) -> list[str]:
    model = cell.model
    facts = [
        *_changes(cell),
        model.checkpoint,
        model.declared and f"declared {model.declared}",
        MIXED_PRECISION if cell.precision == MIXED_PRECISION else "",
        # A new name may have dropped these.
        "transductive" if model.transductive else "",
        "reads class names" if model.reads_class_names else "",
        IMPORTED if model.is_imported else "",
    ]
    return [fact for fact in facts if fact and not re.search(rf"{re.escape(fact)}(?![\w.])", said)]


def episode_facts(cell: Cell) -> str:
    test = cell.test
    parts = [
        _size(test),
        test.variant,
        "not the official number of images" if test.subset else "",
        f"a resized or cropped copy (about {test.resized} pixels long)" if test.resized else "",
        _near_copies(cell),
        f"{test.unscored_queries} queries unscored because a fixed set holds their images"
        if test.unscored_queries
        else "",
    ]
    return ", ".join(filter(None, parts))


def episode_counts(tested: LabelledCells) -> str:
    """The cells are labelled with their datasets."""
    counts = sorted({cell.test.episodes for _, cell in tested})
    kinds = dict.fromkeys("draw" if cell.test.is_all_way else "episode" for _, cell in tested)
    span = " to ".join(dict.fromkeys(f"{count:,}" for count in counts[:1] + counts[-1:]))
    return span and f"{span} {' or '.join(kind + 's' * (counts != [1]) for kind in kinds)}"


def data_summary(tested: LabelledCells) -> list[str]:
    others = [(name, "") for name, cell in tested if cell.test.subset or cell.test.resized]
    return by_fact(others, "Not the official number or size of images: {names}.", 4)


def _near_copies(cell: Cell) -> str:
    facts = cell.runs[0].provenance
    copies, images = facts.get("near_copies", 0), facts.get("images", 0)
    return (
        f"{copies} of {images} images have a near copy in their class"
        if copies > _NOTABLE_SHARE_OF_COPIES * images
        else ""
    )


def _size(test: EpisodeConfig) -> str:
    if test.is_all_way:
        scored = f"all the {test.split} images" if test.sampler == AllWaySampler.name else "its validation images"
        return f"{test.episodes} draw{'s' * (test.episodes > 1)} of the support, each scored on {scored}"
    return ", ".join(
        filter(None, [f"{test.episodes} episodes" + (" from a file" if test.sampler == "file" else ""), _shape(test)])
    )


def _shape(test: EpisodeConfig) -> str:
    if test.sampler == AnyWaySampler.name:
        return "Meta-Album's sampler with 2 to {} ways, 1 to {} shots and {} queries a class".format(
            *test.limits, test.queries
        )
    if test.limits:
        return "Meta-Dataset's sampler with at most {} ways, {} support images and {} queries a class".format(
            *test.limits
        )
    if test.has_unequal_queries:
        how_often = f" (in {test.task}, {test.redraws} draws did not fit the classes and were redrawn)"
        redrawn = how_often if test.redraws else ""
        return f"on average {test.queries} queries a class, in Dirichlet shares{redrawn}"
    return f"{test.queries} queries a class" if test.queries else ""
