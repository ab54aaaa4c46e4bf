from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsbench.regression.verdicts import judge_cells
from fsbench.stats.cells import gather
from fsbench.stats.comparison import Verdict, compare
from fsbench.stats.intervals import Difference, difference, holm, matched_difference, significant
from fsbench.storage.results import ResultStore
from helpers import cli, cli_rows
from made_up import result


@pytest.mark.parametrize("measure", [difference, matched_difference])
@pytest.mark.parametrize("shift", [-3, 0.2, 1.5])
def test_one_run_each_is_scipys_paired_t_test(measure, shift):
    first, second = np.random.default_rng(0).normal(60, 4, size=(2, 1, 30))
    found, expected = measure(first + shift, second), stats.ttest_rel(first[0] + shift, second[0])
    low, high = expected.confidence_interval()
    assert (found.mean, found.ci95, found.p_value) == pytest.approx(
        ((low + high) / 2, (high - low) / 2, expected.pvalue)
    )
    assert found.p_below(-0.5) == pytest.approx(
        stats.ttest_1samp(first[0] + shift - second[0], -0.5, alternative="less").pvalue
    )


def test_seeds_alone_give_scipys_t_test_over_seeds():
    seeds, episodes = np.array([[61.0], [63.5], [62.0], [66.0]]), np.random.default_rng(0).normal(0, 9, (1, 50))
    assert difference(seeds + episodes, 60 + episodes).p_value == pytest.approx(
        stats.ttest_1samp(seeds[:, 0], 60).pvalue
    )


def test_the_p_value_is_the_level_at_which_the_interval_reaches_zero():
    first, second = np.random.default_rng(1).normal(60, 5, size=(2, 3, 40))
    found = difference(first, second)
    assert difference(first - found.mean + found.ci95, second).p_value == pytest.approx(0.05)


def test_holms_correction_is_that_of_statsmodels():
    """The expected values are from its multipletests(method="holm")."""
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def test_the_quick_test_of_a_column_is_holms():
    generator, found = np.random.default_rng(0), []
    for _ in range(100):
        differences = [
            difference(*generator.normal([[[shift]], [[0]]], 1, (2, 3, 20))) for shift in generator.uniform(0, 4, 6)
        ]
        found += significant(differences)
        assert found[-6:] == [p_value < 0.05 for p_value in holm([one.p_value for one in differences])]
    assert 0.2 < np.mean(found) < 0.8


def simulated(generator, method, seeds, seed_spread, difficulty, shift=0.0):
    """Cells of one method on each row of `difficulty` [datasets,E]. A seed's luck holds on all the datasets."""
    luck = generator.normal(shift, seed_spread, seeds)
    return gather(
        result(
            method,
            f"d{number}",
            generator.binomial(25, (chances + luck[seed]).clip(0, 1)),
            ("t",),
            seed=seed,
            queries=25,
        )
        for number, chances in enumerate(difficulty)
        for seed in range(seeds)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "seed_spread", "datasets"), [(1, 0, 1), (1, 0, 4), (2, 0.02, 1), (3, 0.05, 2)])
def test_equal_methods_raise_false_alarms_at_most_at_the_stated_rate(seeds, seed_spread, datasets):
    generator, runs, alarms = np.random.default_rng(0), 300, np.zeros(2)
    for _ in range(runs):
        difficulty = generator.uniform(0.35, 0.75, (datasets, 60))
        first, second = (simulated(generator, name, seeds, seed_spread, difficulty) for name in "ab")
        alarms[0] += any(pair.p_value < 0.05 for pair in compare(first, second, "episodes")[0])
        alarms[1] += any(outcome.failures for outcome in judge_cells(first, second, {"": 0}))
    assert stats.binomtest(int(alarms.max()), runs, 0.05, alternative="greater").pvalue > 0.05
    assert alarms.min() > 0, "a test that never fires has no power either"


OVER = ["--over", "episodes"]


def store(*results, folder="results"):
    for made in results:
        ResultStore(Path(folder)).add(made)


