"""The notes under a table: what a reader must know before quoting it."""

from collections.abc import Callable, Iterable, Sequence

from fsbench.core.device import MIXED_PRECISION
from fsbench.core.names import some
from fsbench.datasets.resizing import NATIVE
from fsbench.datasets.samplers import AnyWaySampler
from fsbench.methods.api.registry import CONTROL
from fsbench.results.cells import Cell
from fsbench.results.record import AZS_1, AZS_2, OWN_TRAIN_CLASSES, SUPPORT, TrialInfo
from fsbench.results.scopes import MEANINGS
from fsbench.results.statistics import CLASSES, EPISODES

LEAKAGE_MARKS = {"leaked": "†", "overlap": "‡", "unknown": "?", "clean": "", "": ""}

NO_CLASS_INTERVAL = "Where every episode holds the same classes, there is no interval or test over classes."

_CLASS_NAMES = (
    "Reads class names: it is given the tested classes' names, so it competes for the marks only where all do."
)
_CENTRES = {
    OWN_TRAIN_CLASSES: "the mean of the tested dataset's train classes",
    SUPPORT: "each episode's support mean, a departure, since there are no train classes and no --train-on",
}
_NOTABLE_SHARE_OF_COPIES = 0.01

LabelledCells = Sequence[tuple[str, Cell]]


def notes_for(cells: LabelledCells, scope: str = EPISODES) -> list[str]:
    """`scope` is that of the intervals shown."""
    remarks = by_fact(((label, cell.runs[0].note) for label, cell in cells if cell.runs[0].note), "{names}: {fact}")
    cells = [(label, cell) for label, cell in cells if cell.applicable]
    return [
        f"Accuracy (%) ± the 95% interval over {scope_words(scope)}."
        + (" NwKs is N-way K-shot." if any(cell.test.ways for _, cell in cells) else ""),
        *_flag(cells, lambda cell: scope == CLASSES and cell.interval(scope) is None, NO_CLASS_INTERVAL),
        *by_fact(((cell.test.dataset, _episodes(cell)) for _, cell in cells), "{names}: {fact}."),
        *by_fact(((label, _conditions(cell)) for label, cell in cells), "{names}: {fact}."),
        *_flag(
            cells, lambda cell: cell.model.transductive, "Transductive: a query's score depends on the other queries."
        ),
        *_flag(cells, lambda cell: cell.model.reads_class_names, _CLASS_NAMES),
        *_centring(cells),
        *_normalised(cells),
        *by_fact(
            (
                (cell.test.dataset, str(len(skipped)))
                for _, cell in cells
                if (skipped := cell.runs[0].provenance.get("skipped"))
            ),
            "{names}: {fact} unreadable or missing test or training items were skipped; the results list them.",
        ),
        *dict.fromkeys(text for _, cell in cells for text in cell.runs[0].provenance.get("data_warnings", ())),
        *_protocols(cells),
        *remarks,
        *leakage_notes(cells),
        *_control_wins(cells),
    ]


def scope_words(scope: str) -> str:
    return scope if scope == EPISODES else f"{scope} (for {MEANINGS[scope]})"


def over_episodes_note(cells: Sequence[Cell], subject: str) -> list[str]:
    """For `cells` whose tests fell back from images to episodes."""
    names = list(dict.fromkeys(f"{cell.test.dataset} {cell.test.task}" for cell in cells))
    note = (
        f"{subject} on {some(names)} are over episodes, so they may not hold for new images: some results there are in "
        "format 1, or lack their side file. --over images names the command that mends that."
    )
    return [note] if names else []


def by_fact(named_facts: Iterable[tuple[str, str]], template: str, limit: int | None = None) -> list[str]:
    """A note for each distinct fact, naming all that share it, or at most `limit` of them."""
    names: dict[str, dict[str, None]] = {}
    for name, fact in named_facts:
        names.setdefault(fact, {})[name] = None
    return [
        template.format(names=some(list(sharing), limit or len(sharing)), fact=fact) for fact, sharing in names.items()
    ]


def _flag(cells: LabelledCells, applies: Callable[[Cell], bool], note: str) -> list[str]:
    return [note] if any(applies(cell) for _, cell in cells) else []


