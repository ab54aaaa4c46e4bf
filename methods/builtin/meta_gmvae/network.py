"""Meta-GMVAE's encoder and decoders."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 256
_HEADS = 4


class SetAttention(nn.Module):
    """[E,M,D] -> [E,M,256]: each member of a set attends to all of them."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.projections = nn.Linear(inputs, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, members: Tensor) -> Tensor:
        query, key, value = self.projections(members).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = query + functional.scaled_dot_product_attention(query, key, value, scale=1 / math.sqrt(WIDTH))
        attended = attended.transpose(1, 2).flatten(2)
        return attended + self.output(attended).relu()


class FeatureScaler(nn.Module):
    """Centres a backbone's features [...,D], and gives their entries the root mean square `scale`."""

    mean: Tensor

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.length = scale * math.sqrt(width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        return self.length * functional.normalize(features - self.mean, dim=-1)


def set_posterior(feature_width: int, latent_width: int) -> nn.Module:
    """Features [E,M,D] -> each member's latent mean and log-variance, side by side [E,M,2L]."""
    return nn.Sequential(SetAttention(feature_width), SetAttention(WIDTH), nn.Linear(WIDTH, 2 * latent_width))


def pixel_decoder(latent_width: int) -> nn.Module:
    """[B,L] -> logits [B,784] of a 28-pixel grey image."""
    layers: list[nn.Module] = []
    for inputs in (latent_width, WIDTH, WIDTH):
        layers += [nn.Linear(inputs, WIDTH), nn.ELU()]
    layers.append(nn.Unflatten(1, (64, 2, 2)))
    for kernel in (4, 3, 4):
        layers += [nn.ConvTranspose2d(64, 64, kernel, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 1, 4, 2, 1), nn.Flatten())


def feature_decoder(latent_width: int, feature_width: int, signed: bool = False) -> nn.Module:
    """[B,L] -> features [B,D]. It ends with a ReLU, unless they are `signed`."""
    widths = ((latent_width, 512), (512, 512), (512, feature_width))
    layers = [layer for inputs, outputs in widths for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(*(layers[:-1] if signed else layers))
