from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import mahalanobis

import fsbench
from fsbench.options import Options
from fsbench.papers.cmf_analyses import inner_and_inter, plot_features, plot_set_embeddings, whiten
from fsbench.papers.curves import follow
from fsbench.plan.planning import plan_run
from fsbench.stats.intervals import difference
from helpers import Pixels, cli, cli_rows, write_folder

SMOKE = ["--preset", "smoke", "--dataset", "glyphs"]


class Centring(Pixels):
    def adapt(self, images):
        return images.mean(0)

    def embed(self, images, state):
        return (images - state).sign()


def test_distances_after_whitening_are_scipys_mahalanobis_distances():
    generator = np.random.default_rng(0)
    labels = np.arange(60) % 3
    features = (generator.normal(size=(60, 4)) + labels[:, None] ** 2) @ generator.normal(size=(4, 4))
    inverse, means = np.linalg.inv(np.cov(features.T)), [features[labels == label].mean(0) for label in range(3)]
    inner = np.mean([mahalanobis(row, means[label], inverse) for row, label in zip(features, labels, strict=True)])
    inter = np.mean([mahalanobis(*pair, inverse) for pair in combinations(means, 2)])
    with_a_copied_column = np.hstack([features, features[:, :1]])
    assert inner_and_inter(whiten(with_a_copied_column, 64), labels) == pytest.approx((inner, inter))
    assert whiten(features, 2).shape == (60, 2)


@pytest.mark.parametrize("spread_between_sets", [0, 0.5, 3])
def test_the_interval_over_sets_and_episodes_covers_the_truth(spread_between_sets):
    normal = np.random.default_rng(0).normal
    draws = [
        normal(size=(5, 1)) * spread_between_sets + 4 * normal(size=100) + 3 * normal(size=(5, 100))
        for _ in range(1000)
    ]
    assert (
        0.935
        <= np.mean(
            [abs(found.mean) <= found.ci95 for found in (difference(draw, np.zeros((1, 100))) for draw in draws)]
        )
        <= 0.995
    )


def test_losses_and_the_matrix_follow_from_the_stored_predictions():
    options = {"dataset": "digits", "shots": 1, "episodes": 40}
    fsbench.run(Centring, **options)
    fsbench.run(Centring, protocol="azs-1,azs-2", fixed_from="glyphs,noise", fixed_seeds="0,1,2", **options)
    queries, cells = fsbench.load_results(level="query"), fsbench.load_results()
    queries = queries[queries.groupby(["episode", "query"]).scored.transform("all")]
    cells["shared"] = (
        (queries.predicted == queries.true).groupby([queries.cell, queries.episode]).mean().groupby("cell").mean()
    )
    means = 100 * cells.groupby("fixed_from").shared.mean()
    assert means[""] != pytest.approx(cells[cells.protocol == "standard"].accuracy.item()), "no query was left out"

    losses = {(row["from"], row["to"]): row for row in cli_rows("analyse", "azs")}
    assert len(losses) == 5 and {row["sets"] for row in losses.values()} == {"3"}
    assert float(losses["standard", "azs-2 noise (25)"]["loss"]) == pytest.approx(means[""] - means["noise"], abs=1e-4)
    assert float(losses["azs-1 (25)", "azs-2 glyphs (25)"]["loss"]) == pytest.approx(
        means["digits"] - means["glyphs"], abs=1e-4
    )
    (row,) = cli_rows("analyse", "matrix")
    assert [float(row[f"from {name} (25)"]) for name in ("glyphs", "noise")] == pytest.approx(
        means[["glyphs", "noise"]].tolist(), abs=1e-4
    )


def test_a_loss_has_compares_interval_over_images():
    fsbench.run(Centring, dataset="digits", shots=1, episodes=40, protocol="standard,azs-2", fixed_from="noise")
    (loss,), (compared,) = (
        cli_rows("analyse", "azs"),
        cli_rows("compare", "centring:protocol=standard", "centring:protocol=azs-2"),
    )
    assert loss["ci95_images"] == compared["ci95_images"] and float(loss["ci95_images"]) >= float(loss["ci95"]) > 0


