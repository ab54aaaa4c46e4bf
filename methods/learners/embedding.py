"""A first stage that learns image features without labels, for CACTUs to cluster and Meta-GMVAE to model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fsbench.methods.base import FitContext
from fsbench.methods.learners.contrastive import SimCLRLearner, fit_on_batches
from fsbench.methods.networks.encoders import Encoder
from fsbench.methods.pixels import PixelSource
from fsbench.methods.simclr import SimCLRSettings


def learn_features(encoder: Encoder, pixels: PixelSource, recipe: Mapping[str, Any], context: FitContext) -> Tensor:
    """Train `encoder` by SimCLR with the settings in `recipe`, and return every image's features [len,D]."""
    settings = SimCLRSettings(**recipe)
    fit_on_batches(SimCLRLearner(encoder, settings), pixels, settings, context, stage="Learning features")
    return pixels.embedded(encoder)
