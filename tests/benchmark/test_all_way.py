"""The all-way protocol: its draws, who sees which labels, its intervals, and its tables."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestCentroid

import fsbench
from fresh_sets import gaussian, rates
from fsbench.datasets.prompts import benchmark_of
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.methods.api import registry
from fsbench.options import Options
from fsbench.plan.episodes import asked_episodes
from fsbench.report.charts import accuracy_chart
from fsbench.stats.intervals import IMAGES
from fsbench.stats.selection import stored_cells
from helpers import FEW_ROUNDS, Pixels, cli, cli_rows, on_tiny_backbone, sweep, tiny_clip
from layouts import encode, photo, write

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
ALL_WAY = {"sampler": "all-way", "episodes": 3}


def features(name="data", seed=0, noise=1.5, **sizes):
    """Six Gaussian classes. -> the file, and its arrays."""
    sizes, generator = sizes or {"train": 12, "val": 5, "test": 20}, np.random.default_rng(seed)
    split = np.concatenate([[name] * 6 * size for name, size in sizes.items()])
    labels = np.arange(len(split)) % 6
    values = (generator.normal(size=(6, 8))[labels] + noise * generator.normal(size=(len(split), 8))).astype("f4")
    np.savez(f"{name}.npz", features=values, labels=np.array(NAMES)[labels], split=split)
    return f"{name}.npz", values, labels, split


def folders(name="photos", first_seed=0, **sizes):
    for part, (split, size) in enumerate((sizes or {"train": 4, "val": 2, "test": 3}).items()):
        for label, own in enumerate(NAMES):
            for number in range(size):
                image = photo(first_seed + 1000 * part + 100 * label + number, 32)
                write(Path(name, split, own, f"{number}.png"), encode(image))
    return name


def drawn(dataset, shots, **options):
    """For each draw, each role's images by name."""
    parsed = Options.parse(dataset=dataset, shots=shots, **ALL_WAY | options)
    (episodes,) = asked_episodes(parsed.loader().open(dataset), parsed)
    roles = ("support", "query", "validation")
    return [{role: episodes.data.images.names(getattr(one, role)[0]) for role in roles} for one in episodes.batches()]


def rows_of(names):
    return [int(name.rpartition("#")[2]) for name in names]


@pytest.mark.parametrize(
    ("sizes", "pool"), [({"train": 12, "val": 5, "test": 7}, "val"), ({"train": 12, "test": 7}, "train")]
)
def test_each_role_has_its_own_images_and_small_supports_lie_in_large_ones(sizes, pool):
    file, _, labels, split = features(**sizes)
    smaller = [set()] * 3
    for shots in (1, 2, 8, 10):
        draws = [{role: rows_of(names) for role, names in one.items()} for one in drawn(file, shots)]
        for one, earlier in zip(draws, smaller, strict=True):
            assert sorted(one["query"]) == np.flatnonzero(split == "test").tolist()
            assert set(split[one["support"]]) == {"train"} and set(split[one["validation"]]) == {pool}
            assert np.bincount(labels[one["support"]]).tolist() == [shots] * 6
            spare = 4 if pool == "val" else 12 - shots
            assert np.bincount(labels[one["validation"]]).tolist() == [min(shots, 4, spare)] * 6
            assert earlier < set(one["support"]) and not set(one["support"]) & set(one["validation"])
        smaller = [set(one["support"]) for one in draws]
        assert len(set(map(frozenset, smaller))) == 3


def test_every_train_image_is_drawn_equally_often():
    counts = np.unique([one["support"] for one in drawn(features()[0], 3, episodes=800)], return_counts=True)[1]
    assert len(counts) == 72 and abs(counts - 200).max() < 4 * (200 * 0.75) ** 0.5


def test_the_golden_fingerprint():
    found = fsbench.run("centroid", dataset=features()[0], shots=2, no_control=True, **ALL_WAY)
    assert found.fingerprint[0] == "f091a719bf54a425"


