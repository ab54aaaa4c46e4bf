"""BECLR's dynamic clustered memory (DyCE), which adds likely positives to a batch."""

import torch
from torch import Tensor, nn

from fsbench.methods.toolkit.heads import squared_distances
from fsbench.methods.toolkit.momentum import pushed
from fsbench.methods.toolkit.sinkhorn import sinkhorn
from fsbench.methods.toolkit.tasks.clustered import k_means

_SINKHORN_EPSILON, _SINKHORN_ROUNDS = 0.05, 10


class ClusteredMemory(nn.Module):
    """A first-in, first-out memory of unit vectors. k-means clusters it when it is first full."""

    vectors: Tensor  # [L,P]
    clusters: Tensor  # [L]
    prototypes: Tensor  # [C,P]
    seen: Tensor

    def __init__(self, size: int, width: int, clusters: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(size, width))
        self.register_buffer("clusters", torch.zeros(size, dtype=torch.long))
        self.register_buffer("prototypes", torch.zeros(clusters, width))
        self.register_buffer("seen", torch.tensor(0))

    @property
    def full(self) -> bool:
        return int(self.seen) >= len(self.vectors)

    @torch.no_grad()
    def remember(self, batch: Tensor) -> None:
        """Spread the batch [B,P] evenly over its nearest clusters, and move the prototypes."""
        was_full = self.full
        self.vectors, self.seen = pushed(self.vectors, batch), self.seen + len(batch)
        if was_full:
            plan = sinkhorn(-self._distances(batch), _SINKHORN_EPSILON, _SINKHORN_ROUNDS)
            self.clusters = pushed(self.clusters, plan.argmax(dim=1))
            self._move_prototypes()
        elif self.full:
            self.cluster()

    @torch.no_grad()
    def cluster(self) -> None:
        """Replace the clusters of a full memory by those of k-means."""
        if self.vectors.isfinite().all():  # otherwise the training loop reports the divergence
            labels = k_means(self.vectors.cpu().numpy(), len(self.prototypes), int(torch.randint(2**31, ())))
            self.clusters = torch.from_numpy(labels).to(self.vectors.device)
        self._move_prototypes()

    @torch.no_grad()
    def neighbours(self, batch: Tensor, count: int) -> Tensor:
        """[B,count]: each row's closest members of its nearest cluster, among clusters that have so many."""
        nearest = self._distances(batch).masked_fill(self._sizes() < count, torch.inf).argmin(dim=1)
        similarity = (batch @ self.vectors.T).masked_fill(self.clusters != nearest[:, None], -torch.inf)
        return similarity.topk(count, dim=1).indices

    def enhance(self, batch: Tensor, count: int) -> Tensor:
        """[B,P] -> [B*(count+1),P]: each row, followed by its neighbours."""
        return torch.cat([batch[:, None], self.vectors[self.neighbours(batch, count)]], dim=1).flatten(0, 1)

    def _move_prototypes(self) -> None:
        sizes = self._sizes()[:, None]
        sums = torch.zeros_like(self.prototypes).index_add_(0, self.clusters, self.vectors)
        self.prototypes = torch.where(sizes > 0, sums / sizes.clamp(min=1), self.prototypes)

    def _distances(self, batch: Tensor) -> Tensor:
        return squared_distances(batch[None], self.prototypes[None])[0]

    def _sizes(self) -> Tensor:
        return torch.bincount(self.clusters, minlength=len(self.prototypes))
