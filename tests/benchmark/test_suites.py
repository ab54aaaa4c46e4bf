import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torchvision import models

from fsbench.datasets.catalogue import CATALOGUE
from fsbench.methods.api import registry
from fsbench.methods.api.settings import PRESETS
from fsbench.papers.catalogue import WEIGHTS, all_suites, find_suite
from fsbench.storage.results import ResultStore
from helpers import (
    FIXTURES,
    SHARED_DATA,
    cli,
    cli_rows,
    needs_shared_data,
    python,
    write_catalogue_folders,
)
from made_up import result

NAMES = [f"camelu-{n}" for n in (1, 2, 3, 5, 6, 7, 8, 9, 10, 11)] + [f"cmf-{n}" for n in (2, 3, 4, 5, 6, "a7", "c8")]


def made_up_data(*names, classes=6, per_class=11):
    write_catalogue_folders(*names, classes=classes, per_class=per_class)
    return ["--data", "data", "--preset", "smoke", "--episodes", 2]


def by_place(rows):
    return {(row["row"], row["column"]): row for row in rows}


def test_every_table_is_a_sound_suite():
    assert [suite.name for suite in all_suites()] == NAMES and find_suite("CAMeLU_12").name == "camelu-1"
    for suite in all_suites():
        assert {column.dataset for column in suite.columns} <= {"", *CATALOGUE}
        assert len({row.name for row in suite.rows}) == len(suite.rows)
        for row in suite.rows:
            spec = registry.find(row.method)
            for preset in PRESETS:
                values = row.optional_settings(preset) | row.settings(preset)
                spec.settings(spec.variant(values).preset_values(preset, "photos")[0] | values)
            assert row.scaled_down.keys() <= {"cpu", "smoke", "quick", "small"}
            assert {*row.train_on, row.fixed_from} <= {"", *CATALOGUE} and {row.weights, row.checkpoint} <= {
                "",
                *WEIGHTS,
            }
            assert {len(row.published), len(row.deviations)} <= {0, len(suite.columns)}


@needs_shared_data
@pytest.mark.parametrize("suite", all_suites(), ids=NAMES)
def test_published_figures_stand_in_the_papers_in_their_order(suite):
    text = (SHARED_DATA.parent / "papers" / f"{suite.paper.replace('cmf', 'cnap-cmf')}.txt").read_text()
    printed = [
        [float(number) for number in re.findall(r"\d+(?:\.\d+)?", line)] for line in text.splitlines() if "\t" in line
    ]
    by_row = [row.published for row in suite.rows if row.published]
    groups = {row.group: [other.published for other in suite.rows if other.group == row.group] for row in suite.rows}
    if suite.transposed and suite.paper == "cmf":
        by_row = [line for rows in groups.values() for line in zip(*rows, strict=True)]
    elif suite.name == "camelu-11":
        by_row = [part for row in by_row for part in (row[:3], row[3:])]
    for figures in by_row:
        wanted = [figure for figure in figures if not math.isnan(figure)]
        assert any(all(figure in rest for figure in wanted) for rest in map(iter, printed)), figures


def test_garbled_figures_are_left_out():
    assert not any(row["published"] for row in cli_rows("table", "--paper", "cmf-5"))
    matrix = [row["published"] for row in cli_rows("table", "--paper", "cmf-c8")]
    assert matrix.count("") == 5 and min(float(figure) for figure in matrix if figure) == 19


def test_reproduce_runs_what_it_can_marks_the_rest_and_repeats_nothing():
    run = ["reproduce", "camelu-7", *made_up_data("mini-imagenet", "cub", per_class=16), "--set", "steps=2"]
    listed = cli(*run, "--dry-run", "--launcher", "slurm")  # which times nothing
    assert "8 to run, 0 stored, 32 gap" in listed.stdout and re.search("cifar-fs +169 MB +download", listed.stdout)
    assert "Training" not in listed.stderr and not Path("results").exists()
    rows = cli_rows(*run)
    assert (
        all(bool(row["measured"]) != bool(row["gap"]) for row in rows)
        and sum(bool(row["measured"]) for row in rows) == 8
    )
    assert "other values of steps" in by_place(rows)["k-means", "CUB 5w1s"]["differences"]
    assert {json.loads(row["settings"])["tasks"] for row in cli_rows("table")} == {"kmeans", "views"}
    assert "0 to run, 8 stored" in " ".join(cli(*run, "--dry-run").stdout.split())
    again = cli(*run)
    assert "Training" not in again.stderr and " gap " in again.stdout and "75.86 (1.27)" in again.stdout
    assert "learn_attention=True" in by_place(rows)["k-means", "CUB 5w1s"]["differences"]
    # The table of stored results knows the causes too. It takes no result with a setting that its row does not list.
    assert [row["gap"] for row in cli_rows("table", "--paper", "camelu-7")] == [row["gap"] for row in rows]


