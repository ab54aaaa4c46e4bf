import re
from dataclasses import replace
from pathlib import Path

import pytest

import fsbench
from fsbench.storage.results import ResultStore
from helpers import FIXTURES, REPOSITORY, cli, cli_rows
from made_up import result

REFERENCE = ("--results", REPOSITORY / "results" / "reference")


def store(folder, method, dataset="d", right=5, created="2026-01-01", **model):
    made = result(method, dataset, [right, right], **model)
    facts = {"created": created}
    made = replace(made, model=replace(made.model, changed=tuple(made.model.settings)))
    ResultStore(Path(folder)).add(replace(made, provenance=made.provenance | facts))


def rows_of(*arguments):
    shown = cli("table", *arguments, "--format", "markdown")
    assert shown.exit_code == 0, shown.stderr
    return re.findall(r"^\| (.*?) +\|", shown.stdout, re.MULTILINE)[1:]


def test_conditions_choose_and_order_the_rows():
    for rate in (10, 2):
        for mix in "ab":
            store("results", "m", settings={"rate": rate, "mix": mix})
    store("results", "z", "c")
    assert rows_of("--method", "m:mix=a") == ["m (rate=2)", "m (rate=10)"]
    chosen = ["--method", "m:rate=1e1,mix=b,z,m:rate=2,mix=b", "--dataset", "c,d"]
    assert rows_of(*chosen) == ["m (rate=10)", "z", "m (rate=2)"]
    assert "The values are: 10, 2" in cli("table", "--method", "m:rate=3").stderr


def test_a_setting_that_an_earlier_result_left_out_has_the_value_that_it_had():
    folder = FIXTURES / "release-1" / "results" / "trained"
    (row,) = cli_rows("table", "--results", folder, "--method", "camelu:centre=training,balanced_queries=false")
    assert row["seeds"] == "2"


def test_several_folders_and_subfolders():
    store("one", "a"), store("two", "b"), store("two/deep/er", "c"), store("two/.hidden", "d"), store("two/copy", "b")
    Path("two/deep/loop").symlink_to("..")
    Path("two/deep/other.json").write_text("{}")
    assert rows_of("--results", "one", "--results", "two") == rows_of("--results", "one,two") == ["a", "b"]
    assert rows_of("--results", "two", "--recursive") == ["b", "c"]
    assert list(fsbench.load_results(["one", "two"], recursive=True).method) == ["a", "b", "c"]
    missing = cli("table", "--results", "two", "--method", "c")
    assert missing.exit_code == 2 and "two/deep/er. Add --recursive" in missing.stderr
    store("only/below", "e")
    assert "--recursive" in cli("table", "--results", "only").stderr and rows_of("--results", "only", "--recursive")


def test_a_papers_table_says_what_its_subfolders_hold():
    hint = " ".join(cli("table", "--paper", "cmf-2", *REFERENCE).stdout.split())
    filled = [row for row in cli_rows("table", "--paper", "cmf-2", *REFERENCE, "--recursive") if row["measured"]]
    assert f"fill {len(filled)} more" in hint and "--recursive" in hint and "fsbench reproduce" not in hint


def test_an_edited_plug_in_shows_its_newest_version_and_records_keep_all():
    store("results", "mine", right=2, created="2026-03-01", method_version="1+aaa")
    store("results", "mine", right=9, created="2026-02-01", method_version="1+zzz")
    store("results", "mine", "e", right=9, created="2026-02-01", method_version="1+zzz")
    table = cli("table").stdout
    assert "20.00" in table and "90.00" not in table and "mine:method_version=1+zzz" in table
    older = cli("table", "--method", "mine:method_version=1+zzz").stdout
    assert older.count("90.00") == 2 and "an older version" in cli("table", "--dataset", "e").stdout
    assert len(cli_rows("table")) == len(fsbench.load_results()) == 3
    assert cli_rows("compare", "mine", "mine:method_version=1+zzz")[0]["difference"] == "-70.0000"


@pytest.mark.parametrize("width", [80, 100])
@pytest.mark.parametrize(
    "command",
    [
        ["table", *REFERENCE, "--notes", "all"],
        ["table", "--paper", "camelu-1", *REFERENCE],
        ["compare", "camelu", "simpleshot", *REFERENCE],
        ["list"],
        ["list", "methods"],
    ],
    ids=lambda command: command[0],
)
def test_the_reference_tables_fit_the_terminal(command, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    assert width - 25 < max(map(len, cli(*command).stdout.splitlines())) <= width