@pytest.mark.sweep
def test_a_curve_ends_on_the_runs_own_score_where_a_fixed_set_holds_queries(folder):
    options = {"method": "cnaps", "preset": "smoke", "train_on": "glyphs", "dataset": folder, "shots": 1, "episodes": 4}
    options |= {"protocol": "azs-1", "set": {"steps": 2}, "no_control": True}
    (row,) = fsbench.run(**options).itertuples()
    (model,), episode_sets = plan_run(Options.parse(**options))
    ((_, [(accuracy, _)]),) = follow(model, episode_sets, "cpu", 1)
    assert row.unscored_queries and accuracy == pytest.approx(row.accuracy)


@pytest.mark.sweep
def test_the_spread_starts_from_the_runs_own_episodes():
    rows = cli_rows("analyse", "spread", "--method", "cnaps,simpleshot", *SMOKE, "--episodes", 2, "--shots", 1)
    assert [row["varied"] for row in rows] == ["support", "adaptation"] * 2 + ["support"] * 2
    fsbench.run("cnaps", preset="smoke", dataset="glyphs", episodes=2, shots=1)
    scored = fsbench.load_results(level="episode").sort_values(["method", "episode"]).accuracy
    assert [float(row["set 1"]) for row in rows if row["varied"] == "support"] == pytest.approx(scored.tolist())
    assert rows[0]["set 1"] == rows[1]["set 1"] and any(float(row["range"]) for row in rows)


def test_the_cost_names_each_parts_parameters():
    rows = cli_rows("analyse", "cost", "--method", "cnap-cmf", *SMOKE, "--episodes", 2)
    counts = [int(row["parameters"]) for row in rows]
    backbone = 11_176_512  # torchvision's ResNet-18 less its head
    assert counts[:4] == [158_016, 8_448_960, backbone, 788_485] and counts[5:9] == [0, 0, backbone, 788_485]
    assert float(rows[-1]["parameters saved (%)"]) == pytest.approx(
        100 * (1 - sum(counts[5:9]) / sum(counts[:4])), abs=1e-3
    )
    assert [float(row["seconds"]) > 0 for row in rows] == [count > 0 for count in counts]


def test_the_plots_show_each_task_and_each_class(tmp_path):
    folder = write_folder(tmp_path / "$x^$", names=["_a", "$b$", "c", "d", "e"])
    options = {
        "method": "cnaps,cnap-cmf",
        "preset": "smoke",
        "dataset": ["glyphs", folder],
        "shots": 1,
        "no_control": True,
    }
    figure = plot_set_embeddings(Options.parse(episodes=4, **options))
    assert [[len(points.get_offsets()) for points in axes.collections] for axes in figure.axes] == [[4, 4]] * 2
    figure = plot_features(Options.parse(episodes=4, protocol="azs-2", **options), 5)
    assert [len(axes.collections) for axes in figure.axes] == [5] * 4
    assert {text.get_text() for text in figure.axes[-1].get_legend().get_texts()} == {"_a", r"\$b\$", "c", "d", "e"}
    command = [
        "plot",
        "features",
        "--method",
        "simpleshot",
        "--preset",
        "smoke",
        "--dataset",
        folder,
        "--output",
        "f.png",
    ]
    assert cli(*command).exit_code == 0 and Image.open("f.png").width > 500
    assert "exists" in cli(*command).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analyse", "distances", "--method", "cnaps", "--protocol", "standard"], "change with each task"),
        (["analyse", "distances", "--method", "cnaps", "--shots", "1,5"], "one value each"),
        (["analyse", "cost", "--method", "protonet"], "no FiLM generators"),
        (["plot", "set-embeddings", "--method", "protonet", "--output", "z.png"], "no set encoder"),
        (["plot", "features", "--method", "cnaps", "--output", "z.doc"], "must end in"),
    ],
)
def test_an_analysis_that_cannot_work_is_refused_before_training(arguments, message):
    result = cli(*arguments)
    assert result.exit_code == 2 and message in result.stderr and not list(Path().iterdir())