def _episodes(cell: Cell) -> str:
    test = cell.test
    facts = cell.runs[0].provenance
    near_copies = facts.get("near_copies", 0)
    parts = [
        f"{test.episodes} episodes" + (" from a file" if test.sampler == "file" else ""),
        _shape(test),
        test.variant,
        "a subset of the official images" if test.subset else "",
        f"a resized or cropped copy (about {test.resized} pixels long)" if test.resized else "",
        f"{near_copies} of {facts.get('images')} images have a near copy in their class"
        if near_copies > _NOTABLE_SHARE_OF_COPIES * facts.get("images", 0)
        else "",
        f"{test.unscored_queries} queries unscored because a fixed set holds their images"
        if test.unscored_queries
        else "",
    ]
    return ", ".join(filter(None, parts))


def _shape(test: TrialInfo) -> str:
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


def _centring(cells: LabelledCells) -> list[str]:
    notes = []
    for source in dict.fromkeys(cell.model.centred_on for _, cell in cells if cell.model.centred_on):
        centred = [(label, cell.test.dataset) for label, cell in cells if cell.model.centred_on == source]
        labels, datasets = (", ".join(dict.fromkeys(names)) for names in zip(*centred, strict=True))
        notes.append(f"{labels} on {datasets}: centred on {_CENTRES.get(source, f'the mean of {source}')}.")
    return notes


def _normalised(cells: LabelledCells) -> list[str]:
    scores: dict[TrialInfo, list[str]] = {}
    for label, cell in cells:
        if cell.test.sampler == AnyWaySampler.name:
            score, interval = cell.normalised
            text = f"{label} {score:.2f}" + ("" if interval is None else f" ± {interval:.2f}")
            scores.setdefault(cell.test, []).append(text)
    return [
        f"Normalised accuracy (%, 0 at chance) on {test.dataset}, {test.episodes} {test.task} episodes: "
        f"{'; '.join(texts)}."
        for test, texts in scores.items()
    ]


def _protocols(cells: LabelledCells) -> list[str]:
    sources = {AZS_1: "of the tested dataset", AZS_2: "that all datasets share"}
    used = dict.fromkeys((cell.test.protocol, cell.test.fixed_size) for _, cell in cells if cell.test.fixed_size)
    return [
        f"{protocol}: features adapt to {size} fixed images {sources[protocol]}; classifiers get each task's support."
        for protocol, size in used
    ]


def _conditions(cell: Cell) -> str:
    model, seeds, selected_on = cell.model, len(cell.runs), cell.runs[0].selected_on
    changed = cell.runs[0].provenance.get("changed_settings", ())
    parts = [
        model.preset and f"preset {model.preset}",
        *(f"{key}={value}" for key, value in model.settings.items() if key in changed),
        model.checkpoint and f"checkpoint {model.checkpoint}",
        model.backbone,
        model.declared and f"declared {model.declared}",
        model.weights_key and f"its {model.weights_key}",
        f"{model.image_size} px" if model.image_size else "",
        "native resize and crop" if model.preprocess == NATIVE else "",
        f"mixed precision ({MIXED_PRECISION})" if cell.precision == MIXED_PRECISION else "",
        f"mean of {seeds} seeds" if seeds > 1 else ("one training run" if model.train_on else ""),
        selected_on and f"weights selected on {selected_on}",
    ]
    return ", ".join(filter(None, parts))


def leakage_notes(cells: LabelledCells) -> list[str]:
    notes = []
    for status, mark in LEAKAGE_MARKS.items():
        marked = [(label, cell) for label, cell in cells if mark and cell.runs[0].leakage == status]
        for dataset in dict.fromkeys(cell.test.dataset for _, cell in marked):
            reasons = ((label, cell.runs[0].leakage_reason) for label, cell in marked if cell.test.dataset == dataset)
            notes += [
                f"{mark} {status.capitalize()} on {dataset}, {note}"
                for note in by_fact(reasons, "for {names}: {fact}.")
            ]
    return notes


def _control_wins(cells: LabelledCells) -> list[str]:
    def conditions(cell: Cell) -> object:
        return cell.model.backbone_digest, cell.model.precision, cell.test

    controls = {conditions(cell): cell for _, cell in cells if cell.model.method == CONTROL and not cell.model.settings}
    outcomes: dict[str, list[bool]] = {}
    for label, cell in cells:
        control = controls.get(conditions(cell))
        if control and cell.model.train_on:
            outcomes.setdefault(label, []).append(control.accuracy > cell.accuracy)
    beaten = [f"{label} in {sum(wins)} of {len(wins)} columns" for label, wins in outcomes.items() if any(wins)]
    return [f"The control, SimpleShot on the same backbone, scores above {'; '.join(beaten)}."] if beaten else []
