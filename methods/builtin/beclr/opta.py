"""BECLR's test stage: optimal transport moves the class means towards the queries (OpTA)."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from fsbench.methods.toolkit.heads import squared_distances
from fsbench.methods.toolkit.sinkhorn import sinkhorn

_EPSILON, _ROUNDS, _TOLERANCE = 0.05, 1000, 1e-4


def standardise(features: Tensor) -> Tensor:
    """Each vector across its own dimensions."""
    return (features - features.mean(dim=-1, keepdim=True)) / features.std(dim=-1, keepdim=True).clamp(min=1e-12)


def transport_plan(prototypes: Tensor, query: Tensor) -> Tensor:
    """prototypes [N,D] and query [Q,D] -> a plan [N,Q] whose rows sum to 1/N and columns to 1/Q."""
    cost = squared_distances(prototypes[None], query[None])[0]
    return sinkhorn(-cost / cost.max().clamp(min=1e-12), _EPSILON, _ROUNDS, _TOLERANCE) / len(prototypes)


def transport(prototypes: Tensor, query: Tensor, passes: int) -> Tensor:
    """Each prototype becomes the average of the queries that the plan gives it."""
    for _ in range(passes):
        prototypes = len(prototypes) * transport_plan(prototypes, query) @ query
    return prototypes


def logistic_scores(prototypes: Tensor, query: Tensor) -> Tensor:
    """Probabilities [Q,N] from a logistic regression with one example, its prototype, for each class."""
    # The optimum lies in the prototypes' span, so fitting there gives the same scores far sooner.
    prototypes, query = prototypes.cpu().double(), query.cpu().double()  # MPS has no float64
    basis = torch.linalg.qr(prototypes.T).Q
    model = LogisticRegression(C=1.0, solver="newton-cholesky", tol=1e-8)
    model.fit((prototypes @ basis).numpy(), np.arange(len(prototypes)))
    return torch.from_numpy(model.predict_proba((query @ basis).numpy()))
