"""The made-up weights and pictures that the authors' code was given, and the values that it returned."""

import json
import math
import zlib
from functools import cache

import numpy as np
import torch

from helpers import FIXTURES

PRIME = 1_000_003


def golden(name):
    return json.loads((FIXTURES / "golden" / f"{name}.json").read_text(encoding="utf-8"))


@cache
def one_period():
    return 2 * (np.arange(PRIME, dtype=np.int64) ** 2 % PRIME * 7919 % PRIME) / PRIME - 1


def noise(name, shape, scale=1.0, offset=0.0):
    """offset + scale * u, rounded to float32. Entry n of u is entry n + crc32(name) of the repeating period."""
    start, count = zlib.crc32(name.encode()) % PRIME, math.prod(shape)
    values = offset + scale * one_period().take(start + np.arange(min(count, PRIME)), mode="wrap")
    return torch.from_numpy(np.resize(values.astype(np.float32), count)).reshape(shape)


def weight(key, shape):
    key = key.replace("feature_adaptation_network.feature_extractor.", "feature_extractor.")  # one shared module
    if key.endswith("num_batches_tracked"):
        return torch.tensor(7)
    if key.endswith(("running_var", "batch_var", "elmes_scale")):
        return noise(key, shape, 0.5, 1)
    if key.endswith(("label_elmes", "unk_emb")):
        return noise(key, shape)
    if key.endswith("weight"):
        return noise(key, shape, math.sqrt(3 / math.prod(shape[1:]))) if len(shape) > 1 else noise(key, shape, 0.2, 1)
    return noise(key, shape, 0.1)


def weights(shapes):
    return {key: weight(key, shape) for key, shape in shapes.items()}


def picture(n, height, width):
    """uint8 [height,width,3]."""
    y, x, c = np.indices((height, width, 3))
    return (((n + 1) * (c + 2) * x + 3 * (n % 5 + 1) * y + x * y // (n + 3) + 37 * n * (c + 1)) % 256).astype(np.uint8)


def pictures(numbers, side):
    """[len,3,side,side] in 0..1."""
    return torch.from_numpy(np.stack([picture(n, side, side) for n in numbers])).permute(0, 3, 1, 2) / 255


@torch.no_grad()
def scores(method, support, labels, query):
    """One episode of images, through the method's stages -> [Q,N]."""
    state = method.adapt(support)
    support, query = method.embed(support, state), method.embed(query, state)
    return method.classify(support[None], torch.tensor([labels]), query[None])[0]


def assert_within(tolerance, found, expected):
    """The shapes are equal, and no entry is further off than `tolerance`."""
    found, expected = (torch.as_tensor(values, dtype=torch.float64).detach() for values in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