def test_the_accuracy_is_scikit_learns_on_the_same_draws():
    file, values, labels, split = features()
    found = fsbench.run("centroid", dataset=file, sampler="all-way", shots=4, no_control=True).iloc[0]
    supports, test = [rows_of(one["support"]) for one in drawn(file, 4, episodes=10)], split == "test"
    expected = [
        NearestCentroid().fit(values[rows], labels[rows]).score(values[test], labels[test]) for rows in supports
    ]
    assert found.accuracy == pytest.approx(100 * np.mean(expected))
    assert (found.ways, found.episodes, found.labels_seen) == (6, 10, 24)
    assert cli("check", "--baseline", "results").exit_code == 0


def test_coops_list_and_split_folders_give_the_same_episodes():
    root = Path(folders())
    by_folders = fsbench.run(Pixels, dataset=root, shots=2, **ALL_WAY).iloc[0]
    lists = {"train": [], "val": [], "test": []}
    for path in root.rglob("*.png"):
        split, name = path.parts[1:3]
        write(Path("coop/images", name.upper(), f"{split}{path.name}"), path.read_bytes())
        lists[split].append([f"{name.upper()}/{split}{path.name}", NAMES.index(name), name])
    Path("coop/split_zhou_Things.json").write_text(json.dumps(lists))
    for named in ("coop", "coop/split_zhou_Things.json"):
        by_list = fsbench.run(Pixels, dataset=named, shots=2, **ALL_WAY).iloc[0]
        assert (by_list.fingerprint, by_list.accuracy) == (by_folders.fingerprint, by_folders.accuracy)


def test_a_copy_of_a_test_image_is_never_support_or_validation():
    root = Path(folders())
    shutil.copy(root / "test/ant/0.png", root / "train/ant/copy.png")
    write(root / "val/bee/copy.jpg", encode(photo(2100, 32), "JPEG", quality=95))
    for one in drawn(root, 4):
        assert len(one["query"]) == 18 and not any("copy" in name for name in one["support"] + one["validation"])


def test_without_test_images_the_val_images_are_scored_as_on_imagenet():
    root = folders(train=4, val=3)
    assert "--split" in cli("run", "--method", "centroid", "--dataset", root, "--sampler", "all-way").stderr
    for one in drawn(root, 2, split="val"):
        assert {name.split("/")[0] for name in one["support"] + one["validation"]} == {"train"}
        assert {name.split("/")[0] for name in one["query"]} == {"val"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--dataset", "glyphs"], "needs train and test images of the same classes"),
        (["--shots", 13], "has 12 train images, which are too few for 13 shots"),
        (["--ways", 5], "takes all 6 classes"),
        (["--queries", 5], "--queries has no effect"),
        (["--split", "all"], "Use --split test or val"),
    ],
)
def test_what_cannot_be_drawn_is_refused(arguments, cause):
    dataset = [] if "--dataset" in arguments else ["--dataset", features()[0]]
    shots = [] if "--shots" in arguments else ["--shots", 1]
    refused = cli("run", "--method", "centroid", "--sampler", "all-way", *dataset, *shots, *arguments)
    assert refused.exit_code == 2 and cause in refused.stderr and not Path("results").exists()


class Validated(fsbench.Method):
    """The nearest validation image."""

    frozen_backbone = reads_validation = True

    def predict(self, support, labels, query):
        images, labels = self.validation or (support, labels)
        distances = torch.cdist(query, images)
        return -torch.stack([distances[:, labels == label].amin(dim=1) for label in labels.unique()], dim=1)


def test_validation_images_come_with_their_labels_and_are_counted():
    file, values, labels, split = features()
    found = fsbench.run([Validated, "centroid"], dataset=file, shots=[2, 8], no_control=True, **ALL_WAY)
    assert found.labels_seen.tolist() == [24, 72, 12, 48]
    test, hits = np.flatnonzero(split == "test"), []
    for rows in (rows_of(one["validation"]) for one in drawn(file, 2)):
        nearest = np.linalg.norm(values[test, None] - values[rows], axis=2).argmin(axis=1)
        hits.append(labels[rows][nearest] == labels[test])
    assert found.accuracy[0] == pytest.approx(100 * np.mean(hits))
    table = " ".join(cli("table").stdout.split())
    assert "Labels seen in a draw of data, at 2/8 shots: 12/48 by Centroid; 24/72 by validated." in table


