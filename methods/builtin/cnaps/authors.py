"""Reading the state dicts of CNAPs' authors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fsbench.core.errors import InputError
from fsbench.methods.api.checkpoint import ForeignLayout

_HEAD_ORDER = ("gamma1", "beta1", "gamma2", "beta2")
_GENERATOR = r"feature_adaptation_network\.layers\.(\d)\."
_ENCODER = r"set_encoder\.pre_pooling_fn\.layer(\d)\."
# A second copy of the backbone, the last task's moments, and statistics that the set encoder never reads.
_UNUSED = re.compile(
    r"feature_adaptation_network\.feature_extractor\..*|.*\.(batch_mean|batch_var|context_size)"
    rf"|{_ENCODER}1\.(running_mean|running_var|num_batches_tracked)"
)


def describe_authors_checkpoint(shapes: Mapping[str, Sequence[int]]) -> ForeignLayout:
    stem = "feature_extractor.conv1.weight"
    if stem not in shapes:
        remedy = " It looks like a backbone; pass it with --backbone" if "conv1.weight" in shapes else ""
        raise InputError(f"it lacks the key {stem}.{remedy}")
    settings = {
        "stem": "cnaps" if shapes[stem][-1] == 5 else "imagenet",
        "autoregressive": any(".shared_layer_post." in key for key in shapes),
        "norm": "task-norm" if "feature_extractor.bn1.a" in shapes else "basic",
        "head": "linear" if any(key.startswith("classifier_adaptation_network.") for key in shapes) else "mahalanobis",
    }
    layout = ForeignLayout(settings=settings, image_size=84, translate=_own_key, is_whole_model=True)
    if any(key.startswith("feature_adaptation_network.") for key in shapes):
        return layout
    # Their `no_adaptation`. With R at zero, the generators change nothing even if FiLM is switched on.
    return replace(layout, settings={**settings, "film": False, "scale_std": 0}, absent=("generators.",))


def _own_key(key: str) -> str | None:
    """None for a key that is not needed. An unknown key is kept, to be refused by name."""
    if _UNUSED.fullmatch(key):
        return None
    if match := re.fullmatch(rf"{_ENCODER}([01])\.(.*)", key):
        return f"set_encoder.blocks.{int(match[1]) - 1}.{('conv', 'norm')[int(match[2])]}.{match[3]}"
    if match := re.fullmatch(rf"{_GENERATOR}((?:gamma|beta)[12])_(processors|regularizers)\.(\d)(.*)", key):
        stage, head, kind, block, rest = match.groups()
        number = len(_HEAD_ORDER) * int(block) + _HEAD_ORDER.index(head)
        return f"generators.{stage}.{'heads' if kind == 'processors' else 'scales'}.{number}{rest}"
    if match := re.fullmatch(rf"{_GENERATOR}shared_layer(_post)?\.(.*)", key):
        return f"generators.{match[1]}.{'after_mean' if match[2] else 'shared'}.{match[3]}"
    if match := re.fullmatch(r"classifier_adaptation_network\.(weight|bias)_means_processor\.linear(\d)\.(.*)", key):
        return f"classifier.{'weights' if match[1] == 'weight' else 'biases'}.{2 * int(match[2]) - 2}.{match[3]}"
    return re.sub(r"^feature_extractor\.", "backbone.", key)
