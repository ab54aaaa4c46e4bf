"""LaplacianShot's bound optimisation."""

import torch
from torch import Tensor

from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.transductive import spec
from fsbench.methods.builtin.transductive.bd_cspn import rectified_distances
from fsbench.methods.toolkit.centred import CentredMethod
from fsbench.methods.toolkit.heads import as_float64, class_means, squared_distances

_TOLERANCE = 1e-6  # of the energy, relatively; float32 would decide it by rounding


@implements(spec.LAPLACIANSHOT)
class LaplacianShot(CentredMethod):
    settings: spec.LaplacianShotSettings

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.centred_units(support, query)
        if self.settings.rectify:
            distances = as_float64(rectified_distances(support, labels, query))
        else:
            distances = as_float64(squared_distances(class_means(support, labels), query))
        neighbours = _nearest_others(query, self.settings.neighbours).to(distances.device)
        return self._smoothed(distances, neighbours).mT.float().to(support.device)

    def _smoothed(self, distances: Tensor, neighbours: Tensor) -> Tensor:
        """distances [E,N,Q] and neighbours [k,E,1,Q] -> the logarithms of the assignments [E,N,Q]."""

        def logits_from(shares: Tensor) -> Tensor:
            logits = -distances
            for places in neighbours:
                logits.add_(shares.gather(2, places.expand_as(shares)), alpha=self.settings.laplacian_weight)
            return logits

        found = (-distances).log_softmax(dim=1)
        running, logits = torch.arange(len(found), device=found.device), logits_from(found.exp())
        energy = torch.zeros_like(found[:, 0, 0])
        for number in range(self.settings.rounds):
            found[running] = logs = logits.log_softmax(dim=1)
            shares = logs.exp()
            logits = logits_from(shares)
            before, energy = energy, torch.linalg.vecdot(shares.flatten(1), (logs - logits).flatten(1))
            goes_on = (energy - before).abs() > _TOLERANCE * before.abs()
            if number >= 2 and not goes_on.all():
                kept = goes_on.nonzero()[:, 0]
                if not len(kept):
                    break
                running, logits, energy, distances = (part[kept] for part in (running, logits, energy, distances))
                neighbours = neighbours[:, kept]
        return found


def _nearest_others(query: Tensor, count: int) -> Tensor:
    """-> [k,E,1,Q]. For so few, repeated maxima are faster than topk."""
    nearness = query @ query.mT
    own = nearness.diagonal(dim1=1, dim2=2)
    nearness -= own[:, None] / 2
    own.fill_(-torch.inf)
    nearest = own.new_empty(min(count, query.shape[1] - 1), *own.shape, 1, dtype=torch.int64)
    for places in nearest:
        places.copy_(nearness.max(dim=-1, keepdim=True).indices)
        nearness.scatter_(2, places, -torch.inf)
    return nearest.mT
