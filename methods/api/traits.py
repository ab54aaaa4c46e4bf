"""What the harness must know of a method, once its settings are chosen."""

from dataclasses import dataclass

from fsbench.datasets.resizing import Resizing
from fsbench.datasets.samplers import Sampler


@dataclass(frozen=True, kw_only=True)
class Traits:
    """It starts from the method's declarations, and `MethodSettings.traits` may change any field."""

    transductive: bool
    adapts: bool  # whether `adapt` is called
    why_no_fixed_set: str  # why the AZS protocols do not apply; empty if they do
    needs_backbone: bool
    adapts_backbone: bool = False  # whether `embed` is a modulated ResNet-18, which calls for a control
    reads_domain: bool = False  # whether to set the method's `cross_domain` before each dataset is scored
    reads_training_mean: bool = False  # likewise its `training_mean`: the training images' mean feature, or None
    reads_class_names: bool = False  # whether to set its `class_names`, by label, before each episode; tables mark it
    needs_text_tower: bool = False
    assumes_balance: bool = False  # whether it spreads the queries over the classes, so that `predict` refuses it
    random_features: bool = False  # whether `embed` samples on purpose
    mixes_precision: bool = False  # whether its own network may run in bfloat16, as backbones do
    encoder: str | None = None  # the architecture of the weights under `encoder.`, if they can be a `--backbone`
    resizing: Resizing | None = None  # of test images, where it has no backbone and does not squash them

    makes_views: bool = False  # whether training needs images, even on a frozen backbone
    skips_fit: bool = False
    fit_reads_ways: bool = True  # if not, one trained model serves every `--ways`
    draws_by_dataset: bool = False  # whether each task comes from one training dataset, which must fill it
    images_per_class: int = 1  # smaller training classes are left out
    least_classes: int = 0
    least_images: int = 0
    needed_for: str = "a task"  # what the two above are for, to say in an error
    training_sampler: Sampler | None = None  # one that each training dataset must suit

    validates: bool = False  # whether training is known to need validation classes
    selects: bool = False  # whether they will choose the weights
    validation_sampler: Sampler
    validation_episodes: int = 300
    datasets_vote: bool = False  # validate on every training dataset, and keep weights that improve on most
