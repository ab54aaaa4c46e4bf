"""Intervals and verdicts for new images and new classes."""

import re
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fsbench
from fresh_sets import UNEQUAL, gaussian, rates
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.stats.cells import gather
from fsbench.storage.results import ResultStore, read_result
from helpers import FIXTURES, PIXELS_SOURCE, SHARED_DATA, cli, cli_rows, needs_shared_data, write_folder
from made_up import drawn, result, with_hits, without_images


@pytest.mark.parametrize(
    ("scope", "sizes", "options"),
    [
        ("images", [20] * 5, {}),
        ("images", [16] * 20, {"sampler": FixedSampler(shots=5)}),
        ("images", UNEQUAL, {"seeds": 2}),
        ("images", UNEQUAL, {"sampler": MetaDatasetSampler(8, 40, 4), "episodes": 80}),
        ("classes", [16] * 20, {}),
    ],
)
def test_equal_methods_rarely_get_a_verdict_on_fresh_test_sets(scope, sizes, options):
    """scripts/benchmarks/intervals.py has the long version, and the tighter bounds that it allows."""
    found = rates(gaussian(sizes, scope), sizes, scope, 200, **{"episodes": 200, "episode_seeds": 20} | options)
    assert found.false_verdicts <= 10 and 88 <= found.coverage < 100
    assert found.naive_false_verdicts > 15 or found.naive_coverage < 80, "these sets would not show the fault"


def test_the_interval_over_images_holds_with_few_episodes():
    sizes = [14] * 7
    found = rates(gaussian(sizes, "images"), sizes, "images", 600, FixedSampler(shots=5), episodes=20)
    assert found.false_verdicts <= 7 and found.coverage >= 93


