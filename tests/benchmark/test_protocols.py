"""The AZS protocols and Meta-Dataset episodes, as the shared loop applies them to any method."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fsbench
from fsbench.datasets.fixed_set import FixedSet
from fsbench.datasets.loading import DatasetLoader
from fsbench.options import Options
from fsbench.plan.planning import plan_run
from fsbench.stats.intervals import tied_ranks
from helpers import PIXELS_SOURCE, Pixels, cli, cli_rows, write_folder

ALL = "standard,azs-1,azs-2"
SMALL = {"shots": 1, "episodes": 6}

CENTRING_SOURCE = f"""{PIXELS_SOURCE}
class Centring(Pixels):
    pretrained_on = ()

    def adapt(self, images):
        return images.mean(0)

    def embed(self, images, state):
        return (images - state).sign()
"""


def recording():
    class Recording(Pixels):
        adapted, embedded = [], []

        def adapt(self, images):
            self.adapted.append(images)
            return images.mean(0)

        def embed(self, images, state):
            self.embedded.append(len(images))
            return (images - state).sign()

    return Recording


def test_the_protocol_chooses_what_adapt_sees_and_nothing_else():
    seen = {}
    for protocol in ALL.split(","):
        method = recording()
        table = fsbench.run(method, protocol=protocol, **SMALL)
        distinct = {images.numpy().tobytes(): images for images in method.adapted}  # the checker repeats some
        seen[protocol] = list(distinct.values()), table.fingerprint.tolist()
        assert table.accuracy.min() > 30, "the classifier lost the task's own support"
    assert [len(images) for images in seen["standard"][0]] == [5] * 12
    (on_glyphs, on_digits), (shared,) = seen["azs-1"][0], seen["azs-2"][0]
    assert len(on_glyphs) == len(on_digits) == 25 and not torch.equal(on_glyphs, on_digits)
    assert torch.equal(shared, on_glyphs)
    assert seen["standard"][1] == seen["azs-1"][1] == seen["azs-2"][1]


def test_each_image_is_embedded_once_under_a_fixed_set(folder):
    method = recording()
    fsbench.run(method, dataset=folder, protocol="azs-2", fixed_from="noise", shots=1, episodes=200)
    assert [count for count in method.embedded if count > 6] == [72], "beside the checker's few"


def test_cached_features_belong_to_one_fixed_set(tmp_path, monkeypatch):
    Path("centring.py").write_text(CENTRING_SOURCE)
    options = {"dataset": "digits", "protocol": "azs-2", "shots": 1, "episodes": 50}
    together = fsbench.run("centring.py:Centring", fixed_from="glyphs,noise", fixed_seeds="0,1", **options)
    assert together.accuracy.nunique() > 2
    monkeypatch.setenv("FSBENCH_CACHE", str(tmp_path / "other"))
    alone = fsbench.run("centring.py:Centring", fixed_from="noise", fixed_seeds=1, results="alone", **options)
    assert alone.accuracy[0] == together.accuracy[3]


def test_a_fixed_set_is_seeded_and_avoids_test_classes_where_it_can():
    glyphs, digits = DatasetLoader().open("glyphs"), DatasetLoader().open("digits")
    first, again, other = (FixedSet.draw(glyphs, 25, seed).info for seed in (0, 0, 1))
    assert first == again and first.digest != other.digest and len(set(first.image_ids)) == 25
    assert first.digest == "deb75b833769cdb6"
    assert np.isin(first.ids, glyphs.split("train").data.images.ids).all()
    assert FixedSet.draw(digits, 25, 0).info.split == "test"
    noise = FixedSet.noise(25, 0).pixels(32)
    assert noise.shape == (25, 3, 32, 32) and (noise.mean(), noise.std()) == pytest.approx((127.5, 73.9), abs=1)


def test_fixed_images_are_left_out_of_the_scores_under_every_protocol(folder):
    options = {"dataset": folder, "protocol": ALL, "fixed_size": 10, "fixed_seeds": "0,1", "shots": 1, "episodes": 30}
    table = fsbench.run(Guessing, **options)
    fixed = {
        i
        for path in Path("results").glob("*.json")
        for i in (json.loads(path.read_text())["provenance"]["fixed_set"] or {"image_ids": []})["image_ids"]
    }
    episode_set = plan_run(Options.parse(method=Guessing, **options))[1][0]
    (batch,) = episode_set.episodes.batches()
    counts = np.array([f"{i:016x}" not in fixed for i in episode_set.split.data.images.ids.tolist()])[batch.query]
    expected = 100 * np.mean(((batch.query_labels == 0) & counts).sum(1) / counts.sum(1))
    assert expected != pytest.approx(20) and table.accuracy.tolist() == pytest.approx([expected] * 5)
    assert set(table.unscored_queries) == {(~counts).sum()} and table.fingerprint.nunique() == 1
    assert fsbench.load_results(level="query").scored.mean() == pytest.approx(counts.mean())

    whole = fsbench.run(Guessing, dataset=folder, shots=1, episodes=30)
    assert whole.accuracy[0] == pytest.approx(20)
    assert "unscored)" in cli("table").stdout.splitlines()[1], "scores on different queries share a column"


class Guessing(Pixels):
    def predict(self, support, labels, query):
        return torch.eye(5)[[0] * len(query)]


def test_a_fixed_set_that_leaves_no_query_is_refused(folder):
    result = cli("run", "--method", "centroid", "--dataset", folder, "--protocol", "azs-1", "--fixed-size", 72)
    assert result.exit_code == 2 and "no query to score" in result.stderr


def test_fixed_features_equal_the_standard_and_labelled_adaptation_is_not_applicable():
    run = ["run", "--method", "simpleshot,maml,psco", "--preset", "smoke", "--dataset", "glyphs", "--protocol", ALL]
    run += ["--shots", 1, "--episodes", 5]
    rows = {(row["method"], row["protocol"]): row for row in cli_rows(*run)}
    for protocol in ("azs-1", "azs-2"):
        assert rows["simpleshot", protocol]["accuracy"] == rows["simpleshot", "standard"]["accuracy"]
        for method in ("maml", "psco"):
            assert rows[method, "standard"]["accuracy"] and rows[method, protocol]["accuracy"] == ""
            assert rows[method, protocol]["note"].startswith("Not applicable")
    shown = " ".join(cli("table", "--notes", "all").stdout.split())
    assert shown.count(" n/a") == 4 and "equals the standard one" in shown and "needs the support's labels" in shown
    assert fsbench.load_results().accuracy.isna().sum() == 4
    assert len(fsbench.load_results(level="episode")) == 5 * 5


def test_a_fixed_way_method_refuses_variable_ways_and_stops_no_other():
    run = ["run", "--sampler", "meta-dataset", "--preset", "smoke", "--dataset", "glyphs", "--episodes", 4]
    alone = cli(*run, "--method", "camelu")
    assert alone.exit_code == 2 and "fixed number of ways" in alone.stderr and not Path("results").exists()
    result = cli(*run, "--method", "maml,centroid,simpleshot")
    assert "Training" not in result.stderr and "n/a" in result.stdout and "Average" in result.stdout
    refused, scored, _ = cli_rows(*run, "--method", "maml,centroid,simpleshot")
    assert (refused["accuracy"], scored["ways"], scored["limits"]) == ("", "", "50,500,10")
    queries = fsbench.load_results(level="query").query("method == 'centroid'")
    by_episode = (queries.predicted == queries.true).groupby(queries.episode)
    assert by_episode.size().nunique() > 1 and float(scored["accuracy"]) == pytest.approx(
        100 * by_episode.mean().mean(), abs=1e-4
    )


def test_ties_in_rank_do_not_chain():
    assert tied_ranks([59, 60, 58], [1, 1, 1]) == [1.5, 1.5, 3]
    assert tied_ranks([50, 70, 60, 60.5], [0.5] * 4) == [4, 1, 2.5, 2.5]


def test_the_table_averages_the_ranks_over_datasets():
    class Reversed(Pixels):
        def predict(self, *episode):
            return -super().predict(*episode)

    fsbench.run([Pixels, Reversed], sampler="meta-dataset", max_ways=6, max_support=20, episodes=20)
    lines = cli("table").stdout.splitlines()
    assert [line.split()[-1] for line in lines if line.startswith(("pixels", "reversed"))] == ["1.00", "2.00"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--protocol", "azs-3"], "Did you mean"),
        (["--protocol", "azs-2", "--fixed-from", "nois"], "Unknown dataset 'nois'"),
        (["--protocol", "azs-1", "--fixed-size", 9999], "Lower --fixed-size"),
        (["--sampler", "meta-dataset", "--max-ways", 4], "between 5 and"),
        (["--sampler", "meta-dataset", "--max-support", 20], "between 5 and"),
    ],
)
def test_bad_options_are_named(arguments, message):
    result = cli("run", "--method", "centroid", "--preset", "smoke", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_broken_fixed_image_is_named_before_training(tmp_path):
    source = write_folder(tmp_path / "source", classes=2, per_class=2)
    shutil.copy(__file__, source / "class0" / "0.png")
    result = cli(
        "run",
        "--method",
        "cnaps",
        "--preset",
        "smoke",
        "--protocol",
        "azs-2",
        "--fixed-from",
        source,
        "--fixed-size",
        4,
    )
    assert result.exit_code == 2 and "0.png" in result.stderr and "Training" not in result.stderr
