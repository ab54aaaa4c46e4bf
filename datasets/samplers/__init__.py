"""The samplers that `--sampler` can name."""

from fsbench.datasets.samplers.all_way import AllWaySampler, AllWayValidation
from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.samplers.fixed import AnyWaySampler, DirichletSampler, FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler

_ALL = FixedSampler, MetaDatasetSampler, DirichletSampler, AnyWaySampler, AllWaySampler, AllWayValidation
SAMPLERS: dict[str, type[Sampler]] = {sampler.name: sampler for sampler in _ALL}
OFFERED = [name for name in SAMPLERS if name != AllWayValidation.name]  # `tune` takes that one itself
