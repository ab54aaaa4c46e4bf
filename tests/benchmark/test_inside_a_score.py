"""Format 2 knows each query's image, classes and confidence. Exported episodes are the oracle."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix, recall_score

import fsbench
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.report.mistakes import plot_confusion, plot_missed
from fsbench.stats.selection import stored_cells
from fsbench.storage.results import read_result
from helpers import PIXELS_SOURCE, Pixels, cli, cli_rows, picture, split_of, write_folder
from made_up import HOSTILE

DIGITS = {"dataset": "digits", "episodes": 30}
KINDS = {
    "fixed": DIGITS | {"shots": 1},
    "meta-dataset": DIGITS | {"sampler": "meta-dataset", "max_support": 60},
    "file": {"dataset": "digits", "episodes_from": "e.csv"},
}


def export(*arguments):
    assert cli("episodes", "export", "--episodes", 30, "--output", "e.csv", *arguments).exit_code == 0
    return pd.read_csv("e.csv", dtype={"class": str})


@pytest.mark.parametrize("kind", KINDS)
def test_every_query_has_its_image_its_classes_and_its_confidence(kind):
    shape = ["--shots", 1] if kind == "fixed" else ["--sampler", "meta-dataset", "--max-support", 60]
    listed = export("--dataset", "digits", *shape)
    row = fsbench.run(Pixels, **KINDS[kind]).iloc[0]
    found, queries = fsbench.load_results(level="query"), listed[listed.role == "query"]
    assert found.image.tolist() == queries.image.tolist() and found.true_class.tolist() == queries["class"].tolist()
    assert found.true.tolist() == queries.label.tolist() and found.groupby("image").image_id.nunique().max() == 1
    images = split_of("digits").data.images
    places = {name: place for place, name in enumerate(images.names(range(len(images))))}
    pixels, best = torch.from_numpy(images.pixels(listed.image.map(places).to_numpy(), 8)) / 255, []
    for _, episode in listed.groupby("episode"):
        support, query = (episode.index[episode.role == role].tolist() for role in ("support", "query"))
        scores = Pixels().predict(pixels[support], torch.tensor(listed.label[support].tolist()), pixels[query])
        best.append(scores.softmax(dim=1).max(dim=1))
    assert found.predicted.tolist() == torch.cat([top.indices for top in best]).tolist()
    assert found.confidence.to_numpy() == pytest.approx(torch.cat([top.values for top in best]).numpy(), abs=0.002)
    classes = listed.groupby(["episode", "label"])["class"].first()
    assert found.predicted_class.tolist() == classes[list(zip(found.episode, found.predicted, strict=True))].tolist()

    Path("alone").mkdir()
    shutil.copy(next(Path("results").glob("*.json")), "alone")
    alone = fsbench.load_results("alone").iloc[0]
    assert (alone.ci95_images, alone.ci95_classes) == (
        row.ci95_images,
        row.ci95_classes,
    ) and row.ci95_images >= row.ci95
    assert cli("table", "--results", "alone", "--over", "images").exit_code == 0
    unnamed = fsbench.load_results("alone", level="query")
    assert unnamed.image.isna().all() and unnamed[["predicted", "true", "confidence"]].equals(
        found[["predicted", "true", "confidence"]]
    )


def test_episodes_within_groups_of_classes_are_drawn_again():
    options = ["--dataset", "omniglot-md", "--data", "data", "--sampler", "meta-dataset"]
    names = [name for name in CATALOGUE["omniglot-md"].official["classes"]["test"] if name[-2:] < "08"][:21]
    write_folder(Path("data", "omniglot-md"), names=[name.replace("/", "_") for name in names], per_class=4)
    listed = export(*options)
    fsbench.run(Pixels, dataset="omniglot-md", data="data", sampler="meta-dataset", episodes=30)
    assert read_result(next(Path("results").glob("*.json"))).sampling.groups > 1
    assert fsbench.load_results(level="query").image.tolist() == listed[listed.role == "query"].image.tolist()


def test_infinite_scores_have_a_confidence():
    class Certain(Pixels):
        def predict(self, support, labels, query):
            scores = super().predict(support, labels, query)
            return scores.masked_fill(scores == scores.amax(dim=1, keepdim=True), torch.inf)

    fsbench.run(Certain, **KINDS["fixed"])
    assert (fsbench.load_results(level="query").confidence == 1).all()


def test_accuracy_by_class_and_confusions_are_scikit_learns_on_the_scored_queries():
    fsbench.run(Pixels, protocol="azs-1", seeds="0,1", **KINDS["fixed"])
    queries = fsbench.load_results(level="query")
    true, predicted = queries[queries.scored].true_class, queries[queries.scored].predicted_class
    by_class = fsbench.load_results(level="class")
    assert not queries.scored.all() and by_class.accuracy.is_monotonic_increasing
    assert by_class.sort_values("class").accuracy.to_numpy() == pytest.approx(
        100 * recall_score(true, predicted, average=None)
    )
    assert [row["class"] for row in cli_rows("analyse", "classes")] == by_class["class"].tolist()
    expected = 100 * confusion_matrix(true, predicted, normalize="true")
    assert np.asarray(plot_confusion(stored_cells(Path("results")), 20).axes[0].images[0].get_array()) == pytest.approx(
        expected
    )
    few = np.asarray(plot_confusion(stored_cells(Path("results")), 2).axes[0].images[0].get_array())
    assert max(few[0, 1], few[1, 0]) == pytest.approx((expected - np.diag(expected.diagonal())).max())


def test_a_misfiled_image_heads_the_sheet_even_after_it_is_renamed():
    Path("pixels.py").write_text(PIXELS_SOURCE)
    names = ["a", "b", "c", "d", HOSTILE.replace("/", "")]
    folder = write_folder(Path("mine"), names=names)
    picture(4, 99).save(folder / "a" / "stray.png")
    fsbench.run("pixels.py:Pixels", dataset=folder, shots=5, episodes=30)
    (folder / "a" / "stray.png").rename(folder / "a" / "renamed.png")
    first = plot_missed(stored_cells(Path("results")), None, 3).axes[0]
    assert first.get_title().startswith("a\n→ …") and first.get_xlabel().endswith("a/stray.png")
    shown = Image.fromarray(np.asarray(first.images[0].get_array())).resize((4, 4), Image.Resampling.BOX)
    assert np.asarray(shown, float) == pytest.approx(
        np.asarray(picture(4, 99).resize((4, 4), Image.Resampling.BOX), float), abs=25
    )
    for plot in ("missed", "confusion"):
        assert cli("plot", plot, "--shots", 5, "--output", f"{plot}.png").exit_code == 0
    (folder / "a" / "renamed.png").unlink()
    assert "no longer holds" in cli("plot", "missed", "--output", "again.png").stderr


def test_missed_images_are_read_with_the_runs_own_layout_options(tmp_path):
    for part in range(2):
        write_folder(tmp_path / "deep" / f"part{part}", first_label=10 * part)
    Path("pixels.py").write_text(PIXELS_SOURCE)
    rows = [f"{path.relative_to('deep')},{path.parent.name},{path.stem}" for path in Path("deep").rglob("[0-9]*.png")]
    Path("deep/list.csv").write_text("\n".join(["image,kind,number", *rows]))
    fsbench.run("pixels.py:Pixels", dataset="deep", label_column="number", shots=1, episodes=2)
    assert cli("plot", "missed", "--output", "missed.png").exit_code == 0


@pytest.mark.parametrize("suffix", [".names.gz", ".episodes.gz"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: gzip.compress(gzip.decompress(stored).replace(b"1", b"2", 3)),
        lambda stored: stored[:-40],
        lambda stored: gzip.compress(b"[" * 10**6),
        None,
    ],
)
def test_a_damaged_or_missing_side_file_is_named_and_a_rerun_restores_it(suffix, damage):
    Path("pixels.py").write_text(PIXELS_SOURCE)
    export("--dataset", "digits")
    run = ["run", "--method", "pixels.py:Pixels", "--dataset", "digits", "--episodes-from", "e.csv"]
    cli(*run)
    rows, files = cli_rows("analyse", "classes"), {path: path.read_bytes() for path in Path("results").iterdir()}
    (side,) = Path("results").glob(f"*{suffix}")
    side.write_bytes(damage(files[side])) if damage else side.unlink()
    refused = cli("analyse", "classes")
    assert refused.exit_code == 2 and (side.name if damage else "fsbench upgrade results") in refused.stderr
    side.unlink(missing_ok=True)
    assert cli(*(run if damage else ["upgrade", "results"])).exit_code == 0 and cli_rows("analyse", "classes") == rows
    assert {path: path.read_bytes() for path in Path("results").iterdir()} == files


def test_characters_that_the_font_lacks_get_one_warning():
    fsbench.run(Pixels, dataset=write_folder(Path("mine"), names=list("猫犬鳥魚馬")), shots=1, episodes=5)
    assert cli("plot", "confusion", "--output", "c.png").stderr.count("Warning") == 1


def test_other_sampler_settings_than_were_used_give_no_interval_but_an_error():
    fsbench.run(Pixels, **KINDS["fixed"])
    (path,) = Path("results").glob("*.json")
    document = json.loads(path.read_text())
    for settings in ({"seed": 1}, {"ways": 99}, {"shots": "many"}, {"colour": 1}):
        changed = document["sampling"] | {"settings": document["sampling"]["settings"] | settings}
        path.write_text(json.dumps(document | {"sampling": changed}))
        refused = cli("table", "--format", "csv")
        assert refused.exit_code == 2 and f"{path.name} is damaged" in refused.stderr


def test_more_episodes_than_a_result_holds_are_refused_at_once():
    refused = cli("run", "--method", "centroid", "--episodes", 10**12)
    assert refused.exit_code == 2 and "at most 1,000,000 episodes" in refused.stderr
