"""Simple CNAPS's classifier."""

import torch
from torch import Tensor

from fsbench.methods.api.method import Method
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.heads import spec
from fsbench.methods.toolkit.heads import as_float64, class_means, one_hot


@implements(spec.MAHALANOBIS)
class Mahalanobis(Method):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Scores relative to a query's best, since float32 would lose the differences between large distances.

        Outside the support's span every class has the same mean and covariance, so only [R,R] with R ≤ S is solved.
        """
        support, query = as_float64(support), as_float64(query)
        labels, centre = labels.to(support.device), support.mean(dim=1, keepdim=True)
        basis = torch.linalg.qr((support - centre).mT).Q  # [E,D,R]
        support, inside = (support - centre) @ basis, (query - centre) @ basis

        of_task = support.mT @ support / (support.shape[1] - 1)
        identity, distances = torch.eye(basis.shape[2], device=support.device), []
        classes = zip(class_means(support, labels).split(1, 1), one_hot(labels, support).split(1, 2), strict=True)
        for mean, is_member in classes:
            shots, deviations = is_member.sum(dim=1, keepdim=True), (support - mean) * is_member
            of_class = deviations.mT @ deviations / (shots - 1).clamp(min=1)
            root = torch.linalg.cholesky((shots * of_class + of_task) / (shots + 1) + identity)
            distances.append(torch.linalg.solve_triangular(root, (inside - mean).mT, upper=False).square().sum(dim=1))
        found = torch.stack(distances, dim=-1)
        return (found.amin(dim=-1, keepdim=True) - found).float().to(self.device)