@pytest.mark.sweep
def test_stand_ins_are_offered_used_on_request_and_named():
    run = [
        "reproduce",
        "cmf-a7",
        *made_up_data("tiny-imagenet", "dtd"),
        "--max-ways",
        5,
        "--max-support",
        6,
        "--set",
        "steps=1",
    ]
    assert "--stand-ins uses tiny-imagenet" in " ".join(cli(*run, "--dry-run").stdout.split())
    measured = [row for row in cli_rows(*run, "--stand-ins") if row["measured"]]
    assert len(measured) == 6 and len({row["fingerprint"] for row in measured}) == 2
    assert all(
        text in measured[0]["differences"]
        for text in ("tiny-imagenet + dtd", "in place of imagenet-md", "smaller episodes")
    )


def test_weights_from_the_data_folder_are_used_and_declared():
    options = made_up_data("mini-imagenet", classes=5, per_class=10)
    assert "resnet50-simclr.pth" in cli("reproduce", "camelu-3", "--dry-run", *options).stdout
    Path("data/weights").mkdir()
    torch.save(models.resnet50().state_dict(), "data/weights/resnet50-simclr.pth")
    for command in (["reproduce", "camelu-3", *options, "--image-size", 32], ["table", "--paper", "camelu-3"]):
        row = by_place(cli_rows(*command))["SimCLR", "miniImageNet 5w5s"]
        assert row["measured"] and row["leakage"] == "leaked"


def test_only_results_of_the_rows_own_model_fill_it():
    def stored(score, train_on=("imagenet-964",), changed=(), dataset="cub", test=None, **model):
        model = {"preset": "small", "settings": {"mix": "pixel"}} | model
        made = result("camelu", dataset, [score] * 2, train_on, test={"ways": 5} | (test or {}), **model)
        ResultStore(Path("results")).add(
            replace(made, model=replace(made.model, changed=tuple(changed)), provenance={})
        )

    def shown(suite, row):
        found = [r for r in cli_rows("table", "--paper", suite) if (r["row"], r["column"]) == (row, "CUB 5w1s")]
        return found[0]["measured"][:2]

    stored(1, settings={"mix": "none"}, changed=["mix"])
    stored(2, settings={"mix": "pixel", "steps": 0}, changed=["steps"])
    stored(3, test={"split": "val"})
    stored(4, ("glyphs",))
    stored(5, ("imagenet-964", "fungi"))
    assert [shown("camelu-7", "Augment"), shown("camelu-7", "Proposed")] == ["10", ""]
    assert [shown("camelu-5", f"CAMeLU ({name})") for name in ("IN-964", "multi-dataset")] == ["", "50"]
    stored(9, preset="quick")
    stored(8, ("imagenet-pool",))
    assert shown("camelu-1", "CAMeLU") == "80"
    stored(6)
    assert shown("camelu-1", "CAMeLU") == "60" and shown("camelu-6", "ViT-B/16, CLIP") == ""


def store(method, score, dataset="cub", train_on=("imagenet-964",), test=None, preset="small", **changed):
    made = result(
        method, dataset, [score] * 2, train_on, test={"ways": 5} | (test or {}), preset=preset, settings=changed
    )
    ResultStore(Path("results")).add(replace(made, model=replace(made.model, changed=tuple(changed)), provenance={}))


def measured(suite, column):
    rows = cli_rows("table", "--paper", suite)
    return {
        row["row"]: (float(row["measured"]), row["differences"])
        for row in rows
        if row["measured"] and row["column"] == column
    }


def test_a_row_prefers_the_papers_conditions_and_says_when_it_lacks_them():
    store("cactus-maml", 3, train_on=("cub",))
    ((score, differences),) = measured("camelu-8", "CUB 5w1s").values()
    assert score == 30 and "no embedding=backbone" in differences
    store("cactus-maml", 2, train_on=("cub",), embedding="backbone")
    ((score, differences),) = measured("camelu-8", "CUB 5w1s").values()
    assert score == 20 and "embedding" not in differences


def test_a_row_does_not_mix_cmfs_default_gate_with_release_1s():
    def stored(score, dataset, gate):
        model, test = {"preset": "small", "settings": {"gate": gate}}, {"sampler": "meta-dataset"}
        made = result("cnap-cmf", dataset, [score] * 2, ("dtd", "cub"), test=test, **model)
        ResultStore(Path("results")).add(replace(made, provenance={}))  # each was once the default, so is no change

    stored(1, "cub", "after-norm"), stored(2, "dtd", "after-norm")
    score, differences = measured("cmf-2", "Birds")["CMF"]
    assert score == 10 and "no gate=no-norm" in differences
    stored(3, "cub", "no-norm")
    assert measured("cmf-2", "Birds")["CMF"][0] == 30 and not measured("cmf-2", "Textures")
    rows = re.findall(r"^cnap-cmf \((.*?)\)", cli("table").stdout, re.MULTILINE)
    assert sorted(rows) == ["gate=after-norm", "gate=no-norm"]


