import csv
import io
import json
import os
import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from wcwidth import wcswidth

from fsbench import FsbenchError
from fsbench.report.formats import render
from fsbench.report.style import Style
from fsbench.report.table import Layout, lay_out
from fsbench.stats.cells import gather
from made_up import HOSTILE, result, without_images

EPISODES = Layout(over="episodes")


def lines_of(*results):
    return [line.fields for line in lay_out(gather(results), Layout(over="episodes"), Style()).lines]


def labels(*results):
    return [fields[0].text for fields in lines_of(*results)]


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


def grid_of(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("| ")]
    return [[part.strip() for part in line.strip("|").split("|")] for line in lines]


def test_one_model_is_one_row_with_its_in_domain_cells_marked(cells):
    """The interval of scores 10 either side of their mean, over two episodes, is 12.706 × 10."""
    cells += gather([result("psco", "cars", [4, 4], ("birds",), frozen_backbone=False)])
    assert grid_of(render(cells, "markdown", EPISODES)) == [
        ["Method", "birds 5w1s", "cars 5w1s"],
        ["psco (birds)", "**50.00 ± 127.06** °", "40.00 ± 0.00"],
        ["psco (cars)", "-", "**90.00 ± 0.00** °"],
        ["camelu (photos)", "70.00 ± 127.06 †", "50.00 ± 0.00 ‡"],
        ["simpleshot", "-", "60.00 ± 0.00 ?"],
    ]


def test_notes_are_three_lines_unless_all_are_asked_for_and_the_legend_always_stays(cells):
    few, every, none = (
        [line for line in render(cells, "markdown", style=Style(notes)).splitlines() if line.startswith("- ")]
        for notes in ("few", "all", "none")
    )
    assert len(few) == 3 and few[-1] == every[-1] and none == [few[-1].replace("Bold: best. ", "")]
    assert all(f"{mark} " in none[0] for mark in "°†‡?")
    assert "- Leaked on birds, for camelu (photos): it saw them." in every
    assert any("scores above camelu (photos) in 1 of 1 columns" in line for line in every)


@pytest.mark.parametrize("notes", ["few", "none"])
@pytest.mark.parametrize("format_name", ["text", "markdown", "latex"])
def test_a_mark_that_every_score_has_becomes_one_note(notes, format_name):
    cells = gather(result(name, "d", [score] * 2, leakage="unknown") for name, score in (("a", 9), ("b", 1)))
    shown = render(cells, format_name, style=Style(notes))
    assert "?" not in shown and "Every score: leakage unknown." in " ".join(shown.split())


def test_a_note_is_true_of_the_rows_that_it_names():
    ours = [
        result("ours", "d", [5 + seed] * 2, ("t",), seed=seed, backbone="resnet18", preset="quick") for seed in range(3)
    ]
    plain = result("pixels", "d", [4, 4], backbone="", preset="")
    notes = render(gather([*ours, plain]), "markdown").splitlines()
    assert "- ours: backbone resnet18, preset quick, mean of 3 seeds, trained on t." in notes
    assert "- Backbone resnet18, preset quick, mean of 3 seeds, trained on t." in render(gather(ours), "markdown")


def test_equal_seeds_of_an_untrained_method_have_no_deviation():
    (cell,) = gather(result("m", "d", [1, 1, 1, 0, 1, 1, 2], seed=seed, queries=30) for seed in range(7))
    assert cell.std == 0 and "± 0.00" not in render([cell], "text", style=Style(std=True))


def test_seeds_that_change_nothing_are_no_mean():
    same = [result("head", "d", [5, 7], seed=seed) for seed in (0, 1, 2)]
    varied = [result("head", "d", [5, 7 + seed], seed=seed) for seed in (0, 1, 2)]
    assert ["mean of 3 seeds" in render(gather(runs), "text", EPISODES).lower() for runs in (same, varied)] == [
        False,
        True,
    ]


