"""A first stage that learns image features without labels, for CACTUs to cluster and Meta-GMVAE to model."""

from typing import Any, Literal

from torch import Tensor

from fsbench.methods.api.context import FitContext
from fsbench.methods.backbones.encoders import Encoder
from fsbench.methods.builtin.contrastive.method import SimCLRLearner
from fsbench.methods.builtin.contrastive.spec import SIMCLR
from fsbench.methods.toolkit.encoders import fit_on_batches
from fsbench.methods.toolkit.pixels import PixelSource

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


def learn_features(
    encoder: Encoder,
    pixels: PixelSource,
    recipe: Literal["meta-gmvae", "photos", "characters"],
    steps: int,
    batch_size: int,
    context: FitContext,
) -> Tensor:
    """Train `encoder` by SimCLR, and return every image's features [len,D].

    The recipe is the Meta-GMVAE paper's, or that of SimCLR's `small` preset for a kind of data.
    """
    values = _META_GMVAE_RECIPE if recipe == "meta-gmvae" else SIMCLR.preset_values("small", recipe)[0]
    settings = SIMCLR.settings(values | {"steps": steps, "batch_size": batch_size})
    fit_on_batches(SimCLRLearner(encoder, settings), pixels, settings, context, stage="Learning features")
    return pixels.embedded(encoder)
