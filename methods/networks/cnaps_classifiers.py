"""CNAPs' two classifiers. Each takes support [E,S,D], labels [E,S] and query [E,Q,D] to logits [E,Q,N]."""

import torch
from torch import Tensor, nn

from fsbench.methods.learners.heads import class_means


class AdaptedLinear(nn.Module):
    """A linear classifier whose weights and biases are made from the class means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights, self.biases = _three_layers(width, width), _three_layers(width, 1)

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        means = class_means(support, labels)
        return query @ (means + self.weights(means)).mT + self.biases(means).mT


class Mahalanobis(nn.Module):
    """Simple CNAPS (Bateni et al., 2020): each class's covariance is shrunk towards the task's."""

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return torch.stack([self._episode(*episode) for episode in zip(support, labels, query, strict=True)])

    def _episode(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        task, identity = _covariance(support), torch.eye(support.shape[1], device=support.device)
        logits = []
        for label in labels.unique():
            members = support[labels == label]
            shrunk = torch.lerp(task, _covariance(members), len(members) / (len(members) + 1)) + identity
            offsets = (query - members.mean(dim=0)).T
            whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), offsets, upper=False)
            logits.append(-whitened.square().sum(dim=0))
        return torch.stack(logits, dim=1)


def _covariance(rows: Tensor) -> Tensor:
    """Unbiased, and zero for a single row."""
    return torch.cov(rows.T, correction=int(len(rows) > 1))


def _three_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ELU(), nn.Linear(width, width), nn.ELU(), nn.Linear(width, width))
