"""The committed results must describe today's presets, and the manual must print them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import fsbench
from fsbench.methods.api import registry
from fsbench.methods.backbones.sources import SCORED_ON, SUGGESTED
from fsbench.papers.catalogue import all_suites
from fsbench.papers.matching import stored_figures
from fsbench.stats.comparison import paired_difference
from fsbench.stats.selection import Folders, stored_cells
from helpers import REPOSITORY, SHARED_DATA, cli, cli_rows, needs_shared_data

REFERENCE = REPOSITORY / "results" / "reference"
# Widths that scale CAMeLU's start values. The command of the DINOv2 row sets the unscaled ones.
NARROW = {"conv4-mini-imagenet.safetensors": 256}
VERDICTS = runpy.run_path(str(REPOSITORY / "scripts" / "reference" / "verdicts.py"))


def test_they_were_measured_with_todays_versions_and_presets():
    for cell in Folders((REFERENCE,), recursive=True).cells:
        model = cell.model
        changed = {key: model.settings[key] for key in cell.model.changed if key in model.settings}
        spec = registry.find(model.method).variant(changed)
        kind = "characters" if model.train_on in [("omniglot",), ("glyphs",)] else "photos"
        preset = spec.preset_values(model.preset or "small", kind)[0]
        if (model.backbone in NARROW or model.method.startswith("cactus")) and spec.trains:
            preset |= spec.settings(preset | changed).derived(preset, SimpleNamespace(width=NARROW.get(model.backbone)))
        assert spec.to_json(spec.settings(preset | changed)) == model.settings, cell.runs[0].file
        assert model.method_version == spec.version


@pytest.mark.sweep
def test_the_pages_show_what_is_stored():
    environment = os.environ | {"COG": str(Path(sys.executable).with_name("cog"))}
    checked = subprocess.run(
        [REPOSITORY / "scripts" / "print-results", "--check"], env=environment, capture_output=True, text=True
    )
    assert checked.returncode == 0, f"Run scripts/print-results.\n{checked.stdout}{checked.stderr}"


@pytest.mark.slow
@needs_shared_data
def test_the_script_that_measures_them_runs_from_end_to_end_under_smoke():
    command = [REPOSITORY / "scripts" / "reference-results", SHARED_DATA, "--smoke", "reference"]
    ran = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]

    def parts(folder):
        """Which methods, tables and pieces of evidence each subfolder has."""
        files = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".json", ".csv"))
        return {(path.parent.as_posix(), path.stem.partition("_")[0]) for path in files if "gaps" not in path.parts}

    assert parts(REFERENCE) - parts(Path("reference")) == set()


def test_at_least_595_of_the_papers_cells_are_measured_and_the_rest_name_what_they_lack():
    everything = Folders((REFERENCE,), recursive=True)
    tables = [(suite, stored_figures(suite, everything)) for suite in all_suites()]
    assert sum(len(figures.filled) for _, figures in tables) >= 595
    assert all({*figures.filled, *figures.gaps} == set(suite.places) for suite, figures in tables)
    assert all(re.search("is missing|no GPU", cause) for _, figures in tables for cause in figures.gaps.values())


def test_they_are_small_and_name_no_folder_of_the_machine_that_made_them():
    files = [path for path in REFERENCE.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 40e6
    assert [path for path in files if path.suffix != ".gz" and b'"/' in path.read_bytes()] == []


def test_the_suggested_backbones_have_their_measured_scores():
    cells = fsbench.load_results(REFERENCE / "suggested").set_index(["backbone", "image_size", "dataset"])
    assert len(cells) == len(SUGGESTED) * len(SCORED_ON)
    for one in SUGGESTED:
        assert one.scores == tuple(round(cells.accuracy[one.name, one.image_size, name], 1) for name in SCORED_ON)
        assert one.name in cli("list", "backbones").stdout


def test_every_baseline_beats_its_untrained_network():
    trained, untrained = (
        {
            (cell.model.method, cell.test.fingerprint): cell
            for cell in stored_cells(folder)
            if cell.test.dataset == "omniglot"
        }
        for folder in (REFERENCE, REFERENCE / "untrained")
    )
    gains = [paired_difference(cell, untrained[key], "episodes") for key, cell in trained.items()]
    assert len(gains) == len(untrained) > 0 and all(gain.mean > gain.ci95 for gain in gains)


def test_cnaps_results_are_whole_and_share_their_episodes():
    for table, cells in (("cmf-2", 44), ("cmf-a7", 33), ("cmf-c8", 220)):
        rows = cli_rows("table", "--paper", table, "--results", REFERENCE / "meta-dataset")
        measured = [row for row in rows if row["measured"]]
        assert len(measured) == cells and len({row["fingerprint"] for row in measured}) == 11
        assert all(bool(row["measured"]) != bool(row["gap"]) for row in rows)


def test_film_helps_cnaps_on_omniglot_and_quick_draw():
    rows = cli_rows("compare", REFERENCE / "no-film", REFERENCE / "meta-dataset")
    assert len(rows) == 4 and {row["verdict"] for row in rows} == {"B is better"}


@pytest.mark.parametrize(
    ("size", "half_width", "responds", "verdict"),
    [
        (4, 2, False, "Holds"),
        (2, 1, False, "Holds, but smaller"),
        (1, 2, True, "Does not hold"),
        (-3, 1, True, "Does not hold"),
        (1, 2, False, "Not testable here"),
        (1, 5, True, "Not testable here"),
    ],
)
def test_a_gain_fails_only_outside_the_interval_of_a_model_that_responds(size, half_width, responds, verdict):
    assert VERDICTS["of_a_gain"](VERDICTS["Effect"](size, half_width), 5, responds) == verdict


@pytest.mark.parametrize(
    ("size", "responds", "verdict"),
    [
        (0, True, "Holds"),
        (4, True, "Does not hold"),
        (2, True, "Not testable here"),
        (0, False, "Not testable here"),
        (4, False, "Not testable here"),
    ],
)
def test_a_slight_loss_is_judged_only_where_there_is_something_to_lose(size, responds, verdict):
    assert VERDICTS["of_no_loss"](VERDICTS["Effect"](size, 1), 2, responds) == verdict
