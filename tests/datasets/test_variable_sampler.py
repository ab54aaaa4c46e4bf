import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsbench.core.errors import InputError
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.labelled import ClassGroups
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.papers.cmf_analyses import redraw_support
from helpers import SHARED_DATA, classes_of, needs_shared_data, split_of

SPLITS = SHARED_DATA.parent / "splits"


def means(data, count=4000):
    shots = [MetaDatasetSampler().composition(data, episode)[1] for episode in range(count)]
    return np.mean([len(row) for row in shots]), np.mean([row.sum() for row in shots])


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "published"),
    [("imagenet", (14.8, 378)), ("cub", (17.5, 315)), ("dtd", (6.0, 283)), ("fungi", (27.4, 362))],
)
def test_the_mean_way_and_support_size_are_meta_datasets(name, published):
    sizes = json.loads((SPLITS / "extra" / "images_per_class.json").read_text())[f"{name}_md"]
    names = json.loads((SPLITS / f"{name}_md.json").read_text())["test"]
    groups = CATALOGUE["imagenet-md"].groups("test") if name == "imagenet" else None
    assert means(classes_of([sizes[name] for name in names], names, groups)) == pytest.approx(published, rel=0.02)


def test_omniglots_episodes_stay_in_one_alphabet_and_have_the_published_means():
    entry = CATALOGUE["omniglot-md"]
    names = entry.official["classes"]["test"]
    data = classes_of([20] * len(names), names, entry.groups("test"))
    assert means(data, 12_000) == pytest.approx((19.0, 91), rel=0.02)
    alphabets = [
        {names[c].rpartition("-")[0] for c in MetaDatasetSampler().composition(data, i)[0]} for i in range(300)
    ]
    assert {len(found) for found in alphabets} == {1} and len(set().union(*alphabets)) == 20


def test_an_imagenet_episode_is_a_whole_group_or_fifty_of_it():
    entry = CATALOGUE["imagenet-md"]
    assert [len(entry.groups(split).members) for split in ("train", "val", "test")] == [113, 18, 15]
    names, groups = entry.official["classes"]["test"], entry.groups("test")
    data = classes_of([30] * len(names), names, groups)
    for episode in range(100):
        drawn = frozenset(names[c] for c in MetaDatasetSampler().composition(data, episode)[0])
        assert drawn in groups.members or (len(drawn) == 50 and any(drawn < group for group in groups.members))


@given(
    st.lists(st.integers(2, 150), min_size=5, max_size=60),
    st.integers(0, 2**63 - 1),
    st.integers(5, 50),
    st.integers(50, 500),
)
def test_every_episode_is_well_formed(sizes, seed, max_ways, max_support):
    data, sampler = classes_of(sizes), MetaDatasetSampler(max_ways, max_support, seed=seed)
    first = sampler.draw(data, 3)
    for episode in (first, redraw_support(data, first, seed)):
        images = np.hstack([episode.support, episode.query])[0]
        labels = np.hstack([episode.support_labels, episode.query_labels])[0]
        assert len(set(images)) == len(images) <= sampler.shape.most_images
        assert len(set(zip(labels, data.labels[images], strict=True))) == len(set(data.labels[images])) == episode.ways
        assert 5 <= episode.ways <= max_ways and episode.support.size <= max_support
        assert set(episode.support_labels[0]) == set(range(episode.ways))
        smallest = data.sizes[data.labels[images]].min()
        assert set(np.bincount(episode.query_labels[0])) == {min(10, smallest // 2)}


def test_order_says_nothing_of_the_class_and_images_are_drawn_evenly():
    data = classes_of([30] * 5)
    episodes = list(Episodes(data, MetaDatasetSampler(max_queries=2), 1500).batches())
    for firsts in ([e.query_labels[0, 0] for e in episodes], [data.labels[e.support[0, 0]] for e in episodes]):
        assert np.bincount(firsts) == pytest.approx([300] * 5, abs=60)
    assert np.bincount(np.hstack([e.query[0] for e in episodes])) == pytest.approx([100] * 150, abs=40)


def test_the_fingerprint_is_pinned():
    assert Episodes(split_of("glyphs").data, MetaDatasetSampler(), 50).fingerprint == "5359929492e54f98"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (classes_of([9] * 4), "need 5 classes, but here has 4"),
        (classes_of([9, 9, 1, 9, 9]), "Class '2' of here has 1 images"),
        (classes_of([9] * 6, groups=ClassGroups((frozenset("012"), frozenset("345")), False)), "in one group"),
    ],
)
def test_too_little_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        MetaDatasetSampler().check(data, "here")