def test_an_ablations_rows_never_mix_two_forms_of_the_model():
    store("camelu", 1), store("camelu", 2, mix="none")
    assert [score for score, _ in measured("camelu-7", "CUB 5w1s").values()] == [20, 10]
    store("camelu", 3, mix="none", learn_attention=True)
    assert list(measured("camelu-7", "CUB 5w1s")) == ["Augment"]
    store("camelu", 4, learn_attention=True)
    assert [score for score, _ in measured("camelu-7", "CUB 5w1s").values()] == [30, 40]
    assert measured("camelu-1", "CUB 5w1s")["CAMeLU"][0] == 10


def printed(suite, *options):
    return " ".join(cli("table", "--paper", suite, *options).stdout.split())


def test_rows_of_other_presets_or_episodes_are_named():
    store("camelu", 1), store("caml", 2)
    assert "same episodes" not in printed("camelu-1") and "Unlike the paper, for" not in printed("camelu-1")
    store("psco", 3, preset="smoke", test={"fingerprint": "other", "queries": 1})
    assert "figures for CUB 5w1s are not all from the same episodes" in printed("camelu-1")
    assert "for PsCo [Cross-domain]: the scaled-down preset smoke" in printed("camelu-1")
    assert "On some of cub: " in printed("camelu-1", "--notes", "all")


def test_the_settings_that_keep_a_result_out_are_named():
    store("caml", 2, steps=1), store("camelu", 1, "dtd", layers=1)
    assert "ignored, because they changed steps." in printed("camelu-1")
    store("caml", 2)
    assert "ignored" not in printed("camelu-1")


def test_a_column_takes_the_results_that_score_the_same_queries():
    def stored(score, protocol, marks):
        test = {
            "sampler": "meta-dataset",
            "protocol": protocol,
            "unscored_digest": marks,
            "unscored_queries": len(marks),
        }
        test["fixed_from"] = {"azs-1": "cub", "azs-2": "imagenet-md"}.get(protocol, "")
        store("cnaps", score, train_on=("dtd", "cub"), test=test)

    stored(1, "standard", ""), stored(2, "azs-2", ""), stored(3, "standard", "own"), stored(4, "azs-1", "own")
    assert [score for score, _ in measured("cmf-2", "Birds").values()] == [10, 20]
    assert [score for score, _ in measured("cmf-a7", "Birds").values()] == [30, 40]


def test_a_stored_gap_gives_its_cause_until_a_result_fills_it():
    Path("results/gaps").mkdir(parents=True)
    path = Path(shutil.copy(FIXTURES / "gaps-v1.json", "results/gaps/camelu-2.json"))
    store("psco", 1, "meta-inat", ("mini-imagenet",))
    rows = cli_rows("table", "--paper", "camelu-2")
    assert [row["gap"][:20] for row in rows if row["gap"]] == ["meta-inat is missing"] * 5
    assert "24 of its cells have not been run" in " ".join(cli("table", "--paper", "camelu-2").stdout.split())
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    assert "newer fsbench" in cli("table", "--paper", "camelu-2").stderr


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "filled"), [("camelu-9", 4), ("cmf-3", 12), ("cmf-5", 4), ("cmf-6", 8)])
def test_analyses_are_measured_stored_and_shown_again(name, filled):
    data = ["imagenet-pool"] if name == "camelu-9" else ["tiny-imagenet", "omniglot-md", *["cub"] * (name == "cmf-6")]
    run = ["reproduce", name, *made_up_data(*data), "--stand-ins", "--set", "steps=1"]
    run += ["--max-ways", 5, "--max-support", 6] * name.startswith("cmf")
    rows = cli_rows(*run)
    assert sum(row["measured"] != "" for row in rows) == filled and "0 to run" in cli(*run, "--dry-run").stdout
    assert [row["measured"] for row in cli_rows("table", "--paper", name)] == [row["measured"] for row in rows]
    if name == "cmf-6":
        assert [float(row["measured"]) for row in rows[::4]] == pytest.approx([20.564, 11.965], abs=1e-3)


def test_analysis_files_open_and_bad_ones_are_named():
    Path("results/analyses").mkdir(parents=True)
    path = Path(shutil.copy(FIXTURES / "analysis-v1.json", "results/analyses/camelu-9_sample.json"))
    document = json.loads(path.read_text())
    assert float(cli_rows("table", "--paper", "camelu-9")[0]["measured"]) == pytest.approx(
        document["values"]["Pixel level"]["λ = 0.25"], abs=1e-4
    )
    for text, message in (
        (json.dumps(document | {"version": 2}), "newer fsbench"),
        ("{", "camelu-9_sample.json is damaged"),
    ):
        path.write_text(text)
        assert message in cli("table", "--paper", "camelu-9").stderr


def test_reading_results_needs_no_torch():
    ResultStore(Path("results")).add(result("a", "d", [1, 2]))
    ResultStore(Path("results")).add(result("b", "d", [1, 3]))
    source = """
        import sys
        from fsbench.cli.main import main
        for line in ("table --paper cmf-2", "table --format html", "compare a b", "list tables"):
            main(line.split(), standalone_mode=False)
        assert "torch" not in sys.modules
    """
    python(source)
