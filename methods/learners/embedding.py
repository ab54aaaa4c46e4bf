"""A first stage that learns image features without labels, for CACTUs to cluster and Meta-GMVAE to model."""

from typing import Any, Literal

from torch import Tensor

from fsbench.methods.base import FitContext
from fsbench.methods.learners.contrastive import SimCLRLearner, fit_on_batches
from fsbench.methods.networks.encoders import Encoder
from fsbench.methods.runtime.pixels import PixelSource
from fsbench.methods.settings import preset_settings
from fsbench.methods.simclr import SimCLR, SimCLRSettings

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
    length: dict[str, Any] = {"steps": steps, "batch_size": batch_size}
    if recipe == "meta-gmvae":
        settings = SimCLRSettings(**_META_GMVAE_RECIPE, **length)
    else:
        settings = preset_settings(SimCLR, "simclr", "small", recipe, length)[0]
    fit_on_batches(SimCLRLearner(encoder, settings), pixels, settings, context, stage="Learning features")
    return pixels.embedded(encoder)
