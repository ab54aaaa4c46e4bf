import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

import fsbench
from fsbench.core.errors import InputError
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers.fixed import AnyWaySampler, DirichletSampler, FixedSampler
from helpers import classes_of, cli, cli_rows, split_of


def counts_of(sampler, sizes, count):
    return sampler.composition(np.array(sizes), np.arange(count))[1]


def test_the_shares_are_a_dirichlet_of_concentration_2():
    counts = counts_of(DirichletSampler(queries=15), [600] * 20, 40_000)
    assert counts.std() == pytest.approx(9.1, abs=0.1)
    assert (counts == 0).any(axis=1).mean() == pytest.approx(0.009, abs=0.002)
    for shares in counts_of(DirichletSampler(queries=10_000), [10**6] * 5, 2000).T / 50_000:
        assert stats.kstest(shares, stats.beta(2, 8).cdf).pvalue > 0.001


def test_shares_that_do_not_fit_are_drawn_again_and_counted():
    sampler, data = DirichletSampler(shots=5, queries=15), classes_of([30] * 8)
    fits = (counts_of(sampler, [600] * 8, 4000) <= 25).all(axis=1).mean()
    assert counts_of(sampler, data.sizes, 4000).max() == 25
    assert Episodes(data, sampler, 4000).description["redraws"] / 4000 == pytest.approx(1 / fits - 1, rel=0.1)
    assert Episodes(classes_of([80] * 8), sampler, 500).description["redraws"] == 0


@pytest.mark.parametrize("sizes", [[20] * 9, [5, *[600] * 9]])
def test_classes_that_leave_no_room_for_unequal_shares_are_refused(sizes):
    with pytest.raises(InputError, match="cannot fill unequal shares of 75 queries beside 5 shots"):
        DirichletSampler(shots=5, queries=15).check(classes_of(sizes), "there")


@given(st.lists(st.integers(9, 40), min_size=4, max_size=25), st.integers(1, 4), st.integers(0, 99), st.booleans())
def test_episodes_are_sound_and_do_not_depend_on_the_batches(sizes, queries, seed, any_way):
    data = classes_of(sizes)
    sampler = AnyWaySampler(queries, seed) if any_way else DirichletSampler(4, 2, queries, seed)
    together = [batch.select([place]) for batch in sampler.batches(data, 6, 4) for place in range(len(batch))]
    for episode, same in zip(sampler.batches(data, 6, 1), together, strict=True):
        images = np.append(episode.support, episode.query)
        pairs = set(zip(np.append(episode.support_labels, episode.query_labels), data.labels[images], strict=True))
        assert len(set(images)) == len(images) and episode.query.size == episode.ways * queries
        assert len(pairs) == len({true for _, true in pairs}) == episode.ways
        assert np.ptp(np.bincount(episode.support_labels[0], minlength=episode.ways)) == 0
        assert np.array_equal(images, np.append(same.support, same.query))


@pytest.mark.parametrize(("sizes", "most"), [([40] * 30, (20, 20)), ([12, *[40] * 6], (7, 7))])
def test_any_ways_ways_and_shots_are_uniform_and_independent(sizes, most):
    drawn = [(e.ways, e.support.size // e.ways) for e in AnyWaySampler().batches(classes_of(sizes), 1500, 1)]
    ways, shots = np.transpose(drawn)
    assert (ways.min(), shots.min(), ways.max(), shots.max()) == (2, 1, *most)
    assert min(stats.chisquare(np.bincount(ways)[2:]).pvalue, stats.chisquare(np.bincount(shots)[1:]).pvalue) > 0.001
    assert abs(np.corrcoef(ways, shots)[0, 1]) < 0.08


def test_the_fingerprints_are_pinned():
    data = split_of("digits").data
    found = [Episodes(data, sampler, 100).fingerprint for sampler in (DirichletSampler(), AnyWaySampler())]
    assert found == ["c63df8d50393aadc", "86b33a33da191d4e"]


def test_dirichlet_episodes_have_the_fixed_samplers_classes():
    data = classes_of([30] * 12)
    fixed, unequal = (kind().draw(data.sizes, 0, 20) for kind in (FixedSampler, DirichletSampler))
    classes = [np.take_along_axis(data.labels[b.support], b.support_labels.argsort(), 1) for b in (fixed, unequal)]
    assert np.array_equal(*classes)


RUN = "run", "--method", "centroid", "--no-control", "--preset", "smoke", "--dataset", "glyphs", "--episodes", 12


def test_the_normalised_accuracy_is_scikit_learns_adjusted_recall():
    (row,) = cli_rows(*RUN, "--sampler", "any-way", "--queries", 2)
    episodes = fsbench.load_results("results", level="query").groupby("episode")
    scores = [100 * balanced_accuracy_score(one.true, one.predicted, adjusted=True) for _, one in episodes]
    assert float(row["normalised_accuracy"]) == pytest.approx(np.mean(scores), abs=0.01)
    assert float(row["normalised_ci95"]) == pytest.approx(stats.t(11).ppf(0.975) * stats.sem(scores), abs=0.01)
    assert f"Centroid {np.mean(scores):.2f} ±" in " ".join(cli("table", "--over", "episodes").stdout.split())


def test_dirichlet_cells_stay_apart_from_balanced_ones(folder):
    (row,) = cli_rows(*RUN[:-4], "--dataset", folder, "--episodes", 12, "--sampler", "dirichlet", "--shots", 3)
    shown = " ".join(cli("table", "--notes", "all").stdout.split())
    assert int(row["redraws"]) > 0 and f"{row['redraws']} draws did not fit" in shown
    cli(*RUN[:-4], "--dataset", folder, "--episodes", 12, "--shots", 3)
    assert cli("table").stdout.splitlines()[1].split()[-2:] == ["5w3s", "5w3s-dirichlet"]
    assert cli("check", "--baseline", "results").exit_code == 0
