"""Precomputed features as a dataset."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn.neighbors import NearestCentroid

import fsbench
from fsbench.evaluate import shared_features
from helpers import OnFeatures, cli, cli_rows, instance_of, split_of

LABELS = np.arange(18).repeat(30)
SPLIT = np.array(["train", "val", "test"])[np.digitize(LABELS, [8, 13])]
FEATURES = np.random.default_rng(0).normal(0, 1, (18, 24)).astype("f4")[LABELS] + np.random.default_rng(1).normal(
    0, 1.5, (540, 24)
).astype("f4")
RUN = ["run", "--shots", 2, "--episodes", 20, "--preset", "smoke"]


def npz(name="features.npz", **changes):
    arrays = {"features": FEATURES, "labels": LABELS, "split": SPLIT} | changes
    np.savez(name, **{key: value for key, value in arrays.items() if value is not None})
    return name


def test_centroid_on_them_is_scikit_learns():
    cli("episodes", "export", "--dataset", npz(), *RUN[1:5], "--output", "e.csv")
    listed = pd.read_csv("e.csv").assign(row=lambda rows: rows.image.str.split("#").str[1].astype(int))
    right = []
    for _, episode in listed.groupby("episode"):
        support, query = (episode.row[episode.role == role] for role in ("support", "query"))
        right.append(NearestCentroid().fit(FEATURES[support], LABELS[support]).score(FEATURES[query], LABELS[query]))
    row, _ = cli_rows(*RUN, "--method", "centroid", "--dataset", "features.npz")
    assert float(row["accuracy"]) == pytest.approx(100 * np.mean(right)) and set(SPLIT[listed.row]) == {"test"}
    assert (row["backbone"], row["leakage"], row["preprocess"]) == ("precomputed features", "unknown", "")


def test_every_form_of_the_file_gives_the_same_result():
    order, numbers = np.random.default_rng(0).permutation(540), np.digitize(LABELS, [8, 13])
    save_file(
        {"features": torch.tensor(FEATURES), "labels": torch.tensor(LABELS), "split": torch.tensor(numbers)},
        "f.safetensors",
    )
    table = {
        "Features": list(FEATURES.astype("f8")[order]),
        "label": [f"kind {n}" for n in LABELS[order]],
        "split": SPLIT[order],
    }
    pd.DataFrame(table).to_parquet("f.parquet")
    odd = npz(
        "odd.npz",
        features=np.asfortranarray(FEATURES)[..., None, None],
        labels=LABELS[:, None] * 1.0,
        split=np.char.upper(SPLIT).astype("S"),
    )
    only_test = npz("test.npz", features=FEATURES[SPLIT == "test"], labels=LABELS[SPLIT == "test"], split=None)
    rows = cli_rows(*RUN, "--method", "simpleshot", "--dataset", f"{npz()},f.safetensors,f.parquet,{odd},{only_test}")
    assert len(rows) == 5 and len({(row["accuracy"], row["fingerprint"]) for row in rows}) == 1


@pytest.mark.sweep
def test_every_method_on_frozen_features_takes_them_and_can_be_checked():
    methods = "centroid,linear-probe,finetune,caml,camelu"
    rows = cli_rows(
        *RUN, "--method", methods, "--dataset", npz(), "--set", "tasks=kmeans", "--backbone-trained-on", "nothing"
    )
    assert len(rows) == 6 and min(float(row["accuracy"]) for row in rows if not row["train_on"]) > 60
    assert {row["change"] for row in cli_rows("check", "--baseline", "results")} == {"0.0000"}
    trained = cli(
        "train", "--method", "caml", "--preset", "smoke", "--train-on", "features.npz", "--output", "caml.safetensors"
    )
    assert trained.exit_code == 0
    again = [*RUN, "--method", "caml", "--checkpoint", "caml.safetensors"]
    assert cli_rows(*again, "--dataset", "features.npz")[0]["accuracy"] == rows[3]["accuracy"]
    assert "serves only a dataset of such features" in cli(*again).stderr
    assert cli("audit", "--method", "caml", "--dataset", "features.npz").exit_code == 0


def test_two_files_are_not_silently_taken_for_one_extractors():
    Path("other").mkdir()
    files = npz(), npz("other/features.npz", features=FEATURES[:, ::-1])
    assert "of one extractor" in cli(*RUN, "--method", "caml", "--train-on", files[0], "--dataset", files[1]).stderr
    for file, results in zip(files, "ab", strict=True):
        cli(*RUN, "--method", "simpleshot", "--dataset", file, "--results", results)
    assert "each file as the --backbone" in cli("compare", "a", "b").stderr


@pytest.mark.sweep
@pytest.mark.parametrize("width", [24, 128, 512])
def test_caml_learns_from_features_of_any_width(width, empty_cache):
    features = FEATURES @ np.linalg.qr(np.random.default_rng(0).normal(size=(width, 24)))[0].T
    result = cli(*RUN, "--method", "caml", "--set", "steps=150", "--dataset", npz("mapped.npz", features=features))
    caml, control = fsbench.load_results().accuracy
    assert "Warning" not in result.stderr and caml > 45 and control > 70


def test_a_method_with_an_embed_of_its_own_gets_them_through_the_backbone():
    class Halved(OnFeatures):
        def embed(self, images, state):
            return self.backbone.embed(images)[:, :12]

    half = fsbench.run(Halved, dataset=npz(), shots=2, episodes=2000, no_control=True).accuracy[0]
    cut = fsbench.run("centroid", dataset=npz("half.npz", features=FEATURES[:, :12]), shots=2, episodes=2000).accuracy[
        0
    ]
    assert half == pytest.approx(cut, abs=1.5)


def test_a_model_trained_on_images_scores_its_backbones_features_as_it_scores_their_images():
    data = split_of("digits").data
    features = shared_features(instance_of("centroid"), data.images, np.arange(len(data))).numpy()
    cli("episodes", "export", "--dataset", "digits", *RUN[1:5], "--output", "images.csv")
    rows = {name: f"digits.npz#{row}" for row, name in enumerate(data.images.names(range(len(data))))}
    pd.read_csv("images.csv").assign(image=lambda listed: listed.image.map(rows)).to_csv("rows.csv", index=False)
    run = ["run", "--method", "camelu", "--preset", "smoke", "--train-on", "glyphs", "--backbone", "resnet18.a1_in1k"]
    run += ["--preprocess", "squash"]
    on_images = cli_rows(*run, "--dataset", "digits", "--episodes-from", "images.csv")
    file = npz("digits.npz", features=features, labels=data.labels, split=None)
    on_features = cli_rows(*run, "--dataset", file, "--episodes-from", "rows.csv")
    assert [row["accuracy"] for row in on_features] == [row["accuracy"] for row in on_images]


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({"labels": None}, [], "has no label column"),
        ({"labels": LABELS[1:]}, [], "540 rows of features and 539 labels"),
        ({"labels": LABELS.astype(object)}, [], "dtype=str"),
        ({"label": LABELS % 7}, [], "several columns that could be the class"),
        ({"features": np.where(LABELS[:, None] == 2, np.nan, FEATURES)}, [], "Row 60 of"),
        ({"features": FEATURES * 1e20}, [], "Rescale them"),
        ({"features": FEATURES * 1e-15}, [], "Rescale them"),
        ({}, ["--method", "camelu-ridge"], "these are features. Train on images"),
        ({"features": FEATURES.reshape(540, 6, 2, 2)}, [], "Pool any feature maps"),
        ({"split": np.full(540, "dev")}, [], "the split 'dev'"),
        ({}, ["--method", "protonet"], "protonet must see images"),
        ({}, ["--method", "camelu"], "--set tasks=kmeans"),
        ({}, ["--dataset", "digits"], "Name the features' extractor"),
        ({}, ["--backbone", "resnet18.a1_in1k"], "24 features a row, and resnet18.a1_in1k gives 512"),
        ({}, ["--image-size", 32], "have no effect"),
    ],
)
def test_what_cannot_be_used_is_refused_before_any_work(changes, arguments, cause):
    refused = cli(*RUN, "--method", "centroid", "--dataset", npz(**changes), *arguments)
    assert refused.exit_code == 2 and cause in refused.stderr and not Path("results").exists()


@pytest.mark.parametrize("name", ["f.npz", "f.safetensors"])
def test_a_damaged_file_is_named(name):
    Path(name).write_bytes(Path(npz()).read_bytes()[:-900])
    refused = cli(*RUN, "--method", "centroid", "--dataset", name)
    assert refused.exit_code == 2 and name in refused.stderr
