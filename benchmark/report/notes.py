"""The notes under a table: what a reader must know before quoting it."""

from collections.abc import Callable, Collection, Mapping, Sequence

from fsbench.config import AZS_1, AZS_2, OWN_TRAIN_CLASSES, SUPPORT, EpisodeConfig
from fsbench.core.names import by_fact
from fsbench.datasets.samplers.fixed import AnyWaySampler
from fsbench.methods.api.registry import CONTROL
from fsbench.report.conditions import (
    LabelledCells,
    condition_summary,
    conditions,
    episode_facts,
    episode_summary,
    label_notes,
    prompt_notes,
    tuning_notes,
)
from fsbench.report.labels import DisplayNames
from fsbench.report.sheet import Notes
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import MEANINGS
from fsbench.stats.intervals import CLASSES, EPISODES

LEAKAGE_MARKS = {"leaked": "†", "overlap": "‡", "unknown": "?", "clean": "", "": ""}
IN_DOMAIN_MARK = "°"

NO_CLASS_INTERVAL = "Where every episode holds the same classes, there is no interval or test over classes."

_SAME_CLASSES = "every episode holds the same classes."
_NO_IMAGES = (
    "some results there do not know their images. `fsbench upgrade` adds those, and "
    "--over episodes tests for these same images alone."
)
_CLASS_NAMES = "Reads class names: it is given the tested classes' names."
_CENTRES = {
    OWN_TRAIN_CLASSES: "the mean of the tested dataset's train classes",
    SUPPORT: "each episode's support mean, a departure, since there are no other classes and no --train-on",
}
_WHOLE_POOL = "Where the support is every train image, intervals and marks hold for these train images only."
_IMPORTED = "Imported: another program gave these answers on the same episodes. fsbench did not run or check it."
_FEW_NAMES = 3
_NO_DEVIATION = "There is none for one seed, nor for an untrained method that no seed changes."
_TRANSDUCTIVE = "Transductive: a query's score depends on the other queries."
_LEAKAGE_MEANINGS = {
    "leaked": "Leaked: it saw tested classes or images in training.",
    "overlap": "Overlap: it saw related classes, or a few tested images.",
    "unknown": "Leakage unknown.",
}


def notes_for(
    cells: LabelledCells,
    scope: str | None,
    own: Notes = Notes(),
    names: DisplayNames | None = None,
) -> Notes:
    """`scope` is that of the intervals, or None for deviations over seeds.

    The table's `own` notes come second. A paper's table has no `names`, and has its own words on each row's conditions.
    """
    in_paper, datasets = names is None, names.datasets if names else {}
    remarks = [(label, cell.runs[0].note) for label, cell in cells if cell.runs[0].note]
    stored = [(label, cell) for label, cell in cells if cell.applicable]
    cells = [(label, names.shown(cell) if names else cell) for label, cell in stored]
    tested = [(cell.test.dataset, cell) for _, cell in cells]
    spread = f" ± the 95% interval over {scope_words(scope)}" if scope else " ± the standard deviation over seeds"
    legend = mark_legend([cell for _, cell in cells], in_domain=not in_paper)
    opening = [
        f"Accuracy (%){spread if scope or not in_paper else ''}."
        + (" NwKs is N-way K-shot." if any(cell.test.ways for _, cell in cells) else ""),
        *_flag(cells, lambda cell: not scope and deviation(cell) is None, _NO_DEVIATION),
        *_flag(stored, lambda cell: scope == CLASSES and cell.interval(CLASSES) is None, NO_CLASS_INTERVAL),
    ]
    skipped = [(name, str(len(items))) for name, cell in tested if (items := cell.runs[0].provenance.get("skipped"))]
    always = [
        *_flag(cells, lambda cell: cell.model.reads_class_names, _CLASS_NAMES),
        *_flag(cells, lambda cell: cell.model.is_imported, _IMPORTED),
        *prompt_notes(cells),
        *label_notes(cells),
        *_flag(stored, _holds_whole_pool, _WHOLE_POOL),
        *_normalised(stored, datasets),
        *by_fact(
            skipped, "{names}: {fact} unreadable or missing test or training items were skipped; the results list them."
        ),
        *dict.fromkeys(text for _, cell in cells for text in cell.runs[0].provenance.get("data_warnings", ())),
        *_protocols(cells),
    ]
    summary = [*episode_summary(tested), *(condition_summary(cells, names.variants) if names else [])]
    few = [
        *([" ".join(summary)] if summary else []),
        *tuning_notes(cells, in_full=False),
        *_centring([(label, cell) for label, cell in cells if cell.model.centred_on == SUPPORT]),
        *always,
        *by_fact(remarks, "{names}: {fact}", _FEW_NAMES),
        *legend,
        *leakage_notes([(label, cell) for label, cell in cells if cell.runs[0].leakage == "leaked"], in_brief=True),
    ]
    every = [
        *by_fact(((name, episode_facts(cell)) for name, cell in tested), "{names}: {fact}."),
        *by_fact(((label, text) for label, cell in cells if (text := conditions(cell))), "{names}: {fact}."),
        *tuning_notes(cells, in_full=True),
        *_flag(cells, lambda cell: cell.model.transductive, _TRANSDUCTIVE),
        *_centring(cells),
        *always,
        *by_fact(remarks, "{names}: {fact}"),
        *legend,
        *leakage_notes(cells),
    ]
    return Notes.of(opening) + own + Notes(few, every, _control_wins(cells))


