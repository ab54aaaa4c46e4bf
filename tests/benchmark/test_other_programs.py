"""Code that lives elsewhere: it takes fsbench's episodes, and brings back predictions or features."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from easyfsl.methods import PrototypicalNetworks

import fsbench
from fsbench.stats.intervals import difference, mean_difference
from helpers import TINY_BACKBONE, Pixels, cli, cli_rows, encode, instance_of, write_catalogue_folders, write_folder
from layouts import photo, write

SHAPE = {"dataset": "digits", "shots": 2, "queries": 3, "episodes": 6}
IMPORT = "import", "answers.csv", "--name", "theirs", "--dataset", "digits"


def answered(**options):
    """An exported file as pandas reads it, in which the queries of class 3 are mistaken."""
    fsbench.episodes(**SHAPE | options).save("episodes.csv")
    rows = pd.read_csv("episodes.csv")
    wrong = rows.groupby("episode")["class"].transform(lambda own: own[own != 3].iloc[0])
    return rows.assign(predicted=rows["class"].where(rows["class"] != 3, wrong).where(rows.role == "query"))


def imported(rows, *arguments):
    rows.to_csv("answers.csv", index=False)
    return cli(*IMPORT, *arguments)


def test_an_easyfsl_classifier_on_its_own_loop_ties_with_fsbenchs_in_one_column():
    network = instance_of("centroid", backbone=TINY_BACKBONE)
    classifier, predicted = PrototypicalNetworks(network.backbone.extractor()), []
    episodes = fsbench.episodes(**SHAPE | {"episodes": 30}, image_size=network.method.image_size)
    for episode in torch.utils.data.DataLoader(episodes, batch_size=None):
        classifier.process_support_set(episode.support, episode.support_labels)
        predicted.append(classifier(episode.query).argmax(dim=1))
    episodes.save("answers.csv", predicted)
    (row,) = cli_rows(*IMPORT)
    own = fsbench.run("centroid", backbone=TINY_BACKBONE, no_control=True, **SHAPE | {"episodes": 30}).iloc[0]
    assert (
        30 < float(row["accuracy"]) == round(own.accuracy, 4)
        and row["fingerprint"] == own.fingerprint == episodes.fingerprint
    )
    assert (row["imported"], row["leakage"]) == ("true", "unknown")
    table = fsbench.table(format="markdown")
    assert table.splitlines()[0].count("|") == 3 and "theirs (imported)" in table
    assert "Imported: another" in fsbench.table(notes="all")
    pair = fsbench.compare("theirs", "centroid").iloc[0]
    assert (pair.difference, pair.scope) == (0, "these checkpoints only")


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, []),
        ({"sampler": "dirichlet"}, []),
        ({"sampler": "any-way", "shots": None}, []),
        ({"sampler": "meta-dataset", "shots": None, "queries": None}, []),
        ({"episode_seed": 7}, ["--episode-seed", 7]),
    ],
)
def test_rows_may_come_in_any_order_and_without_labels(options, arguments):
    rows = answered(**options).sample(frac=1, random_state=0).drop(columns="label")
    assert imported(rows, *arguments).exit_code == 0
    found, queries = fsbench.load_results().iloc[0], rows[rows.role == "query"]
    assert found.accuracy == pytest.approx(100 * (queries["class"] != 3).groupby(queries.episode).mean().mean())
    assert found.fingerprint == fsbench.episodes(**SHAPE | options).fingerprint and found.sampler != "file"


def test_stored_results_show_the_seed_and_the_number_of_episodes():
    fsbench.run(Pixels, episode_seed=7, **SHAPE)
    rows = answered(episode_seed=7)
    assert "has 5 episodes, and the results in results have 6" in imported(rows[rows.episode < 5]).stderr
    assert imported(rows).exit_code == 0 and fsbench.load_results().fingerprint.nunique() == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.drop(index=12), "lacks the row of its query"),
        (lambda rows: rows.drop(index=30), "lacks the row of its support"),
        (lambda rows: rows[rows.episode != 2], "earlier episode missing"),
        (lambda rows: pd.concat([rows, rows.iloc[[12]].assign(episode=3)]), "fsbench's episode does not"),
        (lambda rows: pd.concat([rows, rows.iloc[[12]]]), "repeats the image"),
        (
            lambda rows: rows.assign(predicted=rows.predicted.mask(rows.index == 12)),
            "Line 14 of answers.csv is a query",
        ),
        (lambda rows: rows.assign(predicted=rows.label), "`predicted_label` its number"),
        (lambda rows: rows.drop(columns="predicted"), "no class in the column `predicted`"),
        (lambda rows: rows[rows.role == "query"], "no support rows"),
        (lambda rows: rows.assign(image="elsewhere/x" + rows.image + "x"), "which is not one image of digits"),
        (lambda rows: answered(episode_seed=7), "--episode-seed"),
    ],
)
def test_missing_and_foreign_rows_are_refused(change, cause):
    refused = imported(change(answered()))
    assert refused.exit_code == 2 and cause in refused.stderr and not list(Path().glob("results/*"))


def test_labels_own_episodes_seeds_and_declarations():
    rows = answered().drop(columns="predicted").drop(index=12)
    rows["predicted_label"], own = rows.label, ["--episodes-from", "answers.csv"]
    assert imported(rows, *own).exit_code == 0
    assert (
        fsbench.run(Pixels, dataset="digits", episodes_from="answers.csv").fingerprint[0]
        == fsbench.load_results().fingerprint[1]
    )
    assert "--overwrite" in imported(rows.assign(predicted_label=0), *own).stderr
    assert imported(rows, *own, "--checkpoint-trained-on", "nothing").exit_code == 0
    imported(rows.assign(predicted_label=0), *own, "--checkpoint-trained-on", "nothing", "--seed", 1)
    found = fsbench.load_results().query("imported")
    assert (found.leakage.tolist(), found.seeds.tolist()) == (["clean"], [2]) and 55 < found.accuracy.iloc[0] < 65
    assert "built-in" in cli("import", "answers.csv", "--name", "CAMeLU", "--dataset", "digits").stderr
    checked = cli("check", "--baseline", "results", "--method", "theirs")
    assert checked.exit_code == 2 and "imported cells are not checked" in checked.stderr


def test_all_way_draws_go_out_and_come_back():
    for number in range(36):
        write(
            Path("data", "train" if number < 24 else "test", "abc"[number % 3], f"{number}.png"), encode(photo(number))
        )
    episodes = fsbench.episodes("data", sampler="all-way", shots=2, image_size=16)
    first = episodes[0]
    assert (len(episodes), first.validation.shape, first.query.shape) == (10, (6, 3, 16, 16), (12, 3, 16, 16))
    episodes.save("answers.csv", [one.query_labels for one in episodes])
    (row,) = cli_rows("import", "answers.csv", "--name", "oracle", "--dataset", "data")
    assert (row["sampler"], row["accuracy"]) == ("all-way", "100.0000")
    for wrong in (torch.rand(12, 3), first.query_labels > 0, first.query_labels + 1, ["a"] * 12):
        with pytest.raises(fsbench.FsbenchError, match="needs 12 whole numbers from 0 to 2"):
            episodes.save("answers.csv", (wrong for _ in range(10)))
    assert [len(one.query) for one in episodes[:2]] == [12, 12]


def features_of(folder, name, noise):
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*.png"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    values = np.eye(8)[labels] + noise * np.random.default_rng(0).normal(size=(len(paths), 8))
    np.savez(name, image=list(map(str, paths)), features=values)
    return dict(zip(map(str, paths), values, strict=True))


def test_two_files_of_features_get_a_paired_verdict(folder):
    rough, _ = features_of(folder, "rough.npz", 0.8), features_of(folder, "fine.npz", 0.2)
    found = fsbench.run(
        "centroid", dataset=folder, backbone=["rough.npz", "fine.npz"], shots=1, episodes=40, no_control=True
    )
    fsbench.episodes(folder, shots=1, episodes=40).save("episodes.csv")
    hits = []
    for _, rows in pd.read_csv("episodes.csv").groupby("episode"):
        support, query = rows[rows.role == "support"], rows[rows.role == "query"]
        distances = np.array(
            [[np.linalg.norm(rough[one] - rough[other]) for other in support.image] for one in query.image]
        )
        hits.append(support.label.to_numpy()[distances.argmin(axis=1)] == query.label)
    assert found.accuracy[0] == pytest.approx(100 * np.mean(hits)) and set(found.leakage) == {"unknown"}
    assert fsbench.compare("centroid:backbone=fine.npz", "centroid:backbone=rough.npz").verdict[0] == "A is better"
    features_of(folder, "rough.npz", 0.1)
    assert fsbench.run("centroid", dataset=folder, backbone="rough.npz", shots=1, episodes=40).accuracy[0] > 99


def test_a_method_trains_on_a_file_of_features(folder):
    features_of(folder, "features.npz", 0.2)
    options = {"dataset": folder, "train_on": folder, "backbone": "features.npz", "preset": "smoke", "shots": 1}
    assert fsbench.run("camelu", episodes=2, set={"tasks": "kmeans", "clusters": 6}, **options).accuracy[0] > 50
    with pytest.raises(fsbench.FsbenchError, match="tasks=kmeans"):
        fsbench.run("camelu", **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image, features: {"image": image[1:], "features": features[1:]}, "no row for 1 images"),
        (
            lambda image, features: {"image": [Path(one).name for one in image], "features": features},
            "different features",
        ),
        (lambda image, features: {"image": image.astype(object), "features": features}, "dtype=str"),
        (lambda image, features: {"image": image[1:], "features": features}, "for each of its 72 rows"),
        (lambda image, features: {"labels": image, "features": features}, "needs the arrays `image` and `features`"),
    ],
)
def test_features_that_do_not_fit_the_images_are_refused(change, cause, folder):
    features_of(folder, "features.npz", 0.2)
    np.savez("changed.npz", **change(**np.load("features.npz")))
    refused = cli("run", "--method", "centroid", "--dataset", folder, "--backbone", "changed.npz")
    assert refused.exit_code == 2 and cause in refused.stderr


def test_one_file_of_features_cannot_serve_two_datasets_with_the_same_paths(folder):
    features_of(folder, "features.npz", 0.2)
    write_folder(Path("other"), names=[f"class{label}" for label in range(6)], first_label=50)
    refused = cli("run", "--method", "centroid", "--dataset", f"{folder},other", "--backbone", "features.npz")
    assert "both have an image" in refused.stderr


def test_python_gives_what_the_commands_print():
    fsbench.run(["centroid", "ridge"], backbone=TINY_BACKBONE, episodes=20, no_control=True)
    printed = cli("table", "--format", "latex", "--shots", 5, "--rename", "ridge=Ours", "--caption", "50%").stdout
    assert fsbench.table("results", format="latex", shots=5, rename={"ridge": "Ours"}, caption="50%") + "\n" == printed
    found = fsbench.compare("ridge", "centroid", results="results")
    pd.testing.assert_frame_equal(
        found,
        pd.read_csv(io.StringIO(cli("compare", "ridge", "centroid", "--format", "csv").stdout)),
        check_dtype=False,
        atol=1e-4,
    )
    assert set(found.overall_cells) == {4} and found.overall_difference[0] == pytest.approx(found.difference.mean())
    assert (
        f"{found.overall_difference[0]:+.2f} ± {found.overall_ci95[0]:.2f}"
        in cli("compare", "ridge", "centroid").stdout
    )


@pytest.mark.parametrize("shared", [0, 1])
def test_the_verdict_over_cells_keeps_its_level_if_a_datasets_cells_move_together(shared):
    generator, p_values = np.random.default_rng(0), []
    for _ in range(600):
        noise = shared * generator.normal(size=(3, 1, 1, 40)) + (1 - shared) * generator.normal(size=(3, 2, 1, 40))
        p_values.append(mean_difference([[difference(cell, 0 * cell) for cell in own] for own in noise]).p_value)
    assert 0.02 * shared <= np.mean(np.array(p_values) < 0.05) < 0.07


def test_a_co_author_finds_moved_data_and_weights_by_content_and_checks_one_cell():
    write_folder(Path("mine/pets")), write_folder(Path("mine/base"), first_label=20)
    shutil.copy(TINY_BACKBONE, "mine/net.safetensors")
    options = {"dataset": "mine/pets", "backbone": "mine/net.safetensors", "episodes": 5, "preset": "smoke"}
    fsbench.run("caml", train_on="mine/base", set={"steps": 2}, **options)
    write_folder(Path("theirs/pets"), names=[f"class{label}" for label in range(6)], first_label=40)  # a namesake
    for old, new in (("pets", "deep/down/animals"), ("base", "other"), ("net.safetensors", "deep/w.safetensors")):
        Path("theirs", new).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", old).rename(Path("theirs", new))
    lost = cli("check", "--baseline", "results")
    assert lost.exit_code == 2 and "needs the dataset pets" in lost.stderr and "--data" in lost.stderr
    (row,) = cli_rows("check", "--baseline", "results", "--data", "theirs", "--method", "caml", "--shots", 5)
    assert (row["task"], row["outcome"], row["now"]) == ("5w5s", "pass", row["baseline"])
    (row,) = cli_rows("check", "--baseline", min(Path("results").glob("simpleshot*")), "--data", "theirs")
    assert (row["method"], row["outcome"]) == ("SimpleShot", "pass")


def test_a_catalogue_dataset_is_found_below_the_data_folder():
    write_catalogue_folders("cub", classes=5, per_class=3)
    fsbench.run("centroid", dataset="cub", data="data", backbone=TINY_BACKBONE, shots=1, queries=1, episodes=3)
    Path("data/old").mkdir(), Path("data/cub").rename("data/old/birds")
    assert cli("check", "--baseline", "results", "--data", "data").exit_code == 0


@pytest.mark.parametrize(("method", "classes"), [("ridge", 11), ("ridge", 7), ("caml", 16)])
def test_tunes_advice_on_a_small_folder_works(method, classes):
    write_folder(Path("small"), classes=classes, per_class=8)
    tune = [
        "tune",
        "--method",
        method,
        "--dataset",
        "small",
        "--backbone",
        TINY_BACKBONE,
        "--shots",
        1,
        "--episodes",
        2,
    ]
    tune += ["--grid", "penalty=0.1,1"] if method == "ridge" else ["--grid", "steps=1,2", "--preset", "smoke"]
    for first in ([], ["--class-split", "60,20,20"]):
        advice = cli(*tune, *first).stderr.strip().removesuffix(".")
        assert cli(*tune, *advice[advice.rindex("--class-split") :].split()).exit_code == 0


@pytest.mark.parametrize("other", ["glyphs", "plain"])
def test_tune_chooses_on_another_dataset(other, folder):
    write_folder(Path("plain"), first_label=30)
    options = {"dataset": folder, "backbone": TINY_BACKBONE, "shots": 1, "episodes": 4, "tune_on": other}
    found = fsbench.tune("ridge", grid={"penalty": [0.1, 1]}, **options).iloc[0]
    assert (found.dataset, found.selected_on) == ("shapes", f"{other}:val")
    assert set(fsbench.load_results().query("split == 'val'").dataset) == {other}
    assert cli("check", "--baseline", "results").exit_code == 0
    with pytest.raises(fsbench.FsbenchError, match="--tune-on has no effect"):
        fsbench.run("ridge", **options)
