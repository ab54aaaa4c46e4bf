import numpy as np
import pytest
import torch
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import adjusted_rand_score

import fsbench
from fsbench.core.errors import InputError
from fsbench.methods.builtin.cactus import whiten
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.tasks.drawn import clustered_tasks, partition
from helpers import model_of, write_folder

POINTS = np.random.default_rng(0).normal(size=(300, 6)).astype(np.float32)


def cluster(points, number, **options):
    options = {"clusters": 30, "min_size": 9, "min_usable": 5, "seed": 0, "minibatch": False} | options
    return partition(points, number, **options)


def test_a_tasks_classes_are_large_enough_clusters_of_one_partition():
    partitions = [cluster(POINTS, number) for number in range(3)]
    assert all((np.bincount(labels) < 9).any() for labels in partitions)
    with seeded(0):
        batch = clustered_tasks(partitions, 9, torch.from_numpy).draw(60, 5, 2, 15)
    used = set()
    tasks = (torch.cat([batch.support, batch.query], 1), torch.cat([batch.support_labels, batch.query_labels], 1))
    for images, labels in zip(*tasks, strict=True):
        (source,) = [n for n, clusters in enumerate(partitions) if adjusted_rand_score(clusters[images], labels) == 1]
        assert np.bincount(partitions[source])[partitions[source][images]].min() >= 9
        assert len(images.unique()) == 25
        used.add(source)
    assert used == {0, 1, 2}


@pytest.mark.parametrize("minibatch", [False, True])
def test_only_later_partitions_rescale_the_dimensions(minibatch):
    """Four blobs on a rectangle, in two clusters: unscaled, the long side always separates them."""
    corners = np.float32([[0, 0], [0, 1], [1.5, 0], [1.5, 1]]).repeat(30, axis=0)
    points = corners + 0.01 * POINTS[:120, :2]
    options = {"clusters": 2, "min_usable": 2, "min_size": 55, "minibatch": minibatch}
    agreement = [adjusted_rand_score(corners[:, 0] > 0, cluster(points, number, **options)) for number in range(12)]
    assert agreement[0] == 1 and min(agreement) < 0.1


def test_clusters_that_cannot_fill_tasks_are_an_error():
    with pytest.raises(InputError, match="Lower `clusters`"):
        cluster(POINTS, 0, min_size=11, min_usable=30)


@pytest.mark.parametrize("method", ["cactus-maml", "cactus-protonet"])
@pytest.mark.parametrize("preset", ["smoke", "quick", "small", "paper"])
def test_a_backbones_features_get_full_k_means(method, preset):
    """On CIFAR-FS, mini-batches gave only 348 of 500 clusters four images, and training stopped."""
    options = {"preset": preset, "backbone": "resnet18.a1_in1k"}
    assert not model_of(method, set={"embedding": "backbone"}, **options).settings.minibatch_kmeans
    assert model_of(
        method, set={"embedding": "backbone", "minibatch_kmeans": True}, **options
    ).settings.minibatch_kmeans


def test_full_k_means_takes_over_where_mini_batches_leave_clusters_empty(monkeypatch):
    monkeypatch.setattr(MiniBatchKMeans, "fit_predict", lambda self, vectors: np.zeros(len(vectors)))
    assert (np.bincount(cluster(POINTS, 0, min_size=2, min_usable=20, minibatch=True)) >= 2).sum() >= 20


def test_whitened_components_have_the_identity_as_covariance():
    torch.testing.assert_close(
        whiten(torch.from_numpy(POINTS).cumsum(dim=1), 4).T.cov(), torch.eye(4), atol=1e-4, rtol=0
    )


def test_a_pretrained_embedding_counts_in_the_lineage(tmp_path):
    names = ["n01930112", "n01981276", "n02099601", "n02110063", "n02110341"]
    options = {"dataset": write_folder(tmp_path / "mini", names=names), "train_on": "glyphs", "preset": "smoke"}
    options |= {"shots": 1, "episodes": 2}
    assert fsbench.run("cactus-protonet", **options).leakage.tolist() == ["clean"]
    assert fsbench.run("cactus-protonet", set={"embedding": "backbone"}, **options).leakage.tolist() == ["leaked"]


def test_a_sample_too_small_to_cluster_is_refused_before_any_training():
    with pytest.raises(InputError, match="clustered_images=45 or more"):
        fsbench.run(
            "cactus-protonet",
            preset="smoke",
            dataset="glyphs",
            train_on="glyphs",
            set={"clustered_images": 5, "train_ways": 5},
        )