def leakage_mark(cell: Cell) -> str:
    return LEAKAGE_MARKS[cell.runs[0].leakage]


def deviation(cell: Cell) -> float | None:
    """Over seeds. An untrained method's 0 would pass for a measured stability."""
    return cell.std if cell.std or cell.model.train_on else None


def mark_legend(cells: Sequence[Cell], in_domain: bool = True) -> list[str]:
    has_mark = in_domain and any(cell.in_domain for cell in cells)
    parts = [f"{IN_DOMAIN_MARK} In-domain: trained on this dataset."] if has_mark else []
    parts += leakage_legend({cell.runs[0].leakage for cell in cells})
    return [" ".join(parts)] if parts else []


def leakage_legend(statuses: Collection[str]) -> list[str]:
    return [f"{LEAKAGE_MARKS[status]} {meaning}" for status, meaning in _LEAKAGE_MEANINGS.items() if status in statuses]


def scope_words(scope: str) -> str:
    return scope if scope == EPISODES else f"{scope} (for {MEANINGS[scope]})"


def untestable_notes(searches: Sequence[Sequence[Cell]], subject: str) -> list[str]:
    """Why the cells of each of `searches` cannot be tested against each other."""

    def cause(cells: Sequence[Cell]) -> str:
        if cells[0].test.episodes == 1:
            return "one episode gives no interval."
        return _NO_IMAGES if any(cell.draws is None for cell in cells) else _SAME_CLASSES

    causes = [(f"{cells[0].test.dataset} {cells[0].test.task}", cause(cells)) for cells in searches]
    return by_fact(dict.fromkeys(causes), subject + " on {names}: not testable, since {fact}", _FEW_NAMES)


def _flag(cells: LabelledCells, applies: Callable[[Cell], bool], note: str) -> list[str]:
    return [note] if any(applies(cell) for _, cell in cells) else []


def _holds_whole_pool(cell: Cell) -> bool:
    return bool(cell.test.is_all_way and cell.draws and cell.draws.support_share == 1)


def _centring(cells: LabelledCells) -> list[str]:
    notes = []
    for source in dict.fromkeys(cell.model.centred_on for _, cell in cells if cell.model.centred_on):
        centred = [(label, cell.test.dataset) for label, cell in cells if cell.model.centred_on == source]
        labels, datasets = (", ".join(dict.fromkeys(names)) for names in zip(*centred, strict=True))
        notes.append(f"{labels} on {datasets}: centred on {_CENTRES.get(source, f'the mean of {source}')}.")
    return notes


def _normalised(cells: LabelledCells, datasets: Mapping[str, str]) -> list[str]:
    scores: dict[EpisodeConfig, list[str]] = {}
    for label, cell in cells:
        if cell.test.sampler == AnyWaySampler.name:
            score, interval = cell.normalised
            text = f"{label} {score:.2f}" + ("" if interval is None else f" ± {interval:.2f}")
            scores.setdefault(cell.test, []).append(text)
    return [
        f"Normalised accuracy (%, 0 at chance) on {datasets.get(test.dataset, test.dataset)}, "
        f"{test.episodes} {test.task} episodes: {'; '.join(texts)}."
        for test, texts in scores.items()
    ]


def _protocols(cells: LabelledCells) -> list[str]:
    sources = {AZS_1: "of the tested dataset", AZS_2: "that all datasets share"}
    used = dict.fromkeys((cell.test.protocol, cell.test.fixed_size) for _, cell in cells if cell.test.fixed_size)
    return [
        f"{protocol}: features adapt to {size} fixed images {sources[protocol]}; classifiers get each task's support."
        for protocol, size in used
    ]


def leakage_notes(cells: LabelledCells, in_brief: bool = False) -> list[str]:
    """In brief, each has its worst finding and a few names."""
    notes = []
    for status, mark in LEAKAGE_MARKS.items():
        marked = [(label, cell) for label, cell in cells if mark and cell.runs[0].leakage == status]
        for dataset in dict.fromkeys(cell.test.dataset for _, cell in marked):
            reasons = [(label, cell.runs[0].leakage_reason) for label, cell in marked if cell.test.dataset == dataset]
            reasons = [(label, reason.partition("; ")[0] if in_brief else reason) for label, reason in reasons]
            notes += [
                f"{mark} {status.capitalize()} on {dataset}, {note}"
                for note in by_fact(reasons, "for {names}: {fact}.", _FEW_NAMES if in_brief else None)
            ]
    return notes


def _control_wins(cells: LabelledCells) -> list[str]:
    def conditions(cell: Cell) -> object:
        return cell.model.backbone_digest, cell.model.precision, cell.test

    controls = {conditions(cell): cell for _, cell in cells if cell.model.method == CONTROL and not cell.model.changed}
    outcomes: dict[str, list[bool]] = {}
    for label, cell in cells:
        control = controls.get(conditions(cell))
        if control and cell.model.train_on:
            outcomes.setdefault(label, []).append(control.accuracy > cell.accuracy)
    beaten = [f"{label} in {sum(wins)} of {len(wins)} columns" for label, wins in outcomes.items() if any(wins)]
    return [f"The control, SimpleShot on the same backbone, scores above {'; '.join(beaten)}."] if beaten else []