def test_compare_reports_differences_with_holms_correction_and_its_scope():
    generator = np.random.default_rng(0)
    base = generator.integers(2, 8, (2, 40))
    better = base + generator.integers(-1, [[3], [2]], (2, 40))
    store(
        *(
            result(name, f"d{n}", scores[n], trained)
            for name, scores, trained in (("a", better, ("t",)), ("b", base, ()))
            for n in (0, 1)
        )
    )
    rows = cli_rows("compare", "A", "b", *OVER)
    raw = [stats.ttest_rel(better[n], base[n]).pvalue for n in (0, 1)]
    assert [float(row["p"]) for row in rows] == pytest.approx([2 * raw[0], raw[1]], rel=0.01)
    assert [float(row["difference"]) for row in rows] == pytest.approx(10 * (better - base).mean(axis=1))
    assert [row["verdict"] for row in rows] == ["A is better", "no clear difference"]
    assert cli_rows("compare", "b", "a", *OVER)[0]["verdict"] == "B is better"
    assert "these checkpoints only" in cli("compare", "a", "b").stdout

    # A second training run that is as much worse as the first was better.
    store(result("a", "d0", 2 * base[0] - better[0] + (better[0] > base[0]), ("t",), seed=1))
    (row,) = cli_rows("compare", "a", "b", "--dataset", "d0", *OVER)
    assert (row["verdict"], row["scope"], row["seeds"]) == ("no clear difference", "methods", "2 and 1")


def test_an_interval_over_few_episodes_is_students():
    (cell,) = gather([result("m", "d", [5, 6, 8])])
    low, high = stats.ttest_1samp([50, 60, 80], 0).confidence_interval()
    assert cell.ci95 == pytest.approx((high - low) / 2)


def test_a_pair_that_cannot_be_tested_says_so_and_costs_the_others_no_power():
    store(*(result(name, "d", scores) for name, scores in (("a", [9, 7, 8]), ("b", [1, 2, 4]))))
    store(result("a", "e", [9]), result("b", "e", [1]))
    several, one = cli_rows("compare", "a", "b", *OVER)
    assert float(several["p"]) == pytest.approx(stats.ttest_rel([9, 7, 8], [1, 2, 4]).pvalue, rel=0.01)
    assert one["verdict"] == "not testable" and "one episode" in cli("compare", "a", "b", *OVER).stdout


def test_compare_refuses_other_episodes():
    store(result("a", "d", [5, 6]), result("b", "d", [5, 6], test={"fingerprint": "other", "episode_seed": 1}))
    refused = cli("compare", "a", "b")
    assert refused.exit_code == 2 and "different episodes" in refused.stderr and "--episode-seed" in refused.stderr
    assert "the same results" in cli("compare", "a", "a").stderr


def test_sides_may_be_settings_folders_or_files():
    plain, ablated = (
        result("m", "d", [score, 6], settings={"mix": mix, "rate": 1e-4}) for score, mix in ((7, "pixel"), (5, "none"))
    )
    store(plain, ablated, result("other", "d", [1, 1]))
    for sides in (["m", "m:mix=none"], ["m:MIX=pixel,rate=0.0001", "m:mix=none"]):
        (row,) = cli_rows("compare", *sides)
        assert (row["A"], row["difference"]) == ("m (mix=pixel)", "10.0000")
    assert "The values are: none, pixel" in cli("compare", "m:mix=patch", "other").stderr
    store(result("m", "d", [9, 6], settings=plain.model.settings), result("other", "d", [1, 2]), folder="new")
    assert [row["difference"] for row in cli_rows("compare", "new", "results")] == ["10.0000", "5.0000"]
    assert len(cli_rows("compare", *Path("new").iterdir())) == 1


@given(st.lists(st.tuples(st.floats(-4, 4), st.integers(2, 200)), min_size=1, max_size=8))
def test_a_corrected_interval_excludes_zero_exactly_where_there_is_a_verdict(tests):
    for verdict in Verdict.of_each([Difference(mean, ((1.0, degrees),)) for mean, degrees in tests]):
        assert (abs(verdict.mean) > verdict.half_width) == str(verdict).endswith("better")
