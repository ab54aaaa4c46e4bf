"""The tables of docs/papers.md."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from stored import cells_in, cells_of, evidence, figures_of, markdown, signed
from verdicts import UNTESTABLE, Effect, of_a_gain, of_no_loss

from fsbench.config import AZS_1, AZS_2, STANDARD
from fsbench.papers.azs import protocol_losses
from fsbench.papers.catalogue import STAND_INS, Suite, find_suite
from fsbench.papers.curves import Logistic
from fsbench.stats.cells import Cell
from fsbench.stats.comparison import paired_difference
from fsbench.stats.intervals import IMAGES, Difference, significant

HEADINGS = ("Claim", "Where", "Paper", "Here", "Runs", "Verdict")
NOT_RUN = "Not run"
LEARNED = {"learn_attention": True}
_FEWEST_RUNS = 3
_BEYOND_SEEDS = 10  # points. A smaller difference between two trained models needs _FEWEST_RUNS
_AZS_COLUMNS = 4

_PROPOSED, _UNIFORM = "Proposed [(a) ImageNet-964 training]", "α = 1, β = 1 [Pixel level mix]"
_CAMELU = "CAMeLU [Cross-domain]"
# Each is a claim, its table, the row that is said to be better, and the other row.
_OF_METHODS = [
    ("It beats in-domain Meta-GMVAE", "camelu-1", _CAMELU, "Meta-GMVAE [In-domain]"),
    ("It beats cross-domain PsCo", "camelu-1", _CAMELU, "PsCo [Cross-domain]"),
    ("It beats BECLR, on little data", "camelu-2", "CAMeLU", "BECLR"),
    (
        "CLIP is a better extractor than ResNet-50",
        "camelu-6",
        "ViT-B/16, CLIP [(a) ImageNet-964 training]",
        "ResNet-50 (IN-1k) [(a) ImageNet-964 training]",
    ),
    ("Its tasks beat UMTRA's, under MAML", "camelu-8", "Proposed + MAML", "UMTRA"),
]
_OF_TASKS = [
    ("Mixed queries beat plain views", "camelu-7", _PROPOSED, "Augment [(a) ImageNet-964 training]"),
    (
        "Its tasks beat k-means tasks",
        "camelu-7",
        "Proposed [(b) miniImageNet training]",
        "k-means [(b) miniImageNet training]",
    ),
    ("Pixel mixing beats patch mixing", "camelu-10", _UNIFORM, "α = 1, β = 1 [Patch level mix]"),
    *(
        (
            f"A uniform share beats Beta({alpha}, {beta})",
            "camelu-10",
            _UNIFORM,
            f"α = {alpha}, β = {beta} [Pixel level mix]",
        )
        for alpha, beta in ((0.1, 0.1), (0.5, 0.5), (2, 5), (5, 5))
    ),
]
_OF_CMF = [
    ("CMF raises the accuracy", "cmf-2", "CMF", "CNAPs"),
    ("It does so with auto-regressive adaptation", "cmf-4", "CMF (AR)", "CNAPs (AR)"),
]

Pairs = dict[int, tuple[Cell, Cell]]  # by column


def methods() -> str:
    return markdown(HEADINGS, (row for claim in _OF_METHODS for row in _gains(*claim, _pairs(*claim[1:]), ())))


def tasks() -> str:
    claims = [(*claim, _with_learned_attention(_pairs(*claim[1:]))) for claim in _OF_TASKS]
    claims.append(
        ("It beats supervised CAML", "camelu-1", _CAMELU, "CAML (supervised) [Cross-domain]", _against_caml())
    )
    return _with_verdicts(claims)


def large_bank() -> str:
    """Table 7's three ways of making tasks, all from one large bank of miniImageNet's training images."""
    columns = find_suite("camelu-7").columns
    made: dict[str, dict[int, Cell]] = {"pixel": {}, "none": {}, "kmeans": {}}
    for number, column in enumerate(columns):
        for cell in cells_in("large-bank", dataset=column.dataset, shots=column.shots):
            settings = cell.model.settings
            made["kmeans" if settings["tasks"] == "kmeans" else settings["mix"]][number] = cell
    names = {"pixel": "Mixed queries", "none": "Plain views", "kmeans": "k-means"}
    rows = [
        [names[way], *(f"{cell.accuracy:.1f} ({cell.std:.1f})" for cell in own.values())] for way, own in made.items()
    ]
    scores = markdown(["Tasks", *(columns[number].heading for number in made["pixel"])], rows)
    pairs = [
        {number: (made["pixel"][number], cell) for number, cell in made[way].items()} for way in ("none", "kmeans")
    ]
    return f"{scores}\n\n{_with_verdicts([(*claim, own) for claim, own in zip(_OF_TASKS, pairs, strict=False)])}"


def _with_verdicts(claims: Sequence[tuple[str, str, str, str, Pairs]]) -> str:
    moved = _responding([pair for *_, pairs in claims for pair in pairs.values()])
    table = markdown(HEADINGS, (row for claim in claims for row in _gains(*claim, moved, all_shots=True)))
    where = f"on {', '.join(sorted(moved))}" if moved else "on no dataset"
    return f"{table}\n\nAfter Holm's correction, these changes move the model's score {where}."


def phases() -> str:
    curves: dict[tuple[str, str], dict[str, list[list[float]]]] = {}
    for row in evidence("curves"):
        point = [float(row[key]) for key in ("step", "accuracy", "ci95")]
        curves.setdefault((row["method"], row["dataset"]), {}).setdefault(row["seed"], []).append(point)
    rows = [
        [*names, *(_phase_starts(*np.array(points).T) for points in runs.values())] for names, runs in curves.items()
    ]
    return markdown(["Method", "Validation classes of", "Seed 0", "Seed 1", "Seed 2"], rows) if rows else f"{NOT_RUN}."


def fixed_sets() -> str:
    foreign, own = find_suite("cmf-2"), find_suite("cmf-a7")
    hurts = _published(foreign, "CNAPs", "CNAPs AZS-II")
    with_cmf, own_set = _published(foreign, "CMF", "CMF AZS-II"), _published(own, "CNAPs", "CNAPs AZS-I")
    slight = [
        ("With CMF it costs next to nothing", "meta-dataset", "cnap-cmf", {}, AZS_2, with_cmf),
        ("The same, with `gate=after-norm`", "readings", "cnap-cmf", {"gate": "after-norm"}, AZS_2, with_cmf),
        ("One set from the tested dataset costs CNAPs little", "meta-dataset", "cnaps", {}, AZS_1, own_set),
    ]
    tested = {column: STAND_INS.get(one.dataset, one.dataset) for column, one in enumerate(foreign.columns)}
    losses = {column: loss("meta-dataset", "cnaps", dataset, AZS_2) for column, dataset in tested.items()}
    measured = {column: effect for column, effect in losses.items() if effect}
    columns = sorted(measured, key=lambda column: -hurts[column])[:_AZS_COLUMNS]
    responds = any(effect.low > 0 for effect in measured.values())

    def row(claim: str, column: int, published: float, effect: Effect, verdict: str) -> list[object]:
        where = foreign.columns[column].heading
        return [
            claim if column == columns[0] else "",
            where,
            signed(published),
            signed(*vars(effect).values()),
            1,
            verdict,
        ]

    rows = [
        row(
            "A foreign set hurts CNAPs",
            column,
            hurts[column],
            measured[column],
            of_a_gain(measured[column], hurts[column], responds),
        )
        for column in columns
    ]
    for claim, folder, method, changed, protocol, published in slight:
        for column in columns:
            if effect := loss(folder, method, tested[column], protocol, changed):
                verdict = of_no_loss(effect, max(published), measured[column].low > 0)
                rows.append(row(claim, column, published[column], effect, verdict))
    rows += [line for claim in _OF_CMF for line in _gains(*claim, _pairs(*claim[1:]), ())]
    return markdown(HEADINGS, rows)


def with_fixed_sets(
    folder: str, method: str, dataset: str, protocol: str, changed: dict[str, Any] | None
) -> list[Cell]:
    """AZS-II's sets are those of ImageNet's stand-in."""
    source = {"fixed_from": STAND_INS["imagenet-md"]} if protocol == AZS_2 else {}
    return cells_of(folder, method, changed, dataset=dataset, protocol=protocol, **source)


def loss(folder: str, method: str, dataset: str, protocol: str, changed: dict[str, Any] | None = None) -> Effect | None:
    """From the standard protocol, over all the stored fixed sets."""
    standard = cells_of(folder, method, changed, dataset=dataset, protocol=STANDARD)
    fixed = with_fixed_sets(folder, method, dataset, protocol, changed)
    if not (standard and fixed):
        return None
    (record,) = protocol_losses([min(standard, key=lambda cell: cell.test.unscored_queries), *fixed]).records
    return Effect(record["loss"], record["ci95_images"])


def _responding(pairs: Sequence[tuple[Cell, Cell]]) -> set[str]:
    """The datasets on which some pair differs. Without Holm's correction, chance would often do."""
    differences: dict[str, list[Difference]] = {}
    for first, second in pairs:
        if _runs(first, second) >= _FEWEST_RUNS:
            differences.setdefault(first.test.dataset, []).append(paired_difference(first, second, IMAGES))
    return {dataset for dataset, found in differences.items() if any(significant(found))}


