"""The samplers that `--sampler` can name."""

from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.samplers.fixed import AnyWaySampler, DirichletSampler, FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler

_ALL = FixedSampler, MetaDatasetSampler, DirichletSampler, AnyWaySampler
SAMPLERS: dict[str, type[Sampler]] = {sampler.name: sampler for sampler in _ALL}