def test_an_author_chooses_decimals_a_mean_and_a_column_for_each_setting():
    runs = [
        changed(result("m", dataset, [score + more] * 2, settings={"mix": mix, "norm": norm, "rate": 1}), "mix", "norm")
        for mix, norm, score in (("none", False, 2), ("pixel", False, 4), ("pixel", True, 7))
        for more, dataset in enumerate("xy")
    ]
    runs += [result("control", dataset, [1, 1]) for dataset in "xy"]
    style = Style(decimals=0, mean=True, ablation=True, rename=["mix=Mixing"])
    assert grid_of(render(gather(runs), "markdown", EPISODES, style)) == [
        ["Method", "Mixing", "norm", "x 5w1s", "y 5w1s", "Mean 5w1s"],
        ["m", "none", "no", "20 ± 0", "30 ± 0", "25 ± 0"],
        ["m", "pixel", "no", "40 ± 0", "50 ± 0", "45 ± 0"],
        ["m", "pixel", "yes", "**70 ± 0**", "**80 ± 0**", "**75 ± 0**"],
        ["control", "", "", "10 ± 0", "10 ± 0", "10 ± 0"],
    ]
    with pytest.raises(FsbenchError, match="--ablation needs"):
        render(gather(runs[-2:]), "text", style=Style(ablation=True))


def test_a_caption_is_latex_only_on_request(cells):
    assert r"\caption{$\lambda$}" in render(cells, "latex", style=Style(latex_caption=r"$\lambda$"))
    assert r"\caption{\$\textbackslash{}lambda\$}" in render(cells, "latex", style=Style(caption=r"$\lambda$"))


def test_text_and_latex_carry_the_same_marks(cells):
    cells = [cell for cell in cells if cell.model.method != "psco"]
    assert "70.00 ± 127.06†*" in render(cells, "text", EPISODES)
    assert r"camelu & \textbf{70.00 $\pm$ 127.06}\rlap{$\dagger$} & 50.00" in render(cells, "latex", EPISODES)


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
    assert labels(first, other_settings) == ["m (steps=1)", "m (steps=9)"]


@pytest.mark.parametrize("train_on", [("d",), ("t",)])
@pytest.mark.parametrize(
    "field", ["preset", "backbone", "backbone_digest", "train_digest", "method_version", "checkpoint_digest"]
)
def test_models_that_differ_in_anything_get_rows_that_say_so(field, train_on):
    shown = labels(*(result("m", "d", [5, 5], train_on, **{field: value}) for value in ("one", "two")))
    assert len(shown) == 2 and "one" in shown[0] and "two" in shown[1]


def test_other_episodes_get_another_column():
    results = [result("a", "d", [5, 5]), result("b", "d", [9, 9], test={"episode_seed": 1, "fingerprint": "other"})]
    table = lay_out(gather(results), Layout(), Style())
    assert [heading.name for heading in table.headings[1:]] == ["5w1s (episode seed 0)", "5w1s (episode seed 1)"]
    assert [[field.emphasis for field in line.fields[1:]] for line in table.lines] == [["best", ""], ["", "best"]]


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
    assert escaped in render(cells, "latex", style=Style(width=30)) and "a_b" not in render(cells, "latex")


def highlighted(*results, mark="best"):
    return [fields[0].text for fields in lines_of(*results) if fields[1].emphasis == mark]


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
    shown = {"text": "~\n", "markdown": r"\~  |", "latex": r"\underline{\smash{54.00", "html": "<u>54.00"}
    for format_name, text in shown.items():
        assert render(gather(results), format_name, Layout(over="episodes")).count(text) == 1
        unasked = render(gather(map(without_images, results)), format_name)
        assert text not in unasked and "testable" in unasked


def test_leaked_and_transductive_rows_win_only_among_themselves():
    fair, leaked = result("fair", "d", [5, 5]), result("leaked", "d", [9, 9], leakage="leaked")
    transductive = result("em", "d", [8, 8], transductive=True)
    assert highlighted(fair, leaked, transductive) == ["fair"]
    assert highlighted(leaked, transductive) == ["em (transductive)"]
    assert highlighted(leaked, result("worse", "d", [1, 1], leakage="leaked")) == ["leaked"]


