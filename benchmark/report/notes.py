"""The notes under a table: what a reader must know before quoting it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from fsbench.config import AZS_1, AZS_2, OWN_TRAIN_CLASSES, SUPPORT, EpisodeConfig
from fsbench.core.names import by_fact
from fsbench.datasets.samplers.fixed import AnyWaySampler
from fsbench.methods.api.registry import CONTROL
from fsbench.report.conditions import (
    LabelledCells,
    condition_summary,
    conditions,
    data_summary,
    episode_counts,
    episode_facts,
    label_notes,
    prompt_notes,
    tuning_notes,
)
from fsbench.report.labels import DisplayNames
from fsbench.report.marks import LEAKAGE_MARKS
from fsbench.report.sheet import Notes
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import MEANINGS
from fsbench.stats.intervals import EPISODES
from fsbench.stats.means import Mean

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
_UNKNOWN_IMAGES = (
    "A score with no interval does not know its images. `fsbench upgrade` adds those, and --over episodes needs none."
)


def notes_for(cells: LabelledCells, scope: str | None, names: DisplayNames | None = None) -> Notes:
    """`scope` is that of the intervals, or None for deviations over seeds.

    A paper's table has no `names`, and has its own words on each row's conditions.
    """
    stored = [(label, cell) for label, cell in cells if cell.applicable]
    shown = [(label, names.shown(cell) if names else cell) for label, cell in stored]
    tested = [(cell.test.dataset, cell) for _, cell in shown]
    spread = f" ± the 95% interval over {scope}" if scope else " ± the standard deviation over seeds"
    first = next((cell.shaped_test for _, cell in stored if cell.shaped_test.ways), None)
    opening = [
        f"Accuracy (%){spread if scope or names else ''}",
        episode_counts(tested),
        f"{first.ways}w{first.shots}s: {first.ways}-way {first.shots}-shot" if first else "",
    ]
    lacks = [cell for _, cell in stored if scope and cell.ci95 is not None and cell.interval(scope) is None]
    always = [
        *_flag(stored, lambda cell: not scope and Mean((cell,)).std is None, _NO_DEVIATION),
        *[NO_CLASS_INTERVAL] * any(cell.draws for cell in lacks),
        *[_UNKNOWN_IMAGES] * any(not cell.draws for cell in lacks),
    ]
    summary = [*(condition_summary(shown, names.variants) if names else []), *data_summary(tested)]
    summary += _centring([(label, cell) for label, cell in shown if cell.model.centred_on == SUPPORT])
    remarks = [(label, cell.runs[0].note) for label, cell in cells if not cell.applicable]
    few = [" ".join(summary), *_needed(stored, names, scope), *by_fact(remarks, "{names}: {fact}", _FEW_NAMES), *always]
    meaning = [f"An interval over {scope} holds for {MEANINGS[scope]}."] if scope else []
    every = [*details(cells, names, scope), *_control_wins(shown)]
    return Notes(["; ".join(filter(None, opening)) + "."], list(filter(None, few)), [*meaning, *always], every)


def details(cells: LabelledCells, names: DisplayNames | None = None, scope: str | None = None) -> list[str]:
    """All the conditions of these cells. Each note names the rows or the datasets that it is true of."""
    remarks = [(label, cell.runs[0].note) for label, cell in cells if cell.runs[0].note]
    stored = [(label, cell) for label, cell in cells if cell.applicable]
    shown = [(label, names.shown(cell) if names else cell) for label, cell in stored]
    kinds = {
        _TRANSDUCTIVE: lambda model: model.transductive,
        _CLASS_NAMES: lambda model: model.reads_class_names,
        _IMPORTED: lambda model: model.is_imported,
    }
    return [
        *by_fact(((label, text) for label, cell in shown if (text := conditions(cell))), "{names}: {fact}."),
        *_episode_notes(shown),
        *tuning_notes(shown),
        *(note for note, applies in kinds.items() if any(applies(cell.model) for _, cell in shown)),
        *_centring(shown),
        *prompt_notes(shown),
        *_needed(stored, names, scope),
        *_protocols(shown),
        *by_fact(remarks, "{names}: {fact}"),
        *leakage_notes(shown),
    ]


def _episode_notes(cells: LabelledCells) -> list[str]:
    facts = dict.fromkeys((cell.test.dataset, episode_facts(cell)) for _, cell in cells)
    kinds = Counter(dataset for dataset, _ in facts)
    return by_fact((("some of " * (kinds[name] > 1) + name, fact) for name, fact in facts), "On {names}: {fact}.")


def _needed(stored: LabelledCells, names: DisplayNames | None, scope: str | None) -> list[str]:
    """Without these, where they apply, a score would be misread."""
    shown = [(label, names.shown(cell) if names else cell) for label, cell in stored]
    skipped = [
        (cell.test.dataset, str(len(items))) for _, cell in shown if (items := cell.runs[0].provenance.get("skipped"))
    ]
    return [
        *label_notes(shown),
        *_flag(stored, _holds_whole_pool, _WHOLE_POOL),
        *_normalised(stored, names.datasets if names else {}, scope),
        *by_fact(
            skipped, "{names}: {fact} unreadable or missing test or training items were skipped; the results list them."
        ),
        *dict.fromkeys(text for _, cell in shown for text in cell.runs[0].provenance.get("data_warnings", ())),
    ]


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


def _normalised(cells: LabelledCells, datasets: Mapping[str, str], scope: str | None) -> list[str]:
    """Its interval is over episodes, so it has none in a table of another scope."""
    scores: dict[EpisodeConfig, list[str]] = {}
    for label, cell in cells:
        if cell.test.sampler == AnyWaySampler.name:
            score, interval = cell.normalised
            text = f"{label} {score:.2f}" + ("" if interval is None or scope != EPISODES else f" ± {interval:.2f}")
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


def leakage_notes(cells: LabelledCells) -> list[str]:
    notes = []
    for status, mark in LEAKAGE_MARKS.items():
        marked = [(label, cell) for label, cell in cells if mark and cell.runs[0].leakage == status]
        for dataset in dict.fromkeys(cell.test.dataset for _, cell in marked):
            reasons = [(label, cell.runs[0].leakage_reason) for label, cell in marked if cell.test.dataset == dataset]
            subject = f"Leakage unknown on {dataset}" if mark == "?" else f"{status.capitalize()} on {dataset}"
            notes += [f"{subject}, {note}" for note in by_fact(reasons, "for {names}: {fact}.")]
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
