"""BD-CSPN's prototype rectification."""

import torch
from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.transductive import spec
from fsbench.methods.toolkit.centred import CentredMethod
from fsbench.methods.toolkit.heads import class_means

_SHARPNESS = 10


@implements(spec.BD_CSPN)
class BDCSPN(CentredMethod):
    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        support, query = self.centred_units(support, query)
        return -rectified_distances(support, labels, query).mT


def rectified_distances(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Squared distances [E,N,Q] from the new prototypes to the shifted queries. It shifts `query` in place."""
    if query.shape[1] > 1:
        query += _mean(support) - _mean(query)
    prototypes = class_means(support, labels)
    directions = functional.normalize(prototypes, dim=-1)
    sums, counts = torch.zeros_like(prototypes), torch.zeros_like(prototypes[..., :1])
    lengths = query.norm(dim=-1)[:, None].clamp_(min=1e-12)
    for points, length in ((support, 1), (query, lengths)):
        cosines = (directions @ points.mT).div_(length)  # [E,N,points]
        assigned = torch.zeros_like(cosines).scatter_(1, cosines.max(dim=1, keepdim=True).indices, 1)
        sums.baddbmm_(assigned * (_SHARPNESS * cosines).softmax(dim=1), points)
        counts += assigned.sum(dim=-1, keepdim=True)
    prototypes = sums.div_(counts.clamp(min=1)).addcmul_(prototypes, (counts == 0).to(sums.dtype))
    squares = prototypes.norm(dim=-1, keepdim=True).square() + lengths.square()
    return squares.baddbmm_(prototypes, query.mT, alpha=-2)


def _mean(points: Tensor) -> Tensor:
    """[E,1,D], as a product, which is faster than `mean`."""
    return points.new_full((len(points), 1, points.shape[1]), 1 / points.shape[1]) @ points
