"""The CAMeLU paper's Table 9: how much of its two images a mixed query keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from fsbench.analyses.subjects import untrained_with_data
from fsbench.core.errors import InputError
from fsbench.core.log import progress
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.task_settings import MixSettings
from fsbench.methods.toolkit.tasks.mixed import MixedTasks
from fsbench.options.groups import Options
from fsbench.report.record_table import RecordTable

_RADIUS = 5
_C1, _C2 = 0.01**2, 0.03**2


def ssim(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    """Wang et al.'s index of two images [3,H,W] in 0..1, with their 11-pixel Gaussian window."""

    def local_mean(values: NDArray[np.floating]) -> NDArray[np.float64]:
        smooth = gaussian_filter(values.astype(np.float64), 1.5, radius=_RADIUS, axes=(1, 2))
        return np.asarray(smooth[:, _RADIUS:-_RADIUS, _RADIUS:-_RADIUS])

    one, other = local_mean(first), local_mean(second)
    variances = local_mean(first**2 + second**2) - one**2 - other**2
    covariance = local_mean(first * second) - one * other
    return float(
        np.mean((2 * one * other + _C1) * (2 * covariance + _C2) / ((one**2 + other**2 + _C1) * (variances + _C2)))
    )


def mssim(options: Options, shares: Sequence[float]) -> RecordTable:
    """Over `options.episodes.count` queries made from the training images, the same ones for every share."""
    records = []
    for model, data in untrained_with_data(options):
        settings: Any = model.settings
        if not isinstance(settings, MixSettings) or settings.mix == "none" or model.image_size <= 2 * _RADIUS:
            raise InputError(f"{model.name} mixes no queries of more than 10 pixels. Use camelu.")
        tasks = MixedTasks.of(data, model.image_size, settings)
        values = np.empty((options.episodes.count, len(shares)))
        for number in progress(range(options.episodes.count), "Mixing", "queries"):
            with seeded(model.seeds[0], "mSSIM", number):
                anchor = int(torch.randint(len(data), ()))
                view, other = tasks.view(data.open(anchor)), tasks.plain(data.open(tasks.others([anchor], 1)[0]))
                for place, share in enumerate(shares):
                    query = tasks.mixer.mix(view, other, torch.tensor(share)).numpy()
                    values[number, place] = (ssim(view.numpy(), query) + ssim(other.numpy(), query)) / 2
        names = {"method": model.spec.title, "mix": settings.mix}
        records += [
            names | {"λ": share, "mSSIM": mean}
            for share, mean in zip(shares, values.mean(axis=0).tolist(), strict=True)
        ]
    return RecordTable(
        records,
        [f"The mean SSIM of a query with each of the two images that it mixes, over {options.episodes.count} queries."],
    )