def _gains(
    claim: str, table: str, better: str, worse: str, pairs: Pairs, responds_on: Collection[str], all_shots: bool = False
) -> Iterator[list[object]]:
    """A row for each of the two datasets on which the paper's effect is largest, or one for each of their columns."""
    suite = find_suite(table)
    published, by_dataset = _published(suite, better, worse), dict[str, list[int]]()
    for column in sorted(pairs, key=lambda column: -published[column]):
        if published[column] > 0:
            by_dataset.setdefault(suite.columns[column].dataset, []).append(column)
    shown = [column for own in list(by_dataset.values())[:2] for column in sorted(own if all_shots else own[:1])]
    name = f"{claim} (Table {table.partition('-')[2]})"
    if not shown:
        yield [name, "", "", "", "", NOT_RUN]
    for number, column in enumerate(shown):
        first, second = pairs[column]
        effect, runs = _effect(first, second), _runs(first, second)
        verdict = of_a_gain(effect, published[column], first.test.dataset in responds_on)
        if runs < _FEWEST_RUNS and abs(effect.size) < _BEYOND_SEEDS:
            verdict = UNTESTABLE
        where, here = suite.columns[column].heading, signed(effect.size, effect.half_width)
        yield ["" if number else name, where, signed(published[column]), here, runs, verdict]


