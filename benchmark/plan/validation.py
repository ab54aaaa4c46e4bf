"""The validation classes on which `tune` chooses the settings for a tested dataset."""

from fsbench.core.errors import InputError
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import Library
from fsbench.options.groups import Options

VAL = "val"


def validation_for(tested: Dataset, options: Options, library: Library) -> Dataset:
    """The tested dataset, or else the first of the training datasets, that has val classes."""
    training = options.model.train_on or options.episodes.dataset[:1]
    candidates = list(dict.fromkeys([tested, *map(library.open, training)]))
    for dataset in candidates:
        if VAL in dataset.split_names:
            return dataset
    raise InputError(
        f"tune chooses on validation classes, and there are none in {' or '.join(one.name for one in candidates)}. "
        "Divide a folder's classes with --class-split 60,20,20, or name a dataset that has some with --train-on."
    )