def test_ranks_can_be_added():
    scores = {"a": (9, 5), "b": (7, 5), "c": (5, 8)}
    cells = gather(
        result(name, dataset, [score] * 2) for name in scores for dataset, score in zip("xy", scores[name], strict=True)
    )
    assert [line[-1] for line in grid_of(render(cells, "markdown", Layout(ranks=True)))[1:]] == ["1.75", "2.25", "2.00"]
    assert "rank" not in render(cells, "text")


def test_ranks_follow_the_rule_for_the_best():
    unfair = [result("leaked", "d", [9, 9], leakage="leaked"), result("em", "d", [8, 8], transductive=True)]
    cells = gather([*unfair, result("fair", "d", [5, 5]), result("worse", "d", [4, 4])])
    assert [line[-1] for line in grid_of(render(cells, "markdown", Layout(ranks=True)))[1:]] == [
        f"{rank}.00" for rank in (4, 3, 1, 2)
    ]


def changed(made, *keys):
    return replace(made, model=replace(made.model, changed=keys))


def test_labels_name_what_the_user_changed_and_not_what_follows_from_it():
    grey = result("m", "d", [5, 5], ("glyphs",), settings={"net": "grey", "mix": "a"}, image_size=28)
    colour = result("m", "d", [5, 5], ("photos",), settings={"net": "colour", "mix": "a"}, image_size=32)
    mixed = changed(replace(colour, model=replace(colour.model, settings={"net": "colour", "mix": "b"})), "mix")
    assert labels(grey, colour, mixed) == ["m (glyphs)", "m (photos)", "m (photos, mix=b)"]
    assert "mix=b" in render(gather([mixed]), "text") and labels(mixed) == ["m"]


def test_methods_on_different_backbones_say_so():
    backbones = {"a": "resnet18.a1_in1k", "b": "facebook/dinov2-small", "c": "run_0.5.pt"}
    shown = labels(*(result(name, "d", [5, 5], backbone=backbone) for name, backbone in backbones.items()))
    assert shown == ["a (resnet18)", "b (dinov2-small)", "c (run_0.5.pt)"]


def test_long_details_go_to_a_note():
    settings = [{f"setting{number}": value for number in range(6)} for value in (1, 2)]
    results = [changed(result("m", "d", [5, 5], settings=one), *one) for one in settings]
    assert labels(*results) == ["m (variant A)", "m (variant B)"]
    assert render(gather(results), "markdown").count("m (variant B): setting0=2, setting1=2") == 1


@given(st.integers(30, 140), st.lists(st.text("ab /鳥é", min_size=1, max_size=70), min_size=1, max_size=4, unique=True))
def test_text_fits_any_terminal_and_loses_no_score(width, names):
    results = [
        result(method, dataset, [3 + row, column], shots=shots, leakage="leaked", queries=20)
        for row, method in enumerate(names)
        for column, dataset in enumerate(names)
        for shots in (1, 5)
    ]
    with patch.dict(os.environ, COLUMNS=str(width)):
        text = render(gather(results), "text", style=Style("all"))
    assert max(map(wcswidth, text.splitlines())) <= width
    assert sorted(re.findall(r"(\d+\.\d+) ±", text)) == sorted(f"{cell.accuracy:.2f}" for cell in gather(results))


def test_rows_and_datasets_can_be_renamed_and_show_their_deviations():
    runs = [
        changed(result("m", "d", [right] * 2, ("t",), seed=seed, settings={"rate": rate}, transductive=True), "rate")
        for rate in (1, 2)
        for seed, right in enumerate([2, 4])
    ]
    style = Style(rename=["M=Ours", "m (rate=2, transductive)=λ=2", "d=Birds"], std=True)
    shown = render(gather(runs), "markdown", style=style)
    assert grid_of(shown) == [
        ["Method", "Birds 5w1s"],
        ["Ours (rate=1, transductive)", "**30.00 ± 14.14**"],
        ["λ=2", "**30.00 ± 14.14**"],
    ]
    assert "standard deviation over seeds" in shown and "λ=2: rate=2, transductive" in shown
    for rename in (["x=y"], ["m"], ["m="], ["m (rate=1, transductive)=A", "m (rate=2, transductive)=A"]):
        with pytest.raises(FsbenchError, match="--rename"):
            render(gather(runs), "text", style=Style(rename=rename))