def by_the_formula(draws, hits, ways, shots):
    """Both half-widths for classes of one size, term by term as docs/fairness.md has them."""
    count, classes, size = len(draws.ways), len(draws.sizes), draws.sizes[0]
    support, query, hits = (part.reshape(count, -1) for part in (draws.support, draws.query, hits))
    means = hits.mean(axis=1)
    holding = [means[(support // size == number).any(axis=1)].mean() for number in range(classes)]
    class_means = [hits[query // size == number].mean() for number in range(classes)]
    by_image, by_slot, by_class, squares = defaultdict(float), defaultdict(float), np.zeros(classes), 0
    for episode in range(count):
        terms = [(image, (means[episode] - holding[image // size]) / count) for image in support[episode]]
        for image, hit in zip(query[episode], hits[episode], strict=True):
            terms.append((image, (hit - class_means[image // size]) / hits.size))
        for image, term in terms:
            by_image[image] += term
            by_slot[episode, image // size] += term
            squares += term**2
        by_class[np.unique(support[episode] // size)] += (means[episode] - means.mean()) / count
    images = sum(u**2 for u in by_image.values()) - squares + sum(g**2 for g in by_slot.values()) / size
    images *= size / (size - 1) * (size / (size - shots)) ** 2
    added = by_class @ by_class - (1 - ways / classes) * ways * (((means - means.mean()) / count) ** 2).sum()
    added *= (classes - 1) / classes * (classes / (classes - ways)) ** 2
    assert 0 < images < added
    episodes = stats.sem(means) ** 2
    return tuple(stats.t.ppf(0.975, [count - 1, classes - 1]) * np.sqrt([episodes + images, episodes + added]))


def test_the_intervals_follow_the_formula_with_the_seeds_averaged():
    generator, (sampling, draws) = np.random.default_rng(0), drawn([15] * 12, 150, FixedSampler(shots=2))
    ease = generator.uniform(0, 0.5, 12).repeat(15) + generator.uniform(0, 0.5, 180)
    hits = generator.random((2, len(draws.query))) < ease[draws.query]
    (cell,) = gather(with_hits(result("m", "d", [5], seed=seed), sampling, draws, hits[seed]) for seed in (0, 1))
    row = cell.row()
    assert (row["ci95_images"], row["ci95_classes"]) == pytest.approx(by_the_formula(draws, 100 * hits.mean(0), 5, 2))


def test_with_very_many_episodes_the_interval_is_that_of_the_images_themselves():
    """Each image is always right or always wrong, so the score is a stratified mean of 200 independent hits."""
    right, (sampling, draws) = np.random.default_rng(0).random((5, 40)) < 0.7, drawn([40] * 5, 20_000)
    (cell,) = gather([with_hits(result("m", "d", [5]), sampling, draws, right.ravel()[draws.query])])
    expected = 196 * (right.var(axis=1, ddof=1).mean() / 200) ** 0.5
    assert cell.interval("images") == pytest.approx(expected, rel=0.02) and cell.ci95 < expected / 20
    assert cell.interval("classes") is None


@pytest.fixture
def lucky():
    """`a` happens to know three more of 100 images than `b`, and both know 60 of them."""
    generator, (sampling, draws) = np.random.default_rng(0), drawn([20] * 5)
    order = generator.permutation(100)
    for name, known in (("a", order[:73]), ("b", np.r_[order[:60], order[90:]])):
        hits = np.isin(draws.query, known)
        ResultStore(Path("results")).add(with_hits(result(name, "d", [5]), sampling, draws, hits))


def test_the_verdict_and_p_follow_the_scope_and_the_released_columns_do_not(lucky):
    (usual,), (episodes,), (classes,) = (
        cli_rows("compare", "a", "b", *over) for over in ([], ["--over", "episodes"], ["--over", "classes"])
    )
    assert [(row["over"], row["verdict"]) for row in (usual, episodes, classes)] == [
        ("images", "no clear difference"),
        ("episodes", "A is better"),
        ("classes", "not testable"),
    ]
    assert float(episodes["p"]) < 1e-6 < 0.3 < float(usual["p"]) and classes["p"] == classes["ci95_classes"] == ""
    assert all(usual[key] == episodes[key] for key in ("difference", "ci95", "ci95_images", "scope"))
    assert "new images of these classes" in cli("compare", "a", "b", "--notes", "all").stdout


def test_a_tables_intervals_and_marks_have_one_scope(lucky):
    row = cli_rows("table")[1]
    narrow, wide = (f"{float(row['accuracy']):.2f} ± {float(row[key]):.2f}" for key in ("ci95", "ci95_images"))
    assert f"{wide}~\n" in cli("table").stdout
    assert f"{narrow}\n" in cli("table", "--over", "episodes").stdout
    untestable = cli("table", "--over", "classes").stdout
    assert "no interval or test over classes" in untestable and "~\n" not in untestable
    for plot in (["shots"], ["differences", "a", "b"]):
        assert cli("plot", *plot, "--over", "classes", "--output", "p.svg", "--overwrite").exit_code == 0
        assert "ver classes" in Path("p.svg").read_text()


def as_format_1(path):
    path.write_text(without_images(read_result(path)).to_json())


def test_format_1_is_not_testable_until_the_named_command_adds_its_images():
    Path("pixels.py").write_text(PIXELS_SOURCE)
    folder, results = write_folder(Path("it's mine, $HOME"), classes=12), Path("my results")
    options = {"dataset": folder, "class_split": "1,0,1", "shots": 2, "queries": 3, "episodes": 9, "preset": "smoke"}
    fsbench.run(
        "pixels.py:Pixels,camelu", set={"steps": 2, "train_shots": [1, 2]}, no_control=True, results=results, **options
    )
    before = cli_rows("table", "--results", results)
    (old,) = results.glob("camelu*.json")
    as_format_1(old)
    stored = old.read_bytes()

    for command in (["compare", "camelu", "pixels"], ["table"]):
        shown = cli(*command, "--results", results)
        assert shown.exit_code == 0 and "not testable, since" in " ".join(shown.stdout.split())
    (unasked,), (asked,) = (
        cli_rows("compare", "camelu", "pixels", "--results", results, *over) for over in ([], ["--over", "episodes"])
    )
    assert (unasked["over"], unasked["verdict"], unasked["p"]) == ("images", "not testable", "") and asked["p"]
    for command in (
        ["compare", "camelu", "pixels"],
        ["table", "--format", "csv"],
        ["plot", "shots", "--output", "p.png"],
    ):
        refused = cli(*command, "--results", results, "--over", "classes")
        assert refused.exit_code == 2 and old.name in refused.stderr

    advice = shlex.split(re.search("`fsbench (upgrade .*)`", refused.stderr)[1])
    assert old.read_bytes() == stored and cli(*advice).exit_code == 0
    assert cli_rows("table", "--results", results, "--over", "images") == before


def test_both_formats_of_one_result_count_once():
    fsbench.run("maml", checkpoint=FIXTURES / "checkpoint-v1.safetensors", dataset="glyphs", shots=1, episodes=20)
    rows, (path,) = cli_rows("table"), Path("results").glob("*.json")
    as_format_1(Path(shutil.copy(path, "results/a copy.json")))
    assert cli_rows("table") == rows and rows[0]["ci95_images"]


@needs_shared_data
def test_a_real_difference_stays_significant_in_every_scope():
    fsbench.run("centroid,simpleshot", dataset="cifar-fs", data=SHARED_DATA, shots=1, preset="smoke", episodes=150)
    for scope in ("episodes", "images", "classes"):
        assert cli_rows("compare", "centroid", "simpleshot", "--over", scope)[0]["verdict"] == "B is better"