def _row_number(suite: Suite, name: str) -> int:
    return [row.name for row in suite.rows].index(name)


def _published(suite: Suite, first: str, second: str) -> list[float]:
    rows = (suite.rows[_row_number(suite, name)].published for name in (first, second))
    return [round(one - other, 2) for one, other in zip(*rows, strict=True)]


def _pairs(table: str, first: str, second: str) -> Pairs:
    """Only results that know their images can have an interval over images."""
    suite, cells = find_suite(table), figures_of(table).cells
    found = {
        column: (cells.get((_row_number(suite, first), column)), cells.get((_row_number(suite, second), column)))
        for column in range(len(suite.columns))
    }
    return {column: (a, b) for column, (a, b) in found.items() if a and b and a.draws and b.draws}


def _with_learned_attention(pairs: Pairs) -> Pairs:
    return {column: pair for column, pair in pairs.items() if pair[0].model.settings.get("learn_attention")}


def _against_caml() -> Pairs:
    """Both trained on miniImageNet, since ImageNet's stand-in has too few images a class for labelled tasks."""
    pairs = {}
    for number, column in enumerate(find_suite("camelu-1").columns):
        sides = [
            cell
            for method in ("camelu", "caml")
            for cell in cells_of("tasks", method, LEARNED, dataset=column.dataset, shots=column.shots)
            if cell.model.train_on == ("mini-imagenet",)
        ]
        if len(sides) == 2:
            pairs[number] = sides[0], sides[1]
    return pairs


def _runs(first: Cell, second: Cell) -> int:
    return min(len(first.runs), len(second.runs))


def _effect(first: Cell, second: Cell) -> Effect:
    found = paired_difference(first, second, IMAGES)
    assert found.ci95 is not None
    return Effect(found.mean, found.ci95)


def _phase_starts(steps: np.ndarray, accuracies: np.ndarray, intervals: np.ndarray) -> str:
    curve = Logistic.fit(steps, accuracies, noise=float(np.hypot(intervals[0], intervals[-1])))
    if curve is None:
        return "No logistic rise"
    return ", ".join(f"{step:.0f}" if steps[0] <= step <= steps[-1] else "outside" for step in curve.boundaries)
