"""SimpleShot's centred unit-length features (CL2N), on which several heads build."""

from torch import Tensor
from torch.nn import functional

from fsbench.methods.api.method import Method
from fsbench.methods.toolkit.settings import CentringSettings


class CentredMethod(Method):
    settings: CentringSettings
    training_mean: Tensor | None = None  # [D]; the harness sets it, where there are training images

    def centred_units(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """New tensors."""
        if self.settings.centre_on == "nothing":
            return functional.normalize(support, dim=-1), functional.normalize(query, dim=-1)
        centre = support.mean(dim=1, keepdim=True) if self.training_mean is None else self.training_mean
        support, query = support - centre, query - centre
        return functional.normalize(support, dim=-1, out=support), functional.normalize(query, dim=-1, out=query)