def test_exported_draws_give_the_same_answers():
    file = features()[0]
    cli(
        "episodes",
        "export",
        "--dataset",
        file,
        "--sampler",
        "all-way",
        "--shots",
        2,
        "--episodes",
        3,
        "--output",
        "e.csv",
    )
    listed = fsbench.run(Validated, dataset=file, split="all", episodes_from="e.csv", no_control=True).iloc[0]
    own = fsbench.run(Validated, dataset=file, shots=2, no_control=True, **ALL_WAY).iloc[0]
    assert (listed.accuracy, listed.fingerprint) == (own.accuracy, own.fingerprint)


def test_tune_chooses_on_the_draws_validation_images_alone():
    tune = "tune", "--method", "ridge", "--grid", "penalty=0.001,1,1000", "--sampler", "all-way", "--shots", 2
    file, values, labels, split = features()
    tuned = cli_rows(*tune, "--dataset", file, "--episodes", 3)[0]
    draws, queries = drawn(file, 2), fsbench.load_results("results", level="query")
    cells = fsbench.load_results("results")
    on_val = queries[queries.cell.isin(cells.index[cells.split == "val"])]
    assert [set(own.image) for _, own in on_val.groupby("episode")] == [set(one["validation"]) for one in draws]
    assert int(tuned["labels_seen"]) == len({name for one in draws for name in one["support"] + one["validation"]})
    assert tuned["leakage"] != "leaked" and "(val)" not in cli("table").stdout

    values[split == "test"] *= -1
    np.savez("other.npz", features=values, labels=np.array(NAMES)[labels], split=split)
    again = cli_rows(*tune, "--dataset", "other.npz", "--episodes", 3, "--results", "again")[0]
    assert again["settings"] == tuned["settings"] and again["accuracy"] != tuned["accuracy"]


def test_training_on_the_train_images_is_a_leak_and_counts_their_labels():
    options = {"dataset": folders(train=8, test=2), "shots": 1, "preset": "smoke", "no_control": True} | ALL_WAY
    found = fsbench.run(["protonet", "bd-cspn"], set={"steps": 1}, **options)
    assert found.labels_seen.tolist() == [48, 6] and found.leakage[0] == "leaked" != found.leakage[1]
    assert "tested images" not in found.leakage_reason[0]


METHODS = [name for name in registry.BUILT_IN if not registry.find(name).declared.needs_text_tower]


@pytest.mark.parametrize("name", sweep(METHODS, but=["maml", "tim"]))
def test_every_method_takes_all_the_ways(name):
    spec = registry.find(name)
    options = {"train_on": "glyphs"} if spec.trains else {}
    settings = (FEW_ROUNDS.get(name) or {}) | (
        {"steps": 1} if spec.trains and hasattr(spec.declared.Settings, "steps") else {}
    )
    options |= {"preset": "smoke", "set": settings, "no_control": True, **on_tiny_backbone(name)}
    found = fsbench.run(name, dataset=folders(), shots=2, sampler="all-way", episodes=1, **options).iloc[0]
    assert found.ways == 6 and 0 <= found.accuracy <= 100


def test_pixels_in_turns_score_as_all_at_once(monkeypatch):
    whole = fsbench.run(Pixels, dataset=folders(), shots=2, **ALL_WAY)
    monkeypatch.setattr("fsbench.evaluate._VALUES_A_TURN", 1)
    monkeypatch.setattr("fsbench.evaluate._LEAST_QUERIES_A_TURN", 5)
    fsbench.run(Pixels, dataset="photos", shots=2, results="turns", **ALL_WAY)
    first, second = (fsbench.load_results(folder, level="query").predicted for folder in ("results", "turns"))
    assert len(whole) == 1 and first.equals(second)


