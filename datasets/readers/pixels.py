"""What the first look at a listing's files says of their pixels."""

from dataclasses import replace

import numpy as np

from fsbench.core.names import some
from fsbench.datasets.deep_images import PixelRange, choose_scaling
from fsbench.datasets.image_info import BYTES, FLOATS
from fsbench.datasets.images import known_info, scaled_by
from fsbench.datasets.readers.listing import Listing


def with_pixels_settled(listing: Listing, given: PixelRange | None) -> Listing:
    """With one range for all its images of more than 8 bits, and warnings of what will not be seen."""
    images, scaling, warnings = listing.images, listing.scaling, list(listing.warnings)
    info = known_info(images)[0]
    is_deep = info["depth"] != BYTES
    deep = info[is_deep]
    if len(deep):
        are_floats = deep["depth"] == FLOATS
        scaling = choose_scaling(deep["levels"], bool(are_floats.all()), given)
        # Beside 16-bit images, floats above 1 have no range of their own.
        scaling = replace(scaling, is_usual=False) if (deep["levels"][are_floats] > 1).any() else scaling
        images = images if scaling.is_usual else scaled_by(images, scaling.pixel_range, is_deep)
    if scaling:
        warnings += scaling.warnings
    if len(paged := np.flatnonzero(info["has_more_pages"])):
        named = some(images.names(paged))
        warnings.append(f"Only the first page or frame is read of {named}. To use the others, save each as a file.")
    used = {*listing.hints_used, *(["pixel_range"] if given and scaling else [])}
    return replace(listing, images=images, scaling=scaling, warnings=warnings, hints_used=used)
