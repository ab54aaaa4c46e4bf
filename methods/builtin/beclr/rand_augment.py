"""The RandAugment of BECLR's code, which is timm's. torchvision's has other operations and another scale."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsbench.methods.backbones.encoders import IMAGENET_MEAN

# Two operations, each applied with chance 0.5, at magnitude 10 of 10 less some noise.
_POLICY = "rand-n2-p0.5-m10-mstd0.5"
_FILL = tuple(round(255 * value) for value in IMAGENET_MEAN)


def timm_rand_augment(images: Tensor) -> Tensor:
    """[B,3,H,W] in 0..1 -> the same shape, each image with its own draw from Python's and NumPy's generators."""
    from timm.data.auto_augment import rand_augment_transform  # slow to import, and only `paper` needs it

    transform = rand_augment_transform(_POLICY, {"img_mean": _FILL})
    pictures = (255 * images).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
    changed = np.stack([transform(Image.fromarray(picture)) for picture in pictures])
    return torch.from_numpy(changed).to(images.device).permute(0, 3, 1, 2).to(images.dtype) / 255