@pytest.mark.parametrize(("train", "shots"), [(100, 1), (10, 8)])
def test_equal_methods_get_few_false_verdicts(train, shots):
    sizes = [train + 30] * 8
    found = rates(gaussian(sizes, IMAGES), sizes, IMAGES, 300, AllWaySampler(shots), 10, train=train)
    assert found.false_verdicts <= 8 and 92 <= found.coverage < 100
    assert found.naive_false_verdicts > 8 or shots == 1


def test_a_method_that_ignores_the_draws_has_the_binomial_interval():
    class Fixed(fsbench.Method):
        frozen_backbone = reads_class_names = True
        reads_support = False

        def predict(self, support, labels, query):
            assert not support.any()
            return query[:, [NAMES.index(name) for name in self.class_names]]

    found = fsbench.run(Fixed, dataset=features(train=2, test=200)[0], shots=1, no_control=True, **ALL_WAY).iloc[0]
    hits = (
        fsbench.load_results("results", level="query").query("episode == 0").assign(hit=lambda q: q.predicted == q.true)
    )
    expected = 196 * (hits.groupby("true").hit.var().sum() * 200) ** 0.5 / 1200
    assert (found.ci95, found.labels_seen) == (0, 0) and found.ci95_images == pytest.approx(expected, rel=2e-3)
    assert f"± {found.ci95_images:.2f}" in cli("table").stdout


def test_a_support_of_every_train_image_says_what_its_interval_lacks():
    run = "run", "--method", "centroid", "--dataset", features(train=2, test=9)[0], "--sampler", "all-way", "--shots"
    assert ["these train images only" in " ".join(cli(*run, shots).stdout.split()) for shots in (1, 2)] == [False, True]


def test_the_mean_over_datasets():
    datasets = [features("easy", 1, 1.0)[0], features("hard", 2, 2.0)[0]]
    found = fsbench.run("centroid", dataset=datasets, shots=[1, 4], no_control=True, **ALL_WAY).groupby("shots")
    fsbench.run("ridge", dataset=datasets[0], shots=[1, 4], no_control=True, **ALL_WAY)
    lines = cli("table", "--format", "markdown").stdout.splitlines()
    assert "Mean 1s" in lines[0] and re.search(r"\| - +\| - +\|$", lines[3])
    means = re.findall(r"([\d.]+) ± ([\d.]+)", lines[2])[-2:]
    expected = [(own.accuracy.mean(), np.linalg.norm(own.ci95_images) / 2) for _, own in found]
    assert np.allclose(np.array(means, dtype=float), expected, atol=0.006)


def test_the_curve_starts_at_zero_shot():
    datasets, clip = [folders("one"), folders("two", 5000)], tiny_clip(Path("clip"))
    found = fsbench.run(["zero-shot", "proker"], dataset=datasets, backbone=clip, shots=[1, 2], **ALL_WAY)
    mean = accuracy_chart(stored_cells(Path("results"))).axes[0]
    points = [container.lines[0].get_xydata().tolist() for container in mean.containers]
    expected = found.groupby(["method", "shots"]).accuracy.mean()
    assert mean.get_title().startswith("Mean of 2") and len(mean.patches) == 1
    assert np.allclose(points[-1], [[0, expected["zero-shot", 1]]])
    assert np.allclose(points[0], [[shots, expected["proker", shots]] for shots in (1, 2)])


@pytest.mark.parametrize(
    ("names", "benchmark"),
    [
        (["Annual Crop Land", "Herbaceous Vegetation Land", "Permanent Crop Land", "River"], "eurosat"),
        (["Annual Crop", "Herbaceous Vegetation", "Permanent Crop", "River"], "eurosat"),
        (["Acura RL Sedan 2012", "Spyker C8 Coupe 2009", "Geo Metro Convertible 1993"], "cars"),
        (["abyssinian", "beagle", "boxer", "pug"], ""),
    ],
)
def test_a_dataset_is_known_by_its_classes(names, benchmark):
    assert benchmark_of(names) == benchmark
