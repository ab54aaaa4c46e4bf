"""The fewest words that tell similar rows, or similar columns, apart."""

from collections import Counter
from collections.abc import Sequence

from fsbench.results.cells import Cell
from fsbench.results.record import AZS_1, AZS_2, OWN_TRAIN_CLASSES, STANDARD, SUPPORT, ModelInfo, TrialInfo

# Facts that a reader understands, and hashes to fall back on where those are all equal.
Facts = tuple[dict[str, str], dict[str, str]]


def model_facts(cell: Cell) -> Facts:
    model, test = cell.model, cell.test
    # What each dataset supplies by itself shares a row.
    is_centre_named = model.centred_on not in ("", OWN_TRAIN_CLASSES, SUPPORT)
    readable = {
        "trained on": " + ".join(model.train_on),
        "centred on": f"centred on {model.centred_on}" if is_centre_named else "",
        "protocol": {STANDARD: "", AZS_1: AZS_1}.get(test.protocol, f"{test.protocol} from {test.fixed_from}"),
        "preset": model.preset,
        "backbone": model.backbone,
        "checkpoint": model.checkpoint,
        "declared": model.declared and f"declared {model.declared}",
        "weights key": model.weights_key,
        "image size": f"{model.image_size} px" if model.image_size else "",
        "preprocess": model.preprocess if model.image_size else "",
        "precision": model.precision,
    }
    if test.protocol != STANDARD:
        readable |= {"fixed seed": f"set {test.fixed_seed}", "fixed size": f"{test.fixed_size} fixed images"}
    readable |= {f"set {key}": f"{key}={value}" for key, value in model.settings.items()}
    hashes = {
        "version": f"version {model.method_version}",
        "backbone weights": f"backbone {model.backbone_digest[:6]}",
        "checkpoint weights": f"checkpoint {model.checkpoint_digest[:6]}",
        "training data": f"data {model.train_digest[:6]}",
        "centring data": f"data {model.centre_digest[:6]}" if is_centre_named else "",
        "declared data": f"declared data {model.declared_digest[:6]}",
        "fixed set": f"fixed set {test.fixed_digest[:6]}" if test.protocol == AZS_2 else "",
    }
    return readable, hashes


def test_facts(test: TrialInfo) -> Facts:
    readable = {
        "split": test.split,
        "sampler": f"{test.sampler} sampler",
        "variant": test.variant,
        "queries": f"{test.queries} queries" if test.queries else "",
        "limits": f"limits {'/'.join(map(str, test.limits))}" if test.limits else "",
        "unscored": f"{test.unscored_queries} unscored" if test.unscored_queries else "",
        "episodes": f"{test.episodes} episodes",
        "episode seed": f"episode seed {test.episode_seed}",
    }
    return readable, {
        "data": f"data {test.dataset_digest[:6]}",
        "unscored": test.unscored_digest[:6],
        "episodes": test.fingerprint[:6],
    }


def distinguish(items: Sequence[Facts]) -> list[list[str]]:
    """For each item, the readable facts on which the items differ, and hashes where those do not suffice."""
    by_preset: dict[str | None, list[dict[str, str]]] = {}
    twins: dict[str, list[dict[str, str]]] = {}
    for readable, hashes in items:
        by_preset.setdefault(readable.get("preset"), []).append(readable)
        twins.setdefault(repr(sorted(readable.items())), []).append(hashes)
    # A preset stands for its settings, so these are compared only within one.
    overall = {key for key in _varying([readable for readable, _ in items]) if not key.startswith("set ")}
    shown = {preset: overall | _varying(group) for preset, group in by_preset.items()}
    shown_hashes = {readable: _varying(group) for readable, group in twins.items()}
    return [
        [value for key, value in readable.items() if value and key in shown[readable.get("preset")]]
        + [value for key, value in hashes.items() if value and key in shown_hashes[repr(sorted(readable.items()))]]
        for readable, hashes in items
    ]


def cell_labels(cells: Sequence[Cell]) -> list[str]:
    """A name for each cell's model, outside the table's groups."""
    facts = [model_facts(cell) for cell in cells]
    for cell, (readable, hashes) in zip(cells, facts, strict=True):
        if cell.is_trained_on_its_dataset_alone:
            readable["trained on"], hashes["training data"] = "in-domain", ""
    return label_models([cell.model for cell in cells], facts, [cell.model.title for cell in cells])


def label_models(
    models: Sequence[ModelInfo], facts: Sequence[Facts], families: Sequence[object], always: Sequence[str] = ()
) -> list[str]:
    """Models are told apart within their family. The facts named in `always` are given even where they do not vary."""
    places: dict[object, list[int]] = {}
    for place, family in enumerate(families):
        places.setdefault(family, []).append(place)
    labels = [""] * len(models)
    for members in places.values():
        for place, details in zip(members, distinguish([facts[place] for place in members]), strict=True):
            model, readable = models[place], facts[place][0]
            kinds = [
                "supervised" if model.supervised else "",
                "transductive" if model.transductive else "",
                "reads class names" if model.reads_class_names else "",
                readable["protocol"],
            ]
            words = [*(readable[key] for key in always), *kinds, *details]
            labels[place] = with_details(model.title, list(dict.fromkeys(filter(None, words))))
    return labels


def with_details(name: str, details: Sequence[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name


def _varying(items: Sequence[dict[str, str]]) -> set[str]:
    counts = Counter(key for key, _ in {pair for facts in items for pair in facts.items()})
    return {key for key, count in counts.items() if count > 1}
