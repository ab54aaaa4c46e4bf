import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers.fixed import FixedSampler
from helpers import SHARED_DATA, needs_shared_data, split_of


def fingerprint(spec, sampler=None, count=50, data=None):
    return Episodes(split_of(spec, data=data).data, sampler or FixedSampler(5, 1, 5), count).fingerprint


@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2**63 - 1), st.data())
def test_episodes_are_well_formed(ways, shots, queries, seed, data):
    sizes = np.array(data.draw(st.lists(st.integers(shots + queries, 12), min_size=ways, max_size=9)))
    class_of = np.repeat(np.arange(len(sizes)), sizes)
    batch = FixedSampler(ways, shots, queries, seed).draw(sizes, 0, 8)
    for episode in range(8):
        images = np.concatenate([batch.support[episode], batch.query[episode]])
        labels = np.concatenate([batch.support_labels[episode], batch.query_labels[episode]])
        assert len(set(images)) == ways * (shots + queries)
        assert len(set(zip(labels, class_of[images], strict=True))) == len(set(class_of[images])) == ways
        assert np.bincount(batch.support_labels[episode]).tolist() == [shots] * ways
        assert np.bincount(batch.query_labels[episode]).tolist() == [queries] * ways


def test_an_episode_does_not_depend_on_the_others_or_on_global_state():
    sampler, sizes = FixedSampler(5, 2, 3, seed=4), np.full(12, 9)
    many = sampler.draw(sizes, 0, 100)
    np.random.seed(123)
    alone = sampler.draw(sizes, 57, 1)
    assert np.array_equal(many.support[57], alone.support[0]) and np.array_equal(many.query[57], alone.query[0])


def test_positions_labels_and_images_are_uniform():
    batch = FixedSampler(5, 1, 5).draw(np.full(10, 20), 0, 5000)
    for counts in (
        np.bincount(batch.query_labels[:, 0]),
        np.bincount(batch.support_labels[:, -1]),
        np.bincount(batch.support[batch.support_labels == 0] // 20),
        np.bincount(batch.query[:, 3]),
    ):
        assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(
    ("name", "shots", "expected"),
    [("glyphs", 1, "61bc0179167ee4f5"), ("glyphs", 5, "b836868f35e2c9ec"), ("digits", 1, "67ee7b80bf8b1dc9")],
)
def test_golden_fingerprints(name, shots, expected):
    """Stored results pair by these values. They must never change."""
    assert fingerprint(name, FixedSampler(5, shots, 5), 500) == expected


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "expected"),
    [("cifar-fs", "4cfb5d918994296c"), ("omniglot", "ff0868cd9270bdde"), ("omniglot-md", "74afb0a32486ebb3")],
)
def test_golden_fingerprints_of_published_test_sets(name, expected):
    assert fingerprint(name, count=500, data=SHARED_DATA) == expected


def test_file_and_class_names_do_not_matter_but_content_and_settings_do(folder, tmp_path):
    renamed = tmp_path / "renamed"
    for number, path in enumerate(sorted(folder.glob("*/*.png"), reverse=True)):
        target = renamed / f"{9 - int(path.parent.name[-1])}" / f"{number}.png"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    original = fingerprint(folder)
    assert fingerprint(renamed) == original
    (renamed / "9" / "71.png").unlink()
    others = [fingerprint(renamed), fingerprint(folder, count=51), fingerprint(folder, FixedSampler(5, 1, 5, seed=1))]
    assert len({original, *others}) == 4


def test_copies_of_a_file_cannot_be_both_support_and_query(folder):
    shutil.copy(folder / "class0" / "0.png", folder / "class0" / "copy.png")
    shutil.copy(folder / "class1" / "0.png", folder / "class2" / "mislabelled.png")
    split = split_of(folder)
    assert dict(zip(split.data.class_names, split.data.sizes, strict=True))["class1"] == 11
    assert len(set(split.data.images.ids)) == len(split.data) == 71
    assert split.duplicates_left_out == 3
