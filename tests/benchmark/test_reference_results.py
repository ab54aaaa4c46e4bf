"""The committed results must describe today's presets, and the manual must quote them."""

import json
import re
import runpy

import pytest

import fsbench
from fsbench.methods.api import registry
from fsbench.methods.api.settings import without_added_defaults
from fsbench.methods.backbones.suggested import SCORED_ON, SUGGESTED
from helpers import REPOSITORY, cli, cli_rows

REFERENCE = REPOSITORY / "results" / "reference"


@pytest.fixture(scope="module")
def table():
    return fsbench.load_results(REFERENCE)


def small_settings(spec, kind, **changes):
    values = spec.to_json(spec.settings(spec.preset_values("small", kind)[0] | changes))
    return without_added_defaults(spec.Settings, values)


def test_they_were_measured_with_todays_versions_and_presets(table):
    for row in table.itertuples():
        method, stored = registry.find(row.method), json.loads(row.settings)
        kind = "characters" if row.train_on == "omniglot" else "photos"
        chosen = {"classifier": "knn"} if "classifier" in stored else {}
        assert small_settings(method, kind, **chosen) == stored, row.method
        assert row.method_version == method.version


@pytest.mark.parametrize(
    ("folder", "change"),
    [("no-mix", {"mix": "none"}), ("patch-mix", {"mix": "patch"}), ("k-means", {"tasks": "kmeans"})],
)
def test_an_ablation_differs_from_the_leaderboards_camelu_in_one_setting(table, folder, change):
    usual = table[(table.method == "camelu") & (table.train_on == "mini-imagenet")]
    ablated = fsbench.load_results(REFERENCE / folder)
    conditions = ["method_version", "backbone", "train_on", "fingerprint", "seeds"]
    assert sorted(ablated[conditions].to_numpy().tolist()) == sorted(usual[conditions].to_numpy().tolist())
    assert [json.loads(settings) for settings in set(ablated.settings)] == [json.loads(usual.settings.iloc[0]) | change]


def figure_pairs(folder):
    """Each row's "1-shot / 5-shot" accuracies on each dataset, as means over seeds."""
    cells = fsbench.load_results(REFERENCE / folder)
    rows = ["method", "train_on", "backbone", "dataset"]
    means = cells.groupby([*rows, "shots"], dropna=False).accuracy.mean().unstack()
    return {f"{one:.2f} / {five:.2f}" for one, five in means.to_numpy()}


def quoted_pairs(page):
    without_intervals = re.sub(r" ± [\d.]+", "", (REPOSITORY / page).read_text())
    return set(re.findall(r"\d+\.\d\d / \d+\.\d\d", without_intervals))


@pytest.mark.parametrize("folder", [".", "backbones", "controls", "no-mix", "patch-mix", "k-means"])
def test_the_manual_quotes_every_one(folder):
    assert figure_pairs(folder) and figure_pairs(folder) - quoted_pairs("docs/results.md") == set()


def test_the_suggested_backbones_have_their_measured_scores():
    cells = fsbench.load_results(REFERENCE / "suggested").set_index(["backbone", "image_size", "dataset"])
    assert len(cells) == len(SUGGESTED) * len(SCORED_ON)
    for one in SUGGESTED:
        assert one.scores == tuple(round(cells.accuracy[one.name, one.image_size, name], 1) for name in SCORED_ON)
        assert one.name in cli("list", "backbones").stdout


def test_the_readmes_figures_are_among_them():
    published = {"61.79 / 80.43"}
    quoted = quoted_pairs("README.md") - published
    assert quoted and quoted - figure_pairs(".") - figure_pairs("backbones") == set()


def test_every_baseline_beats_its_untrained_network(table):
    gains = runpy.run_path(REPOSITORY / "scripts" / "training_gains.py")["training_gains"]()
    assert len(gains) == (table.dataset == "omniglot").sum()
    assert (gains.gain > gains.ci95).all()


def test_cnaps_results_are_whole_current_and_quoted():
    cells, manual = fsbench.load_results(REFERENCE / "meta-dataset"), (REPOSITORY / "docs" / "results.md").read_text()
    assert len(cells) == 3 * 11 * 11 and cells.fingerprint.nunique() == 11
    for name in ("cnaps", "cnap-cmf"):
        today = small_settings(registry.find(name), "photos")
        assert [json.loads(settings) for settings in set(cells[cells.method == name].settings)] == [today]
    assert all(f"{accuracy:.2f}" in manual for accuracy in cells[cells.protocol == "standard"].accuracy)
    losses = [
        row for row in cli_rows("analyse", "azs", "--results", REFERENCE / "meta-dataset") if row["from"] == "standard"
    ]
    assert all(f"{float(row['loss']):.1f} ± {float(row['ci95']):.1f}".lstrip("-") in manual for row in losses)


def test_film_helps_cnaps_on_omniglot_and_quick_draw():
    rows = cli_rows("compare", REFERENCE / "no-film", REFERENCE / "meta-dataset")
    assert len(rows) == 4 and {row["verdict"] for row in rows} == {"B is better"}
