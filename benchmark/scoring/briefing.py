"""What a method is told before a dataset is scored, if its traits ask for it."""

import numpy as np
import torch
from torch import Tensor

from fsbench.datasets.split import Split
from fsbench.scoring.evaluation import shared_features
from fsbench.scoring.instance import Instance


def brief(instance: Instance, tested: Split | None) -> None:
    """None stands for images of no dataset."""
    model = instance.model
    if model.traits.reads_domain:
        vars(instance.method)["cross_domain"] = tested is None or not model.is_in_domain(tested)
    if model.centring:
        instance.training_mean = _mean_feature(instance, model.centring.splits_for(tested))


def _mean_feature(instance: Instance, splits: list[Split]) -> Tensor | None:
    parts = [split.data.images for split in splits]
    sums = [shared_features(instance, images, np.arange(len(images))).sum(dim=0) for images in parts]
    return torch.stack(sums).sum(dim=0) / sum(map(len, parts)) if parts else None
