"""The committed results must describe today's presets, and the manual must quote them."""

import json
import re
import runpy

import pytest

import fsbench
from fsbench.methods import registry
from fsbench.methods.settings import preset_settings, settings_to_json
from helpers import REPOSITORY, cli_rows

REFERENCE = REPOSITORY / "results" / "reference"


@pytest.fixture(scope="module")
def table():
    return fsbench.load_results(REFERENCE)


def test_they_were_measured_with_todays_versions_and_presets(table):
    for row in table.itertuples():
        method, stored = registry.find(row.method), json.loads(row.settings)
        kind = "characters" if row.train_on == "omniglot" else "photos"
        chosen = {"classifier": "knn"} if "classifier" in stored else {}
        assert settings_to_json(preset_settings(method.cls, row.method, "small", kind, chosen)[0]) == stored, row.method
        assert row.method_version == method.version


def test_the_manual_quotes_every_one(table):
    manual = (REPOSITORY / "docs" / "results.md").read_text()
    assert [(row.method, row.dataset) for row in table.itertuples() if f"{row.accuracy:.2f}" not in manual] == []


def test_the_readmes_headline_figures_are_among_them(table):
    measured = re.findall(
        r"^\|[^|]*\|[^|]*\| ([\d.]+) / ([\d.]+) \|", (REPOSITORY / "README.md").read_text(), re.MULTILINE
    )
    assert measured and {figure for pair in measured for figure in pair} <= {f"{value:.2f}" for value in table.accuracy}


def test_every_baseline_beats_its_untrained_network(table):
    gains = runpy.run_path(REPOSITORY / "scripts" / "training_gains.py")["training_gains"]()
    assert len(gains) == (table.dataset == "omniglot").sum()
    assert (gains.gain > gains.ci95).all()


def test_cnaps_results_are_whole_current_and_quoted():
    cells, manual = fsbench.load_results(REFERENCE / "meta-dataset"), (REPOSITORY / "docs" / "results.md").read_text()
    assert len(cells) == 3 * 11 * 11 and cells.fingerprint.nunique() == 11
    for name in ("cnaps", "cnap-cmf"):
        today = settings_to_json(preset_settings(registry.find(name).cls, name, "small", "photos", {})[0])
        assert [json.loads(settings) for settings in set(cells[cells.method == name].settings)] == [today]
    assert all(f"{accuracy:.2f}" in manual for accuracy in cells[cells.protocol == "standard"].accuracy)
    losses = [
        row for row in cli_rows("analyse", "azs", "--results", REFERENCE / "meta-dataset") if row["from"] == "standard"
    ]
    assert all(f"{float(row['loss']):.1f} ± {float(row['ci95']):.1f}".lstrip("-") in manual for row in losses)


def test_film_helps_cnaps_on_omniglot_and_quick_draw():
    rows = cli_rows("compare", REFERENCE / "no-film", REFERENCE / "meta-dataset")
    assert len(rows) == 4 and {row["verdict"] for row in rows} == {"B is better"}
