import csv
import io
import json

import numpy as np
import pytest
from markdown_it import MarkdownIt

from fsbench.report.formats import render
from fsbench.report.table import lay_out
from fsbench.results.cells import gather
from made_up import HOSTILE, result


def labels(*results):
    return [row.label for rows in lay_out(gather(results)).groups.values() for row in rows]


@pytest.fixture
def cells():
    return gather(
        [
            result("psco", "birds", [4, 6], ("birds",), frozen_backbone=False),
            result("psco", "cars", [9, 9], ("cars",), frozen_backbone=False),
            result("camelu", "birds", [6, 8], ("photos",), leakage="leaked"),
            result("camelu", "cars", [5, 5], ("photos",), leakage="overlap"),
            result("simpleshot", "cars", [6, 6], leakage="unknown"),
        ]
    )


def test_the_layout_is_the_papers(cells):
    """The interval of scores 10 either side of their mean, over two episodes, is 1.96 × 10."""
    lines = render(cells, "markdown").splitlines()
    assert [[part.strip() for part in line.strip("|").split("|")] for line in [lines[0], *lines[2:8]]] == [
        ["Method", "birds 5w1s", "cars 5w1s"],
        ["**In-domain**", "", ""],
        ["psco", "**50.00 ± 19.60**", "**90.00 ± 0.00**"],
        ["**Cross-domain**", "", ""],
        ["camelu (photos)", "70.00 ± 19.60 †", "50.00 ± 0.00 ‡"],
        ["**No meta-training**", "", ""],
        ["simpleshot", "-", "60.00 ± 0.00 ?"],
    ]
    assert "- † Leaked on birds, for camelu (photos): it saw them." in lines
    assert "scores above camelu (photos) in 1 of 1 columns" in lines[-1]


def test_text_and_latex_carry_the_same_marks(cells):
    cells = [cell for cell in cells if cell.model.method != "psco"]
    assert "70.00 ± 19.60† *" in render(cells, "text")
    assert r"camelu (photos) & \textbf{70.00 $\pm$ 19.60}\textsuperscript{\dag{}} & 50.00" in render(cells, "latex")


def test_csv_has_the_promised_columns_and_json_the_same_values(cells):
    promised = "method dataset split subset sampler protocol fixed_from ways shots queries episodes seeds preset"
    promised += " settings backbone image_size train_on selected_on accuracy ci95 std leakage transductive fingerprint"
    row = next(csv.DictReader(io.StringIO(render(cells, "csv"))))
    assert list(row)[:24] == promised.split()
    assert (row["accuracy"], row["std"], row["transductive"], row["seeds"]) == ("50.0000", "", "false", "1")
    record = json.loads(render(cells, "json"))[0]
    assert list(record) == list(row) and (record["accuracy"], record["std"], record["transductive"]) == (
        50,
        None,
        False,
    )


def test_only_seeds_are_averaged():
    first = result("m", "d", [2, 2], ("t",), settings={"steps": 1, "rate": 2})
    (cell,) = gather([first, result("m", "d", [4, 4], ("t",), seed=1, settings={"rate": 2, "steps": 1})])
    assert (cell.accuracy, cell.std) == (30, pytest.approx(200**0.5))
    other_settings = result("m", "d", [4, 4], ("t",), seed=1, settings={"steps": 9, "rate": 2})
    assert labels(first, other_settings) == ["m (t, steps=1)", "m (t, steps=9)"]


@pytest.mark.parametrize("train_on", [("d",), ("t",)])
@pytest.mark.parametrize(
    "field", ["preset", "backbone", "backbone_digest", "train_digest", "method_version", "checkpoint_digest"]
)
def test_models_that_differ_in_anything_get_rows_that_say_so(field, train_on):
    shown = labels(*(result("m", "d", [5, 5], train_on, **{field: value}) for value in ("one", "two")))
    assert len(shown) == 2 and "one" in shown[0] and "two" in shown[1]


def test_other_episodes_get_another_column():
    results = [result("a", "d", [5, 5]), result("b", "d", [9, 9], test={"episode_seed": 1, "fingerprint": "other"})]
    table = lay_out(gather(results))
    assert [column.task for column in table.columns] == ["5w1s (episode seed 0)", "5w1s (episode seed 1)"]
    assert [[entry and entry.best for entry in row.entries] for row in table.groups["No meta-training"]] == [
        [True, None],
        [None, True],
    ]


def test_transductive_methods_are_marked_in_every_format():
    cells = gather([result("m", "d", [5, 5], transductive=True)])
    assert all("m (transductive)" in render(cells, name) for name in ("text", "markdown", "latex"))
    assert ",true," in render(cells, "csv") and '"transductive": true' in render(cells, "json")


def test_a_users_names_stay_text():
    cells = gather([result(HOSTILE, HOSTILE, [5, 5], leakage="leaked")])
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    texts = [child.content for token in parser.parse(render(cells, "markdown")) for child in token.children or ()]
    assert HOSTILE in texts and f"{HOSTILE} 5w1s" in texts
    assert next(csv.DictReader(io.StringIO(render(cells, "csv"))))["dataset"] == f"'{HOSTILE}"
    assert json.loads(render(cells, "json"))[0]["dataset"] == HOSTILE
    escaped = r"=a\_b \& \textless{}i\textgreater{}50\%\textbar{} {*}{[}x{]}(y){*} "
    escaped += r"`\textbackslash{}z` \#\{\$\textasciicircum{}"
    assert escaped in render(cells, "latex") and "a_b" not in render(cells, "latex")


def highlighted(*results, mark="best"):
    rows = [row for rows in lay_out(gather(results)).groups.values() for row in rows]
    return [row.label for row in rows if getattr(row.entries[0], mark)]


def test_the_best_alone_is_bold_and_no_mark_lies_below_a_significantly_worse_cell():
    """Each row's own interval is wide, and only the pairing shows that `steady` is always a little worse."""
    best = np.tile([2, 9], 50)
    scores = {
        "best": best,
        "near": np.roll(best, 1) - np.tile([1] + [0] * 9, 10),
        "steady": best - np.tile([0, 0, 0, 0, 1], 20),
        "noisy": np.roll(best, 1) - np.tile([0, 0, 0, 1], 25),
    }
    results = [result(name, "d", correct) for name, correct in scores.items()]
    assert highlighted(*results) == ["best"] and highlighted(*results, mark="close") == ["near"]
    assert highlighted(*results[:2], results[3], mark="close") == ["near", "noisy"]
    shown = {"text": " ~\n", "markdown": r" \~ ", "latex": r"\underline{54.00", "html": "<u>54.00"}
    for format_name, text in shown.items():
        assert render(gather(results), format_name).count(text) == 1


def test_leaked_and_transductive_rows_win_only_among_themselves():
    fair, leaked = result("fair", "d", [5, 5]), result("leaked", "d", [9, 9], leakage="leaked")
    transductive = result("em", "d", [8, 8], transductive=True)
    assert highlighted(fair, leaked, transductive) == ["fair"]
    assert highlighted(leaked, transductive) == ["em (transductive)"]
    assert highlighted(leaked) == ["leaked"]


def test_ranks_can_be_added():
    scores = {"a": (9, 5), "b": (7, 5), "c": (5, 8)}
    cells = gather(
        result(name, dataset, [score] * 2) for name in scores for dataset, score in zip("xy", scores[name], strict=True)
    )
    assert [row.rank for row in lay_out(cells, ranks=True).groups["No meta-training"]] == [1.75, 2.25, 2]
    assert "rank" not in render(cells, "text")
