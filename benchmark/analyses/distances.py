"""The CNAP-CMF paper's Table 5: Mahalanobis distances within and between classes, after PCA."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA

from fsbench.analyses.subjects import describe_protocol, episode_features, needs_shared_features, subjects
from fsbench.core.errors import InputError
from fsbench.options.groups import Options
from fsbench.report.record_table import RecordTable

_SMALLEST_VARIANCE_SHARE = 1e-10

_NOTES = [
    "Mahalanobis distances under the covariance of all the features, in their first principal components. inner is "
    "the mean from an image to its class's mean, and inter the mean between two classes' means.",
    "The paper does not name its covariance, so its figures are not comparable.",
]


def distances(options: Options, components: int) -> RecordTable:
    records = []
    for instance, trial in subjects(options, needs_shared_features):
        features, labels = episode_features(instance, trial)
        whitened = whiten(features, components)
        inner, inter = inner_and_inter(whitened, labels)
        names = {
            "method": instance.model.spec.title,
            "dataset": trial.split.dataset,
            "protocol": describe_protocol(trial),
        }
        sizes = {"images": len(labels), "components": whitened.shape[1]}
        records.append(
            {**names, **sizes, "inner": inner, "inter": inter, "inter/inner": inter / inner if inner else None}
        )
    return RecordTable(records, _NOTES)


def whiten(features: NDArray[np.float64], components: int) -> NDArray[np.float64]:
    """[P,D] -> [P,K], where Euclidean distances are Mahalanobis ones. Directions of mere rounding are dropped."""
    if not features.var(axis=0).any():
        raise InputError("Every image has the same features, so there are no distances to measure.")
    pca = PCA(min(components, *features.shape), svd_solver="full").fit(features)
    kept = pca.explained_variance_ratio_ > _SMALLEST_VARIANCE_SHARE
    return np.asarray(pca.transform(features)[:, kept] / np.sqrt(pca.explained_variance_[kept]))


def inner_and_inter(points: NDArray[np.float64], labels: NDArray[np.int64]) -> tuple[float, float]:
    classes, members = np.unique(labels, return_inverse=True)
    means = np.stack([points[labels == label].mean(axis=0) for label in classes])
    return float(np.linalg.norm(points - means[members], axis=1).mean()), float(pdist(means).mean())
