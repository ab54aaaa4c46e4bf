"""A first stage that learns image features without labels, for CACTUs to cluster and Meta-GMVAE to model."""

import math
from typing import Any, Literal

from torch import Tensor

from fsbench.methods.api.context import FitContext
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.builtin.contrastive.method import SimCLRLearner
from fsbench.methods.builtin.contrastive.spec import SIMCLR, SimCLRSettings
from fsbench.methods.toolkit.encoders import fit_on_batches
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.training import OwnSchedule

_META_GMVAE_RECIPE: dict[str, Any] = {
    "optimiser": "adam",
    "learning_rate": 1e-3,
    "final_rate": 1.0,
    "weight_decay": 0.0,
    "head_width": 256,
    "projection_width": 128,
    "min_crop": 0.08,
    "jitter": (0.8, 0.8, 0.8, 0.2),
}
# The authors advance their cosine once an epoch, but give it an epoch's 75 batches as its length. So it cycles.
_EPOCHS, _LAST_EPOCH_AT_PEAK, _EPOCHS_TO_ZERO = 400, 10, 75


class _Cycling(SimCLRSettings, OwnSchedule):
    """The rates of Meta-GMVAE's 400 epochs on miniImageNet, stretched over `steps`."""

    def rate_share(self, step: int) -> float:
        advances = max(0, step * _EPOCHS // self.steps - _LAST_EPOCH_AT_PEAK)
        return (1 + math.cos(math.pi * advances / _EPOCHS_TO_ZERO)) / 2


def learn_features(
    encoder: Encoder,
    pixels: PixelSource,
    recipe: Literal["meta-gmvae", "photos", "characters"],
    steps: int,
    batch_size: int,
    context: FitContext,
    *,
    cycling: bool = False,
) -> Tensor:
    """Train `encoder` by SimCLR, and return every image's features [len,D].

    The recipe is the Meta-GMVAE paper's, or that of SimCLR's `small` preset for a kind of data.
    With `cycling`, the rate follows the Meta-GMVAE code's cosine in place of the recipe's schedule.
    """
    values = _META_GMVAE_RECIPE if recipe == "meta-gmvae" else SIMCLR.preset_values("small", recipe)[0]
    settings = SIMCLR.settings(values | {"steps": steps, "batch_size": batch_size})
    if cycling:
        settings = _Cycling(**vars(settings))
    fit_on_batches(SimCLRLearner(encoder, settings), pixels, settings, context, stage="Learning features")
    return pixels.embedded(encoder)
