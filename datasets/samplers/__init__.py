"""The samplers that `--sampler` can name."""

from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler

SAMPLERS: dict[str, type[Sampler]] = {sampler.name: sampler for sampler in (FixedSampler, MetaDatasetSampler)}
